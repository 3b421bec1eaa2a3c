//! [`Patience`]: when the waits of one call give up.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tensorweir_memory::wait::{Deadline, GaveUp};
use tensorweir_memory::{Error, ErrorKind, Result};
use tensorweir_transfer::Transfer;

pub(crate) struct Patience<'a> {
    pub(crate) deadline: Deadline,
    timeout: Duration,
    start: Instant,
    /// Raised by a thread that closes the scope.
    is_closed: &'a AtomicBool,
}

impl<'a> Patience<'a> {
    pub(crate) fn new(timeout: Duration, is_closed: &'a AtomicBool) -> Self {
        Self { deadline: Deadline::after(Some(timeout)), timeout, start: Instant::now(), is_closed }
    }

    /// For a close, which takes no interrupt since it has nobody to raise it to.
    pub(crate) fn for_closing(timeout: Duration) -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        let deadline = Deadline::at(Instant::now().checked_add(timeout));
        Self { deadline, ..Self::new(timeout, &NEVER) }
    }

    pub(crate) fn explain(&self, gave_up: GaveUp, awaited: impl Display) -> Error {
        match gave_up {
            GaveUp::Interrupted => Error::interrupted(),
            GaveUp::TimedOut => Error::new(
                ErrorKind::TimedOut,
                format_args!("timed out after {:?} of waiting for {awaited}", self.timeout),
            ),
        }
    }

    /// Gives up if it is time, and otherwise says how long to sleep for, up to `most`.
    pub(crate) fn check<D: Display>(
        &mut self,
        most: Duration,
        awaited: impl FnOnce() -> D,
    ) -> Result<Duration> {
        if self.is_closed.load(Relaxed) {
            return Err(Error::closed("the scope"));
        }
        match self.deadline.check(Instant::now()) {
            Ok(left) => Ok(left.map_or(most, |left| left.min(most))),
            Err(gave_up) => Err(self.explain(gave_up, awaited())),
        }
    }

    /// Waits for a transfer with the rank of this name, and cancels it on giving up.
    pub(crate) fn wait(&self, transfer: &Transfer, rank: &str) -> Result<()> {
        let waited = transfer.wait_timeout(self.timeout.saturating_sub(self.start.elapsed()));
        waited.map_err(|cause| match cause.kind() {
            ErrorKind::TimedOut => self.explain(GaveUp::TimedOut, rank),
            _ => blame(rank, &cause),
        })
    }
}

/// Whether the caller gave up, and nothing is wrong with anybody else.
pub(crate) fn gave_up(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled)
}

/// An engine's error about another rank, with that rank's name.
pub(crate) fn blame(rank: &str, cause: &Error) -> Error {
    match cause.kind() {
        ErrorKind::Cancelled => cause.clone(),
        ErrorKind::Access => Error::new(
            ErrorKind::PeerLost,
            format_args!("{rank} has closed its scope or its exchange"),
        ),
        ErrorKind::PeerLost => {
            Error::new(ErrorKind::PeerLost, format_args!("{rank} is gone: {cause}"))
        }
        kind => Error::new(kind, format_args!("cannot exchange with {rank}: {cause}")),
    }
}
