//! A queue pair's attachment to a completion queue: its credits, and the way back to it.
//!
//! Requests are numbered from 0. An id holds the lease's slot and the low half of that number, so a
//! completion finds its pair by index and returns the credits of all requests up to its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use tensorweir_verbs::Completion;

use super::super::sync::{AtomicBool, AtomicU64};
use super::queue::{Chore, Queue};
use super::{Cause, Route};

pub(super) struct Lease {
    pub(super) slot: usize,
    pub(super) depth: u64,
    route: Weak<dyn Route>,
    /// Written by the port.
    posted: AtomicU64,
    /// Written by the poller, as the flags are.
    retired: AtomicU64,
    has_failed: AtomicBool,
    is_written_off: AtomicBool,
}

impl Lease {
    pub(super) fn new(slot: usize, depth: u64, route: Weak<dyn Route>) -> Self {
        let (posted, retired) = (AtomicU64::new(0), AtomicU64::new(0));
        let (has_failed, is_written_off) = (AtomicBool::new(false), AtomicBool::new(false));
        Self { slot, depth, route, posted, retired, has_failed, is_written_off }
    }

    pub(super) fn slot_of(completion: &Completion) -> usize {
        (completion.id >> 32) as usize
    }

    pub(super) fn outstanding(&self) -> u64 {
        self.posted.load(Acquire) - self.retired.load(Acquire)
    }

    fn tell(&self, tell: impl FnOnce(&dyn Route)) {
        if let Some(route) = self.route.upgrade() {
            tell(&*route);
        }
    }

    /// Takes a run of its completions, and returns how many requests they ended.
    pub(super) fn retire(&self, run: &[Completion]) -> u64 {
        let (before, posted) = (self.retired.load(Relaxed), self.posted.load(Acquire));
        let (mut retired, mut succeeded, mut cause) = (before, before, None);
        for Completion { id, fault } in run {
            let number = retired + u64::from((*id as u32).wrapping_sub(retired as u32));
            // It was written off, or its device reports it twice.
            if number >= posted {
                continue;
            }
            retired = number + 1;
            match fault {
                Some(fault) => cause = cause.or(Some(Cause::Request(number, *fault))),
                None if cause.is_none() => succeeded = retired,
                None => {}
            }
        }
        self.retired.store(retired, Release);
        if succeeded > before && !self.has_failed.load(Relaxed) {
            self.tell(|route| route.completed(succeeded));
        }
        cause.into_iter().for_each(|cause| self.fail(cause));
        retired - before
    }

    pub(super) fn fail(&self, cause: Cause) {
        if !self.has_failed.swap(true, Relaxed) && !self.is_written_off() {
            self.tell(|route| route.failed(cause));
        }
    }

    /// Stops waiting for its requests, and returns how many there were.
    pub(super) fn write_off(&self) -> u64 {
        let outstanding = self.outstanding();
        self.retired.store(self.posted.load(Acquire), Release);
        self.is_written_off.store(true, Relaxed);
        self.tell(|route| route.drained());
        outstanding
    }

    pub(super) fn is_written_off(&self) -> bool {
        self.is_written_off.load(Relaxed)
    }
}

/// Lets one queue pair post. Drop it after the pair has been destroyed, to end its lease.
pub(crate) struct Port {
    queue: Arc<Queue>,
    lease: Arc<Lease>,
    is_detached: bool,
}

impl Port {
    pub(super) fn new(queue: Arc<Queue>, lease: Arc<Lease>) -> Self {
        Self { queue, lease, is_detached: false }
    }

    /// How many more requests may be posted.
    pub(crate) fn credits(&self) -> u64 {
        if self.is_detached { 0 } else { self.lease.depth - self.lease.outstanding() }
    }

    /// How many have been.
    pub(crate) fn posted(&self) -> u64 {
        self.lease.posted.load(Relaxed)
    }

    /// Counts requests, which `post` then posts with the ids that it is given for their positions,
    /// signalling at least the last. If it fails, even part-way, the port must be detached.
    pub(crate) fn post<R>(&mut self, count: u64, post: impl FnOnce(Ids) -> R) -> R {
        assert!((1..=self.credits()).contains(&count), "there are not that many credits");
        let ids = Ids { slot: (self.lease.slot as u64) << 32, first: self.posted() as u32 };
        self.queue.count(count, || {
            self.lease.posted.store(self.posted() + count, Release);
            post(ids)
        })
    }

    /// Has the route told when the pair, which must be in the error state, has drained.
    pub(crate) fn detach(&mut self) {
        if !std::mem::replace(&mut self.is_detached, true) {
            self.queue.give(Chore::Drain(self.lease.clone()));
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.detach();
        self.queue.give(Chore::Sweep(self.lease.clone()));
    }
}

/// The ids of the requests of one post.
#[derive(Clone, Copy)]
pub(crate) struct Ids {
    slot: u64,
    first: u32,
}

impl Ids {
    #[inline]
    pub(crate) fn at(self, position: usize) -> u64 {
        self.slot | u64::from(self.first.wrapping_add(position as u32))
    }
}
