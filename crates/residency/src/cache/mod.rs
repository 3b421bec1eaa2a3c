//! [`Cache`]: the policy, joined to memory, files and streams.
//!
//! One lock guards a cache's state. Nothing waits under it, and no block or lent memory of the same
//! cache is dropped under it. A GPU's cache may take the lock of the host's cache below it, and
//! never the reverse.

mod core;
mod handle;
mod home;
mod lease;
mod moves;
mod options;
mod queue;
mod state;

use std::fmt;
use std::sync::Arc;

use self::core::Core;
use handle::Handle;
use home::Home;
pub use lease::Lease;
pub use options::{Options, Stats};
pub use queue::{Queue, Task};
use tensorweir_memory::{Device, Error, Memory, Result, Stream};

use crate::Part;
use crate::policy::{Access, Id, Turn};

struct Owned {
    cache: Handle,
    id: Id,
    len_bytes: usize,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.cache.update(|state| state.policy.remove(self.id));
    }
}

/// Bytes that a cache keeps, wherever they are. They are freed with the last clone.
#[derive(Clone)]
pub struct Block(Arc<Owned>);

impl Block {
    /// Its length.
    pub fn len_bytes(&self) -> usize {
        self.0.len_bytes
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({}, {} bytes)", self.0.id, self.0.len_bytes)
    }
}

/// Keeps blocks within a budget on a device, over a slower tier. Threads may share it. Dropping it
/// closes it.
///
/// A call that takes a stream orders its work with that stream's. With none, it waits instead.
pub struct Cache {
    handle: Handle,
    device: Device,
    budget_bytes: u64,
}

impl Cache {
    /// An empty cache. On a GPU it allocates its whole budget now, and on the host as it fills.
    pub fn new(options: Options) -> Result<Self> {
        Self::below(None, options)
    }

    /// `above` is the GPU whose tier below this is.
    fn below(above: Option<Device>, options: Options) -> Result<Self> {
        let (device, budget_bytes) = (options.device, options.budget_bytes);
        Ok(Self { handle: Handle::new(Core::new(options, above)?), device, budget_bytes })
    }

    /// Where tasks get their blocks.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its budget.
    pub fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    fn add(&self, len_bytes: usize, home: Home) -> Result<Block> {
        let id = self.handle.core()?.add(len_bytes, home)?;
        Ok(Block(Arc::new(Owned { cache: self.handle.clone(), id, len_bytes })))
    }

    /// A block of zeros, which takes no room until it is used.
    pub fn zeros(&self, len_bytes: usize) -> Result<Block> {
        self.add(len_bytes, Home::Zeros)
    }

    /// A block that is read from checkpoint files whenever it is needed. If a task writes it, it is
    /// spilled like any other, and the checkpoint stays as it is.
    pub fn stream(&self, parts: Vec<Part>) -> Result<Block> {
        let len_bytes = parts.iter().map(Part::len_bytes).sum();
        let home = match &self.handle.core()?.lower {
            Some(lower) => Home::Lower(lower.stream(parts)?),
            None => Home::Parts(parts.into()),
        };
        self.add(len_bytes, home)
    }

    /// A block with a copy of a memory, which is not touched after this returns.
    pub fn put(&self, from: &Memory, stream: Option<&Stream>) -> Result<Block> {
        let block = self.zeros(from.len_bytes())?;
        let lease = self.overwrite(&block)?;
        copy(&lease[0], from, stream)?;
        self.handle.core()?.note_put(from.len_bytes());
        Ok(block)
    }

    /// Copies a block into a memory of its length. It needs no room, so it works on a full disk too.
    pub fn get(&self, block: &Block, into: &Memory, stream: Option<&Stream>) -> Result<()> {
        check_destination(into, block.len_bytes())?;
        self.handle.get(self.id_of(block)?, into, stream)
    }

    /// A copy of a block.
    pub fn to_vec(&self, block: &Block) -> Result<Vec<u8>> {
        let copy = Memory::from(vec![0; block.len_bytes()]);
        self.get(block, &copy, None).map(|()| copy.to_vec())
    }

    /// Pins blocks for one task. If an order of such calls repeats, the cache learns it.
    pub fn acquire(
        &self,
        read: &[Block],
        write: &[Block],
        stream: Option<&Stream>,
    ) -> Result<Lease> {
        self.handle.reserve_next(&self.needs(read, write)?, stream)
    }

