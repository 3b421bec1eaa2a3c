//! [`Engine`]: what a process registers tensors with, and starts transfers on.

mod channel;
mod options;
mod start;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use channel::{Channel, Target};
pub use options::EngineOptions;
use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::status::Board;
use tensorweir_memory::{Device, Error, ErrorKind, Result, settings, warn, workers};

use crate::access::Registry;
use crate::flight::Load;
use crate::identity::{EngineId, Origin, Space, host_id, random};
use crate::inbox::{Inbox, Queues};
use crate::link::dial;
use crate::listener::{self, Listener};
use crate::peers::Peers;
use crate::plan::Plan;
use crate::rdma::Nics;
use crate::reactor::Reactor;
use crate::{Handle, Notification, Op, Path, Peer, Region, RegionOptions, Tensors, Transfer, View};

pub(crate) fn closed() -> Error {
    Error::closed("the engine")
}

pub(crate) fn forked() -> Error {
    Error::new(
        ErrorKind::Forked,
        "this belongs to the process that called fork; make a new engine in the child",
    )
}

/// What an engine shares with its connections.
pub(crate) struct Core {
    pub(crate) origin: Arc<Origin>,
    pub(crate) paths: Vec<Path>,
    pub(crate) timeout: Duration,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) peers: Peers,
    pub(crate) nics: Nics,
    load: Arc<Load>,
}

struct Running {
    core: Arc<Core>,
    listeners: Vec<Arc<Listener>>,
    /// Whether another `Running` closes the core.
    is_borrowed: bool,
}

impl Running {
    fn close(&self) -> Result<()> {
        self.listeners.iter().for_each(|listener| listener.close());
        self.core.inbox.close();
        self.core.peers.close();
        self.core.load.wait_until_idle();
        self.core.registry.close()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.is_borrowed {
            self.close().unwrap_or_else(warn);
            self.core.registry.abandon();
        }
    }
}

/// Serves its regions to peers, and moves tensors to and from theirs. Any thread may call it.
/// Dropping it closes it.
pub struct Engine {
    running: ForkGuard<Running>,
    origin: Arc<Origin>,
}

impl Engine {
    /// An engine that peers on this host can reach.
    pub fn new() -> Result<Self> {
        Self::with_options(EngineOptions::default())
    }

    /// An engine with these options.
    pub fn with_options(options: EngineOptions) -> Result<Self> {
        options.check()?;
        let (shm, tcp) = (options.needs_unix_socket(), options.needs_tcp());
        let EngineOptions { host, port, transports: paths, nics, timeout } = options;
        let rdma = paths.contains(&Path::Rdma);
        settings::check()?;
        let nics = if rdma { Nics::new(nics.as_deref())? } else { Nics::none() };
        if !nics.may_exist && paths.iter().all(|&path| path == Path::Rdma) {
            return Err(Error::invalid(
                "\"rdma\" is the only transport, and there is no NIC for it",
            ));
        }

        let (engine, mut sockets, mut addresses) = (EngineId(random()), Vec::new(), Vec::new());
        if tcp {
            let socket;
            (socket, addresses) = listener::bind_tcp(host.as_deref(), port)?;
            sockets.push((socket, Path::Tcp));
        }
        if shm {
            let socket = listener::bind(&dial::unix_address(engine));
            sockets.push((
                socket.map_err(|cause| Error::system("listen on a Unix socket", cause))?,
                Path::Shm,
            ));
        }
        let (pid, space, host) = (std::process::id(), Space::own().id, host_id());
        let origin =
            Arc::new(Origin { engine, pid, space, host, shm, rdma: nics.may_exist, addresses });
        let reactor = Reactor::get()?;
        workers::start()?;
        // From here on `tensorweir top` lists this process.
        Board::own();
        let core = Arc::new(Core {
            origin: origin.clone(),
            registry: Arc::new(Registry::new(
                origin.clone(),
                reactor.clone(),
                timeout,
                paths.clone(),
            )),
            paths,
            timeout,
            reactor,
            inbox: Arc::default(),
            peers: Peers::default(),
            nics,
            load: Arc::default(),
        });
        core.registry.publish();
        let mut running = Running { core, listeners: Vec::new(), is_borrowed: false };
        for (socket, path) in sockets {
            running.listeners.push(Listener::start(&running.core, socket, path)?);
        }
        Ok(Self { running: ForkGuard::new(running), origin })
    }

