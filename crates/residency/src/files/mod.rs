//! The tier of files: checkpoints, which are only read, and spill files.

mod cast;
mod checkpoint;
mod disk;
mod spill;

use std::sync::Arc;

pub use checkpoint::{Checkpoint, Part, Stored};
pub(crate) use spill::{Spill, Spilled};
use tensorweir_memory::{Lock, Memory, Result};

use crate::crews::FILES;

/// What one thread moves at a time. Threads share a longer block.
const CHUNK_BYTES: usize = 4 << 20;

/// A bounded piece of a load or a store.
pub(crate) type Chunk = Box<dyn FnOnce() -> Result<()> + Send>;

/// Cuts a memory into chunks, each with its offset.
pub(crate) fn cut(memory: &Memory) -> impl Iterator<Item = (usize, Memory)> {
    let len_bytes = memory.len_bytes();
    (0..len_bytes).step_by(CHUNK_BYTES).map(move |at| {
        (at, memory.slice(at..len_bytes.min(at + CHUNK_BYTES)).expect("the range is inside"))
    })
}

/// Runs chunks on the calling thread.
pub(crate) fn run(chunks: Vec<Chunk>) -> Result<()> {
    chunks.into_iter().try_for_each(|chunk| chunk())
}

/// Runs chunks in the background, and then `done` with the first error. There must be some.
pub(crate) fn start(chunks: Vec<Chunk>, done: impl FnOnce(Result<()>) + Send + 'static) {
    let shared = Arc::new(Lock::new((chunks.len(), Ok(()), Some(done))));
    for chunk in chunks {
        let shared = shared.clone();
        FILES.post(move || {
            let result = chunk();
            let mut guard = shared.lock();
            let (left, outcome, done) = &mut *guard;
            *left -= 1;
            *outcome = outcome.clone().and(result);
            if let Some(done) = done.take_if(|_| *left == 0) {
                done(outcome.clone());
            }
        });
    }
}
