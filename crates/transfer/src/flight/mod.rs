//! A transfer in flight: everything that is the same whichever way the bytes go.
//!
//! A transport is given a [`Leg`], one segment of the plan, and pulls [`Chunk`]s from it as fast as
//! it can carry them. Several transports may pull from one leg. The part of a leg not yet pulled,
//! each chunk and each [`Notice`] has a hold on the completion, so a flight is over only when all
//! of them are quiet. Stopping takes away what was not pulled and asks transports to hurry the rest.
//!
//! Finishing a chunk or a notice can call back into any transport, so it is never done under a
//! transport's lock. Pulling a chunk calls nothing.

mod leg;
mod load;
mod turns;

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use leg::Rest;
pub(crate) use leg::{Chunk, Leg};
pub(crate) use load::Load;
use tensorweir_memory::wait::{self, Deadline, GaveUp, Step};
use tensorweir_memory::{Completion, Error, ErrorKind, Lock, Result, warn};
pub(crate) use turns::Turns;

use crate::counters::{Role, Tally};
use crate::plan::Plan;
use crate::{Handle, Path};

const SMALL_BYTES: u64 = 256 << 10;
const SMALL_SPANS: usize = 1024;
const TINY_BYTES: u64 = 32 << 10;
const TINY_TIME: Duration = Duration::from_micros(5);
const BRIEF_BYTES: u64 = 4 << 20;
const BRIEF_TIME: Duration = Duration::from_micros(250);

/// A way for chunks to travel.
pub(crate) trait Transport: Send + Sync {
    /// Ends this flight's chunks and notices as soon as each can be quiet.
    fn abort(&self, flight: &Flight);

    /// Does a bounded piece of work on the calling thread, and says whether anything moved.
    fn help(&self) -> bool;

    /// Says that a thread will call `help` until it calls `leave`, so that no other need be woken.
    fn attend(&self) {}

    /// Ends `attend`.
    fn leave(&self) {}

    /// Says that no thread will come to `help`, so that a worker may have the core that was left.
    fn replace_waiter(self: Arc<Self>) {}
}

/// A peer that can be notified.
pub(crate) trait Recipient: Send + Sync {
    fn notify(&self, notice: Notice);
}

/// A notification on its way.
pub(crate) struct Note {
    pub(crate) channel: u64,
    pub(crate) payload: Vec<u8>,
}

#[derive(Default)]
struct Crew {
    transports: Vec<Arc<dyn Transport>>,
    /// Sent to each recipient, through its handle if it has one, once every byte has arrived.
    note: Option<Note>,
    recipients: Vec<(Arc<dyn Recipient>, Option<Handle>)>,
}

pub(crate) struct Flight {
    pub(crate) completion: Completion,
    pub(crate) len_bytes: u64,
    spans: usize,
    legs: Vec<Lock<Option<Rest>>>,
    crew: Lock<Crew>,
    /// The length of `crew.transports`, for waiters to watch.
    crew_size: AtomicUsize,
    paths: AtomicU8,
    stopped: OnceLock<Error>,
    unconfirmed: AtomicBool,
    /// Set by whichever comes first: the end, or the caller's letting go without having looked.
    half_forgotten: AtomicBool,
    load: Arc<Load>,
}

impl Flight {
    /// A flight that cannot end before the returned hold is finished.
    #[expect(clippy::new_ret_no_self, reason = "the hold is the only safe way to have it")]
    pub(crate) fn new(plan: Plan, note: Option<Note>, load: &Arc<Load>) -> Result<Hold> {
        load.add(plan.segments.len().max(1))?;
        Ok(Hold::adopt(Arc::new(Self {
            completion: Completion::new(plan.segments.len() + 1),
            len_bytes: plan.len_bytes,
            spans: plan.spans,
            legs: plan
                .segments
                .into_iter()
                .map(|segment| Lock::new(Some(Rest::all_of(segment))))
                .collect(),
            crew: Lock::new(Crew { note, ..Crew::default() }),
            crew_size: AtomicUsize::new(0),
            paths: AtomicU8::new(0),
            stopped: OnceLock::new(),
            unconfirmed: AtomicBool::new(false),
            half_forgotten: AtomicBool::new(false),
            load: load.clone(),
        })))
    }

