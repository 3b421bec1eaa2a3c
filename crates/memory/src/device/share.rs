//! Device memory that other processes of this host map, or that a NIC reaches.
//!
//! A driver shares whole allocations, and a framework cuts many tensors from one. So tensors of one
//! allocation have one [`Export`], which lives while any of them is held and tells the importers
//! when it goes. It is found by the allocation's id, never by its address.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::backend::Held;
use super::{Device, cuda};
use crate::fork::PerProcess;
use crate::{Lock, Memory, Result, Tag, reaper};

/// What another process needs to map an allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    /// Tells the device from every other, however a process numbers them.
    pub device: [u8; 16],
    /// The allocation's length.
    pub len_bytes: usize,
    /// The driver's own handle.
    pub handle: Vec<u8>,
}

/// An allocation that may be mapped.
#[derive(Debug)]
pub struct Export {
    /// Its id, and what goes with it.
    pub tag: Tag,
    /// How to map it.
    pub ticket: Ticket,
    address: usize,
    key: (Device, u64),
}

type Exports = HashMap<(Device, u64), Weak<Export>>;

fn exports() -> &'static Lock<Exports> {
    static EXPORTS: PerProcess<Lock<Exports>> = PerProcess::new();
    EXPORTS.get_or_init(Lock::default)
}

impl Drop for Export {
    fn drop(&mut self) {
        let mut exports = exports().lock();
        if exports.get(&self.key).is_some_and(|known| known.strong_count() == 0) {
            exports.remove(&self.key);
        }
    }
}

/// A file through which another device reaches a GPU's memory.
#[derive(Debug)]
pub struct DmaBuf {
    /// The file.
    pub file: std::os::fd::OwnedFd,
    /// Where the memory starts in it.
    pub offset: u64,
}

struct Exported {
    export: Arc<Export>,
    _memory: Memory,
}

impl Memory {
    /// The same device memory, ready for other processes to map.
    #[doc(hidden)]
    pub fn exported(&self) -> Result<Self> {
        let backend = self.device().backend()?;
        let allocation = backend.allocation(self)?;
        let key = (self.device(), allocation.id);
        let known = exports().lock().get(&key).and_then(Weak::upgrade);
        let export = match known {
            Some(export) => export,
            None => {
                let (ticket, address) = (backend.export(&allocation)?, allocation.address);
                let export = Arc::new(Export { tag: Tag::default(), ticket, address, key });
                exports().lock().insert(key, Arc::downgrade(&export));
                export
            }
        };
        let owner = Arc::new(Exported { export, _memory: self.clone() });
        let (address, len_bytes) = (self.as_ptr(), self.len_bytes());
        // SAFETY: the owner holds this very memory.
        Ok(unsafe { Self::from_raw_on(key.0, address, len_bytes, self.is_writable(), owner) })
    }

    /// Readies it for a NIC, and gives a dma-buf of it if it is on a device that can make one.
    #[doc(hidden)]
    pub fn open_to_nic(&self) -> Result<Option<DmaBuf>> {
        self.device().backend()?.open_to_nic(self)
    }

    /// Its export and its offset there, if it came from [`exported`](Self::exported).
    #[doc(hidden)]
    pub fn export(&self) -> Option<(&Arc<Export>, usize)> {
        let Exported { export, .. } = self.owner()?;
        Some((export, self.as_ptr() as usize - export.address))
    }
}

/// Unmapping waits for the device, and happens wherever a connection ends.
struct Imported(Option<Held>);

impl Drop for Imported {
    fn drop(&mut self) {
        reaper::dispose(self.0.take());
    }
}

impl Ticket {
    /// The allocation's device, if this process uses it already. Never starts a driver, which would
    /// cost a process that has no use for it device memory and the ability to fork.
    pub fn device_in_use(&self) -> Option<Device> {
        #[cfg(feature = "simulated")]
        if let Some(device) = super::simulated::in_use(self.device) {
            return Some(device);
        }
        cuda::in_use(self.device).map(Device::Cuda)
    }

    /// Maps the allocation of another process for a device of this one.
    pub fn import(&self, device: Device) -> Result<Memory> {
        let backend = device.backend()?;
        // A driver refuses while it still maps what the owner had at that address before.
        let held = backend.import(self).or_else(|_| {
            reaper::settle(Some(std::time::Duration::from_secs(2)));
            backend.import(self)
        })?;
        let address = held.address as _;
        let owner = Arc::new(crate::fork::ForkGuard::new(Imported(Some(held))));
        // SAFETY: the backend has checked the length, and keeps it mapped until the owner is dropped.
        Ok(unsafe { Memory::from_raw_on(device, address, self.len_bytes, true, owner) })
    }
}
