//! How a link begins and ends.
//!
//! Until a handle has been opened nothing has moved, so a link that fails may start again on another
//! carrier with its work still queued. After that, a failure closes it for good and fails its work;
//! the next transfer dials a new one.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};

use rustix::event::epoll::EventFlags;
use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::{Error, ErrorKind, Lock, Result};

use super::dial::Dial;
use super::{Broken, Carrier, Lanes, Link, Live, Pipeline};
use crate::engine::Core;
use crate::identity::random;
use crate::mapped::{ByDevice, ByHost};
use crate::protocol::wire::Hello;
use crate::protocol::{Role, Services, Session};
use crate::{Peer, reactor};

impl Link {
    fn new(
        core: &Arc<Core>,
        role: Role,
        attempt: u64,
        lanes: Lanes,
        carrier: Box<dyn Carrier>,
        dial: Option<Dial>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|me: &Weak<Self>| {
            let key = reactor::next_key();
            let peer = match &role {
                Role::Dialler(peer) => OnceLock::from(peer.clone()),
                Role::Owner(_) => OnceLock::new(),
            };
            let (registry, inbox) = (core.registry.clone(), core.inbox.clone());
            let services = Services { registry, inbox, connection: me.clone(), key };
            let hello = Hello {
                engine: core.origin.engine,
                pid: core.origin.pid,
                attempt,
                nonce: random(),
            };
            let mut session = Session::new(role, hello, services, core.timeout);
            session.shared.bridge = carrier.bridge();
            let (opened, pipeline) = (session.asker.opened.clone(), Pipeline::new(carrier));
            let live = Live {
                session,
                pipeline,
                dial,
                claim: None,
                armed: EventFlags::empty(),
                watched: false,
                awaits_device: false,
                registered: false,
            };
            Self {
                me: me.clone(),
                key,
                attempt,
                core: core.clone(),
                live: Lock::new(Some(live)),
                contenders: AtomicUsize::new(0),
                attendants: AtomicUsize::new(0),
                trusted: AtomicBool::new(false),
                closed: OnceLock::new(),
                opened,
                by_host: Arc::new(ByHost::new(me.clone())),
                by_device: Arc::new(ByDevice::new(me.clone())),
                lanes,
                rdma: OnceLock::new(),
                peer,
            }
        })
    }

    /// Starts to connect. Nothing more happens until [`start`](Self::start).
    pub(crate) fn dial(
        core: &Arc<Core>,
        peer: Peer,
        attempt: u64,
        dial: Dial,
    ) -> Result<Arc<Self>> {
        Self::dial_lane(core, peer, attempt, dial, Lanes::default())
    }

    pub(super) fn dial_lane(
        core: &Arc<Core>,
        peer: Peer,
        attempt: u64,
        mut dial: Dial,
        lanes: Lanes,
    ) -> Result<Arc<Self>> {
        let carrier = dial.connect().map_err(|cause| unreachable(&peer, &cause))?;
        let claim = claim(&*carrier, &peer)?;
        let link = Self::new(core, Role::Dialler(peer), attempt, lanes, carrier, Some(dial));
        link.live.lock().as_mut().expect("it is new").claim = Some(claim);
        Ok(link)
    }

    /// A connection that a listener took. Nothing happens until [`start`](Self::start).
    pub(crate) fn accept(core: &Arc<Core>, carrier: Box<dyn Carrier>, role: Role) -> Arc<Self> {
        Self::new(core, role, 0, Lanes::default(), carrier, None)
    }

    pub(crate) fn start(&self) {
        // Another thread may have found the link, seen its first route fail, and started the next.
        self.change(|live| if live.registered { Ok(()) } else { self.register(live) });
    }

    pub(super) fn register(&self, live: &mut Live) -> Result<(), Broken> {
        (live.armed, live.registered) = (EventFlags::empty(), true);
        self.core
            .reactor
            .add(self.key, live.pipeline.carrier.fd(), self.arc())
            .map_err(Broken::Io)?;
        live.send().map(drop)
    }

    /// Closes it, and fails its work with an error that names the peer and this cause.
    pub(crate) fn close(&self, cause: Error) {
        self.change(|live| {
            live.dial = None;
            Err(Broken::Failed(cause))
        });
    }

    /// Closes it because the peer has.
    pub(crate) fn close_as_ended(&self) {
        self.change(Live::drain);
    }

    /// Starts to serve a peer that has proved itself.
    pub(crate) fn admit(&self) {
        self.change(|live| {
            let peer = self.peer.get().expect("it was introduced");
            let claimed = claim(&*live.pipeline.carrier, peer).inspect_err(|refusal| {
                tensorweir_memory::warn_once!("a peer's connection was refused: {refusal}");
            });
            live.claim = Some(claimed.map_err(Broken::Failed)?);
            live.session.server.admit();
            Ok(())
        });
    }

    /// Tries again, by this route or the next, if the peer has not accepted a handle yet.
    pub(super) fn redial(&self, live: &mut Live, broken: Broken) -> Result<(), Broken> {
        let Live { dial: Some(dial), session, .. } = live else { return Err(broken) };
        if session.is_trusted() || !session.asker.is_waiting() && session.is_greeted() {
            return Err(broken);
        }
        match broken {
            Broken::Failed(error)
                if session.is_greeted() || error.kind() == ErrorKind::PeerSilent =>
            {
                return Err(Broken::Failed(error));
            }
            Broken::Failed(error) => dial.fail(error.kind(), error),
            // An owner that is crowded drops connections that are slow to prove themselves.
            _ if session.is_greeted() && dial.retry() => {}
            Broken::Io(cause) => dial.fail_io(cause),
            Broken::Ended => dial.fail(ErrorKind::PeerLost, "it closed the connection"),
        }
        self.switch_carrier(live)
    }

    pub(super) fn switch_carrier(&self, live: &mut Live) -> Result<(), Broken> {
        let carrier = live
            .dial
            .as_mut()
            .expect("only a dialler switches")
            .connect()
            .map_err(Broken::Failed)?;
        self.core.reactor.remove(self.key, live.pipeline.carrier.fd());
        live.claim = None;
        live.claim =
            Some(claim(&*carrier, self.peer.get().expect("it dialled")).map_err(Broken::Failed)?);
        live.session.shared.bridge = carrier.bridge();
        live.session.restart(random());
        live.pipeline = Pipeline::new(carrier);
        Ok(())
    }

    pub(super) fn tear_down(&self, mut guard: MutexGuard<'_, Option<Live>>, broken: Broken) {
        let mut live = guard.take().expect("the caller checked");
        let peer_ended = matches!(broken, Broken::Ended);
        let cause = match broken {
            Broken::Ended => Error::new(ErrorKind::PeerLost, "it closed the connection or died"),
            Broken::Io(cause) if cause.kind() == std::io::ErrorKind::TimedOut => {
                Error::new(ErrorKind::PeerSilent, cause)
            }
            Broken::Io(cause) => Error::new(ErrorKind::PeerLost, cause),
            Broken::Failed(error) => error,
        };
        let error = match &live.session.shared.peer {
            Some(peer) if cause.kind() != ErrorKind::Cancelled => match live.session.is_trusted() {
                true => Error::new(cause.kind(), format_args!("lost {peer}: {cause}")),
                false => unreachable(peer, &cause),
            },
            _ => cause,
        };
        let error = self.closed.get_or_init(|| error);
        let was_trusted = live.session.is_trusted();
        self.core.reactor.remove(self.key, live.pipeline.carrier.fd());
        // Before the peer can see the end, which tells it that no write lands any more.
        self.close_rdma(error, peer_ended);
        // Before the gates shut, so that a peer that finds one shut can tell why.
        live.pipeline.carrier.shut_down();
        live.session.close(error, peer_ended);
        let has_queued = live.session.server.take_queued();
        drop(guard);

        let events = std::mem::take(&mut live.session.shared.events);
        drop(live);
        self.by_host.close(error);
        self.by_device.close(error);
        self.close_lanes(error, was_trusted);
        self.core.peers.remove(self, was_trusted, &self.core.inbox);
        if was_trusted || !self.is_extra_lane() {
            self.run(events, has_queued);
        }
    }
}

fn claim(carrier: &dyn Carrier, peer: &Peer) -> Result<Claim> {
    ledger::claim(Resource::PeerBytes, "cpu", &peer.to_string(), carrier.traits().cost_bytes as u64)
}

fn unreachable(peer: &Peer, cause: &Error) -> Error {
    Error::new(cause.kind(), format_args!("cannot reach {peer}: {cause}"))
}
