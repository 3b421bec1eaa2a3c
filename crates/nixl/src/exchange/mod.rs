//! Passing metadata between agents that know only each other's address and port.
//!
//! As in NIXL, the calls return at once and a failure is logged. Errands to one listener run in
//! order, on a thread that lasts as long as there are any.

mod listener;
mod session;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use listener::Listener;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use session::{PATIENCE, Session};
use socket2::Socket;
use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::{Lock, warn, warn_once, workers};

use crate::agent::LINGER;
use crate::error::forked;
use crate::metadata::Instance;
use crate::{Agent, Result, Status};

/// Errands that are not over, to all listeners.
const MAX_ERRANDS: usize = 1024;
/// Between tries, while nothing listens yet.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Errand {
    Load(Arc<ByteBuf>),
    /// The metadata of the agent with this name.
    Fetch(String),
    Forget(String, Instance),
}

impl Errand {
    /// Whether one like it has yet to start, with none behind that undoes it.
    fn is_waiting_in(&self, queue: &VecDeque<Self>) -> bool {
        let forgets = |errand: &Self| matches!(errand, Self::Forget(..));
        let latest_first = queue.iter().skip(1).rev();
        latest_first.take_while(|other| forgets(other) == forgets(self)).any(|other| other == self)
    }
}

type Reply = Result<ByteBuf, String>;

struct Shared {
    agent: Agent,
    secret: Vec<u8>,
    /// The first of each queue is running.
    errands: Lock<HashMap<SocketAddr, VecDeque<Errand>>>,
    is_closing: AtomicBool,
}

/// An agent's listener, if it has one, and its calls on those of others.
pub struct Exchange(ForkGuard<(Arc<Shared>, Lock<Option<Listener>>)>);

impl Exchange {
    /// With an empty secret, it deals only with this user's agents on loopback.
    pub fn new(agent: &Agent, secret: &[u8]) -> Self {
        let (errands, is_closing) = Default::default();
        let shared = Shared { agent: agent.clone(), secret: secret.to_vec(), errands, is_closing };
        Self(ForkGuard::new((Arc::new(shared), Lock::default())))
    }

    fn parts(&self) -> Result<&(Arc<Shared>, Lock<Option<Listener>>)> {
        self.0.get().ok_or_else(forked)
    }

    fn resolve(&self, host: &str, port: u16) -> Result<SocketAddr> {
        let wrong = |cause: &dyn std::fmt::Display| {
            Status::InvalidParam
                .error(format_args!("{host:?} is no address or known name: {cause}"))
        };
        let found =
            (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(|it| wrong(&it))?;
        let address = found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| wrong(&"it has none"))?;
        match address.ip() {
            _ if !self.parts()?.0.secret.is_empty() => Ok(address),
            IpAddr::V4(ip) if ip.is_loopback() => Ok(address),
            ip if ip.is_loopback() => Ok((Ipv4Addr::LOCALHOST, port).into()),
            _ => Err(Status::NotAllowed.error(format_args!(
                "metadata holds the keys to registered memory, so exchanging it at {address}, \
                 beyond loopback, needs the same TENSORWEIR_SECRET in both processes"
            ))),
        }
    }

