//! The `rdma` path: one-sided reads and writes, set up over a link's TCP connection.
//!
//! The end that dialled is the [`Client`], which asks for queue pairs and keys and posts every
//! request. The other is the [`Host`], which only answers. A *rail* is one queue pair between a NIC of
//! each. All rails pull chunks from the same legs, and a rail that fails gives its chunks back once
//! both of its ends are fenced.
//!
//! ```text
//! client -> sender -> queue pair ... completion queue -> poller -> sender -> chunk.finish
//!        -> relay (memory that no NIC reaches, through staging slots at either end)
//! ```

pub(crate) mod address;
mod client;
mod host;
mod local;
mod locking;
mod nic;
#[cfg(feature = "overhead")]
pub mod overhead;
mod pair;
mod poller;
mod pollers;
mod registration;
mod relay;
mod sender;
mod slots;
mod survey;
#[cfg(test)]
mod tests;

mod trip;
pub(crate) mod wire;

pub(crate) use client::{Client, Exposures};
pub(crate) use host::{Host, Lending};
pub use locking::{TIGHT_LOCK_BYTES, lock_limit};
pub(crate) use nic::Nics;
pub(crate) use registration::Registrations;
pub use survey::{PortFacts, survey_ports};

/// What the poller is built on. Its model is checked with loom's in their place.
mod sync {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicU64, fence};

    pub(super) use tensorweir_memory::Lock;
}
