//! Accepting callers, each on a thread of its own, and only so many at once.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};
use tensorweir_memory::fork::Descriptor;
use tensorweir_memory::workers;

/// With this many, the oldest is given one more turn and is then cut off.
const MAX_CALLERS: usize = 64;
const TURN: Duration = Duration::from_millis(20);

type Shared = Arc<Descriptor<Socket>>;

/// Dropping it stops it.
pub(super) struct Listener(Shared);

pub(super) fn socket(address: SocketAddr) -> io::Result<Descriptor<Socket>> {
    Descriptor::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))
}

impl Listener {
    pub(super) fn start(
        address: SocketAddr,
        serve: impl Fn(&Socket) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let socket = Arc::new(socket(address)?);
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        let listener = Self(socket.clone());
        workers::spawn("tw-nixl", move || accept(&socket, serve)).map_err(io::Error::other)?;
        Ok(listener)
    }

    pub(super) fn port(&self) -> Option<u16> {
        Some(self.0.local_addr().ok()?.as_socket()?.port())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

fn accept(socket: &Shared, serve: impl Fn(&Socket) + Clone + Send + 'static) {
    let mut callers = VecDeque::<Weak<Descriptor<Socket>>>::new();
    let cut_off = |caller: &Weak<Descriptor<Socket>>| {
        caller.upgrade().inspect(|caller| _ = caller.shutdown(Shutdown::Both));
    };
    loop {
        let _ = poll(&mut [PollFd::new(&**socket, PollFlags::IN)], None);
        callers.retain(|caller| caller.strong_count() > 0);
        if callers.len() >= MAX_CALLERS {
            std::thread::sleep(TURN);
            callers.pop_front().iter().for_each(cut_off);
        }
        match Descriptor::open(|| Ok(socket.accept()?.0)).map(Arc::new) {
            Ok(caller) => {
                callers.push_back(Arc::downgrade(&caller));
                let serve = serve.clone();
                let _ = workers::spawn("tw-nixl", move || serve(&caller));
            }
            // It has been shut down.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => break,
            Err(_) => std::thread::sleep(TURN),
        }
    }
    callers.iter().for_each(cut_off);
}
