//! [`Arena`]: one range of memory that its holder divides and lends.
//!
//! On the host it is a private mapping, not a slab. A slab is committed whole and can have no hole,
//! and a cache needs to commit only what it fills, and to give back what lies between its pins. No
//! device or peer ever maps such an arena, so a hole in it is safe.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::ledger::{self, Claim, Resource};
use crate::settings::HUGE_PAGES;
use crate::{Bytes, Device, Error, Memory, Result, pages, system};

struct Private {
    address: usize,
    len_bytes: usize,
    _claim: Claim,
}

impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: the range is ours, in a forked child too, and every `Memory` in it holds `self`.
        let _ = unsafe { mm::munmap(self.address as _, self.len_bytes) };
    }
}

/// Memory with unspecified contents, counted whole from the start.
#[derive(Clone, Debug)]
pub struct Arena {
    memory: Memory,
    is_private: bool,
}

impl Arena {
    /// On a device, counted under `holder`.
    pub fn new(device: Device, len_bytes: usize, holder: &str) -> Result<Self> {
        if !device.is_host() {
            return Ok(Self { memory: device.allocate(len_bytes, holder)?, is_private: false });
        }
        let size = Bytes(len_bytes as u64);
        system::check_available(len_bytes, format_args!("set {size} aside"))?;
        let is_huge = HUGE_PAGES.get()? != 0 && pages::huge_bytes() <= len_bytes;
        let align = if is_huge { pages::huge_bytes() } else { pages::base_bytes() };
        let claim = ledger::claim(Resource::PoolBytes, "cpu", holder, size.0)?;
        let (access, mapped_bytes) = (ProtFlags::READ | ProtFlags::WRITE, len_bytes + align);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let mapped = unsafe {
            mm::mmap_anonymous(std::ptr::null_mut(), mapped_bytes, access, MapFlags::PRIVATE)
        };
        let address = mapped.map_err(|it| Error::system(format_args!("map {size}"), it))? as usize;
        let start = address.next_multiple_of(align);
        let advice = if is_huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start as _, len_bytes, advice) };
        let owner = Arc::new(Private { address, len_bytes: mapped_bytes, _claim: claim });
        // SAFETY: the range is inside the mapping, which lives as long as its owner.
        let memory = unsafe { Memory::from_raw(start as _, len_bytes, true, owner) };
        Ok(Self { memory, is_private: true })
    }

    /// On the host, where a device reaches it at full speed.
    pub fn pinned(device: Device, len_bytes: usize, holder: &str) -> Result<Self> {
        Ok(Self { memory: device.allocate_pinned(len_bytes, holder)?, is_private: false })
    }

    /// All of it.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Gives the whole pages in a range back to the system until they are touched again, if it is
    /// on the host and not pinned. Their contents are lost.
    pub fn discard(&self, range: Range<usize>) {
        let page_bytes = pages::base_bytes();
        let pages = range.start.next_multiple_of(page_bytes)..range.end / page_bytes * page_bytes;
        if let Some(part) = self.memory.slice(pages).filter(|_| self.is_private) {
            // SAFETY: the pages stay mapped and read as zeros, which is a write like any other.
            let _ = unsafe {
                mm::madvise(part.as_ptr().cast(), part.len_bytes(), Advice::LinuxDontNeed)
            };
        }
    }
}
