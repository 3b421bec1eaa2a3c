//! Choosing a leg's rails, and asking for what each of them lacks.

use std::sync::Arc;
use std::time::Instant;

use super::rail::{Connection, Rail, Status};
use super::{Client, Exposed, State, Task};
use crate::plan::Segment;
use crate::rdma::address::{distances, pair_up};
use crate::rdma::local::local;
use crate::rdma::nic::Nic;
use crate::rdma::registration::RETRY_AFTER;
use crate::rdma::trip::{Local, Remote};
use crate::rdma::wire::{Ask, MAX_RAILS, Spot};

/// Transfers of at least this size are spread over all the nearest rails.
const STRIPE_FROM_BYTES: u64 = 2 << 20;

/// What a leg can do on one rail.
pub(super) enum Chance {
    Ready(Arc<Connection>, Local, Remote),
    Soon,
    Register(Arc<Nic>),
    None,
}

impl Client {
    /// The leg's chances on the nearest rails that have any: one for a small transfer, or else all.
    pub(super) fn chances(
        &self,
        state: &mut State,
        task: &Task,
        segment: &Segment,
        asks: &mut Vec<Ask>,
    ) -> Vec<Chance> {
        let Some(rails) = &mut state.rails else {
            asks.extend(
                (!std::mem::replace(&mut state.has_asked_for_ports, true)).then_some(Ask::Ports),
            );
            return vec![Chance::Soon];
        };
        let is_uniform = state.cards[0].windows(2).all(|two| two[0].place == two[1].place);
        let place = if is_uniform { Spot::default() } else { Spot::of(&segment.local.memories) };
        let distances = distances(&state.cards, [&place, &task.opened.place]);
        let distance = |rail: &Rail| distances[0][rail.ends[0]] + distances[1][rail.ends[1]];
        // The two ends' tensors are on different sides of their machines.
        if !(rails.is_empty() || rails.iter().any(|rail| distance(rail) == 0)) {
            let across = pair_up(&state.cards, |side, port| distances[side][port] == 0);
            let across = across.into_iter().map(|ends| Rail::new(self.core.nics.ports(), ends));
            rails.extend(across.take(MAX_RAILS - rails.len()));
        }
        let distance: Vec<_> = rails.iter().map(distance).collect();
        let mut order: Vec<_> =
            (0..rails.len()).map(|turn| (self.seat + turn) % rails.len()).collect();
        order.sort_by_key(|&index| distance[index]);
        let wanted = if task.leg.flight.len_bytes >= STRIPE_FROM_BYTES { order.len() } else { 1 };
        let mut chances = Vec::new();
        for tier in order.chunk_by(|&one, &next| distance[one] == distance[next]) {
            let all = tier.iter().map(|&index| self.chance(state, index, task, segment, asks));
            chances.extend(all.filter(|chance| !matches!(chance, Chance::None)).take(wanted));
            if !chances.is_empty() {
                break;
            }
        }
        chances
    }

    fn chance(
        &self,
        state: &mut State,
        index: usize,
        task: &Task,
        segment: &Segment,
        asks: &mut Vec<Ask>,
    ) -> Chance {
        let rail = &mut state.rails.as_mut().expect("the caller checked")[index];
        if matches!(rail.status, Status::Down { retry_at } if retry_at <= Instant::now()) {
            rail.status = Status::Connecting(None);
            self.later(move |client| client.connect(index));
        }
        let Status::Up(connection) = &rail.status else {
            return if rail.failures == 0 { Chance::Soon } else { Chance::None };
        };
        // The control thread is about to fence it, and then dispatches all that wait.
        if connection.end.sender.failure().is_some() {
            return Chance::Soon;
        }
        let (nic, connection, token) =
            (rail.port.nic.clone(), connection.clone(), task.opened.token);
        let is_current = |it: &Exposed| {
            it.rail == connection.id && (it.remote.is_ok() || it.fences == state.fences)
        };
        let exposed = task.opened.exposures.0.lock().get(&index).cloned().filter(is_current);
        // A budget that was short may have room by now. Meanwhile the old answer serves.
        let is_stale = |it: &Exposed| {
            !matches!(it.remote, Ok(Remote::Direct(_))) && it.at.elapsed() > RETRY_AFTER
        };
        if exposed.as_ref().is_none_or(is_stale) {
            let asked = (task.opened.clone(), segment.handle.len());
            let is_new = state.asked.insert((connection.id, token), asked).is_none();
            asks.extend(is_new.then_some(Ask::Expose { rail: connection.id, token }));
        }
        let found =
            task.locals.iter().find(|(key, _)| *key == nic.key).map(|(_, local)| local.clone());
        let local = found.or_else(|| local(&nic, segment, state.arena.as_ref(), false));
        match (local, exposed.map(|exposed| exposed.remote)) {
            (Some(Err(cause)), _) | (_, Some(Err(cause))) => {
                state.cause = Some(cause);
                Chance::None
            }
            (Some(Ok(local)), Some(Ok(remote))) => Chance::Ready(connection, local, remote),
            (None, _) => Chance::Register(nic),
            (_, None) => Chance::Soon,
        }
    }
}
