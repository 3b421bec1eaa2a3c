//! What two engines on one host share: a Unix socket and one file of memory.
//!
//! The file holds the two rings and a gate for each opened handle. The socket carries what memory
//! cannot: descriptors, wake-ups, and the news that a process has died. The dialler closes its
//! socket only by dropping the bridge, which every [`Gate`] holds; so once the owner sees the socket
//! closed, nobody is inside a gate.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tensorweir_memory::fork::Descriptor;
use tensorweir_memory::{Lock, Memory, SharedFile, lifeline, map_shared};

use super::offer::{Borrowed, Lent};
use super::ring;
use crate::limits::MAX_OPEN_HANDLES;

use crate::reactor;

pub(super) const GATES_AT: usize = ring::END;
pub(super) const SHARED_BYTES: usize = GATES_AT + MAX_OPEN_HANDLES * size_of::<u64>();
/// Slabs in one packet.
pub(super) const BATCH: usize = 32;

/// A packet on the socket.
#[derive(Serialize, Deserialize)]
pub(super) enum Packet {
    /// Look at the rings.
    Bell,
    /// Comes with the shared file.
    Rings,
    /// Comes with the owner's [`lifeline`].
    Lifeline,
    /// Comes with these slabs' files.
    Slabs(Vec<u64>),
    /// These slabs and exports are gone; unmap them, or their memory stays committed.
    Forget(Vec<u64>),
}

pub(crate) struct Bridge {
    socket: Descriptor<Socket>,
    /// Made by the dialler, so the owner has it only after the first packet.
    shared: OnceLock<Memory>,
    pub(super) key: u64,
    pub(super) lent: Lock<Lent>,
    pub(super) borrowed: Lock<Borrowed>,
    has_sent_lifeline: AtomicBool,
    lifeline: OnceLock<Memory>,
}

impl Bridge {
    pub(super) fn accepted(socket: Descriptor<Socket>) -> Arc<Self> {
        let (shared, key) = (OnceLock::new(), reactor::next_key());
        Arc::new(Self {
            socket,
            shared,
            key,
            lent: Lock::default(),
            borrowed: Lock::default(),
            has_sent_lifeline: AtomicBool::new(false),
            lifeline: OnceLock::new(),
        })
    }

    pub(super) fn dialled(socket: Descriptor<Socket>) -> io::Result<Arc<Self>> {
        let (bridge, file) =
            (Self::accepted(socket), SharedFile::new("tensorweir-rings", SHARED_BYTES)?);
        let _ = bridge.shared.set(map_shared(file.as_fd())?);
        bridge.send(&Packet::Rings, &[file.as_fd()])?;
        Ok(bridge)
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    pub(super) fn shared(&self) -> Option<&Memory> {
        self.shared.get()
    }

    pub(super) fn send(&self, packet: &Packet, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let mut bytes = [0; 16 * BATCH];
        let bytes = postcard::to_slice(packet, &mut bytes).map_err(io::Error::other)?;
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, flags)?;
        Ok(())
    }

    /// Wakes the peer. If its socket is full, it is due to wake anyway.
    pub(super) fn ring_bell(&self) {
        let _ = self.send(&Packet::Bell, &[]);
    }

    /// Handles the packets that have arrived. Returns false once the peer has closed its end.
    pub(super) fn receive(&self) -> io::Result<bool> {
        self.tell_untold(&mut self.lent.lock());
        // More than a socket holds, so this is every packet that was sent before the call.
        for _ in 0..4096 {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; 16 * BATCH]);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let len = match recvmsg(
                &self.socket,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                flags,
            ) {
                Ok(received) if received.bytes > 0 => received.bytes,
                Ok(_) | Err(rustix::io::Errno::CONNRESET) => return Ok(false),
                Err(rustix::io::Errno::AGAIN) => break,
                Err(cause) => return Err(cause.into()),
            };
            let files = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(files) => Some(files),
                _ => None,
            });
            let packet = postcard::from_bytes(&bytes[..len]).map_err(io::Error::other)?;
            self.handle(packet, files.flatten().collect())?;
        }
        Ok(true)
    }

    fn handle(&self, packet: Packet, files: Vec<OwnedFd>) -> io::Result<()> {
        match packet {
            Packet::Bell => {}
            Packet::Rings => {
                let file =
                    files.first().ok_or_else(|| io::Error::other("no descriptor is free"))?;
                let shared = map_shared(file.as_fd())?;
                if shared.len_bytes() != SHARED_BYTES || self.shared.set(shared).is_err() {
                    return Err(io::Error::other("its shared memory is not a pair of rings"));
                }
            }
            Packet::Lifeline => {
                if let Some(Ok(mapped)) = files.first().map(|file| map_shared(file.as_fd())) {
                    let _ = self.lifeline.set(mapped);
                }
            }
            // A slab that cannot be mapped is reported when a handle needs it.
            Packet::Slabs(ids) => {
                let map = |(id, file): (u64, OwnedFd)| Some((id, map_shared(file.as_fd()).ok()?));
                self.borrowed.lock().slabs.extend(ids.into_iter().zip(files).filter_map(map));
            }
            Packet::Forget(ids) => {
                for id in ids {
                    let mut borrowed = self.borrowed.lock();
                    let gone = (borrowed.slabs.remove(&id), borrowed.exports.remove(&id));
                    drop(borrowed);
                    drop(gone);
                }
            }
        }
        Ok(())
    }

    pub(super) fn send_lifeline(&self) {
        if let (false, Some(file)) = (self.has_sent_lifeline.swap(true, Relaxed), lifeline::file())
        {
            let _ = self.send(&Packet::Lifeline, &[file]);
        }
    }

    /// Whether the owner lives, if its lifeline tells. That needs no system call, and it does not
    /// wait, as the socket does, for the kernel to free a large process's memory.
    pub(super) fn is_owner_alive(&self) -> Option<bool> {
        self.lifeline.get().map(lifeline::is_alive)
    }

    /// Whether the peer has died or closed the connection.
    pub(super) fn is_closed(&self) -> bool {
        let mut polled = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default()))) == Ok(1)
    }
}
