//! The thread that gives things back to a device's driver.
//!
//! Freeing, unpinning and unmapping each wait for every kernel that the process has queued. No
//! runtime thread may wait for that. The queue has at most one entry for each thing that was held.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::fork::{ForkGuard, PerProcess};
use crate::wait::{Deadline, Signal};
use crate::{Crew, Result, workers};

static REAPER: Crew = Crew::new("tw-release", 1);

#[derive(Default)]
struct Progress {
    given: AtomicUsize,
    dropped: AtomicUsize,
    signal: Signal,
}

fn progress() -> &'static Progress {
    static PROGRESS: PerProcess<Progress> = PerProcess::new();
    PROGRESS.get_or_init(Progress::default)
}

pub(crate) fn start() -> Result<()> {
    REAPER.start()
}

/// Drops a value soon, on the reaper's thread.
pub(crate) fn dispose(value: impl Send + 'static) {
    let progress = progress();
    // Counted before it is queued, so that `settle` counts all that is ahead of its caller's values.
    progress.given.fetch_add(1, Release);
    REAPER.post(move || {
        drop(value);
        progress.dropped.fetch_add(1, Release);
        progress.signal.notify_all();
    });
}

/// Waits until all that was disposed of is gone, or the time is up. The caller must hold no lock.
pub(crate) fn settle(patience: Option<Duration>) {
    let progress = progress();
    let given = progress.given.load(Acquire);
    let is_done = || progress.dropped.load(Acquire) >= given;
    let _ = progress.signal.sleep(&mut Deadline::after(patience), is_done);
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