    pub(crate) fn legs(self: &Arc<Self>) -> impl Iterator<Item = Leg> {
        (0..self.legs.len()).map(|index| Leg { flight: self.clone(), index })
    }

    /// Records a transport that is about to get work, so that waiters help it and a stop reaches it.
    pub(crate) fn enlist<T: Transport + 'static>(&self, transport: &Arc<T>) {
        let mut crew = self.crew.lock();
        let is_it = |known| std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(transport));
        if !self.completion.has_fired() && !crew.transports.iter().any(is_it) {
            crew.transports.push(transport.clone());
            self.crew_size.store(crew.transports.len(), Release);
            drop(crew);
            self.completion.signal().notify_all();
        }
    }

    /// Adds a peer to notify, if there is a notification. The caller must have a hold.
    pub(crate) fn add_recipient<R: Recipient + 'static>(
        &self,
        peer: &Arc<R>,
        via: Option<&Handle>,
    ) {
        let mut crew = self.crew.lock();
        let is_it = |(known, _): &(_, _)| std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(peer));
        if crew.note.is_some() && !crew.recipients.iter().any(is_it) {
            crew.recipients.push((peer.clone(), via.cloned()));
        }
    }

    pub(crate) fn record_path(&self, path: Path) {
        self.paths.fetch_or(1 << path as u8, Relaxed);
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = Path> {
        let used = self.paths.load(Relaxed);
        Path::ALL.iter().copied().filter(move |&path| used & (1 << path as u8) != 0)
    }

    /// Why the flight was stopped, if it was.
    pub(crate) fn stopped(&self) -> Option<&Error> {
        self.stopped.get()
    }

    /// Starts nothing more. The flight fails with `reason` unless all its work succeeds anyway.
    pub(crate) fn stop(self: &Arc<Self>, reason: &Error) {
        if self.stopped.set(reason.clone()).is_ok() {
            self.legs().for_each(|leg| leg.fail(reason));
            let transports = self.crew.lock().transports.clone();
            transports.iter().for_each(|transport| transport.abort(self));
        }
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        let unconfirmed = || self.unconfirmed.load(Relaxed);
        let outcome = self.completion.outcome()?;
        Some(outcome.map_err(|error| if unconfirmed() { error.unconfirmed() } else { error }))
    }

    /// Logs a failure that nobody will see, once the flight has both ended and been let go.
    pub(crate) fn forget(&self) {
        if self.half_forgotten.swap(true, AcqRel)
            && let Some(Err(error)) = self.outcome()
        {
            warn(format_args!("a transfer that nobody waited for failed: {error}"));
        }
    }

    /// Whether it would be over before another thread could wake to do it.
    pub(crate) fn is_small(&self) -> bool {
        self.len_bytes <= SMALL_BYTES && self.spans <= SMALL_SPANS
    }

    /// Does the transports' work on this thread until they have none, the flight is over, or the
    /// time is up. Returns how many transports it had, if they ran out of work.
    pub(crate) fn help(&self, until: Option<Instant>) -> Option<usize> {
        let crew = self.crew.lock().transports.clone();
        crew.iter().for_each(|transport| transport.attend());
        let spun = wait::spin(&mut Deadline::at(until), || {
            let moved = crew.iter().fold(false, |moved, transport| moved | transport.help());
            match (self.has_news(crew.len()), moved) {
                (true, _) => Step::Done,
                (_, true) => Step::Progress,
                _ => Step::Idle,
            }
        });
        crew.iter().for_each(|transport| transport.leave());
        (spun == Ok(false)).then_some(crew.len())
    }

    /// Sees a tiny transfer on this host through, if its peer is awake. That takes less time than
    /// the peer would spend on waking another thread of ours.
    pub(crate) fn help_if_tiny(&self) {
        let is_tiny = self.len_bytes <= TINY_BYTES && self.is_small();
        if is_tiny && !self.completion.has_fired() && self.paths().eq([Path::Shm]) {
            self.help(Some(Instant::now() + TINY_TIME));
        }
    }

    /// Helps briefly if the flight may be over sooner than two threads can be woken to say so, and
    /// then leaves the caller's core to the workers.
    pub(crate) fn help_before_awaiting(&self) {
        if self.len_bytes <= BRIEF_BYTES {
            self.help(Some(Instant::now() + BRIEF_TIME));
        }
        let crew = self.crew.lock().transports.clone();
        crew.into_iter().for_each(Transport::replace_waiter);
    }

    fn has_news(&self, crew_size: usize) -> bool {
        self.completion.has_fired() || self.crew_size.load(Acquire) != crew_size
    }

    /// Waits for the end, helping while there is work.
    pub(crate) fn wait(&self, deadline: &mut Deadline) -> Result<(), GaveUp> {
        while !self.completion.has_fired() {
            // An interrupt runs the caller's code, so it is asked for only while we attend nothing.
            let now = Instant::now();
            if let Some(crew_size) = self.help(deadline.check(now)?.map(|left| now + left)) {
                self.completion.signal().sleep(deadline, || self.has_news(crew_size))?;
            }
        }
        Ok(())
    }

    /// Counts how it ended, under the path that its caller is told.
    fn count(&self) {
        let tally = match self.completion.error().map(Error::kind) {
            None if self.len_bytes == 0 => return,
            None => Tally::Transfers,
            Some(ErrorKind::Cancelled) => Tally::Cancelled,
            Some(_) => Tally::Errors,
        };
        tally.add(Role::Caller, self.paths().last(), 1);
    }

    /// Runs when nothing has a hold: sends the notification if it is due, and otherwise ends.
    fn quiet(self: &Arc<Self>) {
        let mut crew = self.crew.lock();
        let (note, recipients) = (crew.note.take(), std::mem::take(&mut crew.recipients));
        drop(crew);
        if let (Some(note), None) = (note, self.completion.error()) {
            let (note, sending) = (Arc::new(note), Hold::new(self));
            for (recipient, via) in recipients {
                recipient.notify(Notice { note: note.clone(), via, hold: Hold::new(self) });
            }
            return sending.finish(Ok(()));
        }
        self.count();
        self.completion.fire(|| self.load.remove(self.legs.len().max(1)));
        let _transports = std::mem::take(&mut self.crew.lock().transports);
        self.forget();
    }
}

