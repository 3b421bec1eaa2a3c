//! Which bytes of each tensor move: [`Blocks`] by index, or [`Spans`] by offset.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tensorweir_memory::{Error, Result};

use super::Pattern;
use crate::limits::{self, MAX_SELECTED};

/// An end of a transfer, as the caller sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Remote,
    Local,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Remote { "remote" } else { "local" })
    }
}

fn check_counts(what: &str, lists: &[(&str, usize)]) -> Result<()> {
    if lists.iter().any(|&(_, count)| count != lists[0].1) {
        let counts: Vec<_> = lists.iter().map(|(name, n)| format!("{name} has {n}")).collect();
        return Err(Error::invalid(format_args!(
            "the number of {what} must be the same everywhere, but {}",
            counts.join(" and ")
        )));
    }
    limits::check(lists[0].1, MAX_SELECTED, what)
}

#[derive(Clone, Debug)]
struct Grid {
    stride: u64,
    offset: u64,
    indices: Arc<Vec<u64>>,
    largest: Option<u64>,
}

/// Equal blocks, chosen by index on each side. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Blocks {
    size: u64,
    /// Indexed by [`Side`].
    grids: [Grid; 2],
}

impl Blocks {
    /// Pairs block `remote[i]` with block `local[i]`. Block `n` starts at `n * size_bytes`.
    pub fn new(
        size_bytes: u64,
        remote: impl Into<Vec<u64>>,
        local: impl Into<Vec<u64>>,
    ) -> Result<Self> {
        let (remote, local) = (remote.into(), local.into());
        check_counts("indices", &[("remote", remote.len()), ("local", local.len())])?;
        if size_bytes == 0 {
            return Err(Error::invalid("the block size must be at least 1 byte"));
        }
        let grid = |indices: Vec<u64>| {
            let largest = indices.iter().copied().max();
            Grid { stride: size_bytes, offset: 0, indices: Arc::new(indices), largest }
        };
        Ok(Self { size: size_bytes, grids: [grid(remote), grid(local)] })
    }

    /// Has remote block `n` start at `n * stride_bytes + offset_bytes`.
    #[must_use]
    pub fn remote_layout(self, stride_bytes: u64, offset_bytes: u64) -> Self {
        self.layout(Side::Remote, stride_bytes, offset_bytes)
    }

    /// Has local block `n` start at `n * stride_bytes + offset_bytes`.
    #[must_use]
    pub fn local_layout(self, stride_bytes: u64, offset_bytes: u64) -> Self {
        self.layout(Side::Local, stride_bytes, offset_bytes)
    }

    fn layout(mut self, side: Side, stride: u64, offset: u64) -> Self {
        let grid = &mut self.grids[side as usize];
        (grid.stride, grid.offset) = (stride, offset);
        self
    }
}

#[derive(Debug)]
struct SpanTable {
    /// Indexed by [`Side`].
    offsets: [Vec<u64>; 2],
    /// On each side, the span that ends last.
    furthest: [Option<usize>; 2],
    lengths: Vec<u64>,
    total_bytes: u64,
}

/// Ranges of any length, chosen by byte offset on each side. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Spans(Arc<SpanTable>);

impl Spans {
    /// Pairs `lengths[i]` bytes at `remote[i]` with as many at `local[i]`.
    pub fn new(
        remote: impl Into<Vec<u64>>,
        local: impl Into<Vec<u64>>,
        lengths: impl Into<Vec<u64>>,
    ) -> Result<Self> {
        let (offsets, lengths) = ([remote.into(), local.into()], lengths.into());
        let [remote, local] = offsets.each_ref().map(Vec::len);
        check_counts("spans", &[("remote", remote), ("local", local), ("lengths", lengths.len())])?;
        let furthest = offsets.each_ref().map(|offsets| {
            (0..lengths.len()).max_by_key(|&span| offsets[span].saturating_add(lengths[span]))
        });
        let total_bytes = lengths.iter().fold(0u64, |total, &len| total.saturating_add(len));
        Ok(Self(Arc::new(SpanTable { offsets, furthest, lengths, total_bytes })))
    }
}

/// Which bytes of each tensor move.
#[derive(Clone, Debug, Default)]
pub enum Selection {
    /// All of them.
    #[default]
    Whole,
    /// Blocks by index.
    Blocks(Blocks),
    /// Spans by offset.
    Spans(Spans),
}

impl From<Blocks> for Selection {
    fn from(blocks: Blocks) -> Self {
        Self::Blocks(blocks)
    }
}

impl From<Spans> for Selection {
    fn from(spans: Spans) -> Self {
        Self::Spans(spans)
    }
}

impl Selection {
    /// How many pieces of each tensor it selects.
    pub fn pieces(&self) -> usize {
        match self {
            Self::Whole => 1,
            Self::Blocks(blocks) => blocks.grids[0].indices.len(),
            Self::Spans(spans) => spans.0.lengths.len(),
        }
    }

    /// The bytes that it selects of each tensor, unless that is all.
    pub(crate) fn bytes_each(&self) -> Option<u64> {
        match self {
            Self::Whole => None,
            Self::Blocks(blocks) => Some(blocks.size.saturating_mul(self.pieces() as u64)),
            Self::Spans(spans) => Some(spans.0.total_bytes),
        }
    }

    /// Some of its pieces, on one side.
    pub(crate) fn pattern(&self, side: Side, pieces: Range<usize>) -> Pattern<'_> {
        match self {
            Self::Whole => Pattern::Whole,
            Self::Blocks(Blocks { size, grids }) => {
                let Grid { stride, offset, indices, .. } = &grids[side as usize];
                let indices = Cow::Borrowed(&indices[pieces]);
                Pattern::Blocks { size: *size, stride: *stride, offset: *offset, indices }
            }
            Self::Spans(Spans(table)) => Pattern::Spans {
                offsets: Cow::Borrowed(&table.offsets[side as usize][pieces.clone()]),
                lengths: Cow::Borrowed(&table.lengths[pieces]),
            },
        }
    }

    /// Refuses a selection that reaches beyond tensor number `tensor`, of `len_bytes`.
    pub(crate) fn check_fits(&self, side: Side, tensor: usize, len_bytes: usize) -> Result<()> {
        let furthest = match self {
            Self::Whole => None,
            Self::Blocks(Blocks { size, grids }) => {
                let Grid { stride, offset, largest, .. } = grids[side as usize];
                let start = |index| u128::from(index) * u128::from(stride) + u128::from(offset);
                largest.map(|index| ("block index", index, start(index), *size))
            }
            Self::Spans(Spans(table)) => table.furthest[side as usize].map(|span| {
                let offset = table.offsets[side as usize][span];
                ("span at offset", offset, u128::from(offset), table.lengths[span])
            }),
        };
        match furthest {
            Some((what, value, start, len)) if start + u128::from(len) > len_bytes as u128 => {
                Err(Error::invalid(format_args!(
                    "{side} {what} {value} is out of range: it ends at byte {}, and {side} tensor \
                     {tensor} has {len_bytes} bytes",
                    start + u128::from(len)
                )))
            }
            _ => Ok(()),
        }
    }
}
