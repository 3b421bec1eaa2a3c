//! [`Link`]: one connection, and the threads that drive it.
//!
//! A link has no thread of its own. Whoever *attends* it polls it: a waiter, or a worker while there
//! is traffic. When the last attendant leaves, the link is armed, and the reactor takes the next
//! event. Every change goes through [`Link::change`], which ends by sending what it can and arming
//! if need be, so no wake-up depends on the caller. Events are run after the lock is released.

mod bridge;
pub(crate) mod carrier;
pub(crate) mod dial;
mod pipeline;
mod ring;
mod route;
mod tuner;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};

pub(crate) use bridge::{Bridge, Gate, Mapping};
pub(crate) use carrier::Carrier;
use carrier::Wanted;
use dial::Dial;
pub(crate) use pipeline::{Broken, Pipeline};
use rustix::event::epoll::EventFlags;
use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::wait::Step;
use tensorweir_memory::workers::{self, Job};
use tensorweir_memory::{Error, ErrorKind, Lock, Result};

use crate::Peer;
use crate::access::Revoke;
use crate::engine::Core;
use crate::flight::{Flight, Notice, Recipient, Transport};
use crate::identity::random;
use crate::mapped::Mapped;
use crate::protocol::wire::{Hello, Token};
use crate::protocol::{Event, OpenedHandles, Role, Services, Session};
use crate::reactor::{self, Source, TICK};

/// A link that has not closed.
struct Live {
    session: Session,
    pipeline: Pipeline,
    /// Present at the end that dialled.
    dial: Option<Dial>,
    claim: Option<Claim>,
    /// What the reactor is waiting for on the carrier's descriptor.
    armed: EventFlags,
    watched: bool,
}

pub(crate) struct Link {
    me: Weak<Link>,
    pub(crate) key: u64,
    pub(crate) attempt: u64,
    core: Arc<Core>,
    live: Lock<Option<Live>>,
    /// Threads that wait for `live`. Pollers stand back for them, since the mutex is not fair.
    contenders: AtomicUsize,
    attendants: AtomicUsize,
    /// Whether a handle has been opened over it, in either direction.
    trusted: AtomicBool,
    /// Why it closed.
    closed: OnceLock<Error>,
    opened: Arc<OpenedHandles>,
    mapped: Arc<Mapped>,
    lanes: route::Lanes,
    /// Known from the start at the end that dialled, and at the other once it is admitted.
    pub(crate) peer: OnceLock<Peer>,
}

impl Link {
    fn new(
        core: &Arc<Core>,
        role: Role,
        attempt: u64,
        lanes: route::Lanes,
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
                mapped: Arc::new(Mapped::new(me.clone())),
                lanes,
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
        Self::dial_lane(core, peer, attempt, dial, route::Lanes::default())
    }

    fn dial_lane(
        core: &Arc<Core>,
        peer: Peer,
        attempt: u64,
        mut dial: Dial,
        lanes: route::Lanes,
    ) -> Result<Arc<Self>> {
        let carrier = dial.connect().map_err(|cause| unreachable(&peer, &cause))?;
        let claim = claim(&*carrier, &peer)?;
        let link = Self::new(core, Role::Dialler(peer), attempt, lanes, carrier, Some(dial));
        link.live.lock().as_mut().expect("it is new").claim = Some(claim);
        Ok(link)
    }

    /// A connection that a listener took. Nothing happens until [`start`](Self::start).
    pub(crate) fn accept(core: &Arc<Core>, carrier: Box<dyn Carrier>, role: Role) -> Arc<Self> {
        Self::new(core, role, 0, route::Lanes::default(), carrier, None)
    }

    pub(crate) fn start(&self) {
        self.change(|live| self.register(live));
    }

    fn register(&self, live: &mut Live) -> Result<(), Broken> {
        live.armed = EventFlags::empty();
        self.core.reactor.add(self.key, live.pipeline.carrier.fd(), self.arc()).map_err(Broken::Io)
    }

    fn arc(&self) -> Arc<Self> {
        self.me.upgrade().expect("the caller holds the link")
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.trusted.load(Relaxed)
    }

