//! Getting huge pages, and proving it.
//!
//! Under the kernel's default settings, advice alone leaves a memfd on small pages. Touching one
//! byte of each huge page and then collapsing works, as long as no page is pinned yet. No call's
//! success is taken as proof: the page tables are asked.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::mapping::Mapping;
use crate::system;

const MADV_COLLAPSE: libc::c_int = 25;
/// What one thread commits at a time.
const PART_BYTES: usize = 32 << 20;
const MAX_THREADS: usize = 16;

pub(crate) fn base_bytes() -> usize {
    rustix::param::page_size()
}

/// The size of a page one level up the page table: 2 MiB over 4 KiB pages, 512 MiB over 64 KiB.
pub(crate) fn huge_bytes() -> usize {
    static HUGE_BYTES: AtomicUsize = AtomicUsize::new(0);
    if HUGE_BYTES.load(Relaxed) == 0 {
        let stated = system::read_number("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let derived = base_bytes() * (base_bytes() / size_of::<u64>());
        HUGE_BYTES.store(stated.map_or(derived, |bytes| bytes as usize), Relaxed);
    }
    HUGE_BYTES.load(Relaxed)
}

/// Only for advice that leaves the contents alone, on part of a live mapping.
fn advise(addresses: &Range<usize>, advice: libc::c_int) -> io::Result<()> {
    // SAFETY: the range is mapped, and no advice given in this file changes its bytes.
    match unsafe { libc::madvise(addresses.start as _, addresses.len(), advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn addresses(mapping: &Mapping) -> Range<usize> {
    mapping.address()..mapping.address() + mapping.len_bytes()
}

/// Runs `commit` on all parts of a mapping. The kernel clears pages on the thread that asks for them,
/// at a fraction of the memory's speed, so a large mapping gets several threads.
fn in_parallel(
    mapping: &Mapping,
    commit: impl Fn(&Range<usize>) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let (all, part_bytes) = (addresses(mapping), PART_BYTES.next_multiple_of(huge_bytes()));
    let next = AtomicUsize::new(all.start);
    let work = || loop {
        match next.fetch_add(part_bytes, Relaxed) {
            start if start < all.end => commit(&(start..all.end.min(start + part_bytes)))?,
            _ => return Ok(()),
        }
    };
    std::thread::scope(|scope| {
        let threads = (all.len() / part_bytes).min(system::cores()).min(MAX_THREADS);
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..threads).filter_map(spawn).collect();
        let join = |other: std::thread::ScopedJoinHandle<'_, _>| other.join().expect("no panic");
        let own = work();
        others.into_iter().map(join).fold(own, Result::and)
    })
}

/// Commits every page of a mapping, so that no transfer pays for first touch.
pub(crate) fn populate(mapping: &Mapping) -> io::Result<()> {
    match in_parallel(mapping, |part| advise(part, libc::MADV_POPULATE_WRITE)) {
        // Kernels before 5.14 commit on first touch.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        other => other,
    }
}

/// Keeps a mapping on small pages whatever the system's policy.
pub(crate) fn keep_small(mapping: &Mapping) {
    let _ = advise(&addresses(mapping), libc::MADV_NOHUGEPAGE);
}

/// Puts a fresh mapping wholly on transparent huge pages, or says why not.
pub(crate) fn make_huge(mapping: &Mapping) -> Result<(), String> {
    let _ = advise(&addresses(mapping), libc::MADV_HUGEPAGE);
    let collapse = |part: &Range<usize>| {
        for address in part.clone().step_by(huge_bytes()) {
            // SAFETY: the byte is inside the mapping, which is all zeros and not yet shared.
            unsafe { (address as *mut u8).write_volatile(0) };
        }
        // The kernel gives up on a page that is briefly busy; it skips those already collapsed.
        let mut collapsed = advise(part, MADV_COLLAPSE);
        for _ in 0..8 {
            if collapsed.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EAGAIN)) {
                collapsed = advise(part, MADV_COLLAPSE);
            }
        }
        collapsed
    };
    let count = || scan_huge_bytes(&addresses(mapping)).or_else(|_| smaps_huge_bytes(mapping));
    let (mut collapsed, mut huge) = (in_parallel(mapping, collapse), count());
    // Threads that collapse side by side can keep each other from mapping a page whole.
    if huge.as_ref().is_ok_and(|bytes| (1..mapping.len_bytes()).contains(bytes)) {
        (collapsed, huge) = (collapse(&addresses(mapping)), count());
    }
    match (huge, collapsed) {
        (Ok(bytes), _) if bytes == mapping.len_bytes() => Ok(()),
        (_, Err(cause)) if cause.raw_os_error() == Some(libc::EINVAL) => {
            Err("transparent huge pages are disabled, or the kernel is older than 6.1".to_owned())
        }
        (_, Err(cause)) => Err(format!("the kernel could not assemble them: {cause}")),
        (Ok(bytes), Ok(())) => {
            Err(format!("{} did not get them", crate::Bytes((mapping.len_bytes() - bytes) as u64)))
        }
        (Err(cause), Ok(())) => Err(format!("they cannot be verified: {cause}")),
    }
}

/// The size of the pages behind any host memory. Mixed pages count as small, and so does all memory
/// on a kernel that cannot be asked quickly.
pub(crate) fn size_behind(addresses: Range<usize>) -> usize {
    let pages =
        addresses.start / base_bytes() * base_bytes()..addresses.end.next_multiple_of(base_bytes());
    let is_huge = scan_huge_bytes(&pages).is_ok_and(|huge| huge == pages.len() && huge > 0);
    if is_huge { huge_bytes() } else { base_bytes() }
}

/// `struct pm_scan_arg` of `linux/fs.h`.
#[repr(C)]
#[derive(Default)]
struct ScanRequest {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// Counts the bytes on huge pages with `PAGEMAP_SCAN` (Linux 6.7), leaving out the zero page.
fn scan_huge_bytes(addresses: &Range<usize>) -> io::Result<usize> {
    const PAGEMAP_SCAN: u32 = rustix::ioctl::opcode::read_write::<ScanRequest>(b'f', 16) as _;
    const PRESENT: u64 = 1 << 3;
    const ZERO_PAGE: u64 = 1 << 5;
    const HUGE: u64 = 1 << 6;

    let pagemap = File::open("/proc/self/pagemap")?;
    let mut runs = [[0u64; 3]; 64];
    let (mut start, end, mut total) = (addresses.start as u64, addresses.end as u64, 0);
    while start < end {
        let mut request = ScanRequest {
            size: size_of::<ScanRequest>() as u64,
            start,
            end,
            vec: runs.as_mut_ptr() as u64,
            vec_len: runs.len() as u64,
            category_inverted: ZERO_PAGE,
            category_mask: PRESENT | HUGE | ZERO_PAGE,
            return_mask: HUGE,
            ..ScanRequest::default()
        };
        // SAFETY: the request has the kernel's layout, and `runs` has room for `vec_len` results.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN as _, &mut request) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        total += runs[..found].iter().map(|[from, to, _]| to - from).sum::<u64>();
        start = request.walk_end;
    }
    Ok(total as usize)
}

/// The same count on older kernels, which walk every mapping of the process to give it.
fn smaps_huge_bytes(mapping: &Mapping) -> io::Result<usize> {
    let smaps = fs::read("/proc/self/smaps")?;
    let smaps = String::from_utf8_lossy(&smaps);
    let entry = smaps.split_once(&format!("{:x}-", mapping.address())).map(|(_, entry)| entry);
    let kib = entry.and_then(|entry| system::field(entry, "ShmemPmdMapped:"));
    kib.map(|kib| kib as usize * 1024).ok_or_else(|| io::Error::other("not in /proc/self/smaps"))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::SharedFile;

    #[test]
    fn both_counts_agree_with_what_was_obtained() {
        let len_bytes = 2 * huge_bytes();
        for want_huge in [false, true] {
            let file = SharedFile::new("test", len_bytes).unwrap();
            let mapping = Mapping::new(file.as_fd()).unwrap();
            assert!(mapping.address().is_multiple_of(huge_bytes()));
            if !want_huge {
                keep_small(&mapping);
            }
            let huge = want_huge && make_huge(&mapping).is_ok();
            populate(&mapping).unwrap();
            let counted = smaps_huge_bytes(&mapping).unwrap();
            assert_eq!(counted == len_bytes, huge);
            assert_eq!(scan_huge_bytes(&addresses(&mapping)).unwrap_or(counted), counted);
        }
    }
}
