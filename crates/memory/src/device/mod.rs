//! Devices: where memory lives, and the streams that copy it and compute on it.
//!
//! The host is a device too, whose streams do their work at once. So the code above this module is
//! the same with a GPU and without one. Nothing outside `cuda` knows a vendor's names.

mod backend;
mod copies;
mod cuda;
mod event;
mod host;
mod pinned;
mod rows;
mod share;
#[cfg(feature = "simulated")]
pub mod simulated;
mod stream;
mod watcher;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use backend::Backend;
pub use copies::{Grid, Span};
pub use event::Event;
pub(crate) use pinned::{Pins, trim_staging};
pub use rows::{Dots, Element, Fan, Groups, MAX_FAN, RowType, Rows};
pub use share::{DmaBuf, Export, Ticket};
pub use stream::{Lane, Stream};
pub use watcher::{BUSY_WAIT, watch};

use crate::ledger::{self, Resource};
use crate::{Error, Memory, Result, pool, reaper};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's own memory.
    Cpu,
    /// An NVIDIA GPU, numbered as CUDA and torch number them in this process.
    Cuda(u32),
    /// Host memory that only delayed streams may touch, for tests.
    #[cfg(feature = "simulated")]
    Simulated(u32),
}

impl Device {
    fn backend(self) -> Result<&'static dyn Backend> {
        match self {
            Self::Cpu => Ok(&host::Host),
            Self::Cuda(ordinal) => Ok(cuda::Gpu::get(ordinal)?),
            #[cfg(feature = "simulated")]
            Self::Simulated(number) => Ok(simulated::Simulator::get(number)),
        }
    }

    /// The GPUs that this process sees, or why it sees none. This starts their driver.
    pub fn gpus() -> Result<Vec<Self>> {
        Ok((0..cuda::visible()?).map(Self::Cuda).collect())
    }

    /// Whether this is the host.
    #[inline]
    pub fn is_host(self) -> bool {
        self == Self::Cpu
    }

    /// Says why the device cannot be used, if it cannot. This starts its driver.
    pub fn check(self) -> Result<()> {
        self.backend().map(drop)
    }

    /// Memory with unspecified contents, counted under `holder`. On the host it is pool memory.
    ///
    /// On a GPU it is one allocation of the driver, and freeing it waits for every kernel of the
    /// process. So keep it for long, and divide it with [`Memory::slice`].
    #[allow(unsafe_code)]
    pub fn allocate(self, len_bytes: usize, holder: &str) -> Result<Memory> {
        if self.is_host() {
            return pool::allocate(len_bytes, holder);
        }
        let backend = self.backend()?;
        let attempt = || {
            let amount = len_bytes as u64;
            let claim = ledger::claim(Resource::DeviceBytes, &self.to_string(), holder, amount)?;
            let owner = claim.cover(backend.allocate(len_bytes.max(1)))?;
            Ok((owner.0.address, reaper::Slow::new(owner)))
        };
        let (address, owner) = attempt().or_else(|_: Error| {
            reaper::settle(None);
            attempt()
        })?;
        // SAFETY: the device keeps this much there until the owner is dropped.
        Ok(unsafe { Memory::from_raw_on(self, address as _, len_bytes, true, Arc::new(owner)) })
    }

    /// Whether its driver knows this address as memory of its own. True if it cannot tell.
    #[doc(hidden)]
    pub fn holds(self, address: usize) -> Result<bool> {
        Ok(self.backend()?.holds(address))
    }

    pub(crate) fn locality(self) -> crate::Locality {
        self.backend().map(Backend::locality).unwrap_or_default()
    }

    /// The bytes that could be allocated on it now, by any process.
    pub fn free_bytes(self) -> Result<u64> {
        self.backend()?.free_bytes()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            #[cfg(feature = "simulated")]
            Self::Simulated(number) => write!(f, "simulated:{number}"),
        }
    }
}

/// `cpu`, `cuda` (the first GPU) or `cuda:N`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let word = name.trim().to_lowercase();
        let (kind, number) = word.split_once(':').unwrap_or((&word, "0"));
        match (kind, number.parse()) {
            ("cpu", Ok(_)) => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::invalid(format_args!(
                "device {name:?} is not supported; there are \"cpu\", \"cuda\" and \"cuda:N\""
            ))),
        }
    }
}