    /// Starts to listen, on loopback unless there is a host, and returns the port.
    pub fn listen(&self, host: Option<&str>, port: u16) -> Result<u16> {
        let (shared, slot) = self.parts()?;
        let (address, shared) = (self.resolve(host.unwrap_or("127.0.0.1"), port)?, shared.clone());
        let serve = move |socket: &Socket| match shared.serve(socket) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                warn_once!("an agent's listener refused a caller: {cause}");
            }
            _ => {}
        };
        let listener = Listener::start(address, serve).map_err(|cause| {
            Status::Backend.error(format_args!("cannot listen for metadata on {address}: {cause}"))
        })?;
        Ok(slot.lock().insert(listener).port().unwrap_or(port))
    }

    /// Has the agent that listens there load this metadata.
    pub fn send(&self, host: &str, port: u16, metadata: &[u8]) -> Result<()> {
        self.post(host, port, Errand::Load(Arc::new(metadata.to_vec().into())))
    }

    /// Loads the metadata of the named agent, which listens there.
    pub fn fetch(&self, host: &str, port: u16, name: &str) -> Result<()> {
        self.post(host, port, Errand::Fetch(name.to_owned()))
    }

    /// Has the agent that listens there forget this one.
    pub fn invalidate(&self, host: &str, port: u16) -> Result<()> {
        let (name, instance) = self.parts()?.0.agent.identity()?;
        self.post(host, port, Errand::Forget(name, instance))
    }

    fn post(&self, host: &str, port: u16, errand: Errand) -> Result<()> {
        let (shared, address) = (&self.parts()?.0, self.resolve(host, port)?);
        let mut errands = shared.errands.lock();
        // Programs ask in a loop until the metadata is there.
        if errands.get(&address).is_some_and(|queue| errand.is_waiting_in(queue)) {
            return Ok(());
        }
        if errands.values().map(VecDeque::len).sum::<usize>() == MAX_ERRANDS {
            let message = format_args!("{MAX_ERRANDS} exchanges of metadata are waiting already");
            return Err(Status::Backend.error(message));
        }
        if !errands.contains_key(&address) {
            let shared = shared.clone();
            workers::spawn("tw-nixl", move || shared.run_errands(address))?;
        }
        errands.entry(address).or_default().push_back(errand);
        Ok(())
    }

    /// Stops listening, and gives errands a moment to finish.
    pub fn close(&self) {
        let Some((shared, listener)) = self.0.get() else { return };
        listener.lock().take();
        shared.is_closing.store(true, Relaxed);
        let start = Instant::now();
        while !shared.errands.lock().is_empty() && start.elapsed() < LINGER {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Shared {
    fn serve(&self, socket: &Socket) -> io::Result<()> {
        let mut session = Session::start(socket, &self.secret, false)?;
        let nothing = Vec::new;
        let done = match session.receive()? {
            Errand::Load(metadata) => self.agent.add_remote(&metadata, None).map(|_| nothing()),
            Errand::Fetch(_) => self.agent.metadata(None, true),
            Errand::Forget(name, instance) => {
                self.agent.remove_instance(&name, Some(instance)).map(|()| nothing())
            }
        };
        let reply: Reply = done.map(Into::into).map_err(|error| error.to_string());
        session.send(&reply)
    }

    fn run_errands(&self, address: SocketAddr) {
        let mut next = self.errands.lock()[&address].front().cloned();
        while let Some(errand) = next {
            if let Err(cause) = self.run(address, &errand) {
                warn(format_args!("cannot exchange metadata with {address}: {cause}"));
            }
            let mut errands = self.errands.lock();
            let queue = errands.get_mut(&address).expect("only this thread removes it");
            queue.pop_front();
            next = queue.front().cloned();
            if next.is_none() {
                errands.remove(&address);
            }
        }
    }

    /// The listener may not have started yet, so only a refusal is final.
    fn run(&self, address: SocketAddr, errand: &Errand) -> io::Result<()> {
        let start = Instant::now();
        let is_final = |cause: &io::Error| {
            let is_late = start.elapsed() > PATIENCE || self.is_closing.load(Relaxed);
            is_late || cause.kind() == io::ErrorKind::PermissionDenied
        };
        let reply = loop {
            match self.call(address, errand) {
                Err(cause) if !is_final(&cause) => std::thread::sleep(PAUSE),
                reply => break reply?,
            }
        };
        let bytes =
            reply.map_err(|cause| io::Error::other(format!("it answered {cause:.1024?}")))?;
        if let Errand::Fetch(name) = errand {
            self.agent.add_remote(&bytes, Some(name)).map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn call(&self, address: SocketAddr, errand: &Errand) -> io::Result<Reply> {
        let socket = listener::socket(address)?;
        socket.connect_timeout(&address.into(), PATIENCE)?;
        // The kernel may give a caller the very port that it calls, while nothing listens there.
        if socket.local_addr()? == socket.peer_addr()? {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let mut session = Session::start(&socket, &self.secret, true)?;
        session.send(errand)?;
        session.receive()
    }
}
