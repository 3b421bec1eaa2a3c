//! The transports for an owner's memory on this host: map it, and copy once.
//!
//! The owner's threads take no part. Host memory is copied by this process's threads, and anything
//! with a device at either end by that device.

mod device;
mod host;
mod mapping;

use std::sync::Weak;

pub(crate) use device::ByDevice;
pub(crate) use host::ByHost;
pub use mapping::View;
pub(crate) use mapping::{Foreign, Lodging, Mapping, Reach, reach};
use tensorweir_memory::{Error, ErrorKind, Result};

use crate::link::{Gate, Link};
use crate::protocol::wire::Refusal;
use crate::{Handle, Peer};

/// How a copy through a gate ended. `was_open` says that the gate let all of it through.
fn verdict(link: &Weak<Link>, gate: &Gate, handle: &Handle, was_open: bool) -> Result<()> {
    // A dead owner's memory can still be read and written, to no purpose.
    match (gate.is_owner_gone(), was_open) {
        (false, true) => Ok(()),
        (false, false) => Err(Refusal::Closed.by_owner(handle)),
        (true, _) => {
            let link = link.upgrade();
            link.iter().for_each(|link| link.close_as_ended());
            Err(link.and_then(|link| link.closed().cloned()).unwrap_or_else(|| {
                let peer = Peer::owner_of(handle);
                Error::new(ErrorKind::PeerLost, format_args!("lost {peer}: it is gone"))
            }))
        }
    }
}
