//! Who may reach an engine's memory, and taking that back.
//!
//! A grant knows every connection that has opened it, and none can open it after its memory was
//! taken. So revoking each of those, and waiting for peers that write through a mapping, leaves no
//! way in. Locks are taken in the order connection, region, table or grant.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::wait::{self, Deadline, Step};
use tensorweir_memory::{Device, Error, ErrorKind, Event, Lock, Memory, Result};

use crate::engine::closed;
use crate::handle::{Layout, Ticket};
use crate::identity::{EngineId, Origin, Space, random};
use crate::link::Gate;
use crate::protocol::wire::Token;
use crate::rdma::Registrations;
use crate::reactor::{Reactor, Source};
use crate::region::Registration;
use crate::{Handle, Path, Peer, staging};

/// A running peer leaves a gate in well under a millisecond; one that takes this long is stopped.
const STOPPED_AFTER: Duration = Duration::from_secs(2);

/// A connection through which grants are opened.
pub(crate) trait Connection: Send + Sync {
    /// Tells the peer that the token's tensors are ready.
    fn announce(&self, token: Token);

    /// When this returns, the connection no longer touches the token's memory, and its gate is shut.
    fn revoke(&self, token: Token);
}

/// One opening of a grant.
#[derive(Clone)]
pub(crate) struct Opener {
    pub(crate) connection: Weak<dyn Connection>,
    pub(crate) token: Token,
    pub(crate) peer: Peer,
    /// Present if the peer may map the memory.
    pub(crate) gate: Option<Gate>,
}

#[derive(Default)]
struct Openings {
    /// `None` once closed.
    memories: Option<Arc<[Memory]>>,
    /// By connection key and token.
    openers: HashMap<(u64, Token), Opener>,
}

/// A grant, as connections see it.
pub(crate) struct Access {
    handle: Handle,
    /// What must have passed before a peer touches the memory.
    pub(crate) after: Vec<Event>,
    /// Its region's.
    pub(crate) on_nics: Arc<Registrations>,
    pub(crate) for_peers: Registrations,
    openings: Lock<Openings>,
}

impl Access {
    pub(crate) fn id(&self) -> u64 {
        self.handle.ticket().grant
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Records an opening and returns the memory, unless the grant is closed.
    pub(crate) fn open(&self, connection: u64, opener: Opener) -> Option<Arc<[Memory]>> {
        let mut openings = self.openings.lock();
        let memories = openings.memories.clone()?;
        openings.openers.insert((connection, opener.token), opener);
        Some(memories)
    }

    /// Forgets an opening through which nothing can be written any more.
    pub(crate) fn forget(&self, connection: u64, token: Token) {
        let _opener = self.openings.lock().openers.remove(&(connection, token));
    }
}

/// An engine's open regions and grants.
pub(crate) struct Registry {
    origin: Arc<Origin>,
    reactor: Arc<Reactor>,
    timeout: Duration,
    /// The paths that its engine allows.
    pub(crate) paths: Vec<Path>,
    next_id: AtomicU64,
    grants: Lock<HashMap<u64, Arc<Access>>>,
    regions: Lock<Regions>,
}

#[derive(Default)]
struct Regions {
    /// Those that are open, or that a stopped peer kept from closing.
    by_id: HashMap<u64, Arc<Registration>>,
    closed: bool,
}

/// The registries of this process's engines.
fn published() -> &'static Lock<HashMap<EngineId, Weak<Registry>>> {
    static PUBLISHED: PerProcess<Lock<HashMap<EngineId, Weak<Registry>>>> = PerProcess::new();
    PUBLISHED.get_or_init(Lock::default)
}

/// Whether this process made the handle.
pub(crate) fn is_from_here(handle: &Handle) -> bool {
    let Origin { pid, space, .. } = handle.origin();
    *space == Space::own().id && *pid == std::process::id()
}

/// The tensors of a handle that this process made, unless it is closed.
pub(crate) fn memories_here(handle: &Handle) -> Option<Arc<[Memory]>> {
    let registry = published().lock().get(&handle.origin().engine)?.upgrade()?;
    let memories = registry.find(handle.ticket().grant)?.openings.lock().memories.clone()?;
    match handle.ticket().part.map(|part| part as usize) {
        Some(part) => Some(memories.get(part..=part)?.into()),
        None => Some(memories),
    }
}

/// Whether this process made the handle and has closed it, so that its addresses mean nothing.
pub(crate) fn is_closed_here(handle: &Handle) -> bool {
    is_from_here(handle) && memories_here(handle).is_none()
}

