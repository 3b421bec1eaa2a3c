//! [`Request`]: a transfer that has been described, and can be started again and again.

use std::cell::Cell;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tensorweir_memory::{ErrorKind, Lock};
use tensorweir_transfer::{Path, Transfer};

use crate::pairs::{self, Leg};
use crate::remote::Remote;
use crate::{Agent, Operation, Result, Status};

/// A caller that asks again within this time has nothing else to do.
const SPINNING: Duration = Duration::from_micros(100);
/// How long such a caller is kept to work on the transfer. Its turns double while it asks about no
/// other, since handing the work back and forth costs time.
const FIRST_TURN: Duration = Duration::from_micros(250);
const LONGEST_TURN: Duration = Duration::from_millis(8);

thread_local! {
    /// The address of the request that this thread last asked about, and its next turn.
    static STREAK: Cell<(usize, Duration)> = const { Cell::new((0, FIRST_TURN)) };
}

/// NIXL gives times by this clock.
fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// The figures of a request's latest run.
#[derive(Clone, Copy, Debug)]
pub struct Telemetry {
    /// When it started, by the monotonic clock.
    pub start: Duration,
    /// How long starting it took.
    pub post: Duration,
    /// From its start until it was seen to be over, or until now.
    pub transfer: Duration,
    /// What it moves.
    pub len_bytes: u64,
    /// Its descriptors.
    pub descs: usize,
}

struct Run {
    transfer: Arc<Transfer>,
    start: Duration,
    post: Duration,
    /// When the program last asked, up to the time that it saw the end.
    asked: Duration,
    outcome: Option<Result<()>>,
}

struct State {
    legs: Vec<Leg>,
    /// With the sender's name, or empty.
    notification: Vec<u8>,
    run: Option<Run>,
    is_released: bool,
}

/// Dropping one lets its transfer run on, until either end deregisters the memory.
pub struct Request {
    agent: Agent,
    target: Arc<Remote>,
    operation: Operation,
    /// What telemetry gives as its descriptors, unless it joins neighbours.
    descs: Option<usize>,
    state: Lock<State>,
}

impl State {
    fn check_kept(&self) -> Result<()> {
        let released = || Status::InvalidParam.error("the transfer's handle has been released");
        (!self.is_released).then_some(()).ok_or_else(released)
    }

    fn run(&mut self) -> Result<&mut Run> {
        self.check_kept()?;
        self.run.as_mut().ok_or_else(|| Status::NotPosted.error("the transfer was never started"))
    }
}

impl Request {
    pub(crate) fn new(
        agent: &Agent,
        target: Arc<Remote>,
        operation: Operation,
        legs: Vec<Leg>,
        descs: Option<usize>,
        message: &[u8],
    ) -> Self {
        let notification = if message.is_empty() { Vec::new() } else { agent.sign(message) };
        let state = Lock::new(State { legs, notification, run: None, is_released: false });
        Self { agent: agent.clone(), target, operation, descs, state }
    }

    /// Fails in a forked child, where a thread that is gone may hold the lock.
    fn state(&self) -> Result<MutexGuard<'_, State>> {
        self.agent.engine().map(|_| self.state.lock())
    }

    /// Starts it, and says whether it is over already. A message replaces the one that it had.
    pub fn post(&self, message: &[u8]) -> Result<bool> {
        let (engine, start) = (self.agent.engine()?, now());
        let state = &mut *self.state.lock();
        state.check_kept()?;
        self.target.check_loaded()?;
        if state.run.take_if(|run| run.transfer.is_done()).is_none() && state.run.is_some() {
            return Err(Status::RepostActive.error("the transfer is still running"));
        }
        if !message.is_empty() {
            state.notification = self.agent.sign(message);
        }
        let notification = Some(&state.notification[..]).filter(|bytes| !bytes.is_empty());
        let submit = |legs: &[Leg]| {
            engine.submit(legs.iter().map(|leg| leg.op(self.operation)), notification)
        };
        let transfer = submit(&state.legs).or_else(|error| {
            let is_wrong = error.kind() == ErrorKind::Invalid;
            let fewer = is_wrong.then(|| pairs::without_repeats(&state.legs, self.operation));
            state.legs = fewer.flatten().ok_or(error)?;
            submit(&state.legs)
        });
        let transfer = Arc::new(transfer.map_err(|error| self.target.blame(error))?);
        let asked = now();
        let run = Run { transfer, start, post: asked - start, asked, outcome: None };
        self.look(state.run.insert(run), asked)
    }

    fn look(&self, run: &mut Run, now: Duration) -> Result<bool> {
        if run.outcome.is_none() {
            run.asked = now;
            let outcome = || self.target.observe(run.transfer.wait());
            run.outcome = run.transfer.is_done().then(outcome);
        }
        run.outcome.clone().transpose().map(|done| done.is_some())
    }

    /// Whether it has succeeded, or why it failed.
    ///
    /// A caller that spins on this would only take a core from the copy. So one that has just asked
    /// is given to `lend`, with a short turn of work on the transfer to run.
    pub fn poll(&self, lend: impl FnOnce(&(dyn Fn() + Sync))) -> Result<bool> {
        let (own, (latest, next)) = (std::ptr::from_ref(self).addr(), STREAK.take());
        let (mut state, time) = (self.state()?, now());
        let run = state.run()?;
        let is_spinning = time.saturating_sub(run.asked) < SPINNING;
        if self.look(run, time)? {
            return Ok(true);
        }
        if !is_spinning {
            return Ok(false);
        }
        let transfer = run.transfer.clone();
        drop(state);
        let turn = if latest == own { next } else { FIRST_TURN };
        lend(&|| _ = transfer.is_done_within(turn));
        let is_done = self.look(self.state.lock().run()?, now())?;
        if !is_done {
            STREAK.set((own, LONGEST_TURN.min(2 * turn)));
        }
        Ok(is_done)
    }

    /// The figures of its latest run, unless that failed.
    pub fn telemetry(&self) -> Result<Telemetry> {
        let mut state = self.state()?;
        let run = state.run()?;
        self.look(run, now())?;
        let (start, post, len_bytes) = (run.start, run.post, run.transfer.len_bytes());
        let transfer = run.asked.saturating_sub(start);
        let descs = self.descs.unwrap_or_else(|| state.legs.iter().map(Leg::joined_pieces).sum());
        Ok(Telemetry { start, post, transfer, len_bytes, descs })
    }

    /// The slowest path that its latest run took.
    pub fn path(&self) -> Option<Path> {
        self.state().ok()?.run.as_ref()?.transfer.path()
    }

    /// Whether [`release`](Self::release) would have a transfer to stop.
    pub fn is_running(&self) -> bool {
        let runs = |run: &Run| !run.transfer.is_done();
        self.state().is_ok_and(|state| state.run.as_ref().is_some_and(runs))
    }

    /// Gives it up, and returns once its transfer no longer touches this process's memory. Fails,
    /// once, if a write may still land because its target is silent.
    pub fn release(&self) -> Result<()> {
        let Ok(mut state) = self.state() else { return Ok(()) };
        (state.is_released, state.legs) = (true, Vec::new());
        let running = state.run.as_ref().filter(|run| run.outcome.is_none());
        let Some(transfer) = running.map(|run| run.transfer.clone()) else { return Ok(()) };
        drop(state);
        transfer.cancel();
        self.state.lock().run.iter_mut().for_each(|run| run.outcome = Some(Ok(())));
        let unconfirmed = transfer.wait().err().filter(|error| error.may_still_land());
        unconfirmed.map_or(Ok(()), |error| Err(self.target.blame(error)))
    }
}
