//! Reserving: a task gets slots and pins for all of its blocks, or for none.

use std::cmp::Reverse;

use super::rank::{Rank, Shelf};
use super::room::Victims;
use super::{Id, Place, Policy};

/// What a task does with a block. The greater includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// It only reads.
    Read,
    /// It may read and write.
    Write,
    /// It writes every byte and reads none.
    Overwrite,
}

/// How a task stands to the order of tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// It is the first that is announced, with its blocks in the same order.
    Announced,
    /// It is not announced.
    Unannounced,
    /// Nor could it have been foreseen.
    Unordered,
}

/// One task's attempts to reserve.
#[derive(Debug)]
pub struct Request<'a> {
    needs: &'a [(Id, Access)],
    turn: Turn,
    is_waiting: bool,
    has_stalled: bool,
}

impl<'a> Request<'a> {
    /// A block that is named twice gets one slot and two pins.
    pub fn new(needs: &'a [(Id, Access)], turn: Turn) -> Self {
        Self { needs, turn, is_waiting: false, has_stalled: false }
    }
}

/// How an attempt to reserve ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Every block is pinned, and present or loading.
    Granted,
    /// Ask again when a load or store has ended.
    Wait,
    /// It needs this much, and others hold too much pinned. Ask again when they let go.
    Pinned(u64),
    /// It needs this much, which is more than the budget.
    TooLarge(u64),
}

impl Policy {
    /// Tries to reserve. Unless that is granted, ask again or [`withdraw`](Self::withdraw).
    pub fn reserve(&mut self, request: &mut Request<'_>) -> Answer {
        self.waiting -= usize::from(std::mem::take(&mut request.is_waiting));
        let needs = request.needs;
        let mut absent = Vec::new();
        if !needs.iter().all(|&(id, _)| self.is_present(id)) {
            let answer = self.find_slots(request, &mut absent);
            if answer != Answer::Granted {
                request.is_waiting = true;
                self.waiting += 1;
                return answer;
            }
            absent.sort_unstable();
        } else {
            needs.iter().for_each(|&(id, _)| self.pin(id));
        }
        let mut len_bytes = 0;
        let before = self.clock;
        for &(id, access) in needs {
            let is_new = absent.binary_search(&id).is_ok();
            if self[id].used_at <= before {
                let is_miss = std::mem::take(&mut self[id].is_awaited) || is_new;
                self.end_prefetch(id);
                if is_new {
                    self.load(id, access != Access::Overwrite);
                }
                if access != Access::Overwrite {
                    *(if is_miss { &mut self.counts.misses } else { &mut self.counts.hits }) += 1;
                }
                self[id].was_missed = is_miss;
                len_bytes += self[id].len_bytes;
            }
            self.touch(id, request.turn != Turn::Unordered);
            self[id].writers += u32::from(access != Access::Read);
        }
        if request.turn == Turn::Announced {
            needs.iter().for_each(|_| self.order.advance());
            self.refile_changed();
            self.earn(needs.len() as u64);
        }
        if !request.has_stalled {
            self.watermark.note_task(len_bytes);
        }
        self.look_ahead();
        self.note_peak();
        Answer::Granted
    }

    /// Gives up a request that was not granted.
    pub fn withdraw(&mut self, request: &mut Request<'_>) {
        self.waiting -= usize::from(std::mem::take(&mut request.is_waiting));
    }

    /// The largest first, which packs best.
    fn distinct(&self, ids: impl Iterator<Item = Id>) -> Vec<Id> {
        let mut ids: Vec<_> = ids.collect();
        ids.sort_unstable_by_key(|&id| (Reverse(self[id].len_bytes), id));
        ids.dedup();
        ids
    }

    /// Pins every block and places the absent ones, or leaves none pinned.
    fn find_slots(&mut self, request: &mut Request<'_>, absent: &mut Vec<Id>) -> Answer {
        let ids = self.distinct(request.needs.iter().map(|&(id, _)| id));
        let need_bytes = ids.iter().map(|&id| self[id].len_bytes).sum();
        if need_bytes > self.config.budget_bytes {
            return Answer::TooLarge(need_bytes);
        }
        let own: Vec<_> = ids.iter().copied().filter(|&id| self[id].pins == 0).collect();
        let own_bytes = own.iter().map(|&id| self[id].len_bytes).sum::<u64>();
        if self.pinned_bytes + own_bytes > self.config.budget_bytes {
            return Answer::Pinned(need_bytes);
        }
        let mut is_placed = self.place_all(request, &ids, absent, |policy, id| {
            policy.place(id, Victims::Clean(Rank::default()))
        });
        if !is_placed && self.in_flight == 0 {
            // A true stall. A running task that ends frees nothing either: its blocks stay.
            if !std::mem::replace(&mut request.has_stalled, true) {
                self.counts.stalls += 1;
                self.watermark.note_stall();
            }
            let place = |policy: &mut Self, id| policy.place(id, Victims::Any);
            is_placed = self.place_all(request, &ids, absent, place);
        }
        if !is_placed && self.in_flight == 0 && self.clear_the_way(&own, own_bytes) {
            is_placed = self.place_all(request, &ids, absent, |policy, id| {
                if !policy.place_in_gap(id) {
                    policy.place_apart(id);
                }
                true
            });
        }
        if is_placed { Answer::Granted } else { Answer::Wait }
    }

    fn place_all(
        &mut self,
        request: &Request<'_>,
        ids: &[Id],
        absent: &mut Vec<Id>,
        mut place: impl FnMut(&mut Self, Id) -> bool,
    ) -> bool {
        request.needs.iter().for_each(|&(id, _)| self.pin(id));
        let mut is_placed = true;
        for &id in ids {
            // After a failure the rest go on, so that all of their write-backs start together.
            if self[id].place == Place::Absent {
                let has_slot = place(self, id);
                absent.extend(has_slot.then_some(id));
                is_placed &= has_slot;
            }
        }
        if !is_placed {
            absent.drain(..).for_each(|id| self.vacate(id));
            self.trim();
            request.needs.iter().for_each(|&(id, _)| self.unpin(id));
        }
        is_placed
    }

    /// The last resort, when the task's own blocks or others' pins cut the arena into pieces that
    /// are too short. Returns whether enough is free now, in one range if the pins allow that.
    fn clear_the_way(&mut self, own: &[Id], own_bytes: u64) -> bool {
        let mut ranges = self.unpinned_ranges().into_iter();
        if let Some(range) = ranges.find(|range| range.end - range.start >= own_bytes) {
            let in_the_way = self.owners(range.start..range.start + own_bytes);
            return self.clear(&[own, &in_the_way].concat());
        }
        own.iter().for_each(|&id| self.pin(id));
        let absent = own.iter().filter(|&&id| self[id].place == Place::Absent);
        let absent_bytes = absent.map(|&id| self[id].len_bytes).sum::<u64>();
        let (mut victims, mut free_bytes) = (Vec::new(), self.space.free_bytes());
        for shelf in [Shelf::Freed, Shelf::Held] {
            let mut last = None;
            while free_bytes < absent_bytes
                && let Some(id) = self.victim(shelf, last)
            {
                free_bytes += self[id].len_bytes;
                victims.push(id);
                last = Some(id);
            }
        }
        own.iter().for_each(|&id| self.unpin(id));
        self.clear(&victims)
    }
}
