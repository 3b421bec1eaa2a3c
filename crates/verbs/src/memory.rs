//! Registered memory, and windows that open part of it to one queue pair.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::library::{Raw, loaded};
use crate::sys::*;
use crate::{Device, QueuePair};

/// What a registration or a window allows, besides being read by its own NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Nothing more.
    LocalRead,
    /// Its own NIC may write it, and windows may be opened on it.
    LocalWrite,
    /// Peers with its key may read it.
    RemoteRead,
    /// Peers with its key may read and write it.
    RemoteWrite,
}

impl Rights {
    pub(crate) fn remote_flags(self) -> u32 {
        match self {
            Self::LocalRead | Self::LocalWrite => 0,
            Self::RemoteRead => IBV_ACCESS_REMOTE_READ,
            Self::RemoteWrite => IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        }
    }
}

/// How the kernel finds the pages of a registration.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// By its addresses in this process.
    Addresses,
    /// In a dma-buf, from this offset on.
    DmaBuf(BorrowedFd<'a>, u64),
}

/// Memory that a NIC can reach, by its addresses in this process.
pub struct MemoryRegion {
    pub(crate) raw: Raw<ibv_mr>,
    /// Dropped after the registration.
    owner: Option<Box<dyn Send + Sync>>,
    _device: Arc<Device>,
}

impl MemoryRegion {
    /// Registers memory, with relaxed ordering where the device offers it.
    ///
    /// # Safety
    /// Until `owner` is dropped, the pages that are now at `addresses` must hold nothing that a read,
    /// or a write if `rights` allow one, at any time could harm.
    pub unsafe fn register(
        device: &Arc<Device>,
        addresses: Range<u64>,
        source: Source<'_>,
        rights: Rights,
        owner: Box<dyn Send + Sync>,
    ) -> io::Result<Arc<Self>> {
        let local = match rights {
            // The kernel refuses this flag on a dma-buf.
            Rights::LocalWrite
                if device.limits().has_windows && matches!(source, Source::Addresses) =>
            {
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND
            }
            Rights::LocalWrite | Rights::RemoteWrite => IBV_ACCESS_LOCAL_WRITE,
            Rights::LocalRead | Rights::RemoteRead => 0,
        };
        // A kernel or a device that does not know this flag ignores it.
        let flags = local | rights.remote_flags() | IBV_ACCESS_RELAXED_ORDERING;
        let (domain, start) = (device.domain.get(), addresses.start);
        let len = (addresses.end - start) as usize;
        // SAFETY: the domain is live; the rest is the caller's promise.
        let raw = Raw::new(unsafe {
            match source {
                Source::Addresses => {
                    (loaded().ibv_reg_mr_iova2)(domain, start as _, len, start, flags)
                }
                Source::DmaBuf(file, offset) => {
                    let register = loaded().ibv_reg_dmabuf_mr.ok_or(io::ErrorKind::Unsupported)?;
                    register(domain, offset, len, start, file.as_raw_fd(), flags as i32)
                }
            }
        })?;
        Ok(Arc::new(Self { raw, owner: Some(owner), _device: device.clone() }))
    }

    /// The key by which this process's requests name it.
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is live, and its keys do not change.
        unsafe { (*self.raw.get()).lkey }
    }

    /// The key by which peers' requests name it.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.raw.get()).rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: its windows hold it, and so have been destroyed.
        if unsafe { (loaded().ibv_dereg_mr)(self.raw.get()) } != 0 {
            // The NIC may still reach it.
            std::mem::forget(self.owner.take());
        }
    }
}

/// Part of a region that one queue pair's peer can reach, from [`QueuePair::bind`] until drop.
pub struct Window {
    pub(crate) raw: Raw<ibv_mw>,
    pub(crate) region: Arc<MemoryRegion>,
    pub(crate) addresses: Range<u64>,
    pub(crate) rights: Rights,
    pub(crate) key: u32,
    pair: Arc<QueuePair>,
}

impl Window {
    /// The longest window that every device can bind.
    pub const MAX_BYTES: usize = 1 << 31;

    /// A window that is not yet open. `tag` becomes part of its key, which the device would otherwise
    /// soon use again.
    pub fn new(
        pair: &Arc<QueuePair>,
        region: &Arc<MemoryRegion>,
        addresses: Range<u64>,
        rights: Rights,
        tag: u8,
    ) -> io::Result<Self> {
        let device = pair.device();
        let allocate = device.calls().alloc_mw.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain is live, and so is a window that the call returns.
        let (unbound, raw) = unsafe {
            let raw = Raw::new(allocate(device.domain.get(), IBV_MW_TYPE_2))?;
            ((*raw.get()).rkey, raw)
        };
        // Some devices refuse to bind a window with the key that it has.
        let tag = if unbound as u8 == tag { tag ^ 0x80 } else { tag };
        let key = unbound & !0xff | u32::from(tag);
        Ok(Self { raw, region: region.clone(), addresses, rights, key, pair: pair.clone() })
    }

    /// The key by which the peer's requests name it.
    pub fn key(&self) -> u32 {
        self.key
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let free = self.pair.device().calls().dealloc_mw.expect("it could be allocated");
        // SAFETY: the window is live, and is freed only here.
        if unsafe { free(self.raw.get()) } != 0 {
            // That takes away the one way to it.
            self.pair.force_error();
        }
    }
}
