//! The thread that gives things back to a device's driver.
//!
//! Freeing, unpinning and unmapping each wait for every kernel that the process has queued. No
//! runtime thread may wait for that. The queue has at most one entry for each thing that was held.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use std::time::Duration;

use crate::fork::{ForkGuard, PerProcess};
use crate::wait::{Deadline, Signal};
use crate::{Lock, Result, workers};

#[derive(Default)]
struct Reaper {
    queue: Lock<VecDeque<Box<dyn Send>>>,
    given: AtomicUsize,
    dropped: AtomicUsize,
    signal: Signal,
}

fn reaper() -> &'static Reaper {
    static REAPER: PerProcess<Reaper> = PerProcess::new();
    REAPER.get_or_init(Reaper::default)
}

pub(crate) fn start() -> Result<()> {
    let reaper = reaper();
    workers::spawn("tw-release", || {
        loop {
            let mut next = None;
            let _ = reaper.signal.sleep(&mut Deadline::at(None), || {
                next = reaper.queue.lock().pop_front();
                next.is_some()
            });
            drop(next);
            reaper.dropped.fetch_add(1, Release);
            reaper.signal.notify_all();
        }
    })
}

/// Drops a value soon, on the reaper's thread.
pub(crate) fn dispose(value: impl Send + 'static) {
    let reaper = reaper();
    let mut queue = reaper.queue.lock();
    queue.push_back(Box::new(value));
    reaper.given.fetch_add(1, Release);
    drop(queue);
    reaper.signal.notify_all();
}

/// Waits until all that was disposed of is gone, or the time is up. The caller must hold no lock.
pub(crate) fn settle(patience: Option<Duration>) {
    let reaper = reaper();
    let given = reaper.given.load(Acquire);
    let is_done = || reaper.dropped.load(Acquire) >= given;
    let _ = reaper.signal.sleep(&mut Deadline::after(patience), is_done);
}

/// A value that is slow to drop. A program's thread drops it in place, so that its memory is free
/// afterwards; a runtime thread leaves it to the reaper, and a forked child leaves it alone.
pub(crate) struct Slow<T: Send + 'static>(Option<ForkGuard<T>>);

impl<T: Send> Slow<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(ForkGuard::new(value)))
    }
}

impl<T: Send> Drop for Slow<T> {
    fn drop(&mut self) {
        if workers::is_runtime_thread() {
            dispose(self.0.take());
        }
    }
}
