//! [`Queue`]: the tasks that a run has read and not yet started.
//!
//! It reads as far as helps the policy, and no further than memory allows: tasks may carry data,
//! and making them may put new blocks into the cache.

use std::collections::VecDeque;

use tensorweir_memory::{Result, Stream};

use super::state::State;
use super::{Block, Cache, Lease};
use crate::policy::{Access, Id, Turn};

/// Read before any one task, so that the first starts soon.
const MAX_BURST: usize = 512;
const MAX_CARRIED_BYTES: u64 = 8 << 20;

/// Blocks that are needed together, and what is to be done with them.
#[derive(Clone, Debug)]
pub struct Task<T> {
    /// Blocks that it only reads.
    pub read: Vec<Block>,
    /// Blocks that it may change.
    pub write: Vec<Block>,
    /// Given to the function that runs it.
    pub data: T,
    /// The memory that `data` holds, which limits how far a run reads ahead.
    pub carried_bytes: u64,
}

impl<T> Task<T> {
    /// With no blocks.
    pub fn new(data: T) -> Self {
        Self { read: Vec::new(), write: Vec::new(), data, carried_bytes: 0 }
    }

    /// Adds a block to read.
    #[must_use]
    pub fn read(mut self, block: &Block) -> Self {
        self.read.push(block.clone());
        self
    }

    /// Adds a block to change.
    #[must_use]
    pub fn write(mut self, block: &Block) -> Self {
        self.write.push(block.clone());
        self
    }
}

struct Queued<T> {
    task: Task<T>,
    /// An error is kept for the task's turn, so that what runs does not depend on how far we read.
    needs: Result<Vec<(Id, Access)>>,
    turn: Turn,
    put_bytes: u64,
}

/// A run in progress. Call [`fill`](Self::fill) and [`next`](Self::next) in turn.
pub struct Queue<'a, T> {
    cache: &'a Cache,
    tasks: VecDeque<Queued<T>>,
    is_leader: bool,
    carried_bytes: u64,
    put_bytes: u64,
}

impl<'a, T> Queue<'a, T> {
    pub(super) fn new(cache: &'a Cache) -> Result<Self> {
        let lead = |state: &mut State| {
            state.check_open().map(|()| !std::mem::replace(&mut state.has_leader, true))
        };
        let is_leader = cache.handle.update(lead)??;
        Ok(Self { cache, tasks: VecDeque::new(), is_leader, carried_bytes: 0, put_bytes: 0 })
    }

    /// Takes as many tasks as are of use now, and at least one if it has none.
    pub fn fill(&mut self, tasks: &mut impl Iterator<Item = Task<T>>) {
        let Ok(core) = self.cache.handle.core() else { return };
        let looks_ahead = self.is_leader && core.options.lookahead;
        // One is read for each that runs, so the queue shrinks only when it holds too much.
        let may_read = self.tasks.is_empty() || looks_ahead && self.has_room();
        if !may_read {
            return;
        }
        for _ in 0..MAX_BURST {
            let put_before = core.put_bytes();
            let Some(task) = tasks.next() else { return };
            let (put_bytes, needs) =
                (core.put_bytes() - put_before, self.cache.needs(&task.read, &task.write));
            let mut state = core.state.lock();
            let told = needs.as_deref().ok().filter(|_| looks_ahead);
            state.fetch_ahead(told.unwrap_or_default());
            let turn = told.map_or(Turn::Unannounced, |needs| state.policy.announce(needs));
            self.carried_bytes += task.carried_bytes.min(MAX_CARRIED_BYTES);
            self.put_bytes += put_bytes;
            self.tasks.push_back(Queued { task, needs, turn, put_bytes });

            if !(looks_ahead && self.has_room() && state.policy.wants_tasks(self.tasks.len())) {
                return;
            }
        }
    }

    fn has_room(&self) -> bool {
        self.carried_bytes < MAX_CARRIED_BYTES && self.put_bytes < self.cache.budget_bytes / 4
    }

    /// Waits for the first task's blocks. After an error that task is still the first.
    pub fn next(&mut self, stream: Option<&Stream>) -> Result<Option<(T, Lease)>> {
        let handle = &self.cache.handle;
        handle.core()?;
        let Some(first) = self.tasks.front_mut() else { return Ok(None) };
        let needs = first.needs.as_deref().map_err(Clone::clone)?;
        let lease = handle.reserve(needs, &mut first.turn, stream)?;
        let Queued { task, put_bytes, .. } = self.tasks.pop_front().expect("there is a first");
        self.carried_bytes -= task.carried_bytes.min(MAX_CARRIED_BYTES);
        self.put_bytes -= put_bytes;
        Ok(Some((task.data, lease)))
    }
}

impl<T> Drop for Queue<'_, T> {
    fn drop(&mut self) {
        // No block may be dropped while it is announced, so this comes before the tasks go.
        if self.is_leader {
            let _ = self.cache.handle.update(|state| {
                state.policy.abandon();
                state.has_leader = false;
            });
        }
    }
}
