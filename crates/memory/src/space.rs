//! [`Space`]: the one sub-allocator, for slabs, arenas and spill files.
//!
//! Each step takes logarithmic time however fragmented it is. Unlike a general range allocator it
//! tells a range's owner and neighbours, since a cache makes room from victims that lie side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges of whole pages are taken from the low end of a gap and others from the high end, so that
/// the former stay aligned for direct I/O.
const PAGE_BYTES: u64 = 4096;

/// A range that is taken, or a gap.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Its first byte.
    pub start: u64,
    /// The byte after its last.
    pub end: u64,
    /// `None` for a gap. No two gaps touch.
    pub owner: Option<u32>,
}

/// Which numbered owner has each range of some bytes.
#[derive(Debug, Default)]
pub struct Space {
    /// By their starts. Together they cover everything.
    extents: BTreeMap<u64, Extent>,
    /// Lengths and starts.
    gaps: BTreeSet<(u64, u64)>,
    free_bytes: u64,
}

impl Space {
    /// One gap.
    pub fn new(len_bytes: u64) -> Self {
        let mut space = Self::default();
        space.insert(0..len_bytes, None);
        space
    }

    fn insert(&mut self, Range { start, end }: Range<u64>, owner: Option<u32>) {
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

    /// Of all gaps.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// The most that can be taken in one range.
    pub fn largest_gap_bytes(&self) -> u64 {
        self.gaps.last().map_or(0, |&(len_bytes, _)| len_bytes)
    }

    /// Takes from the smallest gap that is long enough, and returns the start.
    pub fn take(&mut self, len_bytes: u64, owner: u32) -> Option<u64> {
        let &(_, start) = self.gaps.range((len_bytes, 0)..).next()?;
        let gap = self.remove(start);
        let at = if len_bytes.is_multiple_of(PAGE_BYTES) { start } else { gap.end - len_bytes };
        self.insert(start..at, None);
        self.insert(at..at + len_bytes, Some(owner));
        self.insert(at + len_bytes..gap.end, None);
        Some(at)
    }

    /// Takes as many gaps as add up to the length, the largest first. That much must be free.
    pub fn take_scattered(&mut self, mut len_bytes: u64, owner: u32) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        while len_bytes > 0 {
            let part = self.largest_gap_bytes().min(len_bytes);
            let start = self.take(part, owner).expect("enough is free");
            ranges.push(start..start + part);
            len_bytes -= part;
        }
        ranges
    }

    /// Frees the range that was taken at this start.
    pub fn give_back(&mut self, start: u64) {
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
    pub fn at(&self, start: u64) -> Option<Extent> {
        self.extents.get(&start).copied()
    }

    /// The extent that ends here.
    pub fn before(&self, end: u64) -> Option<Extent> {
        self.within(0..end).next_back()
    }

    /// The extents that start in a range.
    pub fn within(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = Extent> {
        self.extents.range(range).map(|(_, &extent)| extent)
    }
}
