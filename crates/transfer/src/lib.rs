//! Tensorweir's engine. Programs use it through the `tensorweir` crate.
//!
//! ```text
//! engine -> plan (checked once) -> flight -> link::route -> mapped          (one copy, by host or device)
//!                                                        -> protocol, link  (ring or TCP, with staging)
//!                                                        -> rdma            (one-sided verbs)
//! ```

mod access;
#[doc(hidden)]
pub mod checksum;
mod counters;
mod crews;
mod engine;
mod flight;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod handle;
mod identity;
mod inbox;
pub mod limits;
mod link;
mod listener;
mod mapped;
mod peers;
mod plan;
mod protocol;
mod rdma;
mod reactor;
mod region;
mod staging;
mod tensor;
mod transfer;

pub use counters::{CounterRow, Counters, Role, counters};
pub use engine::{Channel, Engine, EngineOptions, Target};
pub use handle::Handle;
pub use identity::Peer;
#[doc(hidden)]
pub use identity::{host_id, random};
pub use inbox::Notification;
#[doc(hidden)]
pub use mapped::View;
pub use plan::{Blocks, Op, Selection, Spans};
#[cfg(feature = "overhead")]
#[doc(hidden)]
pub use rdma::overhead;
#[doc(hidden)]
pub use rdma::{PortFacts, TIGHT_LOCK_BYTES, lock_limit, survey_ports};
pub use region::{Grant, Region, RegionOptions};
pub use tensor::{DType, Tensor, Tensors};
pub use transfer::{Path, Transfer};
