//! [`Relay`]: carrying chunks whose memory a NIC does not reach, at either end or at both.
//!
//! ```text
//! write:  gather into our slot -> RDMA write -> the owner scatters from its slot
//! read:   the owner gathers into its slot -> RDMA read -> scatter from our slot
//! ```
//!
//! An end that is reached directly skips its step. Each chunk holds its slots from first to last, so
//! as many are under way as there are slots, and copies overlap the wire.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};

use tensorweir_memory::wait::Step;
use tensorweir_memory::workers::{self, Job};
use tensorweir_memory::{Error, Lock, Result};

use super::client::Client;
use super::pair::Pair;
use super::sender::{Sender, Work};
use super::slots::Slot;
use super::trip::{Local, Remote, Staging, Trip, Way};
use super::wire::Ask;
use crate::plan::Side;
use crate::protocol::wire::Refusal;
use crate::staging::Stage;

/// A way, with its rail's number and sender.
pub(super) type Staged = (Arc<Way>, u64, Arc<Sender<Pair>>);

/// What waits for the owner's copy: a trip, or only the slot of one that was given up.
enum Asked {
    Trip(Trip),
    #[expect(dead_code, reason = "it is only held")]
    Slot(Option<Slot>),
}

#[derive(Default)]
struct State {
    ways: VecDeque<Staged>,
    /// Reads that are in our slot.
    landed: VecDeque<Trip>,
    /// By rail and slot.
    asked: HashMap<(u64, usize), Asked>,
    closed: Option<Error>,
}

pub(super) struct Relay {
    me: Weak<Self>,
    client: Weak<Client>,
    state: Lock<State>,
    /// Not zero while a worker has it.
    wakes: AtomicUsize,
}