/// Keeps a flight from ending. Dropping one unfinished fails the flight rather than hang it.
pub(crate) struct Hold {
    pub(crate) flight: Arc<Flight>,
    result: Option<Result<()>>,
}

impl Hold {
    fn adopt(flight: Arc<Flight>) -> Self {
        Self { flight, result: None }
    }

    fn new(flight: &Arc<Flight>) -> Self {
        flight.completion.hold();
        Self::adopt(flight.clone())
    }

    pub(crate) fn finish(mut self, result: Result<()>) {
        self.result = Some(result);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let lost = || Err(Error::new(ErrorKind::System, "part of the transfer was dropped"));
        if let Err(error) = self.result.take().unwrap_or_else(lost) {
            self.flight.unconfirmed.fetch_or(error.may_still_land(), Relaxed);
            self.flight.completion.fail(error.clone());
            self.flight.stop(&error);
        }
        if self.flight.completion.release() {
            self.flight.quiet();
        }
    }
}

/// A notification for one peer. It is finished when the peer has queued it.
pub(crate) struct Notice {
    pub(crate) note: Arc<Note>,
    /// A handle that must be opened first, if the peer may not know us yet.
    pub(crate) via: Option<Handle>,
    pub(crate) hold: Hold,
}

impl fmt::Debug for Flight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Flight({} bytes, {:?})", self.len_bytes, self.outcome())
    }
}

#[cfg(test)]
mod tests;
