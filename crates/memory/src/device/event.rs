//! [`Event`]: a place in a stream, and the memory that the work before it needs.
//!
//! Whoever first sees that it has passed lets go of the memory. If every clone is dropped before
//! that, the watcher takes over.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::backend::Mark;
use super::watcher;
use crate::fork::ForkGuard;
use crate::wait::{self, Deadline, GaveUp, Step};
use crate::{Error, Lock, Memory, Result};

struct Pending {
    mark: Option<Box<dyn Mark>>,
    held: Lock<Vec<Memory>>,
    outcome: OnceLock<Result<()>>,
}

impl Pending {
    fn poll(&self) -> Option<Result<()>> {
        if let Some(outcome) = self.outcome.get() {
            return Some(outcome.clone());
        }
        let passed = self.mark.as_ref()?.has_passed();
        if matches!(passed, Ok(false)) {
            return None;
        }
        // Under the lock, so that nobody learns of the end while the memory is still held.
        self.held.lock().clear();
        Some(self.outcome.get_or_init(|| passed.map(drop)).clone())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.held.lock().is_empty() || self.poll().is_some() {
            return;
        }
        let held = Lock::new(std::mem::take(&mut *self.held.lock()));
        let rest = Self { mark: self.mark.take(), held, outcome: OnceLock::new() };
        watcher::watch(move || rest.poll().map_or(Step::Idle, |_| Step::Done));
    }
}

/// Passes when the work that a stream had been given has run. Clones are cheap.
#[derive(Clone, Default)]
pub struct Event(Option<Arc<ForkGuard<Pending>>>);

impl Event {
    pub(super) fn new(mark: Box<dyn Mark>, held: Vec<Memory>) -> Self {
        let pending = Pending { mark: Some(mark), held: Lock::new(held), outcome: OnceLock::new() };
        Self(Some(Arc::new(ForkGuard::new(pending))))
    }

    /// An event that has passed already.
    pub const fn passed() -> Self {
        Self(None)
    }

    pub(super) fn mark(&self) -> Option<&dyn Mark> {
        self.0.as_ref()?.get()?.mark.as_deref()
    }

    /// How the work ended, if it has. After an error too, it touches no memory any more.
    pub fn poll(&self) -> Option<Result<()>> {
        match self.0.as_ref().map(|pending| pending.get()) {
            None => Some(Ok(())),
            Some(Some(pending)) => pending.poll(),
            Some(None) => Some(Err(Error::forked("this event"))),
        }
    }

    /// How the work before all of these ended, once all of it has.
    pub fn poll_all(events: &[Self]) -> Option<Result<()>> {
        events.iter().try_fold(Ok(()), |so_far, event| Some(so_far.and(event.poll()?)))
    }

    /// Waits until it has passed.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(&mut Deadline::at(None)).expect("there is no deadline")
    }

    /// Waits until it has passed, or gives up. The work runs on in either case.
    pub fn wait_until(&self, deadline: &mut Deadline) -> Result<Result<()>, GaveUp> {
        let mut since = None;
        loop {
            if let Some(outcome) = self.poll() {
                return Ok(outcome);
            }
            let now = Instant::now();
            let (left, idle) = (deadline.check(now)?, now - *since.get_or_insert(now));
            match watcher::pause(idle) {
                None => wait::relax(idle),
                Some(pause) => std::thread::sleep(left.map_or(pause, |left| left.min(pause))),
            }
        }
    }

    /// Runs `then` on the watcher's thread when all of these have passed. It must not block.
    pub fn after_all(events: Vec<Self>, then: impl FnOnce(Result<()>) + Send + 'static) {
        let mut then = Some(then);
        watcher::watch(move || match Self::poll_all(&events) {
            Some(outcome) => {
                then.take().expect("a job that is done is not stepped again")(outcome);
                Step::Done
            }
            None => Step::Idle,
        });
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:?})", self.poll())
    }
}
