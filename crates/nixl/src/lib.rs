//! NIXL's model on Tensorweir's engine: named agents, memory known by its address, and transfers
//! between lists of descriptors. Programs use it through `tensorweir.integrations.nixl`.
//!
//! ```text
//! descs -> table (address to registration) -> prepared (runs) -> pairs (selections) -> request
//! ```
//!
//! Each registered range is a region of its own, so that it can be revoked alone. An agent's
//! metadata is its regions' handles, beside the addresses by which programs know them.

mod agent;
mod descs;
mod envelope;
mod error;
mod exchange;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod metadata;
mod pairs;
mod prepared;
pub mod raw;
mod remote;
mod request;
mod table;

pub use agent::{Agent, MAX_NAME_BYTES};
pub use descs::{Desc, Descs, Form, Kind, MAX_DESCS, Strided};
pub use error::{Error, Result, Status};
pub use exchange::Exchange;
pub use pairs::Operation;
pub use prepared::Prepared;
pub use request::{Request, Telemetry};
pub use table::MAX_REGISTRATIONS;
