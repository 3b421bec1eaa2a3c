//! [`Memory`]: bytes somewhere, and the owner that keeps them there.
//!
//! Peers and devices write to this memory while we hold it, so it is never lent as a Rust slice.
//! Bytes go in and out by copy: through the calls here on the host, and through a stream on a device.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::{Device, Slab, pages, pool};

/// The smallest page that a GPU shows to other devices.
const DEVICE_PAGE_BYTES: usize = 64 << 10;

/// A range of memory that lives as long as any clone of this does.
#[derive(Clone)]
pub struct Memory {
    address: usize,
    len_bytes: usize,
    writable: bool,
    device: Device,
    owner: Arc<dyn Any + Send + Sync>,
}

impl Memory {
    /// Wraps host memory that something else allocated.
    ///
    /// # Safety
    /// Until `owner` is dropped, `len_bytes` at `address` must stay readable, and writable if
    /// `writable`. No Rust reference to them may be in use while a transfer can reach them.
    pub unsafe fn from_raw(
        address: *mut u8,
        len_bytes: usize,
        writable: bool,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw_on(Device::Cpu, address, len_bytes, writable, owner) }
    }

    /// Wraps a device's memory that something else allocated.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), with `address` valid in the device's primary context.
    pub unsafe fn from_raw_on(
        device: Device,
        address: *mut u8,
        len_bytes: usize,
        writable: bool,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { address: address as usize, len_bytes, writable, device, owner }
    }

    /// Its owner, if that is a `T`.
    pub(crate) fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref()
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The length.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Whether it may be a destination.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Where it lives.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The slab that holds it and its offset there, if it is pool memory.
    pub fn slab(&self) -> Option<(Arc<Slab>, usize)> {
        self.device.is_host().then(|| pool::locate(self.address, self.len_bytes))?
    }

    /// Whether it is pool memory, ours or a peer's, which can be pinned for a device.
    #[doc(hidden)]
    pub fn is_mapped(&self) -> bool {
        self.owner::<crate::mapping::Mapping>().is_some() || self.slab().is_some()
    }

    /// The page size that is known to back all of it.
    pub fn page_bytes(&self) -> usize {
        match self.slab() {
            Some((slab, _)) => slab.page_bytes(),
            None if self.device.is_host() => {
                pages::size_behind(self.address..self.address + self.len_bytes)
            }
            None => DEVICE_PAGE_BYTES,
        }
    }

    /// Part of it, or `None` if the range does not fit.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let len_bytes = range.end.checked_sub(range.start)?;
        let address = self.address_of(range.start, len_bytes)?;
        Some(Self { address, len_bytes, ..self.clone() })
    }

    /// The same bytes, read-only unless `writable`. `guard` is dropped with their last clone.
    pub fn lend(self, writable: bool, guard: impl Send + Sync + 'static) -> Self {
        let (device, address, len_bytes) = (self.device(), self.as_ptr(), self.len_bytes());
        let writable = writable && self.is_writable();
        // SAFETY: the range is that of a memory which the new owner holds, with no more rights.
        unsafe { Self::from_raw_on(device, address, len_bytes, writable, Arc::new((self, guard))) }
    }

    /// The address at `offset`, if `len_bytes` from there are inside.
    #[inline]
    pub(crate) fn address_of(&self, offset: usize, len_bytes: usize) -> Option<usize> {
        (offset.checked_add(len_bytes)? <= self.len_bytes).then(|| self.address + offset)
    }

    #[track_caller]
    pub(crate) fn expect_inside(&self, offset: usize, len_bytes: usize, write: bool) -> *mut u8 {
        assert!(self.writable || !write, "the memory is read-only");
        assert!(self.device.is_host(), "the memory is on a device; copy it with a stream");
        self.address_of(offset, len_bytes).expect("the range is outside the memory") as *mut u8
    }

    /// Copies bytes out, from `offset` on.
    ///
    /// # Panics
    /// If the range does not fit, or the memory is on a device.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.expect_inside(offset, into.len(), false);
        // SAFETY: the range was checked, and no slice can refer to this memory.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }

    /// Copies bytes in, from `offset` on.
    ///
    /// # Panics
    /// If the range does not fit, or the memory is read-only or on a device.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.expect_inside(offset, bytes.len(), true);
        // SAFETY: the range was checked, and no slice can refer to this memory.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Sets every byte.
    ///
    /// # Panics
    /// If the memory is read-only or on a device.
    pub fn fill(&self, byte: u8) {
        // SAFETY: the range is the whole memory, which was checked to be writable.
        unsafe { self.expect_inside(0, self.len_bytes, true).write_bytes(byte, self.len_bytes) };
    }

    /// Locks its pages and unlocks them again, to learn whether the system allows that much.
    #[doc(hidden)]
    pub fn try_locking(&self) -> std::io::Result<()> {
        let start = self.expect_inside(0, self.len_bytes, false).cast();
        // SAFETY: the range is this memory, and neither call changes its bytes.
        unsafe {
            rustix::mm::mlock(start, self.len_bytes)?;
            Ok(rustix::mm::munlock(start, self.len_bytes)?)
        }
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len_bytes];
        self.read(0, &mut bytes);
        bytes
    }

    /// The word at `offset`, for signalling between processes.
    ///
    /// # Panics
    /// If the word is outside, misaligned or read-only.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.expect_inside(offset, size_of::<u64>(), true).cast::<u64>();
        assert!(word.is_aligned(), "the word is misaligned");
        // SAFETY: the word is aligned, writable, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        let (address, len_bytes) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: moving the vector does not move its buffer, and nothing reaches it again.
        unsafe { Self::from_raw(address, len_bytes, true, Arc::new(bytes)) }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes at {:#x} on {})", self.len_bytes, self.address, self.device)
    }
}
