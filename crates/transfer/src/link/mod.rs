//! [`Link`]: one connection, and the threads that drive it.
//!
//! A link has no thread of its own. Whoever *attends* it polls it: a waiter, or a worker while there
//! is traffic. When the last attendant leaves, the link is armed, and the reactor takes the next
//! event. Every change goes through [`Link::change`], which ends by sending what is new and arming
//! if need be, so no wake-up depends on the caller. Events are run after the lock is released.

mod bridge;
pub(crate) mod carrier;
pub(crate) mod dial;
mod gate;
mod lanes;
mod lifecycle;
mod offer;
mod pipeline;
mod rdma;
mod ring;
mod route;
mod tuner;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};

pub(crate) use bridge::Bridge;
pub(crate) use carrier::Carrier;
use carrier::Wanted;
use dial::Dial;
pub(crate) use gate::{Gate, Pass};
use lanes::Lanes;
pub(crate) use pipeline::{Broken, Pipeline};
use rustix::event::epoll::EventFlags;
use tensorweir_memory::ledger::Claim;
use tensorweir_memory::wait::Step;
use tensorweir_memory::workers::{self, Job};
use tensorweir_memory::{Error, Lock, Result};

use crate::Peer;
use crate::access::Connection;
use crate::engine::Core;
use crate::flight::{Flight, Notice, Recipient, Transport};

use crate::mapped::{ByDevice, ByHost};
use crate::protocol::wire::Token;
use crate::protocol::{Event, OpenedHandles, Session};
use crate::reactor::{Source, TICK};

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
    /// Whether the end of a staged copy will wake it.
    awaits_device: bool,
    /// Whether the reactor has been given a carrier.
    registered: bool,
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
    pub(crate) opened: Arc<OpenedHandles>,
    by_host: Arc<ByHost>,
    by_device: Arc<ByDevice>,
    lanes: Lanes,
    rdma: OnceLock<rdma::Role>,
    /// Known from the start at the end that dialled, and at the other once it is admitted.
    pub(crate) peer: OnceLock<Peer>,
}

impl Link {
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

    /// Runs `change` under the lock unless the link is closed, and says whether it did.
    fn change(&self, change: impl FnOnce(&mut Live) -> Result<(), Broken>) -> bool {
        let mut guard = self.live.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let guard = self.live.lock();
            self.contenders.fetch_sub(1, Relaxed);
            guard
        });
        let Some(live) = guard.as_mut() else { return false };
        // A backlog is left to the link's own threads, or each submitter would carry a chunk of it.
        let is_manned = self.is_extra_lane() && self.attendants.load(Acquire) > 0;
        let sends = !(live.session.has_output() || is_manned);
        let result = change(live).and_then(|()| if sends { live.send() } else { Ok(false) });
        self.finish(guard, result);
        true
    }

    /// Arms or closes, releases the lock, and runs what that left to do. `result` says whether
    /// anything has moved, and so does the answer.
    fn finish(
        &self,
        mut guard: MutexGuard<'_, Option<Live>>,
        mut result: Result<bool, Broken>,
    ) -> bool {
        let live = guard.as_mut().expect("the caller checked");
        if !live.session.aside.heard.is_empty() {
            result = self.deliver(live).and(result);
        }
        while let Err(broken) = result {
            match self.redial(live, broken) {
                Ok(()) => result = self.register(live).map(|()| true),
                Err(broken) => {
                    self.tear_down(guard, broken);
                    return true;
                }
            }
        }
        if !self.is_trusted() && live.session.is_trusted() {
            self.trusted.store(true, Relaxed);
        }
        let has_queued = live.session.server.take_queued();
        let needs_worker = self.arm(live);
        if live.session.is_waiting() && !std::mem::replace(&mut live.watched, true) {
            live.session.start_waiting();
            self.core.reactor.watch(self.arc());
        }
        if let Some(events) = (!live.awaits_device).then(|| live.session.awaited()).flatten() {
            live.awaits_device = true;
            let link = self.arc();
            tensorweir_memory::Event::after_all(events, move |_| link.handle_staged());
        }
        let events = std::mem::take(&mut live.session.shared.events);
        drop(guard);
        if needs_worker {
            self.hand_to_worker();
        }
        self.run(events, has_queued);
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

    /// Goes on after a staged copy has ended.
    fn handle_staged(&self) {
        self.change(|live| {
            live.awaits_device = false;
            live.session.poll_stages();
            Ok(())
        });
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

    fn run(&self, events: Vec<Event>, has_queued: bool) {
        if has_queued {
            self.core.inbox.wake();
        }
        for event in events {
            match event {
                Event::Chunk(chunk, result) => chunk.finish(result),
                Event::Notice(notice, result) => notice.hold.finish(result),
                Event::Opened(legs, Ok(opened)) => {
                    // This may be the reactor, which must not copy all that has queued up.
                    let is_alone = legs.len() == 1;
                    legs.into_iter().for_each(|leg| self.launch(leg, &opened, is_alone));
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
        let moved = guard.as_mut()?.exchange();
        Some(self.finish(guard, moved))
    }
}

impl Live {
    /// Receives and sends once, and says whether anything moved.
    fn exchange(&mut self) -> Result<bool, Broken> {
        let received = self.pipeline.receive(&mut self.session)?;
        // A header has named a payload that is probably there already.
        if received && self.session.shared.inbound.left_bytes() > 0 {
            self.pipeline.receive(&mut self.session)?;
        }
        let staged = self.session.poll_stages();
        Ok(self.send()? || received || staged)
    }

    /// Takes what a peer that has gone said last, which still counts.
    fn drain(&mut self) -> Result<(), Broken> {
        self.pipeline.carrier.handle_ready().map_err(Broken::Io)?;
        while self.pipeline.receive(&mut self.session)? {}
        Err(Broken::Ended)
    }

    fn send(&mut self) -> Result<bool, Broken> {
        self.pipeline.send(&mut self.session).inspect_err(|_| drop(self.drain()))
    }
}

impl Source for Link {
    fn on_ready(&self) {
        let mut has_traffic = false;
        self.change(|live| {
            live.armed = EventFlags::empty();
            live.pipeline.carrier.handle_ready().map_err(Broken::Io)?;
            let moved = live.exchange()?;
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
            if live.session.shared.bridge.as_ref().and_then(|bridge| bridge.is_owner_alive())
                == Some(false)
            {
                return live.drain();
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
        self.change(|Live { session, pipeline, .. }| {
            let notice = notice.take().expect("this runs once");
            if notice.hold.flight.paths().next().is_none() {
                notice.hold.flight.record_path(pipeline.traits.path);
            }
            session.asker.notify(&mut session.shared, notice);
            Ok(())
        });
        if let Some((notice, error)) = notice.zip(self.closed()) {
            notice.hold.finish(Err(error.clone()));
        }
    }
}

impl Connection for Link {
    fn announce(&self, token: Token) {
        self.change(|live| {
            live.session.server.announce(token);
            Ok(())
        });
    }

    fn revoke(&self, token: Token) {
        self.change(|live| {
            live.session.revoke(token);
            Ok(())
        });
        self.revoke_rdma(token);
    }
}
