//! The shared-memory carrier: one ring of bytes in each direction.
//!
//! Each ring has one writer and one reader, and two counters that only grow. Bytes are published a
//! piece at a time, so one end gathers while the other scatters. No system call is made while both
//! ends are awake: an end that will sleep sets its flag, fences and looks again, and an end that
//! moves a counter fences and looks at the other's flag.

use std::io::{self, ErrorKind::WouldBlock};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use tensorweir_memory::{Memory, SpanList, Stores};

use super::bridge::{Bridge, SHARED_BYTES};
use super::carrier::{Carrier, Traits, Wanted};
use super::tuner::Tuner;
use crate::Path;

const RING_BYTES: usize = 1 << 20;
/// The most that is copied before the other end is told.
const PIECE_BYTES: usize = 64 << 10;

// Each end's words, far enough apart for any cache line.
const SENT: usize = 0;
const RECEIVED: usize = 128;
const ASLEEP: usize = 256;
const WORDS_BYTES: usize = 2048;
const RINGS_AT: usize = 2 * WORDS_BYTES;
/// Where the rest of the shared file starts.
pub(super) const END: usize = RINGS_AT + 2 * RING_BYTES;

// What a sleeping end is waiting for.
const FOR_INPUT: u64 = 1;
const FOR_ROOM: u64 = 2;

pub(crate) struct Ring {
    bridge: Arc<Bridge>,
    is_dialler: bool,
    sent: u64,
    received: u64,
    /// The peer's counters when last read, to spare their cache lines.
    peer_sent: u64,
    peer_received: u64,
    asleep: bool,
    peer_closed: bool,
    tuner: Tuner,
}

impl Ring {
    pub(crate) fn new(bridge: Arc<Bridge>, is_dialler: bool) -> Self {
        Self {
            bridge,
            is_dialler,
            sent: 0,
            received: 0,
            peer_sent: 0,
            peer_received: 0,
            asleep: false,
            peer_closed: false,
            tuner: Tuner::new(RING_BYTES),
        }
    }

    fn own(&self, word: usize) -> usize {
        usize::from(self.is_dialler) * WORDS_BYTES + word
    }

    fn peers(&self, word: usize) -> usize {
        usize::from(!self.is_dialler) * WORDS_BYTES + word
    }

    fn publish(&self, shared: &Memory, counter: usize, value: u64, wakes: u64) {
        shared.word(self.own(counter)).store(value, Release);
        fence(SeqCst);
        let asleep = shared.word(self.peers(ASLEEP));
        if asleep.load(Relaxed) & wakes != 0 && asleep.swap(0, Relaxed) != 0 {
            self.bridge.ring_bell();
        }
    }
}

/// The offset of a counter in the dialler's or the owner's ring, and how far it is to the wrap.
fn locate(of_dialler: bool, counter: u64) -> (usize, usize) {
    let at = (counter % RING_BYTES as u64) as usize;
    (RINGS_AT + usize::from(of_dialler) * RING_BYTES + at, RING_BYTES - at)
}

/// The bytes between two counters, one of which the peer wrote.
fn filled(sent: u64, received: u64) -> io::Result<usize> {
    let filled = sent.checked_sub(received).filter(|&filled| filled <= RING_BYTES as u64);
    filled.map(|filled| filled as usize).ok_or_else(|| io::Error::other("its ring is corrupt"))
}

impl Carrier for Ring {
    fn traits(&self) -> Traits {
        Traits {
            path: Path::Shm,
            cost_bytes: SHARED_BYTES,
            read_ahead_bytes: 128,
            stage_below_bytes: 0,
        }
    }

    fn send(&mut self, head: &[u8], payload: &mut SpanList) -> io::Result<usize> {
        let shared = self.bridge.shared().ok_or(WouldBlock)?;
        let wanted = (head.len() + payload.left_bytes()).min(PIECE_BYTES);
        if RING_BYTES - filled(self.sent, self.peer_received)? < wanted {
            self.peer_received = shared.word(self.peers(RECEIVED)).load(Acquire);
        }
        let (at, to_wrap) = locate(self.is_dialler, self.sent);
        let len = wanted.min(RING_BYTES - filled(self.sent, self.peer_received)?).min(to_wrap);
        if len == 0 {
            return Err(WouldBlock.into());
        }
        let head = &head[..head.len().min(len)];
        shared.write(at, head);
        // A short message is read at once, and sooner from a cache.
        let is_bulk = len >= PIECE_BYTES / 2;
        let stores = if is_bulk { self.tuner.stores() } else { Stores::Cached };
        payload.gather_into(shared, at + head.len(), len - head.len(), stores);
        if is_bulk {
            self.tuner.record(len, Instant::now());
        }
        self.sent += len as u64;
        self.publish(shared, SENT, self.sent, FOR_INPUT);
        Ok(len)
    }

    fn receive(
        &mut self,
        payload: &mut SpanList,
        stores: Stores,
        tail: &mut [u8],
    ) -> io::Result<usize> {
        let nothing = || if self.peer_closed { Ok(0) } else { Err(WouldBlock.into()) };
        let Some(shared) = self.bridge.shared() else { return nothing() };
        if self.peer_sent == self.received {
            self.peer_sent = shared.word(self.peers(SENT)).load(Acquire);
        }
        let (at, to_wrap) = locate(!self.is_dialler, self.received);
        let ready = filled(self.peer_sent, self.received)?.min(to_wrap).min(PIECE_BYTES);
        if ready == 0 {
            return nothing();
        }
        let scattered = payload.scatter_from(shared, at, ready, stores);
        let rest = tail.len().min(ready - scattered);
        shared.read(at + scattered, &mut tail[..rest]);
        self.received += (scattered + rest) as u64;
        self.publish(shared, RECEIVED, self.received, FOR_ROOM);
        Ok(scattered + rest)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.bridge.socket().as_fd()
    }

    fn handle_ready(&mut self) -> io::Result<()> {
        self.peer_closed |= !self.bridge.receive()?;
        Ok(())
    }

    fn events(&self, _: Wanted) -> EventFlags {
        if self.peer_closed { EventFlags::empty() } else { EventFlags::IN }
    }

    fn sleep(&mut self, wanted: Wanted) -> bool {
        let flags = match wanted {
            Wanted::Nothing => 0,
            Wanted::Input => FOR_INPUT,
            Wanted::InputOrRoom => FOR_INPUT | FOR_ROOM,
        };
        let was_asleep = std::mem::replace(&mut self.asleep, flags != 0);
        let Some(shared) = self.bridge.shared() else { return self.asleep && self.peer_closed };
        let asleep = shared.word(self.own(ASLEEP));
        if flags == 0 {
            if was_asleep {
                asleep.store(0, Relaxed);
            }
            return false;
        }
        asleep.store(flags, Relaxed);
        fence(SeqCst);
        let peers = |word| shared.word(self.peers(word)).load(Relaxed);
        let has_room = || self.sent.wrapping_sub(peers(RECEIVED)) < RING_BYTES as u64;
        self.peer_closed || peers(SENT) != self.received || (flags & FOR_ROOM != 0 && has_room())
    }

    fn shut_down(&mut self) {
        // The dialler's end must stay open while any of its threads is inside a gate.
        if !self.is_dialler {
            let _ = self.bridge.socket().shutdown(Shutdown::Write);
        }
    }

    fn bridge(&self) -> Option<Arc<Bridge>> {
        Some(self.bridge.clone())
    }
}
