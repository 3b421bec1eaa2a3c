//! A shared word by which peers see, without a system call, that this process has died.
//!
//! It is a robust futex, held by a thread that runs as long as the process. The kernel marks it when
//! that thread ends, before it frees the process's memory or closes its sockets.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::fork::PerProcess;
use crate::{Memory, SharedFile, map_shared};

static OWN: PerProcess<OnceLock<(SharedFile, Memory)>> = PerProcess::new();

/// Ties the lifeline to the calling thread, which must never end and loses its own robust mutexes.
/// Where the system refuses, there is no lifeline.
pub fn hold() {
    let Ok(file) = SharedFile::new("tensorweir-lifeline", size_of::<u64>()) else { return };
    let Ok(memory) = map_shared(file.as_fd()) else { return };
    // In both halves, so that the futex has it in either byte order.
    let thread = rustix::thread::gettid().as_raw_pid() as u64;
    memory.word(0).store(thread << 32 | thread, Release);

    // `struct robust_list_head` (first entry, offset to its futex, pending entry), then the entry.
    let list = Box::leak(Box::new([0usize; 4]));
    let (head, entry) = (list.as_ptr() as usize, &raw const list[3] as usize);
    *list = [entry, (memory.as_ptr() as usize).wrapping_sub(entry), 0, head];
    // SAFETY: the list is never freed, and its futex stays mapped since `OWN` keeps it.
    if unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) } == 0 {
        std::mem::forget(OWN.get_or_init(OnceLock::new).set((file, memory)));
    }
}

/// The file that a peer maps to watch this process.
pub fn file() -> Option<BorrowedFd<'static>> {
    OWN.get_or_init(OnceLock::new).get().map(|(file, _)| file.as_fd())
}

/// Whether the process behind a mapped lifeline still lives.
pub fn is_alive(lifeline: &Memory) -> bool {
    const OWNER_DIED: u64 = 0x4000_0000;
    lifeline.len_bytes() >= size_of::<u64>()
        && lifeline.word(0).load(Acquire) & (OWNER_DIED << 32 | OWNER_DIED) == 0
}