    /// Why it closed, if it has.
    pub(crate) fn closed(&self) -> Option<&Error> {
        self.closed.get()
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
        self.change(|live| {
            // What the peer said before it went still counts.
            live.pipeline.carrier.handle_ready().map_err(Broken::Io)?;
            while live.pipeline.receive(&mut live.session)? {}
            Err(Broken::Ended)
        });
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

    /// Runs `change` under the lock unless the link is closed, and says whether it did.
    fn change(&self, change: impl FnOnce(&mut Live) -> Result<(), Broken>) -> bool {
        let mut guard = self.live.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let guard = self.live.lock();
            self.contenders.fetch_sub(1, Relaxed);
            guard
        });
        let Some(live) = guard.as_mut() else { return false };
        let result = change(live);
        self.finish(guard, result);
        true
    }

    /// Sends, arms or closes, releases the lock, and runs what that left to do. Says whether
    /// anything was sent.
    fn finish(&self, mut guard: MutexGuard<'_, Option<Live>>, result: Result<(), Broken>) -> bool {
        let live = guard.as_mut().expect("the caller checked");
        let mut result = result.and_then(|()| live.send());
        while let Err(broken) = result {
            match self.redial(live, broken) {
                Ok(()) => result = self.register(live).and_then(|()| live.send()),
                Err(broken) => {
                    self.tear_down(guard, broken);
                    return true;
                }
            }
        }
        if !self.is_trusted() && live.session.is_trusted() {
            self.trusted.store(true, Relaxed);
        }
        let delivered = live.session.server.deliver();
        let needs_worker = self.arm(live);
        if live.session.is_waiting() && !std::mem::replace(&mut live.watched, true) {
            live.session.start_waiting();
            self.core.reactor.watch(self.arc());
        }
        let events = std::mem::take(&mut live.session.shared.events);
        drop(guard);
        if needs_worker {
            self.hand_to_worker();
        }
        self.run(events, delivered);
        matches!(result, Ok(true))
    }

    /// Has the reactor wake for the link unless a thread attends it. True if there is work already.
    fn arm(&self, live: &mut Live) -> bool {
        let wanted = match (self.attendants.load(Acquire), live.session.has_output()) {
            (1.., _) => Wanted::Nothing,
            (0, false) => Wanted::Input,
            (0, true) => Wanted::InputOrRoom,
        };
        let carrier = &mut live.pipeline.carrier;
        let events = carrier.events(wanted);
        if std::mem::replace(&mut live.armed, events) != events {
            self.core.reactor.arm(self.key, carrier.fd(), events);
        }
        carrier.sleep(wanted)
    }

    fn hand_to_worker(&self) {
        if self.attendants.compare_exchange(0, 1, AcqRel, Relaxed).is_ok() {
            workers::post(self.arc());
        }
    }

    fn stop_attending(&self) {
        if self.attendants.fetch_sub(1, AcqRel) == 1 {
            self.change(|_| Ok(()));
        }
    }

    /// Moves to the next route if the peer has not answered on this one yet.
    fn redial(&self, live: &mut Live, broken: Broken) -> Result<(), Broken> {
        let Some(dial) = live.dial.as_mut().filter(|_| !live.session.is_greeted()) else {
            return Err(broken);
        };
        match broken {
            Broken::Failed(error) if error.kind() == ErrorKind::PeerSilent => {
                return Err(Broken::Failed(error));
            }
            Broken::Failed(error) => dial.fail(error.kind(), error),
            Broken::Io(cause) => dial.fail_io(cause),
            Broken::Ended => dial.fail(ErrorKind::PeerLost, "it closed the connection"),
        }
        self.switch_carrier(live)
    }

    fn switch_carrier(&self, live: &mut Live) -> Result<(), Broken> {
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
        live.session.greet();
        live.pipeline = Pipeline::new(carrier);
        Ok(())
    }

    fn tear_down(&self, mut guard: MutexGuard<'_, Option<Live>>, broken: Broken) {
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
        // Before the gates shut, so that a peer that finds one shut can tell why.
        live.pipeline.carrier.shut_down();
        live.session.close(error, peer_ended);
        let delivered = live.session.server.deliver();
        drop(guard);

        let events = std::mem::take(&mut live.session.shared.events);
        drop(live);
        self.mapped.close(error);
        self.close_lanes(error, was_trusted);
        self.core.peers.remove(self, was_trusted, &self.core.inbox);
        if was_trusted || !self.is_extra_lane() {
            self.run(events, delivered);
        }
    }

    fn run(&self, events: Vec<Event>, delivered: bool) {
        if delivered {
            self.core.inbox.wake();
        }
        for event in events {
            match event {
                Event::Chunk(chunk, result) => chunk.finish(result),
                Event::Notice(notice, result) => notice.hold.finish(result),
                Event::Opened(legs, Ok(opened)) => {
                    legs.into_iter().for_each(|leg| self.launch(leg, &opened))
                }
                Event::Opened(legs, Err(error)) => legs.iter().for_each(|leg| leg.fail(&error)),
                Event::Introduced { peer, attempt } => {
                    self.core.peers.admit(&self.arc(), peer, attempt)
                }
            }
        }
    }

    /// Receives and sends once, unless another thread is at it. `None` if the link is closed.
    fn poll(&self) -> Option<bool> {
        let free = self.contenders.load(Relaxed) == 0;
        let Some(mut guard) = free.then(|| self.live.try_lock()).flatten() else {
            return Some(false);
        };
        let received = guard.as_mut()?.receive();
        let moved = matches!(received, Ok(true));
        Some(self.finish(guard, received.map(drop)) || moved)
    }
}

