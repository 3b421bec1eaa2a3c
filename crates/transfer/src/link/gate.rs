//! [`Gate`]: the shared word through which an owner takes a mapped handle back.
//!
//! ```text
//!  63            32 31             0
//! |   generation   | writers inside |
//! ```
//!
//! A writer enters only while the generation is its token's, and the owner changes the generation
//! and then waits for no writers. A reader never enters: it checks the generation after its copy,
//! so a stopped reader cannot hold up `close`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::bridge::{Bridge, GATES_AT};
use crate::protocol::wire::Token;

impl Bridge {
    fn gate_word(&self, slot: u32) -> &AtomicU64 {
        let shared = self.shared().expect("tokens travel through the rings");
        shared.word(GATES_AT + slot as usize * size_of::<u64>())
    }

    pub(crate) fn gate(self: &Arc<Self>, token: Token) -> Gate {
        Gate { bridge: self.clone(), token }
    }

    /// Whether no writer is inside this slot's gate.
    pub(crate) fn is_clear(&self, slot: u32) -> bool {
        self.gate_word(slot).load(Acquire) as u32 == 0
    }
}

#[derive(Clone)]
pub(crate) struct Gate {
    bridge: Arc<Bridge>,
    token: Token,
}

impl Gate {
    fn word(&self) -> &AtomicU64 {
        self.bridge.gate_word(self.token.slot)
    }

    fn admits(&self, word: u64) -> bool {
        (word >> 32) as u32 == self.token.generation
    }

    /// For the owner, on a slot that is clear.
    pub(crate) fn open(&self) {
        self.word().store(u64::from(self.token.generation) << 32, Release);
    }

    /// For the owner, once. Its later stores are ordered after this.
    pub(crate) fn shut(&self) {
        self.word().fetch_add(1 << 32, SeqCst);
        fence(SeqCst);
    }

    /// For the owner, after `shut`. A later generation means that the slot was seen clear.
    pub(crate) fn has_writers(&self) -> bool {
        let word = self.word().load(Acquire);
        let is_ours = (word >> 32) as u32 == self.token.generation.wrapping_add(1);
        is_ours && word as u32 != 0 && !self.bridge.is_closed()
    }

    /// Whether the owner has died or closed the connection. One that closes it shuts its gates.
    pub(crate) fn is_owner_gone(&self) -> bool {
        match self.bridge.is_owner_alive() {
            Some(false) => true,
            Some(true) if self.is_open() => false,
            _ => self.bridge.is_closed(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.admits(self.word().load(Acquire))
    }

    /// Runs a copy from the mapping. True if the gate was open throughout.
    pub(crate) fn read(&self, copy: impl FnOnce()) -> bool {
        self.is_open() && {
            copy();
            fence(Acquire);
            self.is_open()
        }
    }

    /// Runs a copy into the mapping, and keeps `close` from returning meanwhile. False if shut.
    pub(crate) fn write(&self, copy: impl FnOnce()) -> bool {
        self.try_enter() && {
            copy();
            self.leave();
            true
        }
    }

    /// The same for a copy that ends later.
    pub(crate) fn enter(&self) -> Option<Pass> {
        self.try_enter().then(|| Pass(self.clone()))
    }

    fn try_enter(&self) -> bool {
        let enter = |word| self.admits(word).then_some(word + 1);
        self.word().fetch_update(AcqRel, Acquire, enter).is_ok()
    }

    fn leave(&self) {
        self.word().fetch_sub(1, Release);
    }
}

/// A writer inside a gate, which leaves when it is dropped.
pub(crate) struct Pass(Gate);

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.leave();
    }
}