    pub(crate) fn core(&self) -> Result<&Arc<Core>> {
        self.running.get().map(|running| &running.core).ok_or_else(forked)
    }

    /// The same engine for a library's own thread, which must not close it. Dropping this does not.
    #[doc(hidden)]
    pub fn borrowed(&self) -> Result<Self> {
        let core = self.core()?.clone();
        core.peers.check_open()?;
        let running = Running { core, listeners: Vec::new(), is_borrowed: true };
        Ok(Self { running: ForkGuard::new(running), origin: self.origin.clone() })
    }

    /// How long a peer may make no progress.
    pub fn timeout(&self) -> Result<Duration> {
        Ok(self.core()?.timeout)
    }

    /// Tells it from every other engine, as [`Peer::id`] does at its peers.
    pub fn id(&self) -> String {
        self.origin.engine.to_string()
    }

    /// The TCP addresses that its handles carry.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.origin.addresses
    }

    /// Opens a tensor, or a list of them, to peers that are given the region's handle.
    pub fn register(&self, tensors: impl Into<Tensors>, options: RegionOptions) -> Result<Region> {
        Region::new(&self.core()?.registry, tensors.into(), options)
    }

    /// Connects to a handle's owner and opens the handle, so that the first transfer need not.
    pub fn connect(&self, handle: &Handle) -> Result<Peer> {
        self.start(Plan::probe(handle), None)?.wait()?;
        Ok(Peer::owner_of(handle))
    }

    /// Ends the connection that this engine made to a handle's owner, and cancels the transfers
    /// on it. The next transfer connects again.
    pub fn disconnect(&self, handle: &Handle) {
        if let Ok(core) = self.core() {
            core.peers.hang_up(handle);
        }
    }

    /// A handle's tensors in this process as `device` reaches them, if they can be mapped.
    #[doc(hidden)]
    pub fn map(&self, handle: &Handle, device: Device) -> Result<Option<View>> {
        let core = self.core()?;
        device.check()?;
        self.connect(handle)?;
        let view = core.peers.link_to(core, handle)?.view(handle, device);
        // The handle may have closed, or its owner gone, since it was opened.
        view.map_or_else(|| self.connect(handle).map(|_| None), |view| Ok(Some(view)))
    }

    /// Starts to copy the handle's tensors into `local`.
    pub fn read(&self, handle: &Handle, local: impl Into<Tensors>) -> Result<Transfer> {
        self.submit([Op::read(handle, local)], None)
    }

    /// Starts to copy `local` into the handle's tensors.
    pub fn write(&self, handle: &Handle, local: impl Into<Tensors>) -> Result<Transfer> {
        self.submit([Op::write(handle, local)], None)
    }

    /// Starts reads and writes as one transfer, in no order. If one fails, the rest are stopped.
    /// When all have succeeded, each of their owners gets `notify` once.
    ///
    /// An error here means that nothing has moved. Failures of peers come from the transfer.
    pub fn submit(
        &self,
        ops: impl IntoIterator<Item = Op>,
        notify: Option<&[u8]>,
    ) -> Result<Transfer> {
        self.channel(0).submit(ops, notify)
    }

    /// Sends a notification alone. Those from one thread to one target arrive in order.
    pub fn notify<'a>(&self, to: impl Into<Target<'a>>, payload: &[u8]) -> Result<Transfer> {
        self.channel(0).notify(to, payload)
    }

    /// Waits for notifications and takes all that have arrived; none if the time is up.
    pub fn notifications(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<Notification>> {
        self.channel(0).notifications(timeout)
    }

    /// The same as a future, which loses nothing if it is dropped.
    pub async fn notifications_async(&self) -> Result<Vec<Notification>> {
        self.channel(0).notifications_async().await
    }

    /// Notifications of their own, for a library that shares this engine. The engine's own calls
    /// use channel 0.
    pub fn channel(&self, id: u64) -> Channel<'_> {
        Channel::new(self, id)
    }

    /// Waits for peers to be lost and takes all that have been; none if the time is up. A peer is
    /// lost when its last connection ends, whether it closed, died or went silent.
    pub fn lost_peers(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<Peer>> {
        self.core()?.inbox.wait(timeout.into(), Queues::take_lost)
    }

    /// Stops listening, fails the transfers in flight and closes every region. It waits for no
    /// peer, except as [`Region::close`] does.
    pub fn close(&self) -> Result<()> {
        self.running.get().map_or(Ok(()), Running::close)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({}, {:?})", self.origin.engine, self.origin.addresses)
    }
}
