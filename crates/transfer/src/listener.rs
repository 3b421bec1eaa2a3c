//! Listening for peers.
//!
//! When there is no room for another stranger, accepting pauses until the next tick and the
//! kernel's backlog pushes back. So a flood costs bounded memory and no spinning.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;
use rustix::net::SocketFlags;
use socket2::{SockAddr, Socket};
use tensorweir_memory::fork::Descriptor;
use tensorweir_memory::{Error, ErrorKind, Lock, Result};

use crate::Path;
use crate::engine::Core;
use crate::link::{Link, dial};
use crate::protocol::Role;
use crate::reactor::{self, Source};

/// Connections taken at one go, before other sources get their turn.
const BATCH: usize = 32;

pub(crate) fn bind(address: &SockAddr) -> io::Result<Descriptor<Socket>> {
    let socket = dial::socket(address.domain())?;
    // An owner that restarts can take its port again at once.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(address)?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// Listens for TCP, and returns the addresses that handles should carry.
pub(crate) fn bind_tcp(
    host: Option<&str>,
    port: u16,
) -> Result<(Descriptor<Socket>, Vec<SocketAddr>)> {
    let wanted: Vec<_> = match host.map(|host| host.trim().trim_matches(['[', ']'])) {
        None => vec![(Ipv4Addr::LOCALHOST, port).into()],
        Some(host) => (host, port)
            .to_socket_addrs()
            .map_err(|cause| {
                Error::invalid(format_args!(
                    "host {host:?} is no address or known name (a port goes in port=): {cause}"
                ))
            })?
            .collect(),
    };
    let mut result = Err(Error::invalid(format_args!("host {host:?} has no address")));
    for address in wanted {
        let listen = || {
            let socket = bind(&address.into())?;
            let bound = socket.local_addr()?.as_socket().expect("it is an internet socket");
            Ok((socket, advertised(bound)?))
        };
        result = result.or_else(|_| {
            listen().map_err(|cause: io::Error| {
                Error::system(format_args!("listen on {address}"), cause)
            })
        });
    }
    result
}

/// A wildcard stands for every address of this host. Those that other hosts can use come first.
fn advertised(bound: SocketAddr) -> io::Result<Vec<SocketAddr>> {
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound]);
    }
    let usable = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => true,
        // A link-local address means nothing without this host's name for its interface.
        IpAddr::V6(ip) => bound.is_ipv6() && !ip.is_unicast_link_local(),
    };
    let mut ips: Vec<_> =
        if_addrs::get_if_addrs()?.iter().map(|found| found.ip()).filter(usable).collect();
    ips.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6() != bound.is_ipv6()));
    Ok(ips.into_iter().map(|ip| (ip, bound.port()).into()).collect())
}

pub(crate) struct Listener {
    me: Weak<Listener>,
    core: Arc<Core>,
    key: u64,
    path: Path,
    /// `None` once closed.
    socket: Lock<Option<Descriptor<Socket>>>,
}

impl Listener {
    pub(crate) fn start(
        core: &Arc<Core>,
        socket: Descriptor<Socket>,
        path: Path,
    ) -> Result<Arc<Self>> {
        let (key, socket) = (reactor::next_key(), Lock::new(Some(socket)));
        let listener =
            Arc::new_cyclic(|me| Self { me: me.clone(), core: core.clone(), key, path, socket });
        if let Some(socket) = &*listener.socket.lock() {
            let added = core.reactor.add(key, socket.as_fd(), listener.clone());
            added.map_err(|cause| Error::system("listen", cause))?;
            core.reactor.arm(key, socket.as_fd(), EventFlags::IN);
        }
        Ok(listener)
    }

    pub(crate) fn close(&self) {
        if let Some(socket) = self.socket.lock().take() {
            self.core.reactor.remove(self.key, socket.as_fd());
            // A process that is being spawned may hold a copy for a moment longer.
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Accepts a batch. False if it must pause.
    fn accept(&self) -> bool {
        let socket = self.socket.lock();
        let Some(socket) = &*socket else { return true };
        let peers = &self.core.peers;
        for _ in 0..BATCH {
            if !peers.make_room(false) {
                return false;
            }
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            match Descriptor::open(|| Ok(Socket::from(rustix::net::accept_with(socket, flags)?))) {
                Ok(accepted) => {
                    let address = accepted.peer_addr().ok().and_then(|address| address.as_socket());
                    if let Ok(carrier) = dial::accepted(accepted, self.path, self.core.timeout) {
                        peers.add_stranger(Link::accept(&self.core, carrier, Role::Owner(address)));
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) => {
                    let error = Error::system("accept a connection", cause);
                    if error.kind() == ErrorKind::Resource && !peers.make_room(true) {
                        tensorweir_memory::warn_once!("{error}");
                        return false;
                    }
                }
            }
        }
        self.core.reactor.arm(self.key, socket.as_fd(), EventFlags::IN);
        true
    }
}

impl Source for Listener {
    fn on_ready(&self) {
        if let (false, Some(me)) = (self.accept(), self.me.upgrade()) {
            self.core.reactor.watch(me);
        }
    }

    fn on_tick(&self) -> bool {
        !self.accept()
    }
}
