//! [`Scope`] and [`Exchange`]: who shares a buffer, and when it goes.
//!
//! A close may come from any thread, even from a garbage collector in the middle of a call. So it
//! only records what is to go. Whoever next has the state to itself lets go of that.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use tensorweir_memory::device::RowType;
use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::wait::Signal;
use tensorweir_memory::{Device, Error, Event, Lock, Result, Stream};
use tensorweir_transfer::{EngineOptions, Tensor};

use crate::buffer::Buffer;
use crate::group::{Group, Roster};
use crate::patience::Patience;
use crate::{Call, Geometry, Route, Routed};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How to make a scope.
#[derive(Clone, Debug)]
pub struct ScopeOptions {
    /// How long a call waits for ranks that are alive but late. By default, 10 minutes.
    pub timeout: Duration,
    /// For the engine, which scopes with the same options share. Without a `host`, it listens on
    /// loopback if all ranks are on this host, and otherwise on an interface that reaches the rest.
    pub engine: EngineOptions,
    /// How the name of the interface to prefer for that begins.
    pub interface: Option<String>,
    /// A host that all ranks reach. The interface that leads to it is the next choice.
    pub landmark: Option<String>,
    /// This rank's number in the whole job, for errors to give beside its number in the group.
    pub job_rank: Option<usize>,
}

impl Default for ScopeOptions {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            engine: EngineOptions { timeout: DEFAULT_TIMEOUT, ..EngineOptions::default() },
            interface: None,
            landmark: None,
            job_rank: None,
        }
    }
}

/// What a call has to itself.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) buffers: HashMap<Geometry, Buffer>,
    /// `None` for a rank that is alone.
    pub(crate) group: Option<Group>,
    /// The last round that this rank has posted.
    pub(crate) round: u64,
    /// Whether that round's call failed here.
    pub(crate) has_failed: bool,
    /// Passes when a device has done the work of the last call.
    pub(crate) last_work: Event,
}

impl State {
    pub(crate) fn discard(&mut self, geometry: &Geometry) {
        if let (Some(buffer), Some(group)) = (self.buffers.remove(geometry), &mut self.group) {
            group.release(buffer.rounds);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // It waits for the ranks that are still reading the buffers.
        self.group = None;
    }
}

pub(crate) struct Shared {
    pub(crate) id: u64,
    pub(crate) rank: usize,
    pub(crate) names: Arc<[String]>,
    timeout: Duration,
    /// `None` once closed.
    roster: Lock<Option<Roster>>,
    state: Lock<State>,
    vacated: Signal,
    /// The open exchanges of each geometry.
    claims: Lock<HashMap<Geometry, usize>>,
    is_closed: AtomicBool,
    is_untidy: AtomicBool,
    exchanges: AtomicU64,
    copies: AtomicU64,
}

impl Shared {
    /// Runs a call when no other thread is in one.
    pub(crate) fn take_turn<R>(
        &self,
        call: impl FnOnce(&mut State, Patience<'_>) -> Result<R>,
    ) -> Result<R> {
        let (mut patience, mut state) = (Patience::new(self.timeout, &self.is_closed), None);
        let is_free = || {
            state = self.state.try_lock();
            state.is_some()
        };
        let waited = self.vacated.wait(&mut patience.deadline, is_free);
        waited.map_err(|why| patience.explain(why, "another thread's call in this scope"))?;
        let result = match state.filter(|_| !self.is_closed.load(Relaxed)) {
            Some(mut state) => call(&mut state, patience),
            None => Err(Error::closed("the scope")),
        };
        self.tidy();
        result
    }

    /// Lets go of what was closed, unless a call is under way, whose end then does.
    fn tidy(&self) {
        // Either a closer finds the state free, or its holder sees the flag after letting go.
        fence(SeqCst);
        while self.is_untidy.load(SeqCst)
            && let Some(mut state) = self.state.try_lock()
        {
            self.is_untidy.store(false, SeqCst);
            if self.is_closed.load(SeqCst) {
                *state = State::default();
            }
            let mut unclaimed: Vec<_> = state.buffers.keys().cloned().collect();
            unclaimed.retain(|geometry| !self.claims.lock().contains_key(geometry));
            unclaimed.iter().for_each(|geometry| state.discard(geometry));
            drop(state);
            fence(SeqCst);
        }
        self.vacated.notify_all();
    }
}

/// One model's place among the ranks. Its calls must come in the same order on every rank, and have
/// no order with those of any other scope. Clones are the same scope, which lasts until it is closed
/// or it and all its exchanges are dropped.
#[derive(Clone)]
pub struct Scope {
    shared: Arc<ForkGuard<Shared>>,
    rank: usize,
    ranks: usize,
}

impl Scope {
    /// Forms a scope with the other ranks, which must make this call too. `all_gather` takes this
    /// rank's bytes and returns those of all ranks, in order. It is called two or three times, and
    /// never after this returns.
    pub fn new(
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
        options: ScopeOptions,
    ) -> Result<Self> {
        if options.timeout.is_zero() {
            return Err(Error::invalid("a scope's timeout must be more than zero"));
        }
        let scope = Self::of(Roster::new(&mut all_gather, &options)?, options.timeout)?;
        scope.shared()?.take_turn(|state, mut patience| {
            state.group.as_mut().map_or(Ok(()), |group| group.prepare(&mut patience))
        })?;
        Ok(scope)
    }

