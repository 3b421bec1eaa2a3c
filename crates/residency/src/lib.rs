//! Tensorweir's cache, which evicts ahead of need. Programs use this through the `tensorweir` crate.
//!
//! A [`Cache`] keeps [`Block`]s within a byte budget on a device, over a slower tier. It reads ahead
//! in the tasks that it is given, evicts the block that is needed last, and loads and writes back
//! while tasks run.
//!
//! ```
//! use tensorweir_residency::{Cache, Options, Task};
//!
//! # fn main() -> tensorweir_memory::Result<()> {
//! let cache = Cache::new(Options::new(4 << 20))?;
//! let blocks: Vec<_> = (0..16).map(|_| cache.zeros(1 << 20)).collect::<Result<_, _>>()?;
//!
//! let tasks = (0..).zip(&blocks).map(|(byte, block)| Task::new(byte).write(block));
//! cache.run(tasks, None, |byte, lease| lease[0].fill(byte))?;
//!
//! assert_eq!(cache.to_vec(&blocks[3])?, [3; 1 << 20]);
//! assert!(cache.stats()?.peak_bytes <= 4 << 20);
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod cache;
mod crews;
mod files;
#[doc(hidden)]
pub mod policy;

pub use cache::{Block, Cache, Lease, Options, Queue, Stats, Task};
pub use files::{Checkpoint, Part, Stored};
pub use tensorweir_memory::settings::Watermarks;
