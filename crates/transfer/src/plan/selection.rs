//! Which bytes of each tensor move: [`Blocks`] by index, or [`Spans`] by offset.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tensorweir_memory::{Error, Result};

use super::Pattern;
use super::window::with_ranges;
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

/// Lists of one length, end to end. As one allocation they are recycled by malloc; as several, their
/// pages go back to the system and are faulted in again, which costs more than all the planning.
#[derive(Debug)]
struct Columns {
    values: Vec<u64>,
    rows: usize,
    /// Of each column, or 0.
    largest: [u64; 3],
    /// For each side, a block size and stride with which its pieces were found not to overlap.
    apart_with: [OnceLock<(u64, u64)>; 2],
}

impl Columns {
    fn new(what: &str, lists: &[(&str, &[u64])]) -> Result<Arc<Self>> {
        let rows = lists[0].1.len();
        if lists.iter().any(|(_, list)| list.len() != rows) {
            let count = |(name, list): &(&str, &[u64])| format!("{name} has {}", list.len());
            return Err(Error::invalid(format_args!(
                "the number of {what} must be the same everywhere, but {}",
                lists.iter().map(count).collect::<Vec<_>>().join(" and ")
            )));
        }
        limits::check(rows, MAX_SELECTED, what)?;
        let mut values = Vec::with_capacity(rows * lists.len());
        let mut largest = [0; 3];
        for ((_, list), largest) in lists.iter().zip(&mut largest) {
            // A part at a time, so that it is searched while it is in the nearest cache.
            for part in list.chunks(1024) {
                values.extend_from_slice(part);
                *largest = largest_of(&values[values.len() - part.len()..], *largest);
            }
        }
        Ok(Arc::new(Self { values, rows, largest, apart_with: Default::default() }))
    }

    fn get(&self, column: usize) -> &[u64] {
        &self.values[column * self.rows..][..self.rows]
    }
}

/// Most parts hold nothing larger, which sign bits can show in a loop that any processor vectorises.
fn largest_of(values: &[u64], so_far: u64) -> u64 {
    let signs = values.iter().fold(0, |signs, &value| signs | value | so_far.wrapping_sub(value));
    if signs >> 63 == 0 { so_far } else { values.iter().copied().fold(so_far, u64::max) }
}

const SIDES: [Side; 2] = [Side::Remote, Side::Local];
/// The column of a span's length, after those of the two sides.
const LENGTHS: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Grid {
    stride: u64,
    offset: u64,
    largest: Option<u64>,
}

/// Equal blocks, chosen by index on each side. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Blocks {
    size: u64,
    indices: Arc<Columns>,
    /// Indexed by [`Side`].
    grids: [Grid; 2],
}

impl Blocks {
    /// Pairs block `remote[i]` with block `local[i]`. Block `n` starts at `n * size_bytes`.
    pub fn new(
        size_bytes: u64,
        remote: impl AsRef<[u64]>,
        local: impl AsRef<[u64]>,
    ) -> Result<Self> {
        let indices =
            Columns::new("indices", &[("remote", remote.as_ref()), ("local", local.as_ref())])?;
        if size_bytes == 0 {
            return Err(Error::invalid("the block size must be at least 1 byte"));
        }
        let grids = SIDES.map(|side| {
            let largest = (indices.rows > 0).then_some(indices.largest[side as usize]);
            Grid { stride: size_bytes, offset: 0, largest }
        });
        Ok(Self { size: size_bytes, indices, grids })
    }

    /// The largest index of either side.
    pub fn largest_index(&self) -> Option<u64> {
        self.grids[0].largest.max(self.grids[1].largest)
    }

