//! A client's clock, which runs while it has work: it retries rails, and gives up on a silent owner.

use std::time::Duration;

use tensorweir_memory::{Error, ErrorKind};

use super::rail::{Rail, Status};
use super::{Client, State};
use crate::protocol::CONFIRMATION_PATIENCE;
use crate::reactor::{self, TICK};

impl Client {
    /// Has the clock run while there is work.
    pub(super) fn watch(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_watched, true) {
            state.stalled = Duration::ZERO;
            self.core.reactor.watch(self.me.upgrade().expect("the caller holds it"));
        }
    }

    /// Retries what is due, and stops waiting for what has been silent too long.
    fn handle_tick(&self, stalled: Duration) {
        if stalled >= self.core.timeout
            && let Some(link) = self.link.upgrade()
        {
            let cause = self.state.lock().cause.as_ref().map(|cause| format!(" ({cause})"));
            let (timeout, cause) = (self.core.timeout, cause.unwrap_or_default());
            let message = format_args!("rdma made no progress for {timeout:?}{cause}");
            return link.close(Error::new(ErrorKind::PeerSilent, message));
        }
        if stalled >= CONFIRMATION_PATIENCE {
            self.relay.give_up_on_stopped();
            let mut stopped = Vec::new();
            for rail in self.state.lock().rails.iter_mut().flatten() {
                if let Status::Fencing { wreck: Some(wreck), .. } = &mut rail.status {
                    stopped
                        .extend(wreck.extract_if(.., |(trip, _)| {
                            trip.chunk.hold.flight.stopped().is_some()
                        }));
                }
            }
            for (trip, _) in stopped {
                let reason = trip.obstacle().expect("it was stopped");
                trip.fail(&reason, false);
            }
        }
        self.dispatch_waiting(None);
    }
}

impl reactor::Source for Client {
    fn on_tick(&self) -> bool {
        let mut state = self.state.lock();
        let rails = || state.rails.iter().flatten();
        let senders =
            || rails().filter_map(Rail::connection).map(|connection| &connection.end.sender);
        let carried = state.carried_before + senders().map(|sender| sender.carried()).sum::<u64>();
        let is_wrecked = |rail: &Rail| matches!(rail.status, Status::Fencing { .. });
        let is_busy = senders().any(|sender| sender.is_busy())
            || rails().any(is_wrecked)
            || !state.waiting.is_empty()
            || state.registering > 0
            || self.relay.is_busy();
        let has_moved =
            std::mem::replace(&mut state.carried, carried) != carried || state.registering > 0;
        state.stalled = if has_moved { Duration::ZERO } else { state.stalled + TICK };
        state.is_watched = is_busy && state.closed.is_none();
        let stalled = state.stalled;
        if state.is_watched {
            self.later(move |client| client.handle_tick(stalled));
        }
        state.is_watched
    }
}
