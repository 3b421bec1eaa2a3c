//! [`Post`]: what a rank tells each other rank in a round, and what follows from all of them.
//!
//! Every rank sees the same headings, and judges them in the same way. So a round goes ahead on all
//! ranks or fails on all, and no row moves unless they are in the same call.

use std::borrow::Cow;
use std::ops::BitOr;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Error, ErrorKind, Result};

use crate::Geometry;

const MAX_FAULT_BYTES: usize = 1024;

/// Which gradients a rank will want. Each call tells every rank what any of them has asked for,
/// since all must then make the backward call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    /// Those of the rows that go into the call.
    pub rows: bool,
    /// Those of the routing weights.
    pub weights: bool,
}

impl BitOr for Needs {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { rows: self.rows | other.rows, weights: self.weights | other.weights }
    }
}

/// A call, as far as ranks must agree on it. `of` is the round of its dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    Dispatch,
    Combine { of: u64, weighted: bool },
    CombineBackward { of: u64, weighted: bool },
    DispatchBackward { of: u64, with_weights: bool },
}

impl Step {
    fn describe(self) -> String {
        let kind = |weighted| if weighted { "combine" } else { "an unweighted combine" };
        match self {
            Self::Dispatch => "dispatch".into(),
            Self::Combine { of, weighted } => format!("{} for call {of}", kind(weighted)),
            Self::CombineBackward { of, weighted } => {
                format!("the backward of {} for call {of}", kind(weighted))
            }
            Self::DispatchBackward { of, with_weights } => {
                let with = if with_weights { "with" } else { "without" };
                format!("the backward of dispatch for call {of} {with} the weights' gradient")
            }
        }
    }
}

/// An error of one rank's, for all to raise.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    kind: u8,
    message: String,
}

const KINDS: [ErrorKind; 5] = [
    ErrorKind::System,
    ErrorKind::Invalid,
    ErrorKind::Resource,
    ErrorKind::Device,
    ErrorKind::Mismatch,
];

impl Fault {
    pub(crate) fn new(error: &Error) -> Self {
        let mut message = error.to_string();
        let fits = |&len: &usize| message.is_char_boundary(len);
        message.truncate((0..=MAX_FAULT_BYTES).rev().find(fits).unwrap_or(0));
        Self {
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u8,
            message,
        }
    }

    pub(crate) fn raise(&self, rank: &str) -> Error {
        let message = self.message.replace(|it: char| it.is_control() && it != '\n', " ");
        let kind = KINDS.get(self.kind as usize).copied().unwrap_or(ErrorKind::System);
        Error::new(kind, format_args!("on {rank}: {message}"))
    }
}

/// The part of a post that is the same for every reader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Heading {
    pub(crate) step: Step,
    pub(crate) geometry: Geometry,
    /// How many of its scope's exchanges were made before this one, and after it.
    pub(crate) layer: [u64; 2],
    pub(crate) needs: Needs,
    /// Whether the sender's last call failed, as it can on one rank alone after the swap.
    pub(crate) follows_failure: bool,
    pub(crate) fault: Option<Fault>,
}

/// Some bytes of a post.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Parcel<'a> {
    Enclosed(#[serde(borrow, with = "serde_bytes")] Cow<'a, [u8]>),
    /// Part of the sender's buffer, which it leaves alone until the reader has posted again.
    Shelved {
        #[serde(with = "serde_bytes")]
        handle: &'a [u8],
        offset_bytes: usize,
        len_bytes: usize,
    },
}

impl Parcel<'_> {
    pub(crate) const EMPTY: Self = Self::Enclosed(Cow::Borrowed(&[]));

    pub(crate) fn is_shelved(&self) -> bool {
        matches!(self, Self::Shelved { .. })
    }
}

