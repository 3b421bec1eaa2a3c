//! The copy kernel.
//!
//! An ordinary store first reads the line that it will overwrite. A large transfer never wants
//! that line, so streaming stores save a third of its memory traffic and leave the cache alone. The
//! hardware prefetcher cannot guess where the next scattered block starts, so it is told.

#![allow(unsafe_code)]

/// How far ahead of the loads the prefetches run.
pub(crate) const PREFETCH_BYTES: usize = 2048;

/// How a copy writes its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache, for bytes that will be read soon.
    Cached,
    /// Around the cache, for bytes that would not fit in it.
    Streaming,
}

impl Stores {
    /// What suits a transfer of this size in all.
    pub fn for_transfer(len_bytes: u64) -> Self {
        if len_bytes >= 4 << 20 { Self::Streaming } else { Self::Cached }
    }
}

/// Copies `len` bytes, and meanwhile starts to fetch those at `next`, which is only a hint.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes. After streaming stores, [`finish`]
/// must run before this thread tells another that the bytes are there.
#[inline]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, len: usize, next: Ahead, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if len >= x86::MIN_BYTES && is_x86_feature_detected!("avx2") {
        // SAFETY: AVX2 is present; the rest is the caller's promise.
        unsafe {
            match stores {
                Stores::Streaming => x86::copy::<true>(to, from, len, next),
                Stores::Cached => x86::copy::<false>(to, from, len, next),
            }
        }
        return;
    }
    prefetch(next.address);
    let _ = stores;
    // SAFETY: the caller's promise.
    unsafe { to.copy_from(from, len) };
}

/// Source bytes that will be wanted soon.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    pub(crate) address: usize,
}

#[inline]
fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as _);
    }
    let _ = address;
}

/// Orders earlier streaming stores before later stores.
#[inline]
pub(crate) fn finish(stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming {
        // SAFETY: SSE is part of x86-64.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
    let _ = stores;
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256};

    use super::{Ahead, PREFETCH_BYTES, prefetch};

    const LINE: usize = 64;
    pub(super) const MIN_BYTES: usize = 2 * LINE;

    /// # Safety
    /// As for [`super::copy`], with AVX2 present and `len` at least [`MIN_BYTES`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy<const STREAM: bool>(
        to: *mut u8,
        from: *const u8,
        len: usize,
        next: Ahead,
    ) {
        let head = to.align_offset(LINE);
        let end = head + (len - head) / LINE * LINE;
        let turn = len.saturating_sub(PREFETCH_BYTES);
        // SAFETY: every access is below `len`, and `to + at` is aligned to a line.
        unsafe {
            if head != 0 {
                to.copy_from(from, head);
            }
            let mut at = head;
            while at < end {
                prefetch(if at < turn {
                    from as usize + at + PREFETCH_BYTES
                } else {
                    next.address.wrapping_add(at - turn)
                });
                let low = _mm256_loadu_si256(from.add(at).cast());
                let high = _mm256_loadu_si256(from.add(at + LINE / 2).cast());
                if STREAM {
                    _mm256_stream_si256(to.add(at).cast(), low);
                    _mm256_stream_si256(to.add(at + LINE / 2).cast(), high);
                } else {
                    _mm256_store_si256(to.add(at).cast(), low);
                    _mm256_store_si256(to.add(at + LINE / 2).cast(), high);
                }
                at += LINE;
            }
            if end != len {
                to.add(end).copy_from(from.add(end), len - end);
            }
        }
    }
}
