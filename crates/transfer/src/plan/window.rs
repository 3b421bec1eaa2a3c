//! Cutting a segment into chunks, and turning a chunk into spans.
//!
//! A segment's bytes are in a fixed order: tensor by tensor, piece by piece. A [`Window`] is a run
//! of them that can be told compactly: some tensors times some pieces, less a cut at each end. Both
//! ends of a connection expand it with the same function, which trusts nothing in it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Memory, SpanList};

use super::{Segment, Side};

/// The most bytes in a chunk.
pub(crate) const MAX_CHUNK_BYTES: usize = 1 << 20;
/// The most spans in a chunk.
pub(crate) const MAX_CHUNK_SPANS: usize = 2048;

/// How large a chunk may be.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub(crate) len_bytes: usize,
    pub(crate) spans: usize,
}

/// A range of one tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub(crate) tensor: usize,
    pub(crate) offset: u64,
    pub(crate) len_bytes: u64,
}

/// The pieces of each tensor, on one side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Pattern<'a> {
    Whole,
    Blocks { size: u64, stride: u64, offset: u64, indices: Cow<'a, [u64]> },
    Spans { offsets: Cow<'a, [u64]>, lengths: Cow<'a, [u64]> },
}

/// Runs `$body` with `$ranges` as the (offset, length) of each piece in a tensor of `$len` bytes.
/// It is a macro so that each kind of pattern gets its own tight loop. An offset that overflows
/// saturates, and so fits no tensor.
macro_rules! with_ranges {
    ($pattern:expr, $len:expr, |$ranges:ident| $body:expr) => {
        match $pattern {
            Pattern::Whole => {
                let $ranges = std::iter::once((0, $len as u64));
                $body
            }
            Pattern::Blocks { size, stride, offset, indices } => {
                let start = |index: u64| index.saturating_mul(*stride).saturating_add(*offset);
                let $ranges = indices.iter().map(move |&index| (start(index), *size));
                $body
            }
            Pattern::Spans { offsets, lengths } => {
                let $ranges = offsets.iter().copied().zip(lengths.iter().copied());
                $body
            }
        }
    };
}
pub(super) use with_ranges;

impl Pattern<'_> {
    pub(crate) fn pieces(&self) -> usize {
        match self {
            Self::Whole => 1,
            Self::Blocks { indices, .. } => indices.len(),
            Self::Spans { offsets, lengths } => offsets.len().max(lengths.len()),
        }
    }

    fn piece_bytes(&self, piece: usize) -> u64 {
        match self {
            Self::Whole => unreachable!("a whole tensor's length is not in its pattern"),
            Self::Blocks { size, .. } => *size,
            Self::Spans { lengths, .. } => lengths[piece],
        }
    }
}

/// One side of a chunk, as it is sent to the peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extent<'a> {
    pub(crate) tensors: Range<usize>,
    pub(crate) pattern: Pattern<'a>,
    /// Left off the start of the first span.
    pub(crate) skip_bytes: u64,
    pub(crate) len_bytes: usize,
}

impl Extent<'_> {
    pub(crate) fn into_owned(self) -> Extent<'static> {
        let own = |list: Cow<'_, [u64]>| Cow::Owned(list.into_owned());
        let pattern = match self.pattern {
            Pattern::Whole => Pattern::Whole,
            Pattern::Blocks { size, stride, offset, indices } => {
                Pattern::Blocks { size, stride, offset, indices: own(indices) }
            }
            Pattern::Spans { offsets, lengths } => {
                Pattern::Spans { offsets: own(offsets), lengths: own(lengths) }
            }
        };
        Extent {
            tensors: self.tensors,
            pattern,
            skip_bytes: self.skip_bytes,
            len_bytes: self.len_bytes,
        }
    }

    /// Whether it is no larger than a chunk may be.
    pub(crate) fn is_bounded(&self) -> bool {
        let spans = self.tensors.len().max(1).saturating_mul(self.pattern.pieces());
        self.len_bytes <= MAX_CHUNK_BYTES && spans <= MAX_CHUNK_SPANS
    }

    /// Cuts each of its ranges in turn to what lies between its start and its end.
    fn clip(&self) -> impl FnMut((u64, u64)) -> (u64, u64) {
        let (mut skip, mut left) = (self.skip_bytes, self.len_bytes as u64);
        move |(offset, len)| {
            let skip = std::mem::take(&mut skip);
            let len = len.saturating_sub(skip).min(left);
            left -= len;
            (offset.saturating_add(skip), len)
        }
    }

    /// These bytes of `memories`, wherever they live, if they are all there. Neighbours are not
    /// joined, so the two sides of a chunk have the same number.
    pub(crate) fn pieces(&self, memories: &[Memory]) -> Option<Vec<Piece>> {
        let (mut pieces, mut clip, mut total) = (Vec::new(), self.clip(), 0);
        for tensor in self.tensors.clone() {
            let room = memories.get(tensor)?.len_bytes();
            with_ranges!(&self.pattern, room, |ranges| {
                for (offset, len_bytes) in ranges.map(&mut clip) {
                    (offset.checked_add(len_bytes)? <= room as u64).then_some(())?;
                    total += len_bytes;
                    pieces.push(Piece { tensor, offset, len_bytes });
                }
            });
        }
        (total == self.len_bytes as u64).then_some(pieces)
    }

    /// Sets `list` to these bytes of host `memories`. Leaves it empty if they are not all there.
    pub(crate) fn expand(
        &self,
        memories: &Arc<[Memory]>,
        destination: bool,
        list: &mut SpanList,
    ) -> Option<()> {
        list.reset(memories, destination);
        if self.len_bytes == 0 {
            list.clear();
            return Some(());
        }
        let mut clip = self.clip();
        let fits = self.tensors.clone().try_for_each(|tensor| {
            let len = memories.get(tensor)?.len_bytes();
            with_ranges!(&self.pattern, len, |ranges| list.extend(tensor, ranges.map(&mut clip)))
        });
        let fits = fits.filter(|()| list.left_bytes() == self.len_bytes);
        if fits.is_none() {
            list.clear();
        }
        fits
    }
}

