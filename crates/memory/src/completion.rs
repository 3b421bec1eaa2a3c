//! [`Completion`]: a count, the first error and a waker.
//!
//! Each piece of work that can still touch memory has a hold. The completion fires only when the
//! last hold is released, so an error alone never lets a caller have its memory back.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;

use crate::wait::Signal;
use crate::{Error, Lock, Result};

/// The end of some work that was done in pieces.
#[derive(Debug)]
pub struct Completion {
    holds: AtomicUsize,
    error: OnceLock<Error>,
    fired: AtomicBool,
    wakers: Lock<Vec<Waker>>,
    signal: Signal,
}

impl Completion {
    /// Starts with this many holds.
    pub fn new(holds: usize) -> Self {
        Self {
            holds: AtomicUsize::new(holds),
            error: OnceLock::new(),
            fired: AtomicBool::new(false),
            wakers: Lock::default(),
            signal: Signal::default(),
        }
    }

    /// Adds a hold. The caller must have one, or have just released the last.
    pub fn hold(&self) {
        self.holds.fetch_add(1, Relaxed);
    }

    /// Releases a hold. Whoever releases the last gets true, and must hold again or fire.
    #[must_use]
    pub fn release(&self) -> bool {
        self.holds.fetch_sub(1, AcqRel) == 1
    }

    /// Records an error unless there is one already. The caller must have a hold.
    pub fn fail(&self, error: Error) {
        let _ = self.error.set(error);
    }

    /// The first error so far.
    pub fn error(&self) -> Option<&Error> {
        self.error.get()
    }

    /// Ends the work and wakes all who wait. `tidy` runs before the wakers, which run any code.
    pub fn fire(&self, tidy: impl FnOnce()) {
        self.fired.store(true, Release);
        self.signal.notify_all();
        tidy();
        let wakers = std::mem::take(&mut *self.wakers.lock());
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Whether the work is over.
    pub fn has_fired(&self) -> bool {
        self.fired.load(Acquire)
    }

    /// How the work ended, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.has_fired().then(|| self.error().cloned().map_or(Ok(()), Err))
    }

    /// Wakes `waker` when the work is over. Check again afterwards: it may have just ended.
    pub fn wake_when_fired(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        if !self.has_fired() && !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// What threads sleep on.
    pub fn signal(&self) -> &Signal {
        &self.signal
    }
}
