//! [`Sender`]: the data path of one queue pair.
//!
//! It pulls chunks while it has credits, from each leg in turn, and posts each as one chain whose last
//! request alone is signalled. Completions return credits and pull more, on the poller's thread. After
//! a failure it keeps what was in flight until it is fenced, so no memory is reused under a request.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};

use tensorweir_memory::{Error, Lock};
use tensorweir_verbs::{Fault, MAX_CHAIN, Request};

use super::poller::{Cause, Ids, Port, Route};
use super::trip::{CHUNK_SPANS, Trip, Way};
use crate::crews::CONTROL;

/// Five chunks, each with the read that follows a write. 64 of these fill a queue of 2^14 entries.
pub(super) const DEPTH: u32 = 5 * CHAIN as u32;
pub(super) const CHAIN: usize = CHUNK_SPANS + 1;
const _: () = assert!(CHAIN <= MAX_CHAIN);
/// Enough for 400 Gb/s over 80 us, and little enough that rails share a transfer and a cancel is quick.
const FLYING_BYTES: usize = 4 << 20;

pub(super) trait SendQueue: Clone + Send + Sync + 'static {
    /// Posts one chain, and has its last request signalled.
    fn post(&self, requests: &[Request], ids: Ids) -> io::Result<()>;

    fn force_error(&self);
}

pub(super) enum Work {
    /// A leg to pull from.
    Way(Arc<Way>),
    /// A chunk whose staging is ready.
    Trip(Trip),
}

enum Cargo {
    Trip(Trip),
    /// Called if its requests succeed.
    Errand(Box<dyn FnOnce() + Send>),
}

/// Why a queue pair failed.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) cause: String,
    /// The number of the request that the other end refused, if that is why.
    refused: Option<u64>,
    /// Whether its own NIC would not take or carry out a request.
    pub(super) is_rejection: bool,
}

impl Failure {
    fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), refused: None, is_rejection: false }
    }

    fn not_taken(cause: &io::Error) -> Self {
        Self { is_rejection: true, ..Self::new(format_args!("a request was not taken: {cause}")) }
    }

    pub(super) fn is_refusal(&self) -> bool {
        self.refused.is_some()
    }
}

/// What was in flight on a queue pair that has been destroyed, each with whether it was refused.
pub(super) type Wreck = Vec<(Trip, bool)>;

struct State<Q> {
    /// Dropped in this order.
    attached: Option<(Q, Port)>,
    work: VecDeque<Work>,
    /// Each with the numbers of its requests.
    flying: VecDeque<(Cargo, std::ops::Range<u64>)>,
    flying_bytes: usize,
    requests: Vec<Request>,
    /// Who is told when it is fenced. Holds the sender until then.
    fencing: Option<Box<dyn FnOnce(Wreck) + Send>>,
}

pub(super) struct Sender<Q> {
    me: Weak<Self>,
    state: Lock<State<Q>>,
    /// Read without the lock, which a thread that posts keeps busy.
    failure: OnceLock<Failure>,
    /// How many chunks it has carried.
    carried: AtomicU64,
    on_failure: Box<dyn Fn() + Send + Sync>,
}

/// What must be done once the lock is released.
#[derive(Default)]
struct Afterwards {
    ended: Vec<(Trip, Option<Error>)>,
    failure: Option<Failure>,
}

