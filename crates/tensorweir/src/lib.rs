//! Moves tensors between processes and machines at hardware speed, and accounts for every scarce
//! resource that it uses.
//!
//! An owner registers tensors with its [`Engine`] and gives the region's [`Handle`] to a peer, by
//! any means. The peer reads or writes them with an engine of its own.
//!
//! ```
//! use tensorweir::{Blocks, DType, Engine, Handle, Op, RegionOptions, Tensor};
//!
//! # fn main() -> tensorweir::Result<()> {
//! let owner = Engine::new()?;
//! let cache = Tensor::empty([64, 4096], DType::U8, "kv_cache")?;
//! cache.memory().fill(7);
//! let region = owner.register(&cache, RegionOptions::read_only("kv_cache"))?;
//! let bytes = region.handle().to_bytes();
//!
//! // Usually in another process.
//! let (engine, handle) = (Engine::new()?, Handle::from_bytes(&bytes)?);
//! let blocks = Tensor::zeros([2, 4096], DType::U8, "blocks")?;
//! let read = Op::read(&handle, &blocks).select(Blocks::new(4096, [5, 63], [0, 1])?);
//! engine.submit([read], Some(b"request 7"))?.wait()?;
//!
//! assert_eq!(blocks.memory().to_vec(), [7; 8192]);
//! assert_eq!(owner.notifications(None)?[0].payload, b"request 7");
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "metrics")]
mod monitor;

#[cfg(feature = "metrics")]
pub use monitor::{host_metrics, metrics};
pub use tensorweir_experts as experts;
pub use tensorweir_memory::ledger::{Resource, Usage, UsageRow, set_limit, usage};
pub use tensorweir_memory::pool::trim;
pub use tensorweir_memory::settings::configure;
pub use tensorweir_memory::{
    Bytes, Device, Error, ErrorKind, Event, Memory, Result, Stream, parse_size,
};
pub use tensorweir_residency as residency;
pub use tensorweir_transfer::{
    Blocks, Channel, DType, Engine, EngineOptions, Grant, Handle, Notification, Op, Path, Peer,
    Region, RegionOptions, Selection, Spans, Target, Tensor, Tensors, Transfer, limits,
};
pub use tensorweir_transfer::{CounterRow, Counters, Role, counters};
pub use tensorweir_weights as weights;
