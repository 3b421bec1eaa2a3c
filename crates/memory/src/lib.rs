//! The floor of Tensorweir: counted memory, and the threads and kernels that move it.
//!
//! Programs use these items through the `tensorweir` crate. All `unsafe` code that touches
//! memory lives here, in `fork`, `kernel`, `mapping`, `memory`, `pages` and `spans`.

mod completion;
mod error;
pub mod fork;
mod kernel;
pub mod ledger;
mod lock;
mod mapping;
mod memory;
mod pages;
pub mod pool;
pub mod settings;
mod size;
mod slab;
mod spans;
mod system;
pub mod wait;
pub mod workers;

pub use completion::Completion;
pub use error::{Error, ErrorKind, Result, warn};
pub use kernel::Stores;
pub use lock::Lock;
pub use mapping::{SharedFile, map_shared};
pub use memory::{Device, Memory};
pub use size::{Bytes, Count, parse_size};
pub use slab::Slab;
pub use spans::SpanList;