    /// The same for blocks that are chosen by data, such as experts, and so follow no order.
    pub fn acquire_unordered(
        &self,
        read: &[Block],
        write: &[Block],
        stream: Option<&Stream>,
    ) -> Result<Lease> {
        self.handle.reserve(&self.needs(read, write)?, &mut Turn::Unordered, stream)
    }

    /// Starts loading blocks that are about to be acquired, in order, within a quarter of the budget.
    pub fn prefetch(&self, blocks: &[Block]) -> Result<()> {
        let mut left_bytes = self.budget_bytes as i64 / 4;
        let fitting = blocks.iter().take_while(|block| {
            left_bytes -= block.len_bytes() as i64;
            left_bytes >= 0
        });
        let ids = fitting.map(|block| self.id_of(block)).collect::<Result<Vec<_>>>()?;
        self.handle.update(|state| state.policy.prefetch(&ids))
    }

    /// Runs tasks in order on the calling thread, while reading ahead in them. `body` gets each
    /// task's data and its blocks, those for reading first.
    pub fn run<T, R>(
        &self,
        tasks: impl IntoIterator<Item = Task<T>>,
        stream: Option<&Stream>,
        mut body: impl FnMut(T, &Lease) -> R,
    ) -> Result<Vec<R>> {
        self.try_run(tasks, stream, |data, lease| Ok(body(data, lease)))
    }

    /// The same, but the first error ends the run.
    pub fn try_run<T, R, E: From<Error>>(
        &self,
        tasks: impl IntoIterator<Item = Task<T>>,
        stream: Option<&Stream>,
        mut body: impl FnMut(T, &Lease) -> Result<R, E>,
    ) -> Result<Vec<R>, E> {
        let (mut tasks, mut queue, mut results) =
            (tasks.into_iter().fuse(), self.queue()?, Vec::new());
        loop {
            queue.fill(&mut tasks);
            let Some((data, lease)) = queue.next(stream)? else { return Ok(results) };
            results.push(body(data, &lease)?);
        }
    }

    /// The steps of [`run`](Self::run), for a caller with a loop of its own.
    pub fn queue<T>(&self) -> Result<Queue<'_, T>> {
        Queue::new(self)
    }

    /// Writes back every dirty block that no task is writing, and waits for that.
    pub fn flush(&self) -> Result<()> {
        self.handle.flush()
    }

    /// What it has done so far. This works after [`close`](Self::close) too.
    pub fn stats(&self) -> Result<Stats> {
        self.handle.core()?.stats()
    }

    /// Waits for loads and write-backs in flight, and gives back the memory and the files. Memory
    /// that was lent stays valid until it is dropped.
    pub fn close(&self) -> Result<()> {
        self.handle.close()
    }

    /// Pins one of its own blocks, every byte of which is about to be written.
    fn overwrite(&self, block: &Block) -> Result<Lease> {
        self.handle.reserve(&[(block.0.id, Access::Overwrite)], &mut Turn::Unannounced, None)
    }

    fn id_of(&self, block: &Block) -> Result<Id> {
        let is_ours = block.0.cache.is(&self.handle);
        is_ours.then_some(block.0.id).ok_or_else(|| Error::invalid("the block is another cache's"))
    }

    fn needs(&self, read: &[Block], write: &[Block]) -> Result<Vec<(Id, Access)>> {
        let reads = read.iter().map(|block| (block, Access::Read));
        let all = reads.chain(write.iter().map(|block| (block, Access::Write)));
        all.map(|(block, access)| Ok((self.id_of(block)?, access))).collect()
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({} bytes on {})", self.budget_bytes, self.device)
    }
}

pub(crate) fn check_destination(into: &Memory, len_bytes: usize) -> Result<()> {
    if into.len_bytes() != len_bytes || !into.is_writable() {
        return Err(Error::invalid(format_args!(
            "the destination must be {len_bytes} writable bytes"
        )));
    }
    Ok(())
}

/// Copies between any two memories, after the work on `stream`, and waits for that.
fn copy(to: &Memory, from: &Memory, stream: Option<&Stream>) -> Result<()> {
    let device = if to.device().is_host() { from.device() } else { to.device() };
    let mut stream = match stream {
        Some(stream) if !stream.device().is_host() => stream.clone(),
        _ => device.stream()?,
    };
    stream.copy(to, from)?;
    stream.finish()
}