impl Relay {
    pub(super) fn new(client: Weak<Client>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            client,
            state: Lock::default(),
            wakes: 0.into(),
        })
    }

    /// Takes no lock.
    pub(super) fn wake(&self) {
        if let (0, Some(me)) = (self.wakes.fetch_add(1, AcqRel), self.me.upgrade()) {
            workers::post(me);
        }
    }

    pub(super) fn submit(&self, staged: Staged) {
        let mut state = self.state.lock();
        if let Some(error) = state.closed.clone() {
            drop(state);
            return staged.0.leg.fail(&error);
        }
        state.ways.push_back(staged);
        drop(state);
        self.wake();
    }

    /// Each trip holds the relay, wherever it is.
    pub(super) fn is_busy(&self) -> bool {
        self.me.strong_count() > 1 || !self.state.lock().ways.is_empty()
    }

    /// Starts the next chunk that there are slots for, and says whether anything was done.
    fn start_next(&self) -> bool {
        let mut state = self.state.lock();
        let Some((way, ..)) = state.ways.front() else { return false };
        let mailbox = match &way.remote {
            Remote::Staged(slots, _) if !slots.has_one_for(&self.me) => return false,
            Remote::Staged(slots, _) => Some(slots.clone()),
            Remote::Direct(_) => None,
        };
        let own = match &way.local {
            Local::Staged(slots, _) => match slots.take(&self.me) {
                None => return false,
                taken => taken,
            },
            Local::Direct(_) => None,
        };
        // Nothing else takes from this link's mailbox.
        let theirs = mailbox.and_then(|slots| slots.take(&self.me));
        let (way, rail, sender) = state.ways.pop_front().expect("it was at the front");
        let Some(chunk) = way.pull() else { return true };
        let has_failed = sender.failure().is_some();
        state
            .ways
            .extend((!chunk.is_last && !has_failed).then(|| (way.clone(), rail, sender.clone())));
        drop(state);
        let relay = self.me.upgrade().expect("its worker holds it");
        let trip = Trip {
            way,
            staging: Some(Box::new(Staging { relay, rail, sender, own, theirs })),
            chunk,
        };
        match (trip.obstacle(), trip.is_write()) {
            (Some(error), _) => trip.finish(Err(error)),
            (None, _) if has_failed => self.retry(trip),
            (None, true) => Self::copy_here(trip, Self::post),
            (None, false) => self.copy_there(trip, Self::post),
        }
        true
    }

    /// Copies between the trip's tensors and our slot, if it has one, and goes on.
    fn copy_here(trip: Trip, then: fn(Trip)) {
        let Some(slot) = trip.staging.as_ref().and_then(|staging| staging.own.as_ref()) else {
            return then(trip);
        };
        let (chunk, memories) = (&trip.chunk, &trip.chunk.segment.local.memories);
        let stage =
            Stage::over(slot.memory(chunk.window.len_bytes), memories, chunk.local_pieces());
        let stage = if trip.is_write() { stage.gather() } else { stage.scatter() };
        stage.then(move |outcome| match outcome {
            Ok(()) => then(trip),
            failed => trip.finish(failed),
        });
    }

    /// Has the owner copy between its tensors and its slot, if the trip has one, and otherwise goes on.
    fn copy_there(&self, trip: Trip, otherwise: fn(Trip)) {
        let Some(Staging { rail, theirs: Some(slot), .. }) = trip.staging.as_deref() else {
            return otherwise(trip);
        };
        let (rail, slot, token) = (*rail, slot.index, trip.way.opened.token);
        let (extent, is_write) = (trip.chunk.extent(Side::Remote).into_owned(), trip.is_write());
        let mut state = self.state.lock();
        if let Some(error) = state.closed.clone() {
            drop(state);
            return trip.fail(&error, true);
        }
        state.asked.insert((rail, slot), Asked::Trip(trip));
        drop(state);
        if let Some(client) = self.client.upgrade() {
            client.ask(Ask::Relay { rail, slot, token, extent, is_write });
        }
    }

    fn post(trip: Trip) {
        let staging = trip.staging.as_ref().expect("it is staged");
        let (relay, sender) = (staging.relay.clone(), staging.sender.clone());
        if let Some(Work::Trip(trip)) = sender.submit(Work::Trip(trip)) {
            relay.retry(trip);
        }
    }

    fn retry(&self, trip: Trip) {
        if let Some(client) = self.client.upgrade() {
            return client.retry(trip);
        }
        let closed = self.state.lock().closed.clone();
        trip.fail(&closed.expect("a client closes its relay before it goes"), true);
    }

    /// A trip's requests have succeeded.
    pub(super) fn crossed(&self, trip: Trip) {
        if trip.is_write() {
            return self.copy_there(trip, |trip| trip.finish(Ok(())));
        }
        self.state.lock().landed.push_back(trip);
        self.wake();
    }

    /// The owner has answered for a slot.
    pub(super) fn handle_relayed(&self, key: (u64, usize), outcome: Option<Result<(), Refusal>>) {
        let asked = self.state.lock().asked.remove(&key);
        let Some(Asked::Trip(trip)) = asked else { return };
        match outcome {
            Some(Ok(())) if trip.is_write() => trip.finish(Ok(())),
            Some(Ok(())) => Self::post(trip),
            Some(Err(refusal)) => {
                let error = refusal.by_owner(&trip.chunk.segment.handle);
                trip.finish(Err(error));
            }
            None => {
                trip.staging.iter().for_each(|it| it.sender.fail("its other end has failed"));
                self.retry(trip);
            }
        }
    }

    /// Stops waiting for a silent owner on behalf of flights that were stopped.
    pub(super) fn give_up_on_stopped(&self) {
        let mut given_up = Vec::new();
        let mut state = self.state.lock();
        for asked in state.asked.values_mut() {
            let Asked::Trip(trip) = asked else { continue };
            let Some(reason) = trip.chunk.hold.flight.stopped().cloned() else { continue };
            let slot = trip.staging.as_mut().and_then(|staging| staging.theirs.take());
            given_up.push((std::mem::replace(asked, Asked::Slot(slot)), reason));
        }
        let stale: VecDeque<_>;
        (state.ways, stale) =
            state.ways.drain(..).partition(|(way, ..)| way.leg.segment().is_some());
        let has_ways = !state.ways.is_empty();
        drop((state, stale));
        for (asked, reason) in given_up {
            if let Asked::Trip(trip) = asked {
                trip.fail(&reason, false);
            }
        }
        if has_ways {
            self.wake();
        }
    }

    pub(super) fn close(&self, error: &Error, peer_ended: bool) {
        let mut state = self.state.lock();
        state.closed = Some(error.clone());
        let (ways, asked) = (std::mem::take(&mut state.ways), std::mem::take(&mut state.asked));
        drop(state);
        ways.into_iter().for_each(|(way, ..)| way.leg.fail(error));
        for asked in asked.into_values() {
            if let Asked::Trip(trip) = asked {
                trip.fail(error, peer_ended);
            }
        }
    }
}

impl Job for Relay {
    fn step(&self) -> Step {
        let seen = self.wakes.load(Acquire);
        let landed = self.state.lock().landed.pop_front();
        let moved = landed.map(|trip| Self::copy_here(trip, |trip| trip.finish(Ok(())))).is_some();
        if self.start_next() || moved || self.wakes.fetch_sub(seen, AcqRel) != seen {
            return Step::Progress;
        }
        Step::Done
    }
}
