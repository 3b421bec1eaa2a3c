//! Ledgers and counters for those who watch: of this process, or of all of this user's.

mod prometheus;
mod survey;

pub use self::prometheus::{host_metrics, metrics};
#[cfg(feature = "cli")]
pub(crate) use self::{
    prometheus::survey_metrics,
    survey::{NicTotal, Seen, Survey},
};

/// Whether it could steer a terminal, or turn the text around it.
pub(crate) fn steers(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from users or peers, with whatever could steer a terminal written as an escape.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if steers(letter) {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}
