//! [`Carrier`]: a stream of bytes in each direction, and its TCP form.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use socket2::{Socket, TcpKeepalive};
use tensorweir_memory::fork::Descriptor;
use tensorweir_memory::{SpanList, Stores};

use super::Bridge;
use super::pipeline::STAGE_BYTES;
use crate::Path;

/// What never changes about a carrier.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub(crate) path: Path,
    /// What a connection on it holds, for the ledger.
    pub(crate) cost_bytes: usize,
    /// How much to read when the next frame's length is not known.
    pub(crate) read_ahead_bytes: usize,
    /// Payload whose spans are shorter than this, on average, goes through a buffer.
    pub(crate) stage_below_bytes: usize,
}

/// No call blocks: each does a bounded piece, or fails with `WouldBlock`.
pub(crate) trait Carrier: Send {
    fn traits(&self) -> Traits;

    /// Sends some of `head` and then of `payload`. Returns the bytes sent of both.
    fn send(&mut self, head: &[u8], payload: &mut SpanList) -> io::Result<usize>;

    /// Receives into `payload` and then `tail`. Returns the bytes of both; 0 is the end.
    fn receive(
        &mut self,
        payload: &mut SpanList,
        stores: Stores,
        tail: &mut [u8],
    ) -> io::Result<usize>;

    /// What the reactor watches.
    fn fd(&self) -> BorrowedFd<'_>;

    /// The reactor saw the descriptor ready.
    fn handle_ready(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The events to wait for on the descriptor, in order to be woken for this.
    fn events(&self, wanted: Wanted) -> EventFlags;

    /// Asks the peer to wake us for this. True if it has come about already.
    fn sleep(&mut self, _wanted: Wanted) -> bool {
        false
    }

    /// Tells the peer that we have finished.
    fn shut_down(&mut self);

    fn bridge(&self) -> Option<Arc<Bridge>> {
        None
    }
}

/// What a connection wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wanted {
    /// A thread is polling it.
    Nothing,
    Input,
    InputOrRoom,
}

/// The most that Linux takes for a keepalive time.
const MAX_KEEPALIVE_S: u64 = 32_767;

pub(crate) struct Tcp(Descriptor<Socket>);

impl Tcp {
    pub(crate) fn new(socket: Descriptor<Socket>, timeout: Duration) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        // The kernel finds a host that vanished while we were idle, with no thread of ours awake.
        let seconds =
            |share: u64| Duration::from_secs((timeout.as_secs() / share).clamp(1, MAX_KEEPALIVE_S));
        let keepalive = TcpKeepalive::new().with_time(seconds(2)).with_interval(seconds(8));
        socket.set_tcp_keepalive(&keepalive.with_retries(4))?;
        // Keepalive does not run while bytes are unacknowledged. Our own timer goes first.
        socket.set_tcp_user_timeout(Some(seconds(1) + Duration::from_secs(1)))?;
        Ok(Self(socket))
    }
}

impl Carrier for Tcp {
    fn traits(&self) -> Traits {
        Traits {
            path: Path::Tcp,
            cost_bytes: 2 * STAGE_BYTES,
            read_ahead_bytes: 16 << 10,
            stage_below_bytes: 3 << 10,
        }
    }

    fn send(&mut self, head: &[u8], payload: &mut SpanList) -> io::Result<usize> {
        payload.send(self.fd(), head)
    }

    fn receive(&mut self, payload: &mut SpanList, _: Stores, tail: &mut [u8]) -> io::Result<usize> {
        payload.receive(self.fd(), tail)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn events(&self, wanted: Wanted) -> EventFlags {
        match wanted {
            Wanted::Nothing => EventFlags::empty(),
            Wanted::Input => EventFlags::IN,
            Wanted::InputOrRoom => EventFlags::IN | EventFlags::OUT,
        }
    }

    fn shut_down(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