    fn of(roster: Roster, timeout: Duration) -> Result<Self> {
        let (mut state, rank, ranks) = (State::default(), roster.rank, roster.names.len());
        state.group = Group::new(&roster)?;
        let shared = Shared {
            id: roster.scope,
            rank,
            names: roster.names.clone(),
            timeout,
            roster: Lock::new(Some(roster)),
            state: Lock::new(state),
            vacated: Signal::default(),
            claims: Lock::default(),
            is_closed: false.into(),
            is_untidy: false.into(),
            exchanges: 0.into(),
            copies: 0.into(),
        };
        Ok(Self { shared: Arc::new(ForkGuard::new(shared)), rank, ranks })
    }

    fn shared(&self) -> Result<&Shared> {
        self.shared.get().ok_or_else(|| Error::forked("this scope"))
    }

    /// A new scope of the same ranks, for a copy of the model. This waits for nobody: the `n`-th
    /// copy of a scope on one rank works with its `n`-th copy on the others.
    pub fn copy(&self) -> Result<Self> {
        let shared = self.shared()?;
        let roster = shared.roster.lock().clone().ok_or_else(|| Error::closed("the scope"))?;
        Self::of(roster.copy(shared.copies.fetch_add(1, Relaxed)), shared.timeout)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// A layer's claim on the buffer of this geometry, which its first call builds. This waits for
    /// nobody, but all ranks must make their exchanges in the same order.
    pub fn exchange(&self, geometry: Geometry) -> Result<Exchange> {
        let (shared, row) = (self.shared()?, geometry.check(self.ranks)?);
        if shared.is_closed.load(Relaxed) {
            return Err(Error::closed("the scope"));
        }
        *shared.claims.lock().entry(geometry.clone()).or_default() += 1;
        let number = shared.exchanges.fetch_add(1, Relaxed);
        Ok(Exchange { scope: self.clone(), geometry, row, number, is_closed: false.into() })
    }

    /// Closes it with all its exchanges. It waits only for ranks that are still reading its last
    /// call's rows. Another thread's call in this scope fails.
    pub fn close(&self) {
        let Ok(shared) = self.shared() else { return };
        let _roster = shared.roster.lock().take();
        shared.is_closed.store(true, SeqCst);
        shared.is_untidy.store(true, SeqCst);
        shared.tidy();
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope(rank {} of {})", self.rank, self.ranks)
    }
}

/// One layer's dispatch and combine. Dropping it closes it.
#[derive(Debug)]
pub struct Exchange {
    scope: Scope,
    geometry: Geometry,
    pub(crate) row: RowType,
    number: u64,
    is_closed: AtomicBool,
}

impl Exchange {
    /// Its shape.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    pub(crate) fn shared(&self) -> Result<&Shared> {
        if self.is_closed.load(Relaxed) {
            Err(Error::closed("the exchange"))
        } else {
            self.scope.shared()
        }
    }

    /// How many of its scope's exchanges were made before it, and after it.
    pub(crate) fn layer(&self, shared: &Shared) -> [u64; 2] {
        [self.number, shared.exchanges.load(Relaxed) - self.number - 1]
    }

    /// Any call of this exchange, ordered on a stream of the tensors' device.
    pub fn on<'a>(&'a self, stream: &'a mut Stream) -> Call<'a> {
        Call::new(self, stream)
    }

    /// [`Call::dispatch`] on the host.
    pub fn dispatch(&self, x: &Tensor, expert_ids: &Tensor, weights: &Tensor) -> Result<Routed> {
        self.on(&mut Device::Cpu.stream()?).dispatch(x, expert_ids, weights)
    }

    /// [`Call::combine`] on the host.
    pub fn combine(&self, expert_output: &Tensor, route: &Route) -> Result<Tensor> {
        Ok(self.on(&mut Device::Cpu.stream()?).combine(expert_output, route)?.rows)
    }

    /// Gives up this layer's claim. The buffer goes with the last one.
    pub fn close(&self) {
        let Ok(shared) = self.scope.shared() else { return };
        if self.is_closed.swap(true, Relaxed) {
            return;
        }
        let mut claims = shared.claims.lock();
        let count = claims.get_mut(&self.geometry).expect("an open exchange has a claim");
        *count -= 1;
        if *count == 0 {
            claims.remove(&self.geometry);
            drop(claims);
            shared.is_untidy.store(true, SeqCst);
            shared.tidy();
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.close();
    }
}
