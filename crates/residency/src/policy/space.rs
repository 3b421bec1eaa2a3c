//! [`Space`]: which block has each range of an arena or a file.
//!
//! Unlike a general range allocator it tells a range's neighbours, since making room means finding
//! victims that lie side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Id;

/// Ranges of whole pages are taken from the low end of a gap and others from the high end, so that
/// the former stay aligned for direct I/O.
const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// `None` for a gap. No two gaps touch.
    pub(crate) owner: Option<Id>,
}

#[derive(Debug, Default)]
pub(crate) struct Space {
    /// By their starts. Together they cover everything.
    extents: BTreeMap<u64, Extent>,
    /// Lengths and starts.
    gaps: BTreeSet<(u64, u64)>,
    free_bytes: u64,
}

impl Space {
    pub(crate) fn new(len_bytes: u64) -> Self {
        let mut space = Self::default();
        space.insert(0..len_bytes, None);
        space
    }

    fn insert(&mut self, Range { start, end }: Range<u64>, owner: Option<Id>) {
        if start < end {
            self.extents.insert(start, Extent { start, end, owner });
            if owner.is_none() {
                self.gaps.insert((end - start, start));
                self.free_bytes += end - start;
            }
        }
    }

    fn remove(&mut self, start: u64) -> Extent {
        let extent = self.extents.remove(&start).expect("an extent starts there");
        if extent.owner.is_none() {
            self.gaps.remove(&(extent.end - start, start));
            self.free_bytes -= extent.end - start;
        }
        extent
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub(crate) fn largest_gap_bytes(&self) -> u64 {
        self.gaps.last().map_or(0, |&(len_bytes, _)| len_bytes)
    }

    /// Takes from the smallest gap that is long enough, and returns the start.
    pub(crate) fn take(&mut self, len_bytes: u64, owner: Id) -> Option<u64> {
        let &(_, start) = self.gaps.range((len_bytes, 0)..).next()?;
        let gap = self.remove(start);
        let at = if len_bytes.is_multiple_of(PAGE_BYTES) { start } else { gap.end - len_bytes };
        self.insert(start..at, None);
        self.insert(at..at + len_bytes, Some(owner));
        self.insert(at + len_bytes..gap.end, None);
        Some(at)
    }

    /// Takes as many gaps as add up to the length, the largest first. That much must be free.
    pub(crate) fn take_scattered(&mut self, mut len_bytes: u64, owner: Id) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        while len_bytes > 0 {
            let part = self.largest_gap_bytes().min(len_bytes);
            let start = self.take(part, owner).expect("enough is free");
            ranges.push(start..start + part);
            len_bytes -= part;
        }
        ranges
    }

    pub(crate) fn give_back(&mut self, start: u64) {
        let Extent { mut start, mut end, .. } = self.remove(start);
        if let Some(gap) = self.before(start).filter(|it| it.owner.is_none()) {
            start = self.remove(gap.start).start;
        }
        if let Some(gap) = self.at(end).filter(|it| it.owner.is_none()) {
            end = self.remove(gap.start).end;
        }
        self.insert(start..end, None);
    }

    /// The extent that starts here.
    pub(crate) fn at(&self, start: u64) -> Option<Extent> {
        self.extents.get(&start).copied()
    }

    /// The extent that ends here.
    pub(crate) fn before(&self, end: u64) -> Option<Extent> {
        self.within(0..end).next_back()
    }

    /// The extents that start in a range.
    pub(crate) fn within(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = Extent> {
        self.extents.range(range).map(|(_, &extent)| extent)
    }
}
