//! Ranking: which block goes first, and which comes first.
//!
//! A block is filed under a rank that is never below its true one. Most uses only lower the true
//! one, so they touch no tree; the file is corrected when the block comes up as a victim.

use std::collections::BTreeSet;

use super::order::Due;
use super::{Id, Place, Policy};

/// The greater, the better a victim: announced uses, then guessed ones, then the coldest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

const GUESSED: u64 = 1 << 62;
const UNKNOWN: u64 = 1 << 63;
/// This bounds how long a block that was popular once can outlast others.
const MAX_DOUBLINGS: u64 = 5;

impl Rank {
    pub(super) fn is_announced(self) -> bool {
        self.0 < GUESSED
    }

    /// The number of its next use.
    pub(super) fn due(self) -> Option<u64> {
        (self.0 < UNKNOWN).then_some(self.0 % GUESSED)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shelf {
    /// Present, and counted as in use.
    Held,
    /// Freed by the watermark, with its bytes still there.
    Freed,
    /// Absent, with a next use.
    Wanted,
}

pub(super) type Shelves = [BTreeSet<(Rank, Id)>; 3];

impl Policy {
    pub(super) fn rank(&self, id: Id) -> Rank {
        Rank(match self.order.due(id) {
            Due::Announced(position) => position,
            Due::Guessed(position) => GUESSED + position,
            Due::Unknown => u64::MAX - self[id].warm_until,
        })
    }

    /// Counts a use. Of blocks that follow no order, such as experts, the popular stay longer.
    pub(super) fn touch(&mut self, id: Id, is_in_order: bool) {
        self.clock += 1;
        let (clock, step) = (self.clock, self.warmth_step);
        let entry = &mut self[id];
        entry.uses = if is_in_order { 1 } else { (entry.uses + 1).min(1 << MAX_DOUBLINGS) };
        (entry.used_at, entry.warm_until) = (clock, clock + u64::from(entry.uses.ilog2()) * step);
    }

    /// What each doubling of a block's uses is worth, in uses of other blocks. Call after an add.
    pub(super) fn set_warmth_step(&mut self) {
        let count = (self.entries.len() - self.unused_ids.len()) as u64;
        let fitting = (self.config.budget_bytes / (self.total_bytes / count)).min(count);
        self.warmth_step = if self.config.lookahead { fitting } else { 0 };
    }

    /// What evicting a block costs: the bytes to load again, over the time until then.
    pub(super) fn cost(&self, id: Id) -> f64 {
        const BEYOND_SIGHT: f64 = 1e12;
        let entry = &self[id];
        let distance = match self.rank(id).due() {
            Some(due) => (due.saturating_sub(self.order.now()) + 1) as f64,
            None => {
                let warmest = self.clock + MAX_DOUBLINGS * self.warmth_step;
                (warmest.saturating_sub(entry.warm_until) + 1) as f64 * BEYOND_SIGHT
            }
        };
        let discount = if self.config.keeps_victims && entry.was_missed { 0.25 } else { 1.0 };
        let weight = if self.config.lookahead { entry.len_bytes as f64 } else { 1.0 };
        discount * weight / distance
    }

    pub(super) fn shelve(&mut self, id: Id, shelf: Option<Shelf>) {
        let (rank, len_bytes) = (self.rank(id), self[id].len_bytes);
        if let Some(old) = std::mem::replace(&mut self[id].shelf, shelf) {
            let filed = self[id].filed;
            self.shelves[old as usize].remove(&(filed, id));
            self.shelved_bytes[old as usize] -= len_bytes;
        }
        if let Some(new) = shelf {
            self[id].filed = rank;
            self.shelves[new as usize].insert((rank, id));
            self.shelved_bytes[new as usize] += len_bytes;
        }
    }

    /// Call when a block's rank, place or pins have changed.
    pub(super) fn refile(&mut self, id: Id) {
        let (rank, entry) = (self.rank(id), &self[id]);
        let shelf = match (entry.place, entry.shelf) {
            (Place::Absent, _) => {
                let is_wanted = rank.due().is_some() && entry.is_alive && !entry.has_failed;
                is_wanted.then_some(Shelf::Wanted)
            }
            (Place::Present, None) if entry.pins == 0 => Some(Shelf::Held),
            (Place::Present, shelf) => shelf,
            _ => None,
        };
        let is_misfiled = match shelf {
            Some(Shelf::Wanted) => rank != entry.filed,
            _ => shelf.is_some() && rank > entry.filed,
        };
        if shelf != entry.shelf || is_misfiled {
            self.shelve(id, shelf);
        }
        if rank.due().is_none() {
            self.end_prefetch(id);
        }
    }

    pub(super) fn refile_changed(&mut self) {
        while let Some(id) = self.order.changed.pop() {
            self.refile(id);
        }
    }

    /// The best victim on a shelf, or the best after one that this has just returned.
    pub(super) fn victim(&mut self, shelf: Shelf, after: Option<Id>) -> Option<Id> {
        let bound = after.map(|id| (self[id].filed, id));
        loop {
            let all = &self.shelves[shelf as usize];
            let &(filed, id) =
                bound.map_or_else(|| all.last(), |it| all.range(..it).next_back())?;
            if self[id].pins > 0 {
                self.shelve(id, None);
            } else if filed != self.rank(id) {
                self.shelve(id, Some(shelf));
            } else {
                return Some(id);
            }
        }
    }

    /// The best rank of any victim.
    pub(super) fn best_rank(&mut self) -> Option<Rank> {
        let victims = [Shelf::Held, Shelf::Freed].map(|shelf| self.victim(shelf, None));
        victims.into_iter().flatten().map(|id| self.rank(id)).max()
    }
}
