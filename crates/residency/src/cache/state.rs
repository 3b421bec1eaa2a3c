//! [`State`]: all that a cache's lock guards.

use std::collections::HashMap;
use std::thread::ThreadId;
use std::time::Duration;

use tensorweir_memory::{Arena, Error, Event, Memory, Result, Stream};

use super::home::Home;
use crate::files::Spill;
use crate::policy::{Id, Policy, Slot};

#[derive(Default)]
pub(super) struct Record {
    pub(super) len_bytes: usize,
    pub(super) home: Home,
}

/// What closing gives back.
pub(super) struct Means {
    pub(super) arena: Arena,
    /// On the host.
    pub(super) spill: Option<Result<Spill>>,
    /// Every write into a newly given slot is on this stream, after the slot's last users.
    pub(super) inward: Stream,
    pub(super) outward: Stream,
}

/// A thread with leases.
pub(super) struct Runner {
    pub(super) thread: ThreadId,
    pub(super) leases: usize,
    /// It waits for pins itself, so nobody may wait for its own.
    pub(super) is_stuck: bool,
}

pub(super) struct State {
    pub(super) policy: Policy,
    pub(super) records: Vec<Record>,
    pub(super) means: Option<Means>,
    /// The slots that are outside the arena.
    pub(super) apart: HashMap<Id, Memory>,
    /// For each stream that has used a block's slot, the end of its last work there.
    pub(super) events: HashMap<Id, Vec<(usize, Event)>>,
    /// Why a block's last load failed.
    pub(super) failed_loads: HashMap<Id, Error>,
    /// How many stores have failed, and why the last did.
    pub(super) failed_stores: (u64, Option<Error>),
    pub(super) runners: Vec<Runner>,
    /// Whether a caller is announcing tasks. Others are served out of order meanwhile.
    pub(super) has_leader: bool,
    pub(super) is_closed: bool,
    pub(super) sleepers: usize,
    pub(super) bytes_in: u64,
    pub(super) bytes_out: u64,
    pub(super) stall_time: Duration,
}

impl State {
    pub(super) fn new(policy: Policy, means: Means) -> Self {
        Self {
            policy,
            records: Vec::new(),
            means: Some(means),
            apart: HashMap::new(),
            events: HashMap::new(),
            failed_loads: HashMap::new(),
            failed_stores: (0, None),
            runners: Vec::new(),
            has_leader: false,
            is_closed: false,
            sleepers: 0,
            bytes_in: 0,
            bytes_out: 0,
            stall_time: Duration::ZERO,
        }
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(Error::closed("the cache")) } else { Ok(()) }
    }

    pub(super) fn means(&self) -> &Means {
        self.means.as_ref().expect("closing waits for transfers, and refuses new ones")
    }

    /// The bytes of a block that has a slot.
    pub(super) fn memory(&self, id: Id) -> Memory {
        let len_bytes = self.records[id as usize].len_bytes;
        let (whole, start) = match self.policy.slot(id) {
            Slot::At(offset) => (self.means().arena.memory(), offset as usize),
            Slot::Apart(_) => (&self.apart[&id], 0),
        };
        whole.slice(start..start + len_bytes).expect("a slot is inside its memory")
    }

    pub(super) fn note_event(&mut self, id: Id, stream: usize, event: Event) {
        let events = self.events.entry(id).or_default();
        events.retain(|(its, event)| *its != stream && !matches!(event.poll(), Some(Ok(()))));
        events.push((stream, event));
    }

    pub(super) fn events_of(&self, id: Id) -> impl Iterator<Item = &Event> {
        self.events.get(&id).into_iter().flatten().map(|(_, event)| event)
    }

    /// The error of a store that has failed since so many had.
    pub(super) fn check_stores(&self, failed_before: u64) -> Result<()> {
        match &self.failed_stores {
            (count, Some(error)) if *count > failed_before => Err(error.clone()),
            _ => Ok(()),
        }
    }
}
