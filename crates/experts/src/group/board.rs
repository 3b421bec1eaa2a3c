//! [`Board`]: where a rank leaves its posts for the ranks that map its memory.
//!
//! ```text
//! | two bells | done | withdrawn (even, odd) | for each reader, even and odd: stamp, length, post |
//! ```
//!
//! Only the owner writes. Its pool may reuse the memory while others still look, so every word that
//! they believe is a *stamp*: the round plus a number that is random for each scope.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::thread::futex;
use tensorweir_memory::{Memory, Result, pool};

const DONE_AT: usize = 64;
const WITHDRAWN_AT: usize = 128;
const SLOTS_AT: usize = 256;
const SLOT_BYTES: usize = 8 << 10;
const WORD: usize = size_of::<u64>();
/// The longest post.
pub(super) const MAX_POST_BYTES: usize = SLOT_BYTES - 2 * WORD;

/// Each has its own bell, so that nobody is woken for the other.
#[derive(Clone, Copy)]
pub(super) enum News {
    Posted = 0,
    Finished = 1,
}

#[derive(Clone)]
pub(super) struct Board {
    memory: Memory,
    first_stamp: u64,
}

fn len_bytes(ranks: usize) -> usize {
    SLOTS_AT + 2 * ranks * SLOT_BYTES
}

fn slot(reader: usize, round: u64) -> usize {
    SLOTS_AT + (2 * reader + round as usize % 2) * SLOT_BYTES
}

impl Board {
    pub(super) fn new(scope: u64, ranks: usize) -> Result<Self> {
        let memory = pool::allocate(len_bytes(ranks), "expert scope")?;
        memory.fill(0);
        Ok(Self::at(memory, scope, ranks).expect("pool memory is aligned"))
    }

    /// A board in this memory, if it can be one.
    pub(super) fn at(memory: Memory, scope: u64, ranks: usize) -> Option<Self> {
        let fits = memory.len_bytes() == len_bytes(ranks)
            && memory.device().is_host()
            && memory.is_writable()
            && memory.as_ptr().cast::<u64>().is_aligned();
        fits.then_some(Self { memory, first_stamp: scope >> 2 | 1 << 62 })
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    fn stamp(&self, round: u64) -> u64 {
        self.first_stamp + round
    }

    fn bell(&self, news: News) -> &AtomicU32 {
        // SAFETY: `at` checked that the memory is aligned, writable and on the host. It lives as
        // long as `self`, and its first word is never used at another size.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().cast::<u32>().add(news as usize)) }
    }

    fn withdrawn(&self, round: u64) -> &AtomicU64 {
        self.memory.word(WITHDRAWN_AT + round as usize % 2 * WORD)
    }

    /// Wakes the readers that wait for this.
    pub(super) fn ring(&self, news: News) {
        self.bell(news).fetch_add(1, SeqCst);
        let _ = futex::wake(self.bell(news), futex::Flags::empty(), i32::MAX as u32);
    }

    /// Sleeps until the owner rings or the time is up, unless `is_ready` already.
    pub(super) fn sleep(&self, news: News, most: Duration, is_ready: impl FnOnce() -> bool) {
        let rung = self.bell(news).load(SeqCst);
        if !is_ready() {
            let limit = futex::Timespec::try_from(most).ok();
            let _ = futex::wait(self.bell(news), futex::Flags::empty(), rung, limit.as_ref());
        }
    }

    pub(super) fn post(&self, reader: usize, round: u64, post: &[u8]) {
        assert!(post.len() <= MAX_POST_BYTES, "every part of a post is bounded");
        let slot = slot(reader, round);
        self.memory.write(slot + 2 * WORD, post);
        self.memory.word(slot + WORD).store(post.len() as u64, Relaxed);
        self.memory.word(slot).store(self.stamp(round), Release);
    }

    pub(super) fn has_post(&self, reader: usize, round: u64) -> bool {
        self.memory.word(slot(reader, round)).load(Acquire) == self.stamp(round)
    }

    pub(super) fn read(&self, reader: usize, round: u64) -> Option<Vec<u8>> {
        let slot = slot(reader, round);
        self.has_post(reader, round).then_some(())?;
        let len_bytes = self.memory.word(slot + WORD).load(Relaxed) as usize;
        let mut post = vec![0; len_bytes.min(MAX_POST_BYTES)];
        self.memory.read(slot + 2 * WORD, &mut post);
        fence(Acquire);
        self.has_post(reader, round).then_some(post)
    }

    /// Says that the owner has read all that it will of this round.
    pub(super) fn finish(&self, round: u64) {
        self.memory.word(DONE_AT).fetch_max(self.stamp(round), AcqRel);
        self.ring(News::Finished);
    }

    /// Whether the owner has. It is never far ahead of a rank that asks.
    pub(super) fn has_finished(&self, round: u64) -> bool {
        self.memory.word(DONE_AT).load(Acquire).wrapping_sub(self.stamp(round)) < 4
    }

    /// Says that what the posts of this round point to is about to be freed.
    pub(super) fn withdraw(&self, round: u64) {
        self.withdrawn(round).fetch_max(self.stamp(round), SeqCst);
        fence(SeqCst);
    }

    /// Says so of the board itself.
    pub(super) fn take_down(&self) {
        for slot in (SLOTS_AT..self.memory.len_bytes()).step_by(SLOT_BYTES) {
            self.memory.word(slot).store(0, Relaxed);
        }
        fence(SeqCst);
    }

    /// Whether all that was read so far of this round is good. That of a dead owner is.
    pub(super) fn still_stands(&self, reader: usize, round: u64) -> bool {
        fence(Acquire);
        self.withdrawn(round).load(Acquire) != self.stamp(round) && self.has_post(reader, round)
    }
}
