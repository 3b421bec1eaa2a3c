//! The floor of Tensorweir: counted memory, and the threads and kernels that move it.
//!
//! Programs use these items through the `tensorweir` crate. All of the engine's `unsafe` code lives
//! here, in the modules that allow it.

mod arena;
mod completion;
mod crew;
pub mod device;
mod error;
mod file;
pub mod fork;
mod kernel;
pub mod ledger;
pub mod lifeline;
mod locality;
mod lock;
mod mapping;
mod memory;
mod pages;
pub mod pool;
mod reaper;
pub mod settings;
mod size;
mod slab;
pub mod space;
mod spans;
pub mod status;
mod system;
pub mod wait;
pub mod workers;

pub use arena::Arena;
pub use completion::Completion;
pub use crew::Crew;
pub use device::{Device, Event, Stream};
pub use error::{Error, ErrorKind, Result, divert_warnings, warn};
pub use kernel::Stores;
pub use locality::Locality;
pub use lock::Lock;
pub use mapping::{SharedFile, map_shared};
pub use memory::Memory;
pub use size::{Bytes, Count, parse_size};
pub use slab::{Slab, Tag};
pub use spans::SpanList;