    /// A side's indices and a bound on them, if its blocks can overlap only by being the same.
    pub(super) fn indices_if_apart(&self, side: Side) -> Option<(&[u64], u64)> {
        let Grid { stride, largest, .. } = self.grids[side as usize];
        let bound = largest.filter(|_| stride >= self.size)?.saturating_add(1);
        Some((self.indices.get(side as usize), bound))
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

/// Ranges of any length, chosen by byte offset on each side. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Spans {
    columns: Arc<Columns>,
    /// On each side, the span that ends last.
    furthest: [Option<usize>; 2],
    total_bytes: u64,
}

impl Spans {
    /// Pairs `lengths[i]` bytes at `remote[i]` with as many at `local[i]`.
    pub fn new(
        remote: impl AsRef<[u64]>,
        local: impl AsRef<[u64]>,
        lengths: impl AsRef<[u64]>,
    ) -> Result<Self> {
        let lists =
            [("remote", remote.as_ref()), ("local", local.as_ref()), ("lengths", lengths.as_ref())];
        let columns = Columns::new("spans", &lists)?;
        let lengths = columns.get(LENGTHS);
        let furthest = SIDES.map(|side| {
            let offsets = columns.get(side as usize);
            (0..lengths.len()).max_by_key(|&span| offsets[span].saturating_add(lengths[span]))
        });
        let total_bytes = lengths.iter().fold(0u64, |total, &len| total.saturating_add(len));
        Ok(Self { columns, furthest, total_bytes })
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
            Self::Blocks(blocks) => blocks.indices.rows,
            Self::Spans(spans) => spans.columns.rows,
        }
    }

    /// Calls `visit` with each piece's remote offset, local offset and length. `Whole` has none.
    #[doc(hidden)]
    pub fn for_each(&self, mut visit: impl FnMut(u64, u64, u64)) {
        if !matches!(self, Self::Whole) {
            let [remote, local] = SIDES.map(|side| self.pattern(side, 0..self.pieces()));
            with_ranges!(&remote, 0, |theirs| with_ranges!(&local, 0, |own| {
                theirs.zip(own).for_each(|((theirs, len), (own, _))| visit(theirs, own, len));
            }));
        }
    }

    /// The bytes that it selects of each tensor, unless that is all.
    pub(crate) fn bytes_each(&self) -> Option<u64> {
        match self {
            Self::Whole => None,
            Self::Blocks(blocks) => Some(blocks.size.saturating_mul(self.pieces() as u64)),
            Self::Spans(spans) => Some(spans.total_bytes),
        }
    }

    /// Runs a check that a side's pieces do not overlap, unless it or a clone has passed that.
    pub(super) fn check_once(&self, side: Side, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let (columns, grid) = match self {
            Self::Whole => return Ok(()),
            Self::Blocks(it) => (&it.indices, (it.size, it.grids[side as usize].stride)),
            Self::Spans(it) => (&it.columns, (0, 0)),
        };
        let passed = &columns.apart_with[side as usize];
        if passed.get() != Some(&grid) {
            check()?;
            let _ = passed.set(grid);
        }
        Ok(())
    }

    /// Some of its pieces, on one side.
    pub(crate) fn pattern(&self, side: Side, pieces: Range<usize>) -> Pattern<'_> {
        match self {
            Self::Whole => Pattern::Whole,
            Self::Blocks(Blocks { size, indices, grids }) => {
                let Grid { stride, offset, .. } = grids[side as usize];
                let indices = Cow::Borrowed(&indices.get(side as usize)[pieces]);
                Pattern::Blocks { size: *size, stride, offset, indices }
            }
            Self::Spans(Spans { columns, .. }) => Pattern::Spans {
                offsets: Cow::Borrowed(&columns.get(side as usize)[pieces.clone()]),
                lengths: Cow::Borrowed(&columns.get(LENGTHS)[pieces]),
            },
        }
    }

    /// Refuses a selection that reaches beyond tensor number `tensor`, of `len_bytes`.
    pub(crate) fn check_fits(&self, side: Side, tensor: usize, len_bytes: usize) -> Result<()> {
        let furthest = match self {
            Self::Whole => None,
            Self::Blocks(Blocks { size, grids, .. }) => {
                let Grid { stride, offset, largest, .. } = grids[side as usize];
                let start = |index| u128::from(index) * u128::from(stride) + u128::from(offset);
                largest.map(|index| ("block index", index, start(index), *size))
            }
            Self::Spans(Spans { columns, furthest, .. }) => furthest[side as usize].map(|span| {
                let offset = columns.get(side as usize)[span];
                ("span at offset", offset, u128::from(offset), columns.get(LENGTHS)[span])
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
