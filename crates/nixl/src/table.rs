//! An agent's registrations, ours or a peer's, and finding the one that holds an address.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorweir_transfer::limits::MAX_OPEN_HANDLES;
use tensorweir_transfer::{Handle, Region};

use crate::{Desc, Kind, Result, Status};

/// Ranges that one agent has registered. A peer can open them all, and the agent's door.
pub const MAX_REGISTRATIONS: usize = MAX_OPEN_HANDLES - 1;

/// One registered range.
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    pub(crate) desc: Desc,
    /// Its owner's clock when it was registered.
    pub(crate) serial: u64,
    pub(crate) handle: Handle,
    /// Present if it is ours.
    pub(crate) region: Option<Region>,
}

/// Where a descriptor starts in a range, if it lies within it.
#[inline]
fn offset_in([start, room, home]: Desc, [address, len, device]: Desc) -> Option<u64> {
    let offset = address.checked_sub(start)?;
    (device == home && len <= room.checked_sub(offset)?).then_some(offset)
}

type Key = (Kind, u64, u64, u64);

fn key(kind: Kind, [address, len, device]: Desc) -> Key {
    (kind, device, address, len)
}

#[derive(Default)]
pub(crate) struct Table {
    /// Each with the number of times that it is registered.
    entries: BTreeMap<Key, (Arc<Entry>, usize)>,
    /// No entry is longer, which bounds the search among those that overlap.
    longest: u64,
    /// Counts the owner's registrations and deregistrations.
    pub(crate) clock: u64,
    /// For a peer: the serials that were registered at `clock`, sorted.
    live: Vec<u64>,
}

impl Table {
    pub(crate) fn entries(&self) -> impl ExactSizeIterator<Item = &Arc<Entry>> {
        self.entries.values().map(|(entry, _)| entry)
    }

    /// The registration of exactly this range.
    pub(crate) fn get(&self, kind: Kind, desc: Desc) -> Option<&Arc<Entry>> {
        self.entries.get(&key(kind, desc)).map(|(entry, _)| entry)
    }

    /// Adds a registration, or counts once more the one that has its range.
    pub(crate) fn insert(&mut self, entry: Arc<Entry>) {
        self.longest = self.longest.max(entry.desc[1]);
        self.entries.entry(key(entry.kind, entry.desc)).or_insert((entry, 0)).1 += 1;
    }

    /// Undoes one `insert`. `None` if there was none, and the entry if it was the last.
    pub(crate) fn remove(&mut self, kind: Kind, desc: Desc) -> Option<Option<Arc<Entry>>> {
        let (_, count) = self.entries.get_mut(&key(kind, desc))?;
        *count -= 1;
        let last = (*count == 0).then(|| self.entries.remove(&key(kind, desc)));
        Some(last.flatten().map(|(entry, _)| entry))
    }

    /// Takes in some of a peer's registrations. Whichever side has the later clock knows which live.
    pub(crate) fn merge(&mut self, clock: u64, live: Vec<u64>, entries: Vec<Entry>) {
        if clock >= self.clock {
            (self.clock, self.live) = (clock, live);
            self.live.sort_unstable();
        }
        let live = std::mem::take(&mut self.live);
        let lives = |entry: &Entry| live.binary_search(&entry.serial).is_ok();
        // A serial that stands for several ranges would let a peer grow this without bound.
        let mut seen = rustc_hash::FxHashSet::default();
        self.entries.retain(|_, (entry, _)| lives(entry) && seen.insert(entry.serial));
        for entry in entries.into_iter().filter(|entry| lives(entry) && seen.insert(entry.serial)) {
            self.insert(Arc::new(entry));
        }
        self.live = live;
    }

    fn covering(&self, kind: Kind, desc: Desc) -> Option<&Arc<Entry>> {
        let [address, _, device] = desc;
        let near = (kind, device, address.saturating_sub(self.longest), 0)
            ..=(kind, device, address, u64::MAX);
        let mut nearest_first = self.entries.range(near).rev().map(|(_, (entry, _))| entry);
        nearest_first.find(|entry| offset_in(entry.desc, desc).is_some())
    }
}

/// Finds the registrations of one list's descriptors, and numbers them as *places*.
pub(crate) struct Resolver<'a> {
    table: &'a Table,
    agent: &'a str,
    kind: Kind,
    pub(crate) places: Vec<Arc<Entry>>,
    by_serial: FxHashMap<u64, u32>,
    /// The latest place and its range, which nearly always hold the next descriptor too.
    latest: Option<(u32, Desc)>,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(table: &'a Table, agent: &'a str, kind: Kind) -> Self {
        let (places, by_serial) = Default::default();
        Self { table, agent, kind, places, by_serial, latest: None }
    }

    /// The place that holds descriptor number `index`, and its offset there.
    #[inline]
    pub(crate) fn resolve(&mut self, index: usize, desc: Desc) -> Result<(u32, u64)> {
        match self.latest.and_then(|(place, range)| Some((place, offset_in(range, desc)?))) {
            Some(found) => Ok(found),
            None => self.search(index, desc),
        }
    }

    fn search(&mut self, index: usize, desc: Desc) -> Result<(u32, u64)> {
        let entry = self.table.covering(self.kind, desc).ok_or_else(|| {
            Status::NotFound.error(format_args!(
                "descriptor {index}, {}, is not within one registration of agent {:?}; a peer \
                 knows those that were in the metadata which it loaded",
                self.kind.show(desc),
                self.agent
            ))
        })?;
        let place = *self.by_serial.entry(entry.serial).or_insert_with(|| {
            self.places.push(entry.clone());
            self.places.len() as u32 - 1
        });
        self.latest = Some((place, entry.desc));
        Ok((place, desc[0] - entry.desc[0]))
    }
}