impl Live {
    fn receive(&mut self) -> Result<bool, Broken> {
        let moved = self.pipeline.receive(&mut self.session)?;
        // A header has named a payload that is probably there already.
        if moved && self.session.shared.inbound.left_bytes() > 0 {
            self.pipeline.receive(&mut self.session)?;
        }
        Ok(moved)
    }

    fn send(&mut self) -> Result<bool, Broken> {
        self.pipeline.send(&mut self.session).inspect_err(|_| {
            // Answers that the peer sent before it went still count.
            while let Ok(true) = self.pipeline.receive(&mut self.session) {}
        })
    }
}

fn claim(carrier: &dyn Carrier, peer: &Peer) -> Result<Claim> {
    ledger::claim(Resource::PeerBytes, "cpu", &peer.to_string(), carrier.traits().cost_bytes as u64)
}

fn unreachable(peer: &Peer, cause: &Error) -> Error {
    Error::new(cause.kind(), format_args!("cannot reach {peer}: {cause}"))
}

impl Source for Link {
    fn on_ready(&self) {
        let mut has_traffic = false;
        self.change(|live| {
            live.armed = EventFlags::empty();
            live.pipeline.carrier.handle_ready().map_err(Broken::Io)?;
            let moved = live.receive()? || live.session.has_output();
            has_traffic = moved
                && live.session.is_trusted()
                && (live.dial.is_none() || live.session.is_waiting());
            Ok(())
        });
        // More usually follows at once, and a worker that polls for it spares two wake-ups each time.
        if has_traffic {
            self.hand_to_worker();
        }
    }

    fn on_tick(&self) -> bool {
        let mut watched = false;
        self.change(|live| {
            live.watched = live.session.is_waiting();
            watched = live.watched;
            if !watched {
                return Ok(());
            }
            live.session.handle_tick(TICK).map_err(Broken::Failed)?;
            if !live.session.is_greeted()
                && live.dial.as_mut().is_some_and(|dial| dial.rotate(TICK))
            {
                self.switch_carrier(live)?;
                self.register(live)?;
            }
            Ok(())
        });
        watched
    }
}

impl Job for Link {
    fn step(&self) -> Step {
        // A waiter that has come to help needs the core more than we do.
        match self.attendants.load(Relaxed) {
            2.. => Step::Done,
            _ => self
                .poll()
                .map_or(Step::Done, |moved| if moved { Step::Progress } else { Step::Idle }),
        }
    }

    fn retire(&self) {
        self.stop_attending();
    }
}

/// Further lanes are left to workers, so that they run beside the waiter and not in turn with it.
impl Transport for Link {
    fn abort(&self, flight: &Flight) {
        self.change(|live| {
            live.session.abort(flight);
            Ok(())
        });
    }

    fn help(&self) -> bool {
        !self.is_extra_lane() && self.poll() == Some(true)
    }

    fn attend(&self) {
        if !self.is_extra_lane() {
            self.attendants.fetch_add(1, AcqRel);
        }
    }

    fn leave(&self) {
        if !self.is_extra_lane() {
            self.stop_attending();
        }
    }
}

impl Recipient for Link {
    fn notify(&self, notice: Notice) {
        notice.hold.flight.enlist(&self.arc());
        let mut notice = Some(notice);
        self.change(|Live { session, .. }| {
            session.asker.notify(&mut session.shared, notice.take().expect("this runs once"));
            Ok(())
        });
        if let Some((notice, error)) = notice.zip(self.closed()) {
            notice.hold.finish(Err(error.clone()));
        }
    }
}

impl Revoke for Link {
    fn revoke(&self, token: Token) {
        self.change(|live| {
            live.session.revoke(token);
            Ok(())
        });
    }
}
