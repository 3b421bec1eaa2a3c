//! Ledgers and counters for those who watch: of this process, or of all of this user's.

mod prometheus;
mod survey;

pub use self::prometheus::{host_metrics, metrics};
#[cfg(feature = "cli")]
pub(crate) use self::{
    prometheus::survey_metrics,
    survey::{NicTotal, Seen, Survey},
};

/// Text from users or peers, with whatever could steer a terminal written as an escape.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        let turns_text = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || turns_text {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}
