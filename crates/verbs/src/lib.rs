//! Safe owners of the libibverbs objects that one-sided RDMA needs.
//!
//! The library is loaded at run time. Each object holds those that it was made from, so they are
//! destroyed in a valid order. A NIC touches only registered memory, so registering is the one unsafe
//! call, and posting is safe.

#![allow(unsafe_code)]

mod completion;
mod device;
mod library;
mod memory;
mod pair;
mod sys;

pub use completion::{Channel, Completion, CompletionQueue, Fault};
pub use device::{Device, Event, Gid, GidEntry, Limits, PortState, device_names};
pub use memory::{MemoryRegion, Rights, Source, Window};
pub use pair::{Endpoint, MAX_CHAIN, QueuePair, Request, Route};
