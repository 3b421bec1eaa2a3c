//! Where bare addresses become [`Memory`].
//!
//! That an address stays good is the program's promise. What the system can tell about it now is
//! checked, so that a slip is an error here and not a crash when a peer first comes.

#![allow(unsafe_code)]

use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use tensorweir_memory::{Device, Memory};

use crate::{Desc, Kind, Result, Status};

/// The memory that a descriptor names.
///
/// # Safety
/// It must stay allocated until it is deregistered, or its agent closed.
pub unsafe fn borrow(kind: Kind, desc: Desc) -> Result<Memory> {
    let [address, len, number] = desc;
    let refuse = |status: Status, cause: &dyn std::fmt::Display| {
        status.error(format_args!("cannot register {}: {cause}", kind.show(desc)))
    };
    if address.checked_add(len).is_none_or(|end| end > i64::MAX as u64) {
        return Err(refuse(Status::Backend, &"that is beyond the address space"));
    }
    let (address, len) = (address as usize, len as usize);
    let (device, writable) = match kind {
        Kind::Dram | Kind::Vram if len == 0 => (Device::Cpu, true),
        Kind::Dram => {
            let cause = "this process cannot read it; a GPU's memory is VRAM";
            (Device::Cpu, is_writable(address, len).ok_or_else(|| refuse(Status::Backend, &cause))?)
        }
        Kind::Vram => (Device::Cuda(u32::try_from(number).unwrap_or(u32::MAX)), true),
        _ => return Err(refuse(Status::NotFound, &"Tensorweir has no storage back ends")),
    };
    for end in [address, address + len.saturating_sub(1)] {
        if !device.holds(end).map_err(|cause| refuse(Status::Backend, &cause))? {
            return Err(refuse(Status::Backend, &format_args!("it is not memory of {device}")));
        }
    }
    // SAFETY: the caller's promise. Deregistering closes the region, which ends every use.
    Ok(unsafe { Memory::from_raw_on(device, address as _, len, writable, Arc::new(())) })
}

/// `None` unless all of the range is mapped, and both its ends can be read.
fn is_writable(address: usize, len: usize) -> Option<bool> {
    let page = |address: usize| address & !(rustix::param::page_size() - 1);
    let (first, last) = (page(address), page(address + len - 1));
    // SAFETY: this only looks the range up, and changes no byte.
    unsafe { msync(first as _, last - first + 1, MsyncFlags::ASYNC) }.ok()?;
    // SAFETY: these two kinds of advice only fault pages in, and change no byte.
    let touch = |page: usize, advice| unsafe { madvise(page as _, 1, advice) };
    let allows = |advice| touch(first, advice).and_then(|()| touch(last, advice));
    if allows(Advice::LinuxPopulateWrite).is_ok() {
        return Some(true);
    }
    // The advice is also invalid for what a driver has mapped, and for kernels before 5.14.
    if allows(Advice::LinuxPopulateRead).is_err_and(|cause| cause != Errno::INVAL) {
        return None;
    }
    let maps = std::fs::read("/proc/self/maps").ok()?;
    is_listed_as_writable(&String::from_utf8_lossy(&maps), address, address + len)
}

/// The same by the kernel's list of mappings, which takes much longer to get.
fn is_listed_as_writable(maps: &str, start: usize, end: usize) -> Option<bool> {
    let mut is_writable = true;
    for line in maps.lines() {
        let (range, rights) = line.split_once(' ')?;
        let (from, to) = range.split_once('-')?;
        let [from, to] = [from, to].map(|address| usize::from_str_radix(address, 16).ok());
        if from? < end && start < to? {
            is_writable &= rights.strip_prefix('r')?.starts_with('w');
        }
    }
    Some(is_writable)
}

/// An empty vector with this much room. A large one is on huge pages, which fill much faster.
pub fn roomy<T>(count: usize) -> Vec<T> {
    const LARGE_BYTES: usize = 8 << 20;
    let room = Vec::<T>::with_capacity(count);
    let (start, len_bytes) = (room.as_ptr() as usize, count * size_of::<T>());
    if len_bytes >= LARGE_BYTES {
        let first = start.next_multiple_of(rustix::param::page_size());
        // SAFETY: the advice changes no byte.
        let _ = unsafe { madvise(first as _, start + len_bytes - first, Advice::LinuxHugepage) };
    }
    room
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mapping_under_a_range_decides_its_rights() {
        let maps = "1000-3000 rw-s 00000000 00:05 7 /dev/nvidiactl\n\
                    3000-4000 r--p 00000000 00:00 0\n\
                    4000-5000 ---p 00000000 00:00 0\n";
        let rights = |start, end| is_listed_as_writable(maps, start, end);
        assert_eq!(rights(0x1000, 0x3000), Some(true));
        assert_eq!(rights(0x2fff, 0x4000), Some(false));
        assert_eq!(rights(0x3000, 0x4001), None);
    }

    #[test]
    fn a_mapping_of_the_kernels_own_is_known_to_be_readable() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.ends_with("[vvar]")).unwrap();
        let address = usize::from_str_radix(line.split_once('-').unwrap().0, 16).unwrap();
        assert_eq!(is_writable(address, 8), Some(false));
    }
}
