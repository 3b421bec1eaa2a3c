//! Carrying out the policy's actions.
//!
//! On a GPU a slot is given away at once, while kernels may still be using it: the inward stream
//! waits for them, and each later user waits for the inward stream. So a load from pinned memory
//! counts as done once it is queued, and the calling thread runs on ahead of the device.

use std::ops::Range;

use tensorweir_memory::{Event, Memory, Result, Stream};

use super::core::{Core, new_arena};
use super::handle::Handle;
use super::home::Home;
use super::state::State;
use crate::crews::{INWARD, OUTWARD};
use crate::files;
use crate::policy::{Action, Id, Slot};

const POISON: u8 = 0xdb;
/// Clearing this much, or copying it to or from the page cache, costs less than handing it to a thread.
const MAX_INLINE_BYTES: usize = 128 << 10;

fn in_arena(range: &Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl State {
    fn end_load(&mut self, id: Id, moved_bytes: usize, result: Result<()>) {
        self.policy.loaded(id, result.is_ok());
        match result {
            Ok(()) => self.bytes_in += moved_bytes as u64,
            Err(error) => drop(self.failed_loads.insert(id, error)),
        }
    }

    fn end_store(&mut self, id: Id, result: Result<Home>) {
        self.policy.stored(id, result.is_ok());
        match result {
            Ok(home) => {
                self.records[id as usize].home = home;
                self.bytes_out += self.records[id as usize].len_bytes as u64;
            }
            Err(error) => self.failed_stores = (self.failed_stores.0 + 1, Some(error)),
        }
    }

    /// Queues work that fills a block's slot, which its users then wait for.
    fn fill(
        &mut self,
        id: Id,
        work: impl FnOnce(&mut Stream, &Memory) -> Result<()>,
    ) -> Result<()> {
        let mut inward = self.means().inward.clone();
        work(&mut inward, &self.memory(id))?;
        if !inward.device().is_host() {
            self.note_event(id, inward.as_raw(), inward.record()?);
        }
        Ok(())
    }

    fn evict(&mut self, id: Id, slot: &Slot, poisons: bool) {
        let (events, _apart) = (self.events.remove(&id), self.apart.remove(&id));
        let Some(means) = &mut self.means else { return };
        // These fail only if the device has, and then so does everything after them.
        for (_, event) in events.iter().flatten() {
            let _ = means.inward.wait(event);
        }
        if let (true, &Slot::At(start)) = (poisons, slot) {
            let range = start as usize..start as usize + self.records[id as usize].len_bytes;
            let memory = means.arena.memory().slice(range).expect("a slot is inside the arena");
            let _ = means.inward.clone().fill(&memory, POISON);
        }
    }
}

impl Handle {
    pub(super) fn act(&self, core: &Core, state: &mut State) {
        while let Some(action) = state.policy.next_action() {
            match action {
                Action::Evict(id, slot) => state.evict(id, &slot, core.options.poisons),
                Action::Load(id, needs_bytes) => {
                    state.failed_loads.remove(&id);
                    match self.load(core, state, id, needs_bytes) {
                        Ok(None) => {}
                        Ok(Some(moved_bytes)) => state.end_load(id, moved_bytes, Ok(())),
                        Err(error) => state.end_load(id, 0, Err(error)),
                    }
                }
                Action::Store(id) if core.options.device.is_host() => self.spill(core, state, id),
                Action::Store(id) => self.download(state, id),
                Action::Forget(id) => {
                    state.failed_loads.remove(&id);
                    state.records.get_mut(id as usize).map(std::mem::take);
                }
            }
        }
    }

    /// Starts a load. If it is over already, returns the bytes that moved.
    fn load(
        &self,
        core: &Core,
        state: &mut State,
        id: Id,
        needs_bytes: bool,
    ) -> Result<Option<usize>> {
        let (device, len_bytes) = (core.options.device, state.records[id as usize].len_bytes);
        if let Slot::Apart(ranges) = state.policy.slot(id) {
            ranges.iter().for_each(|range| state.means().arena.discard(in_arena(range)));
            let arena = new_arena(&core.options, core.above, len_bytes)?;
            state.apart.insert(id, arena.memory().clone());
        }
        let (this, into) = (self.clone(), state.memory(id));
        let done = move |moved_bytes, result| {
            let _ = this.update(|state| state.end_load(id, moved_bytes, result));
        };
        match state.records[id as usize].home.clone() {
            _ if !needs_bytes || len_bytes == 0 => {
                return state.fill(id, |_, _| Ok(())).map(|()| Some(0));
            }
            Home::Zeros if !device.is_host() || len_bytes <= MAX_INLINE_BYTES => {
                return state.fill(id, |stream, into| stream.fill(into, 0)).map(|()| Some(0));
            }
            Home::Pinned(from) => {
                return state
                    .fill(id, |stream, into| stream.copy(into, &from))
                    .map(|()| Some(len_bytes));
            }
            // What we spilled is still in the page cache, unlike a checkpoint.
            Home::Spilled(range) if len_bytes <= MAX_INLINE_BYTES && !core.is_direct(state) => {
                return files::run(range.read(&into, false)).map(|()| Some(len_bytes));
            }
            home if device.is_host() => {
                let moved_bytes = if matches!(home, Home::Zeros) { 0 } else { len_bytes };
                let chunks = home.chunks(&into, core.is_direct(state));
                files::start(chunks, move |result| done(moved_bytes, result));
            }
            Home::Lower(block) => {
                let (this, mut inward) = (self.clone(), state.means().inward.clone());
                INWARD.post(move || {
                    let mut upload = || {
                        let lease = this.core()?.lower().acquire(
                            std::slice::from_ref(&block),
                            &[],
                            None,
                        )?;
                        inward.copy(&into, &lease[0])?;
                        inward.finish()
                    };
                    let result = upload();
                    drop(into);
                    done(len_bytes, result);
                });
            }
            home => {
                let (this, is_direct) = (self.clone(), core.is_direct(state));
                INWARD.post(move || this.settle_in_host(id, &home, len_bytes, is_direct));
            }
        }
        Ok(None)
    }

    /// A block's first load from a checkpoint, which leaves it in pinned memory for the next.
    fn settle_in_host(self, id: Id, home: &Home, len_bytes: usize, is_direct: bool) {
        let pinned = self.allocate_home(len_bytes);
        let chunks = pinned.as_ref().ok().map(|into| home.chunks(into, is_direct));
        let done = move |result: Result<()>| {
            let _ = self.update(|state| {
                let result = result.and(pinned).and_then(|from| {
                    state.records[id as usize].home = Home::Pinned(from.clone());
                    state.fill(id, |stream, into| stream.copy(into, &from))
                });
                state.end_load(id, len_bytes, result);
            });
        };
        match chunks {
            Some(chunks) => files::start(chunks, done),
            None => done(Ok(())),
        }
    }

    fn allocate_home(&self, len_bytes: usize) -> Result<Memory> {
        let options = &self.core()?.options;
        options.device.allocate_pinned(len_bytes, &options.name)
    }

    /// Starts a store from the host.
    fn spill(&self, core: &Core, state: &mut State, id: Id) {
        let (this, from) = (self.clone(), state.memory(id));
        if from.len_bytes() == 0 {
            return state.end_store(id, Ok(Home::Zeros));
        }
        let spill = state.means().spill.as_ref().expect("a cache on the host has spill files");
        let range = match spill {
            Ok(spill) => spill.take(from.len_bytes()),
            Err(error) => return state.end_store(id, Err(error.clone())),
        };
        let is_direct = core.is_direct(state);
        let chunks = range.write(&from, is_direct);
        if from.len_bytes() <= MAX_INLINE_BYTES && !is_direct {
            return state.end_store(id, files::run(chunks).map(|()| Home::Spilled(range)));
        }
        files::start(chunks, move |result| {
            let home = result.map(|()| Home::Spilled(range));
            let _ = this.update(|state| state.end_store(id, home));
        });
    }

    /// Starts a store from a GPU, after the kernels that were given the block.
    fn download(&self, state: &State, id: Id) {
        let (this, from, outward) = (self.clone(), state.memory(id), state.means().outward.clone());
        let events: Vec<_> = state.events_of(id).cloned().collect();
        let home = state.records[id as usize].home.clone();
        OUTWARD.post(move || {
            let home = this.save(&from, home, outward, &events);
            drop(from);
            let _ = this.update(|state| state.end_store(id, home));
        });
    }

    fn save(
        &self,
        from: &Memory,
        home: Home,
        mut outward: Stream,
        after: &[Event],
    ) -> Result<Home> {
        let mut copy = |to: &Memory| {
            after.iter().try_for_each(|event| outward.wait(event))?;
            outward.copy(to, from)?;
            outward.finish()
        };
        let Some(lower) = &self.core()?.lower else {
            let to = match home {
                Home::Pinned(memory) => memory,
                _ => self.allocate_home(from.len_bytes())?,
            };
            return copy(&to).map(|()| Home::Pinned(to));
        };
        let block = match home {
            Home::Lower(block) => block,
            _ => lower.zeros(from.len_bytes())?,
        };
        copy(&lower.overwrite(&block)?[0])?;
        Ok(Home::Lower(block))
    }
}
