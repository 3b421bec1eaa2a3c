//! A shared completion queue, and its leases.
//!
//! A completion queue that overflows is lost, with every queue pair on it. So each lease reserves one
//! entry for every request that its queue pair can have in flight. It ends only after the pair has
//! been destroyed and the queue has then been seen empty, so no entry ever reaches a later pair.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::time::Instant;

use tensorweir_verbs::Completion;

use super::super::sync::{AtomicBool, AtomicU64, Lock};
use super::port::{Lease, Port};
use super::{BATCH, Cause, CompletionQueue, DRAIN_PATIENCE, Poller, Route};

pub(super) enum Chore {
    Drain(Arc<Lease>),
    Sweep(Arc<Lease>),
    Fail(String),
}

#[derive(Default)]
struct Leases {
    by_slot: Vec<Option<Arc<Lease>>>,
    count: usize,
    entries: u64,
}

pub(crate) struct Queue {
    inner: Arc<dyn CompletionQueue>,
    poller: Arc<Poller>,
    entries: u64,
    most_leases: usize,
    leases: Lock<Leases>,
    work: AtomicU64,
    chores: Lock<Vec<Chore>>,
    has_chores: AtomicBool,
    /// Set by the poller, under the lock on `leases`.
    has_failed: AtomicBool,
}

impl Queue {
    /// Puts a completion queue with this many entries under a poller.
    pub(crate) fn new(
        inner: Arc<dyn CompletionQueue>,
        poller: &Arc<Poller>,
        entries: u64,
        most_leases: usize,
    ) -> Arc<Self> {
        Arc::new(Self {
            inner,
            poller: poller.clone(),
            entries,
            most_leases,
            leases: Lock::new(Leases::default()),
            work: AtomicU64::new(0),
            chores: Lock::new(Vec::new()),
            has_chores: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        })
    }

    /// A lease for a queue pair with room for `depth` requests, unless the queue is full or lost.
    pub(crate) fn attach(self: &Arc<Self>, depth: u64, route: Weak<dyn Route>) -> Option<Port> {
        let mut leases = self.leases.lock();
        let is_full = leases.count == self.most_leases || leases.entries + depth > self.entries;
        if is_full || self.has_failed.load(Relaxed) {
            return None;
        }
        let slot = leases.by_slot.iter().position(Option::is_none).unwrap_or(leases.by_slot.len());
        let lease = Arc::new(Lease::new(slot, depth, route));
        match leases.by_slot.get_mut(slot) {
            Some(free) => *free = Some(lease.clone()),
            None => leases.by_slot.push(Some(lease.clone())),
        }
        (leases.count, leases.entries) = (leases.count + 1, leases.entries + depth);
        Some(Port::new(self.clone(), lease))
    }

    /// Fails its queue pairs, and no others.
    pub(crate) fn fail(self: &Arc<Self>, cause: String) {
        self.give(Chore::Fail(cause));
    }

    /// Counts work, which `start` then starts.
    pub(super) fn count<R>(self: &Arc<Self>, amount: u64, start: impl FnOnce() -> R) -> R {
        let was_idle = self.work.fetch_add(amount, AcqRel) == 0;
        let result = start();
        if was_idle {
            self.poller.list(self.clone());
        }
        result
    }

    pub(super) fn give(self: &Arc<Self>, chore: Chore) {
        self.count(1, || {
            self.chores.lock().push(chore);
            self.has_chores.swap(true, Release);
        });
        self.poller.wake();
    }
}

/// A queue while it is listed. Only its poller has this.
pub(super) struct Visit {
    queue: Arc<Queue>,
    /// Each with when it stops waiting for flushes.
    draining: Vec<(Arc<Lease>, Instant)>,
    /// Each with how many entries may yet be in the queue before its last.
    sweeping: Vec<(Arc<Lease>, u64)>,
}

impl Visit {
    pub(super) fn new(queue: Arc<Queue>) -> Self {
        Self { queue, draining: Vec::new(), sweeping: Vec::new() }
    }

    pub(super) fn arm(&self) {
        if let (false, Err(cause)) = (self.has_failed(), self.queue.inner.arm()) {
            self.queue.fail(cause.to_string());
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.draining.iter().map(|&(_, due)| due).min()
    }

    fn has_failed(&self) -> bool {
        self.queue.has_failed.load(Relaxed)
    }

    /// Polls once. Says whether anything happened, and whether the queue still has work.
    pub(super) fn turn(
        &mut self,
        entries: &mut [Completion; BATCH],
        now: impl Fn() -> Instant,
    ) -> (bool, bool) {
        let has_chores = &self.queue.has_chores;
        let has_chores = has_chores.load(Relaxed) && has_chores.swap(false, Acquire);
        let mut done = if has_chores { self.take_chores(now()) } else { 0 };
        let polled = if self.has_failed() { Ok(0) } else { self.queue.inner.poll(entries) };
        let count = polled.unwrap_or_else(|cause| self.fail(&cause.to_string()));
        for run in
            entries[..count].chunk_by(|one, next| Lease::slot_of(one) == Lease::slot_of(next))
        {
            let lease = self.queue.leases.lock().by_slot.get(Lease::slot_of(&run[0])).cloned();
            done += lease.flatten().map_or(0, |lease| lease.retire(run));
        }
        if !(self.draining.is_empty() && self.sweeping.is_empty()) {
            done += self.end_chores(count, now());
        }
        let has_work = done == 0 || self.queue.work.fetch_sub(done, AcqRel) != done;
        (has_chores || count > 0 || done > 0, has_work)
    }

    fn take_chores(&mut self, now: Instant) -> u64 {
        let mut done = 0;
        let chores = std::mem::take(&mut *self.queue.chores.lock());
        for chore in chores {
            match chore {
                Chore::Drain(lease) => self.draining.push((lease, now + DRAIN_PATIENCE)),
                Chore::Sweep(lease) => self.sweeping.push((lease, self.queue.entries)),
                Chore::Fail(cause) => done += 1 + self.fail(&cause) as u64,
            }
        }
        done
    }

    /// Returns the number of entries that a lost queue yields.
    fn fail(&self, cause: &str) -> usize {
        let leases = self.queue.leases.lock();
        self.queue.has_failed.store(true, Relaxed);
        let all: Vec<_> = leases.by_slot.iter().flatten().cloned().collect();
        drop(leases);
        all.iter().for_each(|lease| lease.fail(Cause::Queue(cause.to_owned())));
        0
    }

    /// Ends the chores that a poll of `count` entries has seen through, and returns their work.
    fn end_chores(&mut self, count: usize, now: Instant) -> u64 {
        let (mut done, has_failed) = (0, self.has_failed());
        let is_drained = |(lease, due): &mut (Arc<Lease>, Instant)| {
            lease.outstanding() == 0 || has_failed || *due <= now
        };
        for (lease, _) in self.draining.extract_if(.., is_drained) {
            done += 1 + lease.write_off();
        }
        // A lease whose port was dropped before it had drained is drained first.
        let is_swept = |(lease, before): &mut (Arc<Lease>, u64)| {
            *before = before.saturating_sub(count as u64);
            (count < BATCH || *before == 0) && lease.is_written_off()
        };
        for (lease, _) in self.sweeping.extract_if(.., is_swept) {
            let mut leases = self.queue.leases.lock();
            leases.by_slot[lease.slot] = None;
            (leases.count, leases.entries) = (leases.count - 1, leases.entries - lease.depth);
            done += 1;
        }
        done
    }
}
