//! [`Trip`]: one chunk on its way over a rail, and the requests that move it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorweir_memory::{Error, Result};
use tensorweir_verbs::Request;

use super::registration::Keys;
use super::relay::Relay;
use super::slots::{Slot, Slots};
use super::wire::{Key, SLOT_BYTES};
use crate::Path;
use crate::flight::{Chunk, Leg};
use crate::plan::{Bound, MAX_CHUNK_BYTES, MAX_CHUNK_SPANS};
use crate::protocol::Opened;
use crate::protocol::wire::Refusal;

/// The spans of a chunk, which is one post with one completion.
pub(super) const CHUNK_SPANS: usize = 50;

/// How a rail reaches this process's tensors.
#[derive(Clone)]
pub(super) enum Local {
    Direct(Arc<Keys>),
    /// Through slots of the memory that these are the keys of.
    Staged(Arc<Slots>, Arc<Keys>),
}

/// How it reaches the owner's.
#[derive(Clone)]
pub(super) enum Remote {
    Direct(Arc<[Key]>),
    Staged(Arc<Slots>, Key),
}

/// A leg, with all that one rail needs to carry it.
pub(super) struct Way {
    pub(super) leg: Leg,
    pub(super) opened: Arc<Opened>,
    pub(super) local: Local,
    pub(super) remote: Remote,
    /// Where a write's last byte is read back to.
    pub(super) scratch: Key,
    pub(super) message_bytes: usize,
}

impl Way {
    /// The leg's next chunk.
    pub(super) fn pull(&self) -> Option<Chunk> {
        let staged =
            (matches!(self.local, Local::Staged(..)), matches!(self.remote, Remote::Staged(..)));
        let (len_bytes, spans) = match staged {
            (false, false) => (MAX_CHUNK_BYTES, CHUNK_SPANS),
            (true, true) => (SLOT_BYTES, MAX_CHUNK_SPANS),
            _ => (SLOT_BYTES, CHUNK_SPANS),
        };
        let chunk =
            self.leg.pull_within(Bound { len_bytes: len_bytes.min(self.message_bytes), spans })?;
        self.leg.flight.record_path(Path::Rdma);
        Some(chunk)
    }
}

pub(super) struct Trip {
    // Dropped before the chunk, so that a flight that is over holds no registration.
    pub(super) way: Arc<Way>,
    /// Present if either end is staged.
    pub(super) staging: Option<Box<Staging>>,
    pub(super) chunk: Chunk,
}

pub(super) struct Staging {
    pub(super) relay: Arc<Relay>,
    pub(super) rail: u64,
    pub(super) sender: Arc<super::sender::Sender<super::pair::Pair>>,
    pub(super) own: Option<Slot>,
    pub(super) theirs: Option<Slot>,
}

impl Trip {
    pub(super) fn is_write(&self) -> bool {
        self.chunk.segment.is_write()
    }

    /// Why it should not be posted, if so. A key that was taken back would cost the rail its pair.
    pub(super) fn obstacle(&self) -> Option<Error> {
        let is_closed = self.way.opened.is_recalled.load(Relaxed);
        self.chunk.hold.flight.stopped().cloned().or_else(|| is_closed.then(|| self.closed()))
    }

    /// Its error if its handle has been closed.
    pub(super) fn closed(&self) -> Error {
        Refusal::Closed.by_owner(&self.chunk.segment.handle)
    }

    /// Sets `requests` to those that move it, joining neighbours.
    pub(super) fn requests(&self, requests: &mut Vec<Request>) {
        let (way, is_write, slots) = (&*self.way, self.is_write(), self.staging.as_deref());
        let in_slot = |key: Key, slot: Option<&Slot>| Key {
            address: key.address + slot.expect("a staged end has a slot").offset() as u64,
            ..key
        };
        // Each end is a key for each tensor, or one slot in which the pieces are packed.
        let local = match &way.local {
            Local::Direct(keys) => Ok(&keys.local[..]),
            Local::Staged(_, keys) => {
                Err(in_slot(keys.local[0], slots.and_then(|it| it.own.as_ref())))
            }
        };
        let remote = match &way.remote {
            Remote::Direct(keys) => Ok(&keys[..]),
            Remote::Staged(_, key) => Err(in_slot(*key, slots.and_then(|it| it.theirs.as_ref()))),
        };
        let mut packed = 0;
        requests.clear();
        self.chunk.window.visit(&self.chunk.segment, |tensor, own, theirs, len| {
            let locate = |end: Result<&[Key], Key>, offset: u64| match end {
                Ok(keys) => (keys[tensor].address.wrapping_add(offset), keys[tensor].key),
                Err(slot) => (slot.address.wrapping_add(packed), slot.key),
            };
            let ((local_address, local_key), (remote_address, remote_key)) =
                (locate(local, own), locate(remote, theirs));
            let len_bytes = len as u32;
            packed += len;
            let follows = |last: &&mut Request| {
                let after = |address: u64| address.wrapping_add(last.len_bytes.into());
                (after(last.local_address), last.local_key) == (local_address, local_key)
                    && (after(last.remote_address), last.remote_key) == (remote_address, remote_key)
            };
            match requests.last_mut().filter(follows) {
                Some(last) => last.len_bytes += len_bytes,
                None if len == 0 => {}
                None => requests.push(Request {
                    is_write,
                    local_address,
                    local_key,
                    remote_address,
                    remote_key,
                    len_bytes,
                }),
            }
        });
        // A NIC acknowledges a write before its bytes have crossed the bus. A read does not pass them.
        if let Some(last) = requests.last().filter(|_| is_write) {
            requests.push(Request {
                is_write: false,
                local_address: way.scratch.address,
                local_key: way.scratch.key,
                remote_address: last.remote_address.wrapping_add(u64::from(last.len_bytes) - 1),
                remote_key: last.remote_key,
                len_bytes: 1,
            });
        }
    }

    /// Its requests have succeeded.
    pub(super) fn arrived(self) {
        match self.staging.as_ref().map(|staging| staging.relay.clone()) {
            Some(relay) => relay.crossed(self),
            None => self.finish(Ok(())),
        }
    }

    pub(super) fn finish(self, result: Result<()>) {
        drop((self.way, self.staging));
        self.chunk.finish_by(Path::Rdma, result);
    }

    /// Fails it. With `is_fenced` false, the owner may still apply what was sent.
    pub(super) fn fail(self, error: &Error, is_fenced: bool) {
        let is_open = self.is_write() && !is_fenced;
        self.finish(Err(if is_open { error.clone().unconfirmed() } else { error.clone() }));
    }
}
