//! Finding a way to a handle's owner: its Unix socket, and then each of its addresses.
//!
//! "Same host" means that the Unix socket connects. Its name is abstract, so it belongs to one
//! network namespace and leaves no file behind.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tensorweir_memory::fork::Descriptor;
use tensorweir_memory::{Error, ErrorKind};

use super::Bridge;
use super::carrier::{Carrier, Tcp};
use super::ring::Ring;
use crate::Path;
use crate::identity::{EngineId, Origin};

/// How long one address may stay silent while others are untried.
const TURN: Duration = Duration::from_secs(1);

const MAX_RETRIES: u32 = 8;

pub(crate) fn unix_address(engine: EngineId) -> SockAddr {
    SockAddr::unix(format!("\0tensorweir-{engine}")).expect("the name is short")
}

pub(crate) fn socket(domain: Domain) -> io::Result<Descriptor<Socket>> {
    let kind = if domain == Domain::UNIX { Type::SEQPACKET } else { Type::STREAM };
    Descriptor::open(|| Socket::new(domain, kind.nonblocking(), None))
}

/// Memory is shared only between processes of one user.
fn check_same_user(socket: &Socket) -> io::Result<()> {
    if rustix::net::sockopt::socket_peercred(socket)?.uid != rustix::process::geteuid() {
        return Err(io::Error::other("it belongs to another user"));
    }
    Ok(())
}

/// The carrier for a connection that a listener accepted.
pub(crate) fn accepted(
    socket: Descriptor<Socket>,
    path: Path,
    timeout: Duration,
) -> io::Result<Box<dyn Carrier>> {
    Ok(match path {
        Path::Tcp => Box::new(Tcp::new(socket, timeout)?),
        _ => {
            check_same_user(&socket)?;
            Box::new(Ring::new(Bridge::accepted(socket), false))
        }
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Unix(EngineId),
    Tcp(SocketAddr),
}

/// The ways to an owner that have not failed yet. The first is the one in use.
pub(crate) struct Dial {
    routes: VecDeque<Route>,
    failures: Vec<String>,
    /// The kind of the most telling failure.
    kind: ErrorKind,
    /// Why shared memory was not used, if both ends are on one host and allow it.
    pub(super) fallback: Option<String>,
    same_host: bool,
    retries: u32,
    waited: Duration,
    timeout: Duration,
}

impl Dial {
    pub(crate) fn new(own: &Origin, paths: &[Path], owner: &Origin, timeout: Duration) -> Self {
        let same_host = own.host == owner.host;
        let unix = (owner.shm && own.shm).then_some(Route::Unix(owner.engine));
        let allowed = if paths.contains(&Path::Tcp) || (own.rdma && owner.rdma) {
            &owner.addresses[..]
        } else {
            &[]
        };
        let reachable = allowed.iter().filter(|address| same_host || !address.ip().is_loopback());
        let routes: VecDeque<_> =
            unix.into_iter().chain(reachable.copied().map(Route::Tcp)).collect();
        let hint = if routes.iter().any(|route| matches!(route, Route::Tcp(_))) {
            None
        } else if !allowed.is_empty() {
            Some(
                "it listens on loopback only, and is on another host or network namespace; make \
                 its engine with host= set to an address that this host can reach",
            )
        } else if unix.is_none() {
            Some("the two engines allow no transport in common")
        } else {
            (!same_host).then_some("it is on another host, and one of the engines forbids tcp")
        };
        let failures = hint.into_iter().map(str::to_owned).collect();
        Self { failures, same_host, ..Self::only(routes, timeout) }
    }

    pub(super) fn only(routes: impl Into<VecDeque<Route>>, timeout: Duration) -> Self {
        Self {
            routes: routes.into(),
            failures: Vec::new(),
            kind: ErrorKind::PeerLost,
            fallback: None,
            same_host: true,
            retries: 0,
            waited: Duration::ZERO,
            timeout,
        }
    }

    pub(super) fn route(&self) -> Option<Route> {
        self.routes.front().copied()
    }

    /// Starts to connect on the first route that can, or says why none could.
    pub(super) fn connect(&mut self) -> Result<Box<dyn Carrier>, Error> {
        self.waited = Duration::ZERO;
        while let Some(route) = self.route() {
            match self.connect_to(route) {
                Ok(carrier) => return Ok(carrier),
                Err(cause) => self.fail_io(cause),
            }
        }
        Err(Error::new(self.kind, self.failures.join("; ")))
    }

    fn connect_to(&self, route: Route) -> io::Result<Box<dyn Carrier>> {
        match route {
            Route::Unix(engine) => {
                let socket = socket(Domain::UNIX)?;
                socket.connect(&unix_address(engine))?;
                check_same_user(&socket)?;
                Ok(Box::new(Ring::new(Bridge::dialled(socket)?, true)))
            }
            Route::Tcp(address) => {
                let socket = socket(Domain::for_address(address))?;
                match rustix::net::connect(&socket, &address) {
                    Ok(()) | Err(rustix::io::Errno::INPROGRESS) => {}
                    Err(cause) => return Err(cause.into()),
                }
                Ok(Box::new(Tcp::new(socket, self.timeout)?))
            }
        }
    }

    pub(super) fn fail_io(&mut self, cause: io::Error) {
        if cause.kind() == io::ErrorKind::ConnectionRefused {
            return self.fail(ErrorKind::PeerLost, "nothing listens there, so its engine is gone");
        }
        let error = Error::system("connect", cause);
        self.fail(
            if error.kind() == ErrorKind::Resource { error.kind() } else { ErrorKind::PeerLost },
            error,
        );
    }

    /// Whether the route in use may have another try.
    pub(super) fn retry(&mut self) -> bool {
        self.retries += 1;
        self.retries <= MAX_RETRIES
    }

    /// Gives up the route in use.
    pub(super) fn fail(&mut self, kind: ErrorKind, cause: impl Display) {
        match self.routes.pop_front() {
            Some(Route::Tcp(address)) => self.failures.push(format!("at {address}, {cause}")),
            Some(Route::Unix(_)) if self.same_host => {
                self.fallback = Some(cause.to_string());
                self.failures.push(format!("at its Unix socket, {cause}"));
            }
            _ => {}
        }
        if kind != ErrorKind::PeerLost {
            self.kind = kind;
        }
    }

    /// Moves on to another address if this one has been silent for its turn. It is tried again later.
    pub(super) fn rotate(&mut self, elapsed: Duration) -> bool {
        self.waited += elapsed;
        let is_tcp = matches!(self.route(), Some(Route::Tcp(_)));
        let rotates = is_tcp && self.routes.len() > 1 && self.waited > TURN;
        if rotates {
            self.routes.rotate_left(1);
        }
        rotates
    }
}
