//! Making and connecting a rail's queue pair, at either end.

use std::io;
use std::sync::{Arc, Weak};

use tensorweir_memory::ledger::{self, Resource};
use tensorweir_memory::settings::{SERVICE_LEVEL, TRAFFIC_CLASS};
use tensorweir_memory::{Error, ErrorKind, Result};
use tensorweir_verbs::{Endpoint, Gid, PortState, QueuePair, Request, Route};

use super::address::{choose, share_subnet};
use super::locking::lock_queue;
use super::nic::{NicPort, Watcher};
use super::poller::{self, Ids};
use super::pollers;
use super::sender::{DEPTH, SendQueue, Sender};
use crate::identity::random;
use crate::reactor::next_key;

/// What a NIC's send queue takes for a request that may bind a window.
const REQUEST_BYTES: u64 = 256;

#[derive(Clone)]
pub(super) struct Pair(pub(super) Arc<QueuePair>);

impl SendQueue for Pair {
    fn post(&self, requests: &[Request], ids: Ids) -> io::Result<()> {
        self.0.post(requests, |position| ids.at(position))
    }

    fn force_error(&self) {
        self.0.force_error();
    }
}

/// One end of a rail.
pub(super) struct End {
    pub(super) sender: Arc<Sender<Pair>>,
    pub(super) endpoint: Endpoint,
    pub(super) state: PortState,
    gid_index: u8,
    port: NicPort,
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, cause)
}

impl End {
    /// A queue pair that can reach a port with these GIDs. `on_failure` must not block.
    pub(super) fn new(
        port: &NicPort,
        theirs: &[Gid],
        holder: &str,
        on_failure: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let (nic, limits) = (&port.nic, port.nic.device.limits());
        let state = nic.device.port(port.number).ok().filter(|state| state.is_active);
        let state = state.ok_or_else(|| unusable(format_args!("{port} is down")))?;
        let gid = choose(&port.gids(), theirs).ok_or_else(|| {
            unusable(format_args!("{port} has no GID; give it an address, and check gid_index"))
        })?;
        if limits.requests.min(limits.completions) < DEPTH {
            let message = format_args!("{port} has no queues of {DEPTH} requests");
            return Err(Error::new(ErrorKind::Resource, message));
        }
        let claim = Arc::new(ledger::claim(Resource::QueuePairs, &nic.name, holder, 1)?);
        let (sender, id) = (Sender::new(on_failure), next_key());
        let route: Weak<dyn poller::Route> = Arc::downgrade(&sender) as _;
        let (lease, queue) = pollers::attach(nic, DEPTH, &route)?;
        let made = QueuePair::new(
            &queue,
            port.number,
            DEPTH,
            id,
            Box::new((claim.clone(), lock_queue(DEPTH, REQUEST_BYTES)?)),
        );
        let pair = made.map_err(|cause| {
            Arc::into_inner(claim).into_iter().for_each(ledger::Claim::withdraw);
            nic.explain("make a queue pair", Resource::QueuePairs, &cause)
        })?;
        let endpoint = Endpoint {
            number: pair.number(),
            first_packet: u32::from_ne_bytes(random()) >> 8,
            lid: state.lid,
            gid: gid.gid,
            mtu_bytes: state.mtu_bytes,
            reads: limits.reads,
        };
        sender.start(Pair(pair), lease);
        nic.watch(id, Watcher::Pair(port.number, Arc::downgrade(&sender)));
        Ok(Self { sender, endpoint, state, gid_index: gid.index, port: port.clone() })
    }

    pub(super) fn connect(&self, other: &Endpoint) -> Result<()> {
        let PortState { is_ethernet, needs_gids, .. } = self.state;
        let is_routed = is_ethernet || needs_gids || !share_subnet(&self.endpoint.gid, &other.gid);
        let route = Route {
            gid_index: is_routed.then_some(self.gid_index),
            traffic_class: TRAFFIC_CLASS.get()? as u8,
            service_level: SERVICE_LEVEL.get()? as u8,
        };
        let Pair(pair) =
            self.sender.queue().ok_or_else(|| unusable("its queue pair has failed"))?;
        pair.connect(&self.endpoint, other, route).map_err(|cause| {
            let to = std::net::Ipv6Addr::from(other.gid).to_canonical();
            unusable(format_args!("{} has no route to {to}: {cause}", self.port))
        })
    }
}
