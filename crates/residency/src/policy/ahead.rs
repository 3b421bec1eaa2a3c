//! Work ahead of need: freeing and writing back above the watermark, and prefetching.

use super::order::MAX_ANNOUNCED;
use super::rank::{Rank, Shelf};
use super::room::Victims;
use super::{Access, Id, Place, Policy, Turn};

/// Always wanted, so that a program behaves alike whether or not its data fits.
const MIN_TASKS: usize = 16;
const MAX_TASKS: usize = 16_384;
/// Loads and stores that are started early stop at this many in flight.
const MAX_IN_FLIGHT: usize = 64;
/// Next uses that differ by this share of the time until them are as good as equal.
const NEAR_TIE_SHARE: u64 = 16;
const MAX_PASSED_OVER: usize = 16;

/// Spreads loads over a repeating order.
///
/// Evicting by next use alone leaves the absent blocks side by side in the order, so that the link
/// idles for most of a pass and tasks wait in the rest. So each use earns its share of the bytes
/// that are wanted, and a load starts as soon as it is paid for. Its victim is the block just used,
/// which spreads the absent blocks for every later pass.
#[derive(Debug, Default)]
pub(super) struct Pace {
    earned_bytes: u64,
    /// A block that found no room, and the use at which it is tried again.
    retry: Option<(Id, u64)>,
}

impl Pace {
    pub(super) fn spend(&mut self, len_bytes: u64) {
        self.earned_bytes = self.earned_bytes.saturating_sub(len_bytes);
    }
}

impl Policy {
    /// Tells of a task, after all that were announced before, if that is of any use.
    pub fn announce(&mut self, needs: &[(Id, Access)]) -> Turn {
        let is_idle = self.total_bytes <= self.watermark.level_bytes() && !self.has_absent();
        if is_idle
            || !self.config.lookahead
            || self.order.announced() + needs.len() as u64 > MAX_ANNOUNCED
        {
            return Turn::Unannounced;
        }
        needs.iter().for_each(|&(id, _)| self.order.announce(id));
        self.refile_changed();
        Turn::Announced
    }

    fn has_absent(&self) -> bool {
        self.total_bytes + self.space.free_bytes() > self.config.budget_bytes
    }

    /// Gives up every task that is announced.
    pub fn abandon(&mut self) {
        (0..self.order.announced()).for_each(|_| self.order.advance());
        self.refile_changed();
    }

    /// Whether hearing of more tasks than so many could change what is loaded or evicted next.
    pub fn wants_tasks(&mut self, announced: usize) -> bool {
        if !(MIN_TASKS..MAX_TASKS).contains(&announced)
            || self.order.announced() >= MAX_ANNOUNCED / 2
        {
            return announced < MIN_TASKS;
        }
        let free_bytes = self.space.free_bytes();

        let lacks_loads = self.shelved_bytes[Shelf::Wanted as usize] <= free_bytes;
        if self.has_absent() && lacks_loads {
            return true;
        }
        // If all fits, a victim is only ever written back, so the choice of a clean one is no matter.
        let victim_matters = self.total_bytes > self.config.budget_bytes
            || self.total_bytes > self.watermark.level_bytes()
                && self.victim(Shelf::Held, None).is_some_and(|id| self[id].is_dirty());
        victim_matters && self.best_rank().is_some_and(|it| !it.is_announced())
    }

    pub(super) fn has_room_in_flight(&self) -> bool {
        self.in_flight < MAX_IN_FLIGHT
    }

    fn depth_bytes(&self) -> u64 {
        let budget_bytes = self.config.budget_bytes;
        self.config.depth_bytes.min(budget_bytes - self.watermark.level_bytes())
    }

    /// Tiers 1 and 2: frees victims while use is above the watermark, and writes the dirty ones back
    /// first. What is already on its way out, or waits in the room above the mark, is not excess.
    pub(super) fn trim(&mut self) {
        loop {
            let early_bytes = self.early_bytes.min(self.depth_bytes());
            if self.used_bytes() <= self.watermark.level_bytes() + self.leaving_bytes + early_bytes
            {
                return;
            }
            match self.next_to_free() {
                Some(id) if !self[id].is_dirty() => self.shelve(id, Some(Shelf::Freed)),
                Some(id) if self.has_room_in_flight() && !self.stores_fail => self.store(id, true),
                _ => return,
            }
        }
    }

