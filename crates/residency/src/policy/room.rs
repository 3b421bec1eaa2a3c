//! Making room: finding victims that lie side by side.
//!
//! Blocks differ in size, so the best victim may free too little, or far too much. A *window* is
//! grown around each of the best few until it is long enough, and the cheapest is evicted.

use std::ops::Range;

use tensorweir_memory::space::Extent;

use super::rank::{Rank, Shelf};
use super::{APART, Id, Place, Policy};

/// How many of the best victims on each shelf are tried.
const SEEDS: usize = 64;

/// Which blocks a window may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Victims {
    /// Clean ones of this rank or a better one.
    Clean(Rank),
    Any,
}

impl Policy {
    fn occupy(&mut self, id: Id, offset: u64) {
        (self[id].offset, self[id].place) = (offset, Place::Loading);
        self.shelve(id, None);
    }

    pub(super) fn place_in_gap(&mut self, id: Id) -> bool {
        self.space.take(self[id].len_bytes, id).map(|offset| self.occupy(id, offset)).is_some()
    }

    /// Gives an absent block a slot. If the victims are dirty, it starts storing them instead.
    pub(super) fn place(&mut self, id: Id, victims: Victims) -> bool {
        self.place_in_gap(id)
            || self.window(self[id].len_bytes, victims).is_some_and(|window| {
                let owners = self.owners(window);
                self.clear(&owners) && self.place_in_gap(id)
            })
    }

    /// Gives a block a slot outside the arena. As much must be free inside it.
    pub(super) fn place_apart(&mut self, id: Id) {
        let ranges = self.space.take_scattered(self[id].len_bytes, id);
        self.apart.insert(id, ranges);
        self.occupy(id, APART);
    }

    pub(super) fn owners(&self, window: Range<u64>) -> Vec<Id> {
        self.space.within(window).filter_map(|extent| extent.owner).collect()
    }

    /// Evicts all of these blocks, or starts storing those that are dirty and returns false.
    pub(super) fn clear(&mut self, ids: &[Id]) -> bool {
        let is_clean = ids.iter().all(|&id| !self[id].is_dirty());
        for &id in ids {
            match self[id].place {
                Place::Present if is_clean => self.evict(id),
                Place::Present if self[id].is_dirty() => self.store(id, true),
                _ => {}
            }
        }
        is_clean
    }

    /// What adding an extent to a window costs, if it may be added.
    fn price(&self, extent: Extent, victims: Victims) -> Option<f64> {
        let Some(id) = extent.owner else { return Some(0.0) };
        let is_allowed = match victims {
            Victims::Clean(least) => !self[id].is_dirty() && self.rank(id) >= least,
            Victims::Any => true,
        };
        (is_allowed && self[id].is_evictable()).then(|| self.cost(id))
    }

    fn window(&mut self, len_bytes: u64, victims: Victims) -> Option<Range<u64>> {
        let mut best: Option<(f64, Range<u64>)> = None;
        for shelf in [Shelf::Freed, Shelf::Held] {
            let mut last = None;
            for _ in 0..SEEDS {
                let Some(seed) = self.victim(shelf, last) else { break };
                // A worse victim is no stand-in for one that only has to be written back.
                if victims != Victims::Any && self[seed].is_dirty() {
                    break;
                }
                let limit = best.as_ref().map_or(f64::INFINITY, |(cost, _)| *cost);
                best = self.grow(seed, len_bytes, victims, limit).or(best);
                // Those after one of the very size are worse.
                if self[seed].len_bytes == len_bytes
                    && (!self.config.keeps_victims || self[seed].was_missed)
                {
                    break;
                }
                last = Some(seed);
            }
        }
        best.map(|(_, window)| window)
    }

    /// Grows a window towards its cheaper side, unless it comes to cost `limit`.
    fn grow(
        &self,
        seed: Id,
        len_bytes: u64,
        victims: Victims,
        limit: f64,
    ) -> Option<(f64, Range<u64>)> {
        if self.cost(seed) >= limit {
            return None;
        }
        let start = self.apart.get(&seed).map_or(self[seed].offset, |ranges| ranges[0].start);
        let first = self.space.at(start)?;
        let (mut cost, mut window) = (self.price(first, victims)?, first.start..first.end);
        while window.end - window.start < len_bytes && cost < limit {
            let sides = [self.space.before(window.start), self.space.at(window.end)];
            let priced = |extent: Extent| Some((self.price(extent, victims)?, extent));
            let sides = sides.into_iter().flatten().filter_map(priced);
            let (price, side) = sides.min_by(|a, b| a.0.total_cmp(&b.0))?;
            cost += price;
            window = window.start.min(side.start)..window.end.max(side.end);
        }
        (cost < limit).then_some((cost, window))
    }
}