impl<Q: SendQueue> Sender<Q> {
    /// A sender that posts nothing until it is started.
    pub(super) fn new(on_failure: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let state = State {
            attached: None,
            work: VecDeque::new(),
            flying: VecDeque::new(),
            flying_bytes: 0,
            requests: Vec::with_capacity(CHAIN),
            fencing: None,
        };
        let (state, on_failure) = (Lock::new(state), Box::new(on_failure));
        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            state,
            failure: OnceLock::new(),
            carried: 0.into(),
            on_failure,
        })
    }

    pub(super) fn start(&self, queue: Q, port: Port) {
        self.state.lock().attached = Some((queue, port));
    }

    /// Its queue, unless it has failed.
    pub(super) fn queue(&self) -> Option<Q> {
        let state = self.state.lock();
        state.attached.as_ref().filter(|_| self.failure().is_none()).map(|(queue, _)| queue.clone())
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    pub(super) fn carried(&self) -> u64 {
        self.carried.load(Relaxed)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.state.try_lock().is_none_or(|state| !state.flying.is_empty())
    }

    /// Takes work, or hands it back if it has failed.
    pub(super) fn submit(&self, work: Work) -> Option<Work> {
        let mut state = self.state.lock();
        if self.failure().is_some() {
            return Some(work);
        }
        state.work.push_back(work);
        self.pump(state);
        None
    }

    /// Has `post` post `count` requests of its own, and calls `done` if they succeed. The sender must
    /// have nothing else in flight.
    pub(super) fn errand(
        &self,
        count: usize,
        post: impl FnOnce(&Q, Ids) -> io::Result<()>,
        done: impl FnOnce() + Send + 'static,
    ) {
        let mut guard = self.state.lock();
        let (State { attached: Some((queue, port)), flying, .. }, None) =
            (&mut *guard, self.failure())
        else {
            return;
        };
        flying.push_back((
            Cargo::Errand(Box::new(done)),
            port.posted()..port.posted() + count as u64,
        ));
        let posted = port.post(count as u64, |ids| post(queue, ids));
        let has_failed =
            posted.is_err_and(|cause| self.failure.set(Failure::not_taken(&cause)).is_ok());
        drop(guard);
        if has_failed {
            (self.on_failure)();
        }
    }

    fn pump(&self, mut state: MutexGuard<'_, State<Q>>) {
        let mut afterwards = Afterwards::default();
        while self.failure().is_none() && state.post_next(&mut afterwards) {}
        // Under the lock: a later request that succeeded would vouch for those that were not taken.
        let has_failed =
            afterwards.failure.is_some_and(|failure| self.failure.set(failure).is_ok());
        drop(state);
        for (trip, error) in afterwards.ended {
            match error {
                Some(error) => trip.finish(Err(error)),
                None => trip.arrived(),
            }
        }
        if has_failed {
            (self.on_failure)();
        }
    }

    pub(super) fn fail(&self, cause: &str) {
        self.record(Failure::new(cause));
    }

    fn record(&self, failure: Failure) {
        if self.failure.set(failure).is_ok() {
            (self.on_failure)();
        }
    }

    /// Stops the queue pair at once, and returns the work that it had not posted. When the pair has
    /// been drained and destroyed, `then` is run on the control thread. Call it once.
    pub(super) fn fence(&self, then: impl FnOnce(Wreck) + Send + 'static) -> VecDeque<Work> {
        let (mut state, held) = (self.state.lock(), self.me.upgrade());
        self.failure.get_or_init(|| Failure::new("it was closed"));
        state.fencing = Some(Box::new(move |wreck| {
            then(wreck);
            drop(held);
        }));
        if let Some((queue, port)) = &mut state.attached {
            queue.force_error();
            port.detach();
        }
        std::mem::take(&mut state.work)
    }

    fn destroy(&self) {
        let attached = self.state.lock().attached.take();
        drop(attached);
        let mut state = self.state.lock();
        let refused = self.failure().and_then(|failure| failure.refused);
        let (flying, then) = (std::mem::take(&mut state.flying), state.fencing.take());
        drop(state);
        let trip = |(cargo, numbers): (Cargo, std::ops::Range<u64>)| match cargo {
            Cargo::Trip(trip) => Some((trip, refused.is_some_and(|it| numbers.contains(&it)))),
            Cargo::Errand(_) => None,
        };
        let wreck = flying.into_iter().filter_map(trip).collect();
        // A lease whose queue pair could not be made is drained too.
        if let Some(then) = then {
            then(wreck);
        }
    }
}

impl<Q: SendQueue> State<Q> {
    /// Says whether to go on.
    fn post_next(&mut self, afterwards: &mut Afterwards) -> bool {
        let Some((queue, port)) = &mut self.attached else { return false };
        if port.credits() < CHAIN as u64 || self.flying_bytes >= FLYING_BYTES {
            return false;
        }
        let trip = match self.work.pop_front() {
            None => return false,
            Some(Work::Trip(trip)) => trip,
            Some(Work::Way(way)) => {
                let Some(chunk) = way.pull() else { return true };
                self.work.extend((!chunk.is_last).then(|| Work::Way(way.clone())));
                Trip { way, staging: None, chunk }
            }
        };
        trip.requests(&mut self.requests);
        let (obstacle, count) = (trip.obstacle(), self.requests.len() as u64);
        if obstacle.is_some() || count == 0 {
            afterwards.ended.push((trip, obstacle));
            return true;
        }
        self.flying_bytes += trip.chunk.window.len_bytes;
        self.flying.push_back((Cargo::Trip(trip), port.posted()..port.posted() + count));
        if let Err(cause) = port.post(count, |ids| queue.post(&self.requests, ids)) {
            afterwards.failure = Some(Failure::not_taken(&cause));
        }
        afterwards.failure.is_none()
    }

    fn take_completed(&mut self, count: u64) -> Option<Cargo> {
        self.flying.front().filter(|(_, numbers)| numbers.end <= count)?;
        let (cargo, _) = self.flying.pop_front()?;
        if let Cargo::Trip(trip) = &cargo {
            self.flying_bytes -= trip.chunk.window.len_bytes;
        }
        Some(cargo)
    }
}

impl<Q: SendQueue> Route for Sender<Q> {
    fn completed(&self, count: u64) {
        loop {
            let mut state = self.state.lock();
            let Some(cargo) = state.take_completed(count) else { return };
            let is_last = state.flying.front().is_none_or(|(_, numbers)| numbers.end > count);
            self.pump(state);
            match cargo {
                Cargo::Trip(trip) => {
                    self.carried.store(self.carried() + 1, Relaxed);
                    trip.arrived();
                }
                Cargo::Errand(done) => done(),
            }
            if is_last {
                return;
            }
        }
    }

    fn failed(&self, cause: Cause) {
        self.record(match cause {
            Cause::Request(number, fault) => Failure {
                cause: fault.to_string(),
                refused: (fault == Fault::REFUSED).then_some(number),
                is_rejection: ![Fault::REFUSED, Fault::FLUSHED, Fault::UNANSWERED].contains(&fault),
            },
            Cause::Queue(cause) => {
                Failure::new(format_args!("its completion queue failed: {cause}"))
            }
        });
    }

    fn drained(&self) {
        if let Some(sender) = self.me.upgrade() {
            CONTROL.post(move || sender.destroy());
        }
    }
}