/// The part that is for one reader.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Post<'a> {
    /// A dispatch's tokens and experts, or the weights' gradients.
    #[serde(borrow)]
    pub(crate) letter: Parcel<'a>,
    #[serde(borrow)]
    pub(crate) rows: Parcel<'a>,
    /// Whether the sender has had to read the reader's buffer through the reader's engine.
    pub(crate) cannot_map: bool,
}

pub(crate) fn garbled(rank: &str) -> Error {
    let message = format_args!("{rank} sent something that this version of Tensorweir cannot read");
    Error::new(ErrorKind::Mismatch, message)
}

/// Fails unless every rank is in the same call, with nothing wrong.
pub(crate) fn judge(headings: &[&Heading], names: &[String]) -> Result<Needs> {
    let fault = headings.iter().zip(names).find_map(|(it, name)| Some((it.fault.as_ref()?, name)));
    if let Some((fault, name)) = fault {
        return Err(fault.raise(name));
    }
    let mismatch = |message: String| Err(Error::new(ErrorKind::Mismatch, message));
    let first = |failed| headings.iter().position(|it| it.follows_failure == failed);
    if let Some((failed, passed)) = first(true).zip(first(false)) {
        return mismatch(format!(
            "the ranks are in different calls: the last one failed on {}, and not on {}",
            names[failed], names[passed]
        ));
    }
    if let Some((usual, odd)) = odd_one_out(headings, |it| it.step) {
        let [its, theirs] = [odd, usual].map(|rank| headings[rank].step.describe());
        return mismatch(format!(
            "the ranks are in different calls: {} is in {its}, and {} is in {theirs}",
            names[odd], names[usual]
        ));
    }
    if let Some((usual, odd)) = odd_one_out(headings, |it| &it.geometry) {
        let pairs =
            headings[odd].geometry.fields().into_iter().zip(headings[usual].geometry.fields());
        let show = |(field, value): (&str, String)| format!("{field}={value}");
        let (its, theirs): (Vec<_>, Vec<_>) =
            pairs.filter(|(one, other)| one != other).map(|(a, b)| (show(a), show(b))).unzip();
        return mismatch(format!(
            "the exchange's geometry differs: {} has {}, and {} has {}",
            names[odd],
            its.join(", "),
            names[usual],
            theirs.join(", ")
        ));
    }
    // Counting from either end lets ranks go on after one of them has made an exchange too many.
    let [from_first, from_last] = [0, 1].map(|end| odd_one_out(headings, |it| it.layer[end]));
    if let (Step::Dispatch, Some((usual, odd)), Some(_)) = (headings[0].step, from_first, from_last)
    {
        return mismatch(format!(
            "the ranks are in different layers: {} is in the dispatch of the scope's exchange {}, \
             and {} is in that of exchange {}",
            names[odd], headings[odd].layer[0], names[usual], headings[usual].layer[0]
        ));
    }
    Ok(headings.iter().fold(Needs::default(), |all, heading| all | heading.needs))
}

/// The first rank that has the commonest value, and the first that has another.
fn odd_one_out<'a, T: PartialEq>(
    headings: &[&'a Heading],
    value: impl Fn(&'a Heading) -> T,
) -> Option<(usize, usize)> {
    let differs = |one: usize, other: usize| value(headings[one]) != value(headings[other]);
    let ranks = || 0..headings.len();
    ranks().find(|&rank| differs(0, rank))?;
    let usual =
        ranks().min_by_key(|&rank| ranks().filter(|&other| differs(rank, other)).count())?;
    Some((usual, ranks().find(|&rank| differs(usual, rank))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_ranks_message_is_short_and_cannot_write_to_the_terminal() {
        let sent = Error::invalid(format_args!("\x1b[2J{}", "é".repeat(5000)));
        let raised = Fault::new(&sent).raise("rank 3");
        assert_eq!(raised.kind(), ErrorKind::Invalid);
        let text = raised.to_string();
        assert!(text.starts_with("on rank 3:  [2Jé") && text.len() < 1100, "{text}");
    }
}