/// A chunk's place in its segment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Window {
    tensors: Range<usize>,
    pieces: Range<usize>,
    skip_bytes: u64,
    pub(crate) len_bytes: usize,
}

impl Window {
    /// Where it starts, so that it can be walked again.
    pub(crate) fn start(&self) -> Cursor {
        Cursor { tensor: self.tensors.start, piece: self.pieces.start, skip_bytes: self.skip_bytes }
    }

    /// Calls `visit` with each piece's tensor, local offset, remote offset and length.
    #[inline]
    pub(crate) fn visit(&self, segment: &Segment, mut visit: impl FnMut(usize, u64, u64, u64)) {
        let (local, remote) =
            (self.extent(segment, Side::Local), self.extent(segment, Side::Remote));
        let mut clip = local.clip();
        for tensor in self.tensors.clone() {
            let len = segment.local.memories[tensor].len_bytes();
            with_ranges!(&local.pattern, len, |own| with_ranges!(&remote.pattern, len, |theirs| {
                for (whole, (theirs, _)) in own.zip(theirs) {
                    let (own, len) = clip(whole);
                    visit(tensor, own, theirs + (own - whole.0), len);
                }
            }));
        }
    }

    pub(crate) fn spans(&self) -> usize {
        self.tensors.len() * self.pieces.len()
    }

    pub(crate) fn extent<'a>(&self, segment: &'a Segment, side: Side) -> Extent<'a> {
        Extent {
            tensors: self.tensors.clone(),
            pattern: segment.selection.pattern(side, self.pieces.clone()),
            skip_bytes: self.skip_bytes,
            len_bytes: self.len_bytes,
        }
    }
}

/// Where the next chunk of a segment starts.
#[derive(Debug, Default)]
pub(crate) struct Cursor {
    tensor: usize,
    piece: usize,
    skip_bytes: u64,
}

impl Cursor {
    pub(crate) fn is_at_end(&self, segment: &Segment) -> bool {
        self.tensor >= segment.local.memories.len()
    }

    /// The next window. An empty segment has one empty window.
    pub(crate) fn advance(&mut self, segment: &Segment, bound: Bound) -> Window {
        let memories = &segment.local.memories;
        let (first, skip_bytes, room) = (self.tensor, self.skip_bytes, bound.len_bytes as u64);
        let pieces = segment.selection.pieces();
        let (tensors, pieces, len_bytes) = match segment.selection.bytes_each() {
            None => {
                let len_of = |tensor: usize| memories[tensor].len_bytes() as u64;
                let (tensors, len) =
                    take(&mut self.tensor, &mut self.skip_bytes, memories.len(), bound, len_of);
                (tensors, 0..1, len)
            }
            Some(_) if segment.len_bytes == 0 => {
                self.tensor = memories.len();
                (0..0, 0..0, 0)
            }
            Some(each)
                if (self.piece, skip_bytes) == (0, 0) && each <= room && pieces <= bound.spans =>
            {
                let fitting = ((room / each) as usize).min(bound.spans / pieces);
                self.tensor = memories.len().min(first + fitting);
                (first..self.tensor, 0..pieces, (self.tensor - first) as u64 * each)
            }
            Some(_) => {
                let pattern = segment.selection.pattern(Side::Local, 0..pieces);
                let len_of = |piece| pattern.piece_bytes(piece);
                let (taken, len) =
                    take(&mut self.piece, &mut self.skip_bytes, pieces, bound, len_of);
                if self.piece == pieces {
                    (self.tensor, self.piece) = (first + 1, 0);
                }
                (first..first + 1, taken, len)
            }
        };
        Window { tensors, pieces, skip_bytes, len_bytes: len_bytes as usize }
    }
}

/// Takes items from `next` on until the bound is reached, cutting only one that no chunk could hold.
fn take(
    next: &mut usize,
    skip: &mut u64,
    count: usize,
    bound: Bound,
    len_of: impl Fn(usize) -> u64,
) -> (Range<usize>, u64) {
    let (first, room, mut taken) = (*next, bound.len_bytes as u64, 0);
    while *next < count.min(first + bound.spans) {
        let len = len_of(*next) - *skip;
        if taken + len > room {
            if *next > first {
                break;
            }
            *skip += room;
            return (first..*next + 1, room);
        }
        taken += len;
        (*next, *skip) = (*next + 1, 0);
    }
    (first..*next, taken)
}
