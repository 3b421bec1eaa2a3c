//! Writing: results to standard output, and all else to standard error.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tensorweir_memory::Lock;

use crate::Error;
use crate::monitor::{printable, steers};

/// Why a command ends early or badly.
#[derive(Debug)]
pub(super) enum Stop {
    Failed(Error),
    /// It failed, and its output says why.
    Reported,
    /// Nobody reads its output any more.
    PipeClosed,
}

pub(super) type Outcome<T = ()> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Of a write to standard output.
impl From<io::Error> for Stop {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::Failed(Error::system("write the output", cause)),
        }
    }
}

/// The bar that is being drawn, which other output must step around.
static BAR: Lock<Option<ProgressBar>> = Lock::new(None);
/// Present while warnings are kept for a report instead of being printed.
static KEPT: Lock<Option<Vec<String>>> = Lock::new(None);
const MAX_KEPT: usize = 256;

fn around_bar<T>(write: impl FnOnce() -> T) -> T {
    let bar = BAR.lock().clone();
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Writes text as it is, and at once.
pub(super) fn write(text: &str) -> Outcome {
    let mut out = io::stdout().lock();
    Ok(around_bar(|| out.write_all(text.as_bytes()).and_then(|()| out.flush()))?)
}

pub(super) fn line(text: &str) -> Outcome {
    write(&format!("{text}\n"))
}

/// Writes one line of JSON.
pub(super) fn json(value: &impl Serialize) -> Outcome {
    let text = serde_json::to_string(value).expect("plain data always encodes");
    // JSON lets DEL, the C1 controls and changes of direction stand in a string.
    let escape = |letter: char| match steers(letter) {
        true => format!("\\u{:04x}", u32::from(letter)),
        false => letter.into(),
    };
    line(&if text.contains(steers) { text.chars().map(escape).collect() } else { text })
}

/// Tells the user something that is not a result.
pub(super) fn tell(message: &str) {
    let text: String = message.lines().map(|line| printable(line) + "\n").collect();
    let _ = around_bar(|| io::stderr().write_all(text.as_bytes()));
}

/// Where the library's warnings go.
pub(super) fn warn(message: String) {
    if let Some(kept) = &mut *KEPT.lock() {
        return kept.extend((kept.len() < MAX_KEPT).then_some(message));
    }
    tell(&format!("warning: {message}"));
}

/// The warnings since the last call. From the first call on they are kept, and not printed.
pub(super) fn take_warnings() -> Vec<String> {
    KEPT.lock().replace(Vec::new()).unwrap_or_default()
}

/// A progress bar on standard error, if that is a terminal. It is erased on drop.
pub(super) struct Progress(ProgressBar);

impl Progress {
    pub(super) fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {wide_msg}");
        let style = style.expect("the template is right").progress_chars("=> ");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        *BAR.lock() = Some(bar.clone());
        Self(bar)
    }

    /// Shows what is being done while `step` runs.
    pub(super) fn step<T>(&self, doing: String, step: impl FnOnce() -> T) -> T {
        self.0.set_message(doing);
        let result = step();
        self.0.inc(1);
        result
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        BAR.lock().take();
        self.0.finish_and_clear();
    }
}

/// A table with no rules. A heading that starts with `>` is of a column of figures.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headings.map(|it| it.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// `1 process` or `2 processes`.
pub(super) fn counted(count: usize, noun: &str, plural_ending: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { plural_ending })
}
