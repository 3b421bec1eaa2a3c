//! Sizes as people type and read them.

use std::fmt::{self, Display};

use crate::{Error, Result};

/// Parses a size such as `4096`, `6GiB` or `500 mb`. `GiB` is a power of 1,024 and `GB` of 1,000.
pub fn parse_size(text: &str) -> Result<u64> {
    parse_size::parse_size(text.trim()).map_err(|cause| {
        Error::invalid(format_args!(
            "{text:?} is not a size ({cause}); write it like 4096, \"6GiB\" or \"500 MB\""
        ))
    })
}

/// Prints a number with thousands separators.
#[derive(Clone, Copy, Debug)]
pub struct Count(pub u64);

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            small @ ..1000 => write!(f, "{small}"),
            large => write!(f, "{},{:03}", Count(large / 1000), large % 1000),
        }
    }
}

/// Prints a number of bytes in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let scale = 1u64 << (10 * power);
        let decimals = usize::from(!self.0.is_multiple_of(scale));
        write!(f, "{:.decimals$} {unit}", self.0 as f64 / scale as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("6GiB", 6 << 30),
            (" 500 mb\n", 500_000_000),
            ("1.5 kib", 1536),
            ("1_048_576", 1 << 20),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "-1", "six", "1 parsec", "1,5GiB", "99999999999 TiB"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("is not a size"), "{text}");
        }
    }

    #[test]
    fn figures_print_for_reading() {
        assert_eq!(Count(1_048_076).to_string(), "1,048,076");
        assert_eq!(Bytes(0).to_string(), "0 B");
        assert_eq!(Bytes(256 << 20).to_string(), "256 MiB");
        assert_eq!(Bytes(1536).to_string(), "1.5 KiB");
    }
}