impl Registry {
    pub(crate) fn new(
        origin: Arc<Origin>,
        reactor: Arc<Reactor>,
        timeout: Duration,
        paths: Vec<Path>,
    ) -> Self {
        let regions = Lock::default();
        Self {
            origin,
            reactor,
            timeout,
            paths,
            next_id: 0.into(),
            grants: Lock::default(),
            regions,
        }
    }

    pub(crate) fn publish(self: &Arc<Self>) {
        published().lock().insert(self.origin.engine, Arc::downgrade(self));
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn add_region(&self, id: u64, region: Arc<Registration>) -> Result<()> {
        let mut regions = self.regions.lock();
        if regions.closed {
            return Err(closed());
        }
        regions.by_id.insert(id, region);
        Ok(())
    }

    pub(crate) fn forget_region(&self, id: u64) {
        let _region = self.regions.lock().by_id.remove(&id);
    }

    pub(crate) fn grant(
        &self,
        memories: Arc<[Memory]>,
        layout: Arc<Layout>,
        writable: bool,
        after: Vec<Event>,
        on_nics: &Arc<Registrations>,
    ) -> Arc<Access> {
        let ticket = Ticket { grant: self.next_id(), part: None, writable, key: random() };
        let access = Arc::new(Access {
            handle: Handle::new(self.origin.clone(), ticket, layout),
            after,
            on_nics: on_nics.clone(),
            for_peers: on_nics.remote(writable),
            openings: Lock::new(Openings { memories: Some(memories), ..Openings::default() }),
        });
        self.grants.lock().insert(ticket.grant, access.clone());
        access
    }

    pub(crate) fn find(&self, grant: u64) -> Option<Arc<Access>> {
        self.grants.lock().get(&grant).cloned()
    }

    /// Closes grants of the region called `name`, which lies on these devices besides the host. Safe to
    /// repeat, and to run twice at once.
    pub(crate) fn revoke(
        &self,
        grants: &[Arc<Access>],
        name: &str,
        devices: &[Device],
    ) -> Result<()> {
        let (mut memories, mut openers) = (Vec::new(), Vec::new());
        for grant in grants {
            self.grants.lock().remove(&grant.id());
            let mut openings = grant.openings.lock();
            memories.extend(openings.memories.take());
            openers.extend(openings.openers.values().cloned());
        }
        for Opener { connection, token, .. } in &openers {
            if let Some(connection) = connection.upgrade() {
                connection.revoke(*token);
            }
        }

        grants.iter().for_each(|grant| grant.for_peers.close());
        staging::flush(devices);
        let writing = Writing { openers: Lock::new(openers), _memories: memories };
        let deadline = &mut Deadline::after(Some(self.timeout.min(STOPPED_AFTER)));
        let step = || if writing.remains() { Step::Idle } else { Step::Done };
        while wait::spin(deadline, step) == Ok(false) && deadline.check(Instant::now()).is_ok() {
            std::thread::sleep(Duration::from_micros(500));
        }
        let Some(peer) = writing.openers.lock().first().map(|opener| opener.peer.clone()) else {
            grants
                .iter()
                .for_each(|grant| drop(std::mem::take(&mut grant.openings.lock().openers)));
            return Ok(());
        };
        self.reactor.watch(Arc::new(writing));
        Err(Error::new(
            ErrorKind::PeerSilent,
            format_args!(
                "cannot close region {name:?} cleanly: {peer} is stopped in the middle of a write \
                 to it, and its memory is held until that process goes on or dies"
            ),
        )
        .unconfirmed())
    }

    /// Closes every region, and refuses new ones.
    pub(crate) fn close(&self) -> Result<()> {
        let mut regions = self.regions.lock();
        regions.closed = true;
        let open: Vec<_> = regions.by_id.values().cloned().collect();
        drop(regions);
        open.iter().map(|region| region.close()).fold(Ok(()), Result::and)
    }

    /// For an engine that is being dropped: lets go of regions that could not close, which hold us.
    pub(crate) fn abandon(&self) {
        let _regions = std::mem::take(&mut self.regions.lock().by_id);
        published().lock().remove(&self.origin.engine);
    }
}

/// Peers that may still be writing through a shut gate, and the memory that they may write to.
struct Writing {
    openers: Lock<Vec<Opener>>,
    _memories: Vec<Arc<[Memory]>>,
}

impl Writing {
    fn remains(&self) -> bool {
        let mut openers = self.openers.lock();
        openers.retain(|opener| opener.gate.as_ref().is_some_and(Gate::has_writers));
        !openers.is_empty()
    }
}

impl Source for Writing {
    fn on_tick(&self) -> bool {
        self.remains()
    }
}
