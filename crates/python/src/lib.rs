//! `tensorweir._native`: the Rust API under Python's names. It holds no transfer logic.

mod arguments;
mod bell;
mod device;
mod engine;
mod errors;
mod experts;
mod export;
mod handle;
mod indices;
mod interpreter;
mod memory;
mod monitor;
mod nixl;
mod ops;
mod region;
mod residency;
mod selection;
mod transfer;
mod weights;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        bell::Bell,
        engine::{Engine, Notification, Peer},
        handle::Handle,
        memory::{PoolBuffer, UsageRow, configure, set_limit, trim, usage},
        ops::{Read, Write},
        region::{Grant, Region},
        selection::{Blocks, Spans},
        transfer::Transfer,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        crate::experts::register(module)?;
        crate::monitor::register(module)?;
        crate::nixl::register(module)?;
        crate::residency::register(module)?;
        crate::weights::register(module)?;
        crate::interpreter::install(module)
    }
}