    /// The best victim, or a clean one in place of a dirty one that is needed hardly later.
    fn next_to_free(&mut self) -> Option<Id> {
        let best = self.victim(Shelf::Held, None)?;
        let Some(due) = self.rank(best).due() else { return Some(best) };
        let least = due - due.saturating_sub(self.order.now()) / NEAR_TIE_SHARE;
        let mut id = best;
        for _ in 0..MAX_PASSED_OVER {
            if !self[id].is_dirty() {
                return Some(id);
            }
            match self.victim(Shelf::Held, Some(id)) {
                Some(next) if self.rank(next).due() >= Some(least) => id = next,
                _ => break,
            }
        }
        Some(best)
    }

    /// Starts whatever can be done ahead of need.
    pub(crate) fn look_ahead(&mut self) {
        if self.is_stopped {
            return;
        }
        self.trim();
        while self.waiting == 0 && self.has_room_in_flight() && self.prefetch_next() {
            self.trim();
            self.note_peak();
        }
    }

    /// Starts loading blocks that are about to be used out of order, while there is room at hand.
    pub fn prefetch(&mut self, ids: &[Id]) {
        if !self.config.lookahead || self.waiting > 0 || self.is_stopped {
            return;
        }
        let mut spared: Vec<_> = ids.iter().copied().filter(|&id| self.is_present(id)).collect();
        spared.iter().for_each(|&id| self.pin(id));
        for &id in ids {
            // It must not be the first victim while it waits.
            self[id].warm_until = self[id].warm_until.max(self.clock + 1);
            if self[id].place == Place::Absent && !self[id].has_failed {
                if !self.has_room_in_flight() || !self.place(id, Victims::Clean(Rank::default())) {
                    break;
                }
                self[id].is_awaited = true;
                self.counts.prefetches += 1;
                self.load(id, true);
            }
        }
        spared.drain(..).for_each(|id| self.unpin(id));
        self.trim();
        self.note_peak();
    }

    fn start_early(&mut self, id: Id) {
        (self[id].is_early, self[id].is_awaited) = (true, true);
        self.early_bytes += self[id].len_bytes;
        self.counts.prefetches += 1;
        self.load(id, true);
    }

    fn prefetch_next(&mut self) -> bool {
        let Some(&(rank, id)) = self.shelves[Shelf::Wanted as usize].first() else { return false };
        let (now, len_bytes) = (self.order.now(), self[id].len_bytes);
        let is_put_off = self.pace.retry.is_some_and(|(its, at)| its == id && now < at);
        if is_put_off || !(rank.is_announced() || self.order.is_sure()) {
            return false;
        }
        let is_roomy = self.used_bytes() + len_bytes <= self.watermark.level_bytes();
        let is_time = self.early_bytes < self.depth_bytes() || self.pace.earned_bytes >= len_bytes;
        if !(is_roomy && self.place_in_gap(id)) {
            if !is_time || self.watermark.percent() == 100 {
                return false;
            }
            if !self.place(id, Victims::Clean(rank)) {
                // Write-backs are about to make room. Otherwise the search is too dear to repeat.
                if self.leaving_bytes == 0 {
                    let left = rank.due().unwrap_or(now).saturating_sub(now);
                    self.pace.retry = Some((id, now + 1 + left / 8));
                }
                return false;
            }
        }
        self.start_early(id);
        true
    }

    /// Credits so many uses with their share of what is wanted.
    pub(super) fn earn(&mut self, uses: u64) {
        let wanted = &self.shelves[Shelf::Wanted as usize];
        let (Some(&(_, first)), Some(&(last, _))) = (wanted.first(), wanted.last()) else { return };
        let furthest = self.best_rank().and_then(Rank::due).max(last.due()).unwrap_or(0);
        let horizon = furthest.saturating_sub(self.order.now()).max(uses).max(1);
        let share_bytes = self.shelved_bytes[Shelf::Wanted as usize] / horizon * uses;
        let most_bytes = self[first].len_bytes.max(self.depth_bytes()) * 2;
        self.pace.earned_bytes = (self.pace.earned_bytes + share_bytes).min(most_bytes);
    }
}
