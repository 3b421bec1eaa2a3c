//! The policy: what is where, and what moves next. It does no I/O and keeps no time.
//!
//! Calls leave [`Action`]s for an executor, which reports the end of each load and store. A block
//! has at most one of those in flight. It is evicted only while it is clean, unpinned and not in
//! flight, so no failure can lose its bytes.
//!
//! ```text
//! Absent -> Loading -> Present <-> Storing
//!    ^--------+-----------+
//! ```

mod ahead;
mod order;
mod rank;
mod reserve;
mod room;
mod watermark;

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut, Range};

use order::Order;
use rank::{Rank, Shelf, Shelves};
pub use reserve::{Access, Answer, Request, Turn};
use tensorweir_memory::settings::Watermarks;
use tensorweir_memory::space::Space;
use watermark::Watermark;

/// A block's number. Numbers are dense, and are used again.
pub type Id = u32;

/// What a policy is made with.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The length of the arena.
    pub budget_bytes: u64,
    /// The bounds of the watermark.
    pub watermarks: Watermarks,
    /// Whether to rank by next use and to prefetch, or only to rank by recency.
    pub lookahead: bool,
    /// How much may be prefetched before it is due, within the room above the watermark. It hides
    /// uneven loads, and takes as much from the blocks that could stay.
    pub depth_bytes: u64,
    /// Whether to prefer the victims of last time, which the tier below is likely to have at hand.
    pub keeps_victims: bool,
}

/// What the executor must do, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The block has lost its slot.
    Evict(Id, Slot),
    /// Bring the block into its slot and call [`Policy::loaded`]. If false, its bytes are not needed.
    Load(Id, bool),
    /// Save the block and call [`Policy::stored`].
    Store(Id),
    /// The block is gone, and its number is free.
    Forget(Id),
}

/// Where a block's bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slot {
    /// At this offset in the arena.
    At(u64),
    /// Outside it, since pins left no range long enough. These ranges lie unused to make up for it.
    Apart(Vec<Range<u64>>),
}

/// What the policy has counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Uses that needed no load.
    pub hits: u64,
    /// Uses that needed one, even if it was started early.
    pub misses: u64,
    /// Loads that were started early.
    pub prefetches: u64,
    /// Tasks that found no room with nothing in flight.
    pub stalls: u64,
    /// The most that was in use.
    pub peak_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Absent,
    Loading,
    Present,
    Storing,
    /// Its load failed, and it keeps its slot until the tasks that wait for it have let go.
    Broken,
}

const APART: u64 = u64::MAX;

/// What is known of one block.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    len_bytes: u64,
    offset: u64,
    used_at: u64,
    warm_until: u64,
    uses: u8,
    filed: Rank,
    /// Rises with each write. It is dirty unless this version is the one that was saved.
    version: u32,
    saved: u32,
    storing: u32,
    pins: u32,
    writers: u32,
    place: Place,
    shelf: Option<Shelf>,
    is_alive: bool,
    /// It is being stored to be freed.
    is_leaving: bool,
    /// It was prefetched, and has not been used since.
    is_awaited: bool,
    /// The same, and its use is still expected.
    is_early: bool,
    was_missed: bool,
    /// Its last load failed, so only a task may try again.
    has_failed: bool,
}

impl Entry {
    fn is_dirty(&self) -> bool {
        self.version != self.saved || self.writers > 0
    }

    fn is_evictable(&self) -> bool {
        self.place == Place::Present && self.pins == 0
    }
}

/// The state of one cache.
#[derive(Debug)]
pub struct Policy {
    config: Config,
    entries: Vec<Entry>,
    unused_ids: Vec<Id>,
    space: Space,
    apart: HashMap<Id, Vec<Range<u64>>>,
    order: Order,
    shelves: Shelves,
    shelved_bytes: [u64; 3],
    watermark: Watermark,
    pace: ahead::Pace,
    /// Counts uses, for recency.
    clock: u64,
    warmth_step: u64,
    total_bytes: u64,
    pinned_bytes: u64,
    leaving_bytes: u64,
    early_bytes: u64,
    in_flight: usize,
    /// Requests that were told to wait. Nothing is prefetched into the room that they wait for.
    waiting: usize,
    /// Since a store failed, only a task that needs the room starts another.
    stores_fail: bool,
    is_stopped: bool,
    counts: Counts,
    actions: VecDeque<Action>,
}

impl Index<Id> for Policy {
    type Output = Entry;

