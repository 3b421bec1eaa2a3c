//! [`Lease`]: a task's blocks, pinned.
//!
//! Each pin lives in the memory that is lent, so a clone that outlives its task keeps its own block
//! in place and no other.

use std::ops::Deref;
use std::sync::{Arc, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Instant;

use tensorweir_memory::wait::Deadline;
use tensorweir_memory::{Bytes, Error, ErrorKind, Event, Lock, Memory, Result, Stream};

use super::copy;
use super::core::Core;
use super::handle::Handle;
use super::home::Home;
use super::state::{Runner, State};
use crate::policy::{Access, Answer, Id, Request, Turn};

/// The streams that were given a lease's memory.
type Streams = Arc<Lock<Vec<Stream>>>;

struct Pin {
    cache: Handle,
    id: Id,
    access: Access,
    streams: Option<Streams>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.cache.update(|state| {
            if let Some(streams) = &self.streams {
                state.note_work(self.id, streams);
            }
            // What was spilled is stale now. Using its range again keeps the file short and warm.
            if let Some(record) = state.records.get_mut(self.id as usize)
                && self.access != Access::Read
                && matches!(record.home, Home::Spilled(_))
            {
                record.home = Home::Zeros;
            }
            state.policy.release(self.id, self.access);
        });
    }
}

/// A task's blocks as memories, those for reading first. A block stays in place, and dirty if it is
/// writable, until every clone of its memory is dropped.
pub struct Lease {
    memories: Vec<Memory>,
    cache: Handle,
    thread: ThreadId,
    /// What a stream must wait for before it uses the memories.
    ready: Vec<Event>,
    /// The blocks, if there are streams.
    ids: Vec<Id>,
    streams: Option<Streams>,
}

impl Lease {
    /// Lets another stream use the memories: it waits until they are ready, and their slots are not
    /// reused before the work that it has been given when they are dropped.
    pub fn share(&self, stream: &Stream) -> Result<()> {
        let Some(streams) = &self.streams else { return Ok(()) };
        if stream.device().is_host() {
            return self.wait();
        }
        let (mut streams, mut stream) = (streams.lock(), stream.clone());
        let raw = stream.as_raw();
        if streams.iter().all(|known| (known.as_raw(), known.device()) != (raw, stream.device())) {
            // For its own events too: a new stream may have the handle of one that was destroyed.
            self.ready.iter().try_for_each(|event| stream.wait(event))?;
            streams.push(stream);
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let wait = |event: &Event| event.wait_until(&mut Deadline::after(None));
        self.ready.iter().try_for_each(|event| wait(event).map_err(|_| Error::interrupted())?)
    }
}

impl Deref for Lease {
    type Target = [Memory];

    fn deref(&self) -> &[Memory] {
        &self.memories
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.memories.clear();
        let escaped = self.streams.as_ref().filter(|streams| Arc::strong_count(streams) > 1);
        let _ = self.cache.update(|state| {
            // A pin that outlives its task notes nothing yet, and later tasks must wait all the same.
            if let Some(streams) = escaped {
                for &id in &self.ids {
                    if state.policy.is_present(id) {
                        state.note_work(id, streams);
                    }
                }
            }
            state.runner(self.thread).leases -= 1;
        });
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lease").field(&self.memories).finish()
    }
}

impl State {
    pub(super) fn fetch_ahead(&self, needs: &[(Id, Access)]) {
        for &(id, _) in needs {
            std::hint::black_box(self.records.get(id as usize).map(|record| record.len_bytes));
            self.policy.fetch_ahead(id);
        }
    }

    /// Has a block's later users wait for the work that these streams have been given. It is done
    /// under the cache's lock, so that a stream's later event is never replaced by an earlier.
    fn note_work(&mut self, id: Id, streams: &Streams) {
        for stream in streams.lock().iter_mut() {
            // This fails only if the device has, whose kernels then touch nothing more.
            if let Ok(event) = stream.record() {
                self.note_event(id, stream.as_raw(), event);
            }
        }
    }

    fn runner(&mut self, thread: ThreadId) -> &mut Runner {
        let known = self.runners.iter().position(|it| it.thread == thread);
        let idle = || self.runners.iter().position(|it| it.leases == 0 && !it.is_stuck);
        let index = known.or_else(idle).unwrap_or_else(|| {
            self.runners.push(Runner { thread, leases: 0, is_stuck: false });
            self.runners.len() - 1
        });
        self.runners[index].thread = thread;
        &mut self.runners[index]
    }

    /// Whether another thread is in a task that will end.
    fn may_be_unpinned(&self, thread: ThreadId) -> bool {
        self.runners.iter().any(|it| it.thread != thread && it.leases > 0 && !it.is_stuck)
    }

    fn pinned_error(&self, need_bytes: u64, budget_bytes: u64) -> Error {
        let (need, budget) = (Bytes(need_bytes), Bytes(budget_bytes));
        Error::new(
            ErrorKind::Resource,
            format_args!(
                "the task needs {need}, but {} of the budget of {budget} is pinned by tensors that \
                 are still in use\n  drop or copy the tensors that were kept from earlier tasks, or \
                 raise the budget",
                Bytes(self.policy.pinned_bytes())
            ),
        )
    }
}

/// When a reservation began to wait, if it has.
type Waiting = Option<(Instant, Deadline)>;

fn deadline(waiting: &mut Waiting) -> &mut Deadline {
    &mut waiting.get_or_insert_with(|| (Instant::now(), Deadline::after(None))).1
}

impl Handle {
    /// Reserves for a task that is not announced yet, as the next in the order.
    pub(super) fn reserve_next(
        &self,
        needs: &[(Id, Access)],
        stream: Option<&Stream>,
    ) -> Result<Lease> {
        let core = self.core()?;
        let mut state = core.state.lock();
        state.fetch_ahead(needs);
        let mut turn =
            if state.has_leader { Turn::Unannounced } else { state.policy.announce(needs) };
        let leads = turn == Turn::Announced;
        state.has_leader |= leads;
        let (mut state, lease) = self.lease(core, state, needs, &mut turn);
        if leads {
            state.has_leader = false;
            state.policy.abandon();
        }
        drop(state);
        ready(lease?, stream)
    }

