//! [`Transfer`]: the caller's view of a flight.

use std::fmt;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::wait::{Deadline, GaveUp};
use tensorweir_memory::{Error, ErrorKind, Result};

use crate::engine::forked;
use crate::flight::Flight;

/// The way that bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// Shared memory: one copy if the owner's tensors are from its pool, and else a ring.
    Shm,
    /// Sockets.
    Tcp,
    /// An owner's GPU memory on this host, mapped and copied once by a GPU.
    CudaIpc,
    /// One-sided reads and writes over InfiniBand or RoCE.
    Rdma,
}

impl Path {
    /// Every path, the most preferred first.
    pub const ALL: &[Self] = &[Self::CudaIpc, Self::Shm, Self::Rdma, Self::Tcp];

    /// `cuda-ipc`, `shm`, `rdma` or `tcp`.
    pub fn name(self) -> &'static str {
        match self {
            Self::CudaIpc => "cuda-ipc",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_it = |path: &Self| path.name().eq_ignore_ascii_case(name.trim());
        let all = || Self::ALL.iter().copied();
        all().find(is_it).ok_or_else(|| Error::unknown("transport", name, all().map(Self::name)))
    }
}

/// A transfer that has started. Wait for it, or await it.
///
/// Dropping it, awaited or not, does not stop it: it runs on, holds its memory, and logs a failure.
#[derive(Debug)]
#[must_use = "a transfer can fail; wait for it or await it"]
pub struct Transfer {
    flight: ForkGuard<Arc<Flight>>,
    /// Whether the caller knows how it ended, or ended it.
    seen: AtomicBool,
    polled: AtomicBool,
}

impl Transfer {
    pub(crate) fn new(flight: Arc<Flight>) -> Self {
        Self { flight: ForkGuard::new(flight), seen: false.into(), polled: false.into() }
    }

    fn flight(&self) -> Result<&Arc<Flight>> {
        self.flight.get().ok_or_else(forked)
    }

    /// Whether it is over, well or badly. Waiting then tells which, at once.
    pub fn is_done(&self) -> bool {
        self.flight.get().is_none_or(|flight| flight.completion.has_fired())
    }

    /// Waits until it is over. On success its bytes are at their destination.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(None)
    }

    /// Waits until it is over, and cancels it when the time is up.
    pub fn wait_timeout(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let (flight, timeout) = (self.flight()?, timeout.into());
        self.seen.store(true, Relaxed);
        if !self.is_done() {
            match flight.wait(&mut Deadline::after(timeout)) {
                Ok(()) => {}
                Err(GaveUp::Interrupted) => self.stop(flight, &Error::interrupted()),
                Err(GaveUp::TimedOut) => {
                    let timeout = timeout.unwrap_or_default();
                    let message = format_args!("the transfer timed out after {timeout:?}");
                    self.stop(flight, &Error::new(ErrorKind::TimedOut, message));
                }
            }
        }
        flight.outcome().expect("the flight is over")
    }

    /// Helps it for at most this long, and says whether it is over. It is never cancelled.
    pub fn is_done_within(&self, time: Duration) -> bool {
        let deadline = &mut Deadline::at(Instant::now().checked_add(time));
        self.flight.get().is_none_or(|flight| flight.wait(deadline).is_ok())
    }

    /// Stops it, and returns once it no longer touches this process's memory. Waiting then tells
    /// whether it was cancelled or had finished, and whether a write may still land at its target.
    pub fn cancel(&self) {
        if let Some(flight) = self.flight.get() {
            self.stop(flight, &Error::new(ErrorKind::Cancelled, "the transfer was cancelled"));
        }
    }

    fn stop(&self, flight: &Arc<Flight>, reason: &Error) {
        self.seen.store(true, Relaxed);
        flight.stop(reason);
        let _ = flight.wait(&mut Deadline::at(None));
    }

    /// The paths that it has taken: none until its peer answers, and several only for a batch.
    pub fn paths(&self) -> Vec<Path> {
        self.flight.get().map_or_else(Vec::new, |flight| flight.paths().collect())
    }

    /// The least preferred of its [`paths`](Self::paths).
    pub fn path(&self) -> Option<Path> {
        self.flight.get()?.paths().last()
    }

    /// The bytes that it moves in all.
    pub fn len_bytes(&self) -> u64 {
        self.flight.get().map_or(0, |flight| flight.len_bytes)
    }
}

impl Future for &Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let flight = self.flight()?;
        if !self.is_done() && !self.polled.swap(true, Relaxed) {
            flight.help_before_awaiting();
        }
        flight.completion.wake_when_fired(context.waker());
        let Some(outcome) = flight.outcome() else { return Poll::Pending };
        self.seen.store(true, Relaxed);
        Poll::Ready(outcome)
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(flight) = self.flight.get()
            && !self.seen.load(Relaxed)
        {
            flight.forget();
        }
    }
}
