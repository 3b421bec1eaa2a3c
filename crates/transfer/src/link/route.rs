//! Choosing how a leg travels: through a mapping, or over one or more lanes of its connection.
//!
//! One TCP stream fills about one core at each end, so a large transfer opens further connections,
//! *lanes*, which pull chunks from the same legs. Lanes fail together, so that the owner can fence
//! them all by one attempt number when the dialler comes back.

use std::sync::{Arc, Weak};

use tensorweir_memory::settings::TCP_STREAMS;
use tensorweir_memory::{Error, Lock, warn_once};

use super::dial::{Dial, Route};
use super::{Link, Live};
use crate::flight::Leg;
use crate::protocol::Opened;
use crate::{Handle, Path};

/// Transfers of at least this size use every lane.
const STRIPE_FROM_BYTES: u64 = 8 << 20;

pub(super) enum Lanes {
    /// The first connection to a peer, with the others once they are made.
    First(Lock<Option<Vec<Arc<Link>>>>),
    Extra(Weak<Link>),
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
            self.launch(leg.clone(), &opened);
            return true;
        }
        leg.flight.enlist(&self.arc());
        self.change(|Live { session, .. }| {
            session.asker.open(&mut session.shared, handle, Some(leg.clone()));
            Ok(())
        })
    }

    pub(super) fn launch(&self, leg: Leg, opened: &Arc<Opened>) {
        if opened.mapping.is_some() {
            leg.flight.record_path(Path::Shm);
            return self.mapped.start(leg, opened);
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

    /// A lane that cannot be made is done without.
    fn extra_lanes(&self, route: Route) -> Vec<Arc<Link>> {
        let (Lanes::First(lanes), Some(peer)) = (&self.lanes, self.peer.get()) else {
            return Vec::new();
        };
        let mut lanes = lanes.lock();
        if let Some(lanes) = &*lanes {
            return lanes.clone();
        }
        let dial = |_| {
            let (dial, first) =
                (Dial::only([route], self.core.timeout), Lanes::Extra(self.me.clone()));
            Self::dial_lane(&self.core, peer.clone(), self.attempt, dial, first).ok()
        };
        let made: Vec<_> = (1..TCP_STREAMS.get().unwrap_or(1)).filter_map(dial).collect();
        made.iter().for_each(|lane| lane.start());
        lanes.insert(made).clone()
    }

    pub(super) fn close_lanes(&self, error: &Error, was_trusted: bool) {
        let others = match &self.lanes {
            Lanes::First(lanes) => lanes.lock().replace(Vec::new()).unwrap_or_default(),
            Lanes::Extra(first) => first.upgrade().filter(|_| was_trusted).into_iter().collect(),
        };
        for lane in others {
            let _ = lane.closed.set(error.clone());
            lane.close(error.clone());
        }
    }
}
