//! An engine's connections, by peer.
//!
//! A dialler that gives up a connection may leave writes in its buffers. So before a peer's new
//! connection is served, its older ones are closed: a stale write never lands over a newer one.
//! No link is called under this table's lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorweir_memory::{Error, ErrorKind, Lock, Result};

use crate::engine::{Core, closed};
use crate::identity::EngineId;
use crate::inbox::Inbox;
use crate::limits::MAX_STRANGERS;
use crate::link::Link;
use crate::link::dial::Dial;
use crate::{Handle, Peer};

/// A stranger has at least this long to prove itself, however many others are waiting.
const STRANGER_TURN: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Table {
    dialled: HashMap<EngineId, Arc<Link>>,
    /// Connections that have proved nothing, the oldest first.
    strangers: BTreeMap<u64, (Instant, Arc<Link>)>,
    /// Admitted connections with their attempt numbers, the latest last.
    visitors: HashMap<EngineId, Vec<(u64, Arc<Link>)>>,
    /// The connection that notifications to each peer take, so that they stay in order.
    notified: HashMap<EngineId, Arc<Link>>,
    attempts: u64,
    closed: bool,
}

#[derive(Default)]
pub(crate) struct Peers(Lock<Table>);

impl Peers {
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.0.lock().closed { Err(closed()) } else { Ok(()) }
    }

    /// The connection to a handle's owner, dialling if there is none.
    pub(crate) fn link_to(&self, core: &Arc<Core>, handle: &Handle) -> Result<Arc<Link>> {
        let owner = handle.origin();
        let mut table = self.0.lock();
        if table.closed {
            return Err(closed());
        }
        if let Some(link) = table.dialled.get(&owner.engine).filter(|link| link.closed().is_none())
        {
            return Ok(link.clone());
        }
        table.attempts += 1;
        let dial = Dial::new(&core.origin, &core.paths, owner, core.timeout);
        let link = Link::dial(core, Peer::owner_of(handle), table.attempts, dial)?;
        table.dialled.insert(owner.engine, link.clone());
        drop(table);
        link.start();
        Ok(link)
    }

    /// Closes the connection that was dialled to a handle's owner, if there is one.
    pub(crate) fn hang_up(&self, handle: &Handle) {
        let link = self.0.lock().dialled.get(&handle.origin().engine).cloned();
        if let Some(link) = link {
            link.close(Error::new(ErrorKind::Cancelled, "this engine disconnected from the peer"));
        }
    }

    /// The connection for notifications to a peer, whichever end dialled.
    pub(crate) fn link_to_notify(&self, core: &Arc<Core>, peer: &Peer) -> Result<Arc<Link>> {
        let (table, engine) = (self.0.lock(), peer.engine());
        let visited = table.visitors.get(&engine).and_then(|links| {
            let latest = links.last()?.0;
            links.iter().find(|(attempt, _)| *attempt == latest).map(|(_, link)| link)
        });
        let dialled = table.dialled.get(&engine).filter(|link| link.is_trusted());
        let notified =
            table.notified.get(&engine).filter(|link| link.is_trusted() || peer.handle().is_some());
        let known = [notified, dialled, visited];
        let known = known.into_iter().flatten().find(|link| link.closed().is_none()).cloned();
        drop(table);
        let link = match (known, peer.handle()) {
            (Some(link), _) => link,
            (None, Some(handle)) => self.link_to(core, handle)?,
            (None, None) => {
                let message = format_args!("lost {peer}: it is no longer connected to this engine");
                return Err(Error::new(ErrorKind::PeerLost, message));
            }
        };
        let mut table = self.0.lock();
        if link.closed().is_none() {
            table.notified.insert(engine, link.clone());
        }
        Ok(link)
    }

    /// Whether another stranger may come in, after closing the oldest if it has had its turn.
    pub(crate) fn make_room(&self, out_of_descriptors: bool) -> bool {
        let table = self.0.lock();
        if table.strangers.len() < MAX_STRANGERS && !out_of_descriptors {
            return true;
        }
        let oldest = table.strangers.values().next();
        let oldest = oldest.filter(|(since, _)| since.elapsed() > STRANGER_TURN).cloned();
        drop(table);
        let crowded = || Error::new(ErrorKind::Resource, "too many connections are waiting");
        oldest.map(|(_, link)| link.close(crowded())).is_some()
    }

    pub(crate) fn add_stranger(&self, link: Arc<Link>) {
        let mut table = self.0.lock();
        if !table.closed {
            table.strangers.insert(link.key, (Instant::now(), link.clone()));
            drop(table);
            link.start();
        }
    }

    pub(crate) fn admit(&self, link: &Arc<Link>, peer: Peer, attempt: u64) {
        let mut table = self.0.lock();
        if table.strangers.remove(&link.key).is_none() {
            return;
        }
        let links = table.visitors.entry(link.peer.get_or_init(|| peer).engine()).or_default();
        links
            .insert(links.partition_point(|(known, _)| *known <= attempt), (attempt, link.clone()));
        let stale: Vec<_> = links.iter().filter(|(known, _)| *known < attempt).cloned().collect();
        drop(table);
        for (_, stale) in stale {
            stale.close(Error::new(ErrorKind::PeerLost, "it has connected again"));
        }
        link.admit();
    }

    /// Forgets a link that has closed, and reports its peer lost if it was the last to it.
    pub(crate) fn remove(&self, link: &Link, was_trusted: bool, inbox: &Inbox) {
        let mut table = self.0.lock();
        table.strangers.remove(&link.key);
        let Some(peer) = link.peer.get() else { return };
        let (engine, mut was_known) = (peer.engine(), false);
        if table.dialled.get(&engine).is_some_and(|known| known.key == link.key) {
            was_known = table.dialled.remove(&engine).is_some();
        }
        if table.notified.get(&engine).is_some_and(|known| known.key == link.key) {
            table.notified.remove(&engine);
        }
        if let Some(mut links) = table.visitors.remove(&engine) {
            was_known |= links.extract_if(.., |(_, known)| known.key == link.key).count() > 0;
            table.visitors.extend((!links.is_empty()).then_some((engine, links)));
        }
        let remains = table.visitors.contains_key(&engine)
            || table.dialled.get(&engine).is_some_and(|link| link.is_trusted());
        drop(table);
        if was_known && was_trusted && !remains {
            inbox.report_lost(peer.clone());
        }
    }

    /// Closes every connection, and refuses new ones.
    pub(crate) fn close(&self) {
        let mut table = self.0.lock();
        table.closed = true;
        let strangers = table.strangers.values().map(|(_, link)| link);
        let visitors = table.visitors.values().flatten().map(|(_, link)| link);
        let links: Vec<_> =
            strangers.chain(visitors).chain(table.dialled.values()).cloned().collect();
        drop(table);
        for link in links {
            link.close(Error::new(ErrorKind::Cancelled, "the engine was closed"));
        }
    }
}
