//! Sizes and times as people type them on a command line.

use std::time::Duration;

use crate::{Error, Result, parse_size};

const MAX_SIZES: usize = 1024;
const MAX_SECONDS: f64 = 86_400.0;

/// A size of at least a byte. A lone letter is a power of 1,024, as in `dd` and `ib_write_bw`.
fn size(text: &str) -> Result<u64> {
    let unit = text.trim_start_matches(|letter: char| !letter.is_alphabetic());
    let is_lone = ["k", "m", "g", "t"].contains(&unit.to_lowercase().as_str());
    let binary = is_lone.then(|| parse_size(&format!("{text}iB")).ok()).flatten();
    let has_leading_zero = matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
    match binary.map_or_else(|| parse_size(text), Ok)? {
        _ if has_leading_zero => Err(Error::invalid(format_args!(
            "{text:?} looks like part of a number; a comma separates sizes, not thousands"
        ))),
        0 => Err(Error::invalid(format_args!("a size must be at least 1 byte, not {text:?}"))),
        bytes => Ok(bytes),
    }
}

/// Sizes between commas or spaces. `A..B` stands for A, twice that, and so on, and then B.
pub(super) fn sizes(text: &str) -> Result<Vec<u64>> {
    let mut items = Vec::<String>::new();
    for word in text.split([',', ' ', '\t', '\n', '\r']).filter(|word| !word.is_empty()) {
        let goes_on = word.starts_with(char::is_alphabetic) || word.starts_with("..");
        match items.last_mut() {
            Some(last) if goes_on || last.ends_with("..") => last.push_str(word),
            _ => items.push(word.to_owned()),
        }
    }
    let mut sizes = Vec::new();
    for item in &items {
        let (from, to) = item.split_once("..").unwrap_or((item, item));
        let explain = |cause| Error::invalid(format!("--sizes: {cause}; a range is like 4k..1m"));
        let (from, to) = (size(from).map_err(explain)?, size(to).map_err(explain)?);
        if from > to {
            return Err(Error::invalid(format_args!("--sizes: the range {item} runs backwards")));
        }
        let doubling = std::iter::successors(Some(from), |size| size.checked_mul(2));
        sizes.extend(doubling.take_while(|&size| size < to).chain([to]));
    }
    if !(1..=MAX_SIZES).contains(&sizes.len()) {
        return Err(Error::invalid(format_args!("--sizes needs from 1 to {MAX_SIZES} sizes")));
    }
    Ok(sizes)
}

/// Seconds, or a number with `ms`, `s`, `m` or `h`.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let word = text.trim().to_lowercase();
    let number = word.trim_end_matches(char::is_alphabetic);
    let scale = match &word[number.len()..] {
        "ms" => Some(0.001),
        "" | "s" | "sec" => Some(1.0),
        "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        _ => None,
    };
    let seconds = number.trim().parse().ok().zip(scale).map(|(it, scale): (f64, _)| it * scale);
    match seconds.ok_or("it is not a time; write it like 2, 0.5s or 200ms")? {
        seconds @ 0.001..=MAX_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("it must be from 1 ms to 24 h".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, expected) in [
            ("4k", &[4096][..]),
            ("4 KiB\n", &[4096]),
            ("4kB, 1.5 K 2M", &[4000, 1536, 2 << 20]),
            ("128,256,512", &[128, 256, 512]),
            ("1 KiB .. 5 KiB,1", &[1024, 2048, 4096, 5120, 1]),
        ] {
            assert_eq!(sizes(text).unwrap(), expected, "{text}");
        }
        for (text, cause) in [
            ("", "from 1 to"),
            ("0", "at least 1 byte"),
            ("1m..4k", "backwards"),
            ("4k-1m", "a range is like"),
            ("4k..", "not a size"),
            ("k", "\"k\" is not a size"),
            ("1,048,576", "not thousands"),
        ] {
            let error = sizes(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, ms) in [("2", 2000), (".5s", 500), ("200 MS", 200), ("1.5m", 90_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "0", "-1", "nan", "inf", "1e99", "2 days", "0,5"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
