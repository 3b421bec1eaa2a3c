//! Spreading a large leg over several connections to one peer.
//!
//! One TCP stream fills about one core at each end, so a large transfer opens further connections,
//! *lanes*, which pull chunks from the same legs. Lanes fail together, so that the owner can fence
//! them all by one attempt number when the dialler comes back.

use std::sync::{Arc, Weak};

use tensorweir_memory::settings::TCP_STREAMS;
use tensorweir_memory::{Error, Lock, warn_once};

use super::dial::{Dial, Route};
use super::{Broken, Link};
use crate::Handle;
use crate::flight::Leg;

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

    /// Has the further lanes pull from a leg too, if it is worth it.
    pub(super) fn stripe(&self, leg: &Leg, handle: &Handle, route: Route) {
        if matches!(route, Route::Tcp(_))
            && leg.flight.len_bytes >= STRIPE_FROM_BYTES
            && leg.segment().is_some()
        {
            for lane in self.extra_lanes(route) {
                lane.hand_to_worker();
                lane.route(leg, handle);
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
