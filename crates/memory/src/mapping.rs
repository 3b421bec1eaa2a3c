//! Shared files and their mappings.
//!
//! A mapping is aligned to the huge page size, since the kernel maps a huge page whole only at an
//! aligned address. A file's size is sealed, so no peer can turn our accesses into faults.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::device::Pins;
use crate::fork::{Descriptor, Epoch};
use crate::{Lock, Memory, pages, reaper};

/// A file in memory, with no name, that can be passed to a peer.
#[derive(Debug)]
pub struct SharedFile(pub(crate) Descriptor<OwnedFd>);

impl SharedFile {
    /// A file of zeros. `label` shows in `/proc/<pid>/maps`.
    pub fn new(label: &str, len_bytes: usize) -> io::Result<Self> {
        Self::with_flags(label, len_bytes, MemfdFlags::empty())
    }

    pub(crate) fn with_flags(label: &str, len_bytes: usize, flags: MemfdFlags) -> io::Result<Self> {
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::open(|| Ok(fs::memfd_create(label, flags)?))?;
        fs::ftruncate(&file, len_bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self(file))
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A readable, writable, shared mapping of a whole file.
pub(crate) struct Mapping {
    address: usize,
    len_bytes: usize,
    epoch: Epoch,
    pub(crate) pins: Lock<Pins>,
}

impl Mapping {
    pub(crate) fn new(file: BorrowedFd<'_>) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the file's size is not sealed"));
        }
        let len_bytes = fs::fstat(file)?.st_size as usize;
        let mapped_bytes = len_bytes.next_multiple_of(pages::base_bytes());
        let align = pages::huge_bytes();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // A file on reserved huge pages is refused here, or aligned by the kernel.
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let placed =
            unsafe { mm::mmap(ptr::null_mut(), len_bytes, access, MapFlags::SHARED, file, 0) }?;
        let placed = Self::at(placed as usize, len_bytes);
        if placed.address.is_multiple_of(align) {
            return Ok(placed);
        }
        drop(placed);
        let spare = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let reserved = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), mapped_bytes + align, ProtFlags::empty(), spare)
        }? as usize;
        let address = reserved.next_multiple_of(align);
        for (start, end) in
            [(reserved, address), (address + mapped_bytes, reserved + mapped_bytes + align)]
        {
            // SAFETY: these are the unused ends of the range just reserved. An empty end is refused
            // harmlessly.
            let _ = unsafe { mm::munmap(start as _, end - start) };
        }
        // A failure may have removed the reservation, and another thread may have its addresses by
        // now, so it is not unmapped then.
        // SAFETY: this replaces only the reservation.
        unsafe {
            mm::mmap(address as _, len_bytes, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)
        }?;
        Ok(Self::at(address, len_bytes))
    }

    fn at(address: usize, len_bytes: usize) -> Self {
        Self { address, len_bytes, epoch: Epoch::current(), pins: Lock::default() }
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.len_bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A child may have something else at this address by now.
        if !self.epoch.is_current() {
            return;
        }
        let pins = std::mem::take(&mut *self.pins.lock());
        if pins.is_empty() {
            // SAFETY: the range is ours, and every `Memory` in it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.address as _, self.len_bytes) };
        } else {
            // Dropped in this order.
            reaper::dispose((pins, Self::at(self.address, self.len_bytes)));
        }
    }
}

impl std::fmt::Debug for Mapping {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Mapping({} bytes at {:#x})", self.len_bytes, self.address)
    }
}

/// Maps a [`SharedFile`], ours or a peer's. A forked child does not inherit the mapping, so the
/// result is for the engine's own use and must not reach users.
pub fn map_shared(file: BorrowedFd<'_>) -> io::Result<Memory> {
    let mapping = Mapping::new(file)?;
    let (address, len_bytes) = (mapping.address, mapping.len_bytes);
    // SAFETY: the advice changes nothing in this process.
    unsafe { mm::madvise(address as _, len_bytes, Advice::LinuxDontFork) }?;
    // SAFETY: the mapping is writable, cannot shrink, and lives as long as its owner.
    Ok(unsafe { Memory::from_raw(address as _, len_bytes, true, Arc::new(mapping)) })
}
