//! The queue of notifications that a connection has yet to send.

use std::collections::{BTreeMap, HashMap};

use crate::flight::{Flight, Notice};

/// Notices that have not been sent, in order. A flight has at most one, which is found at once.
#[derive(Default)]
pub(super) struct Notices {
    by_turn: BTreeMap<u64, Notice>,
    turn_of: HashMap<usize, u64>,
    next_turn: u64,
}

impl Notices {
    fn key(flight: &Flight) -> usize {
        std::ptr::from_ref(flight).addr()
    }

    pub(super) fn push(&mut self, notice: Notice) {
        self.next_turn += 1;
        self.turn_of.insert(Self::key(&notice.hold.flight), self.next_turn);
        self.by_turn.insert(self.next_turn, notice);
    }

    pub(super) fn remove(&mut self, flight: &Flight) -> Option<Notice> {
        self.by_turn.remove(&self.turn_of.remove(&Self::key(flight))?)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_turn.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Notice> {
        self.by_turn.values()
    }
}