    fn index(&self, id: Id) -> &Entry {
        &self.entries[id as usize]
    }
}

impl IndexMut<Id> for Policy {
    fn index_mut(&mut self, id: Id) -> &mut Entry {
        &mut self.entries[id as usize]
    }
}

impl Policy {
    /// With no blocks.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            entries: Vec::new(),
            unused_ids: Vec::new(),
            space: Space::new(config.budget_bytes),
            apart: HashMap::new(),
            order: Order::default(),
            shelves: Shelves::default(),
            shelved_bytes: [0; 3],
            watermark: Watermark::new(config.watermarks, config.budget_bytes),
            pace: ahead::Pace::default(),
            clock: 0,
            warmth_step: 0,
            total_bytes: 0,
            pinned_bytes: 0,
            leaving_bytes: 0,
            early_bytes: 0,
            in_flight: 0,
            waiting: 0,
            stores_fail: false,
            is_stopped: false,
            counts: Counts::default(),
            actions: VecDeque::new(),
        }
    }

    /// A new block, absent and clean, whose slot has this length. That must not be 0.
    pub fn add(&mut self, len_bytes: u64) -> Id {
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            (self.entries.len() - 1) as Id
        });
        self[id] = Entry { len_bytes, is_alive: true, ..Entry::default() };
        self.order.reset(id);
        self.total_bytes += len_bytes;
        self.set_warmth_step();
        id
    }

    /// Drops a block that is not announced, once it is unpinned and not in flight.
    pub fn remove(&mut self, id: Id) {
        self[id].is_alive = false;
        self.settle(id);
        self.look_ahead();
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Ends a load.
    pub fn loaded(&mut self, id: Id, has_succeeded: bool) {
        self.in_flight -= 1;
        self[id].place = if has_succeeded { Place::Present } else { Place::Broken };
        self[id].has_failed = !has_succeeded;
        self.settle(id);
        self.look_ahead();
    }

    /// Ends a store. A block that was written meanwhile stays dirty, and any keeps its rank.
    pub fn stored(&mut self, id: Id, has_succeeded: bool) {
        self.in_flight -= 1;
        self.stores_fail = !has_succeeded;
        let was_leaving = self.end_leaving(id);
        let entry = &mut self[id];
        entry.place = Place::Present;
        if has_succeeded {
            entry.saved = entry.storing;
        }
        if was_leaving && !entry.is_dirty() {
            self.shelve(id, Some(Shelf::Freed));
        }
        self.settle(id);
        self.look_ahead();
    }

    /// Pins a block that [`is_present`](Self::is_present), without counting that as a use.
    pub fn pin(&mut self, id: Id) {
        self[id].pins += 1;
        if self[id].pins == 1 {
            self.pinned_bytes += self[id].len_bytes;
            self.end_leaving(id);
            if self[id].shelf == Some(Shelf::Freed) {
                self.shelve(id, None);
            }
        }
    }

    /// Gives back one pin of a block.
    pub fn release(&mut self, id: Id, access: Access) {
        if access != Access::Read {
            let entry = &mut self[id];
            entry.writers -= 1;
            entry.version = entry.version.wrapping_add(1);
            // However often it is written, it must not come round to looking clean.
            if entry.version == entry.saved || entry.version == entry.storing {
                (entry.version, entry.saved, entry.storing) = (1, 0, 0);
            }
        }
        self.unpin(id);
        self.look_ahead();
    }

    /// Gives back a pin whose task never ran.
    pub fn cancel(&mut self, id: Id, access: Access) {
        self[id].writers -= u32::from(access != Access::Read);
        self.unpin(id);
    }

    /// Stores dirty blocks that nobody is writing, as far as there is room in flight. Returns
    /// whether any is left to wait for.
    pub fn flush(&mut self, from: &mut Id) -> bool {
        while self.has_room_in_flight() && (*from as usize) < self.entries.len() {
            let entry = &self[*from];
            if entry.is_dirty() && entry.writers == 0 && entry.is_alive {
                match entry.place {
                    Place::Present => self.store(*from, false),
                    Place::Storing => break,
                    _ => {}
                }
            }
            *from += 1;
        }
        self.in_flight > 0
    }

    /// Has nothing more started early, for good.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Starts fetching all that is known of a block. Among a million, each line is a cache miss.
    #[inline]
    pub(crate) fn fetch_ahead(&self, id: Id) {
        let entry = &self[id];
        std::hint::black_box((entry.len_bytes, entry.place, entry.pins, self.order.due(id)));
    }

    /// Whether the block's slot holds its bytes.
    pub fn is_present(&self, id: Id) -> bool {
        matches!(self[id].place, Place::Present | Place::Storing)
    }

    /// Whether a load of the block is in flight.
    pub fn is_loading(&self, id: Id) -> bool {
        self[id].place == Place::Loading
    }

    /// Changes whenever a task has written the block.
    pub fn version(&self, id: Id) -> u32 {
        self[id].version
    }

    /// The slot of a block that has one.
    pub fn slot(&self, id: Id) -> Slot {
        match self[id].offset {
            APART => Slot::Apart(self.apart[&id].clone()),
            offset => Slot::At(offset),
        }
    }

    /// The ranges of the arena between pinned blocks.
    pub(crate) fn unpinned_ranges(&self) -> Vec<Range<u64>> {
        let (mut ranges, mut start, end) = (Vec::new(), 0, self.config.budget_bytes);
        for extent in self.space.within(0..end) {
            if extent.owner.is_some_and(|id| self[id].pins > 0) {
                ranges.push(start..extent.start);
                start = extent.end;
            }
        }
        ranges.push(start..end);
        ranges.retain(|range| !range.is_empty());
        ranges
    }

    /// How many loads and stores have not ended.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The bytes in slots, less those that the watermark has freed.
    pub fn used_bytes(&self) -> u64 {
        self.config.budget_bytes
            - self.space.free_bytes()
            - self.shelved_bytes[Shelf::Freed as usize]
    }

    /// The bytes that tasks hold.
    pub fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes
    }

    /// The bytes of all blocks, wherever they are.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// The watermark, in percent.
    pub fn watermark(&self) -> u8 {
        self.watermark.percent()
    }

    /// What has been counted.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn unpin(&mut self, id: Id) {
        self[id].pins -= 1;
        if self[id].pins == 0 {
            self.pinned_bytes -= self[id].len_bytes;
            self.settle(id);
        }
    }

    /// Call when a block may have come to rest.
    fn settle(&mut self, id: Id) {
        let Entry { place, pins, is_alive, .. } = self[id];
        let is_at_rest = pins == 0 && !matches!(place, Place::Loading | Place::Storing);
        if is_at_rest && place != Place::Absent && (place == Place::Broken || !is_alive) {
            self.evict(id);
        }
        self.refile(id);
        if is_at_rest && !is_alive {
            self.total_bytes -= self[id].len_bytes;
            self.unused_ids.push(id);
            self.actions.push_back(Action::Forget(id));
        }
    }

    fn evict(&mut self, id: Id) {
        self.actions.push_back(Action::Evict(id, self.slot(id)));
        self.vacate(id);
    }

    fn vacate(&mut self, id: Id) {
        match self.apart.remove(&id) {
            Some(ranges) => ranges.into_iter().for_each(|it| self.space.give_back(it.start)),
            None => self.space.give_back(self[id].offset),
        }
        self.end_prefetch(id);
        let entry = &mut self[id];
        (entry.place, entry.saved, entry.is_awaited) = (Place::Absent, entry.version, false);
        self.refile(id);
    }

    fn load(&mut self, id: Id, needs_bytes: bool) {
        self.in_flight += 1;
        self.pace.spend(self[id].len_bytes);
        self.actions.push_back(Action::Load(id, needs_bytes));
    }

    fn store(&mut self, id: Id, is_leaving: bool) {
        self.shelve(id, None);
        let entry = &mut self[id];
        (entry.place, entry.storing, entry.is_leaving) =
            (Place::Storing, entry.version, is_leaving);
        self.leaving_bytes += if is_leaving { self[id].len_bytes } else { 0 };
        self.in_flight += 1;
        self.actions.push_back(Action::Store(id));
    }

    fn end_leaving(&mut self, id: Id) -> bool {
        let was_leaving = std::mem::take(&mut self[id].is_leaving);
        self.leaving_bytes -= if was_leaving { self[id].len_bytes } else { 0 };
        was_leaving
    }

    fn end_prefetch(&mut self, id: Id) {
        if std::mem::take(&mut self[id].is_early) {
            self.early_bytes -= self[id].len_bytes;
        }
    }

    fn note_peak(&mut self) {
        self.counts.peak_bytes = self.counts.peak_bytes.max(self.used_bytes());
    }
}
