//! Choosing how a leg travels: through a mapping, or over one or more lanes of its connection.
//!
//! One TCP stream fills about one core at each end, so a large transfer opens further connections,
//! *lanes*, which pull chunks from the same legs. Lanes fail together, so that the owner can fence
//! them all by one attempt number when the dialler comes back.

use std::sync::{Arc, Weak};

use tensorweir_memory::settings::TCP_STREAMS;
use tensorweir_memory::{Error, Lock, warn_once};

use super::dial::{Dial, Route};
use super::{Broken, Link, Live};
use crate::flight::Leg;
use crate::protocol::Opened;
use crate::{Handle, Path};

/// Transfers of at least this size use every lane.
const STRIPE_FROM_BYTES: u64 = 8 << 20;

/// A connection stops replacing lanes that fail after this many.
const MAX_DIALLED: usize = 64;

pub(super) enum Lanes {
    /// The first connection to a peer, with the others.
    First(Lock<Others>),
    Extra(Weak<Link>),
}

#[derive(Default)]
pub(super) struct Others {
    links: Vec<Arc<Link>>,
    /// How many have been dialled, including those that failed.
    dialled: usize,
}

impl Default for Lanes {
    fn default() -> Self {
        Self::First(Lock::default())
    }
}

impl Link {
    pub(super) fn is_extra_lane(&self) -> bool {
        matches!(self.lanes, Lanes::Extra(_))
    }

    /// Takes a leg, opening its handle first if need be. False if the link is closed.
    pub(crate) fn route(&self, leg: &Leg, handle: &Handle) -> bool {
        let opened = self.opened.lock().get(handle).cloned();
        if let Some(opened) = opened {
            self.launch(leg.clone(), &opened, true);
            return true;
        }
        leg.flight.enlist(&self.arc());
        self.change(|Live { session, .. }| {
            session.asker.open(&mut session.shared, handle, Some(leg.clone()));
            Ok(())
        })
    }

    /// Starts a leg whose handle is open. With `may_copy`, a small one may be done on this thread.
    pub(super) fn launch(&self, leg: Leg, opened: &Arc<Opened>, may_copy: bool) {
        if opened.mapping.is_some() {
            leg.flight.record_path(Path::Shm);
            return self.mapped.start(leg, opened, may_copy);
        }
        leg.flight.enlist(&self.arc());
        let mut route = None;
        let taken = self.change(|live| {
            leg.flight.record_path(live.pipeline.traits.path);
            live.session.asker.stream(leg.clone(), opened.token);
            if let Some(dial) = &mut live.dial {
                route = dial.route();
                if let Some(cause) = dial.fallback.take() {
                    warn_once!("a peer on this host is reached by tcp, not shared memory: {cause}");
                }
            }
            Ok(())
        });
        if let (false, Some(error)) = (taken, self.closed()) {
            leg.fail(error);
        }
        if let Some(route @ Route::Tcp(_)) = route
            && leg.flight.len_bytes >= STRIPE_FROM_BYTES
            && let Some(segment) = leg.segment()
        {
            for lane in self.extra_lanes(route) {
                lane.hand_to_worker();
                lane.route(&leg, &segment.handle);
            }
        }
    }

    /// The further lanes, made on first use and again if they failed before they carried anything.
    fn extra_lanes(&self, route: Route) -> Vec<Arc<Link>> {
        let (Lanes::First(others), Some(peer)) = (&self.lanes, self.peer.get()) else {
            return Vec::new();
        };
        let mut others = others.lock();
        others.links.retain(|lane| lane.closed().is_none());
        let mut made = Vec::new();
        for _ in others.links.len() + 1..TCP_STREAMS.get().unwrap_or(1) as usize {
            if self.closed().is_some() {
                break;
            }
            if others.dialled == MAX_DIALLED {
                warn_once!("further tcp streams to {peer} keep failing, so it gets fewer");
                break;
            }
            others.dialled += 1;
            let (dial, first) =
                (Dial::only([route], self.core.timeout), Lanes::Extra(self.me.clone()));
            match Self::dial_lane(&self.core, peer.clone(), self.attempt, dial, first) {
                Ok(lane) => made.push(lane),
                Err(cause) => warn_once!("a large transfer gets fewer tcp streams: {cause}"),
            }
        }
        made.iter().for_each(|lane| lane.start());
        others.links.extend(made);
        others.links.clone()
    }

    pub(super) fn close_lanes(&self, error: &Error, was_trusted: bool) {
        let others = match &self.lanes {
            Lanes::First(lanes) => std::mem::take(&mut lanes.lock().links),
            Lanes::Extra(first) => first.upgrade().filter(|_| was_trusted).into_iter().collect(),
        };
        for lane in others {
            let _ = lane.closed.set(error.clone());
            lane.change(|live| {
                let _ = live.drain();
                live.dial = None;
                Err(Broken::Failed(error.clone()))
            });
        }
    }
}