    /// A task may have had its turn despite an error, and then is no longer announced.
    pub(super) fn reserve(
        &self,
        needs: &[(Id, Access)],
        turn: &mut Turn,
        stream: Option<&Stream>,
    ) -> Result<Lease> {
        let core = self.core()?;
        let state = core.state.lock();
        state.fetch_ahead(needs);
        let (state, lease) = self.lease(core, state, needs, turn);
        drop(state);
        ready(lease?, stream)
    }

    /// The lock must be let go of before the lease is dropped.
    fn lease<'a>(
        &self,
        core: &'a Core,
        state: MutexGuard<'a, State>,
        needs: &[(Id, Access)],
        turn: &mut Turn,
    ) -> (MutexGuard<'a, State>, Result<Lease>) {
        let (thread, mut waiting) = (thread::current().id(), None);
        let mut request = Request::new(needs, *turn);
        let (mut state, mut result) =
            self.find_room(core, state, &mut request, thread, &mut waiting);
        if result.is_ok() {
            *turn = Turn::Unannounced;
            state.runner(thread).leases += 1;
            while result.is_ok() && needs.iter().any(|&(id, _)| state.policy.is_loading(id)) {
                (state, result) = core.sleep(state, deadline(&mut waiting));
            }
            let failed = needs.iter().find(|&&(id, _)| !state.policy.is_present(id));
            result = result.and(state.check_open()).and_then(|()| match failed {
                Some((id, _)) => Err(state.failed_loads[id].clone()),
                None => Ok(()),
            });
            if result.is_err() {
                state.runner(thread).leases -= 1;
                needs.iter().for_each(|&(id, access)| state.policy.cancel(id, access));
            }
        }
        if let Some((since, _)) = waiting {
            state.stall_time += since.elapsed();
        }
        if result.is_err() {
            state.policy.withdraw(&mut request);
            self.act(core, &mut state);
            core.wake(&state);
        }
        let lease = result.map(|()| self.lend(core, &state, needs, thread));
        (state, lease)
    }

    fn find_room<'a>(
        &self,
        core: &'a Core,
        mut state: MutexGuard<'a, State>,
        request: &mut Request<'_>,
        thread: ThreadId,
        waiting: &mut Waiting,
    ) -> (MutexGuard<'a, State>, Result<()>) {
        let failed_before = state.failed_stores.0;
        let result = loop {
            if let Err(closed) = state.check_open() {
                break Err(closed);
            }
            let answer = state.policy.reserve(request);
            self.act(core, &mut state);
            match answer {
                Answer::Granted => break Ok(()),
                Answer::TooLarge(need_bytes) => break Err(core.too_large("the task", need_bytes)),
                Answer::Pinned(need_bytes) if !state.may_be_unpinned(thread) => {
                    break Err(state.pinned_error(need_bytes, core.options.budget_bytes));
                }
                Answer::Pinned(_) => state.runner(thread).is_stuck = true,
                Answer::Wait => match state.check_stores(failed_before) {
                    Ok(()) if state.policy.in_flight() == 0 => continue,
                    Ok(()) => {}
                    failed => break failed,
                },
            }
            let waited;
            (state, waited) = core.sleep(state, deadline(waiting));
            state.runner(thread).is_stuck = false;
            if waited.is_err() {
                break waited;
            }
        };
        (state, result)
    }

    /// Hands the pins of these blocks, and one of the thread's leases, to the result.
    fn lend(&self, core: &Core, state: &State, needs: &[(Id, Access)], thread: ThreadId) -> Lease {
        let streams = (!core.options.device.is_host()).then(Streams::default);
        let lend = |&(id, access): &(Id, Access)| {
            let pin = Pin { cache: self.clone(), id, access, streams: streams.clone() };
            state.memory(id).lend(access != Access::Read, pin)
        };
        let memories = needs.iter().map(lend).collect();
        let ready = needs.iter().flat_map(|&(id, _)| state.events_of(id)).cloned().collect();
        let ids = needs.iter().filter(|_| streams.is_some()).map(|&(id, _)| id).collect();
        Lease { memories, cache: self.clone(), thread, ready, ids, streams }
    }

    pub(super) fn get(&self, id: Id, into: &Memory, stream: Option<&Stream>) -> Result<()> {
        let (core, thread) = (self.core()?, thread::current().id());
        loop {
            let mut state = core.state.lock();
            state.check_open()?;
            if state.policy.is_present(id) {
                state.policy.pin(id);
                state.runner(thread).leases += 1;
                let lease = self.lend(core, &state, &[(id, Access::Read)], thread);
                drop(state);
                return copy(into, &ready(lease, None)?[0], stream);
            }
            let (home, version) =
                (state.records[id as usize].home.clone(), state.policy.version(id));
            drop(state);
            home.read(core, into, stream)?;
            // Another thread may have written the block, and had it saved over what we were reading.
            if core.state.lock().policy.version(id) == version {
                return Ok(());
            }
        }
    }
}

fn ready(lease: Lease, stream: Option<&Stream>) -> Result<Lease> {
    stream.map_or_else(|| lease.wait(), |stream| lease.share(stream)).map(|()| lease)
}
