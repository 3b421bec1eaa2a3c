//! The life of a client's rail. It is driven by the control thread.
//!
//! ```text
//! Down -> Connecting -> (an empty write arrives) -> Up -> Fencing -> Down
//! ```
//!
//! A write that is resent could be overtaken by its own first copy, still in the network. So what was
//! in flight is given back only after both ends have stopped the old queue pair.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorweir_memory::{Error, ErrorKind, Memory, Result};
use tensorweir_verbs::{Endpoint, Request, Rights};

use super::{Client, State};
use crate::crews::{CONTROL, ROUTING};
use crate::rdma::nic::NicPort;
use crate::rdma::pair::End;
use crate::rdma::registration::{Keys, register_alone};
use crate::rdma::sender::{SendQueue, Work, Wreck};
use crate::rdma::slots::Slots;
use crate::rdma::trip::Trip;
use crate::rdma::wire::{self, Ask};
use crate::reactor::next_key;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// One queue pair of a rail.
pub(in crate::rdma) struct Connection {
    pub(super) id: u64,
    pub(in crate::rdma) end: End,
    pub(super) scratch: Arc<Keys>,
    /// The credits of the owner's mailbox, if it has one here.
    pub(super) mailbox: Arc<Slots>,
}

pub(super) enum Status {
    Down {
        retry_at: Instant,
    },
    /// With its connection, once that has been made.
    Connecting(Option<Arc<Connection>>),
    Up(Arc<Connection>),
    Fencing {
        id: u64,
        wreck: Option<Wreck>,
        is_confirmed: bool,
    },
}

pub(in crate::rdma) struct Rail {
    pub(in crate::rdma) port: NicPort,
    /// Each end's position among its engine's ports.
    pub(super) ends: [usize; 2],
    pub(super) status: Status,
    /// How often it has failed since it last carried a chunk. Legs wait only for a rail at 0.
    pub(super) failures: u32,
}

impl Rail {
    pub(super) fn new(ports: &[NicPort], ends: [usize; 2]) -> Self {
        Self {
            port: ports[ends[0]].clone(),
            ends,
            status: Status::Down { retry_at: Instant::now() },
            failures: 0,
        }
    }

    pub(in crate::rdma) fn connection(&self) -> Option<&Arc<Connection>> {
        match &self.status {
            Status::Connecting(connection) => connection.as_ref(),
            Status::Up(connection) => Some(connection),
            _ => None,
        }
    }

    fn go_down(&mut self) {
        let backoff = self.failures.checked_sub(1).map(|times| FIRST_BACKOFF * (1 << times.min(8)));
        let retry_at = Instant::now() + backoff.unwrap_or_default().min(MAX_BACKOFF);
        self.status = Status::Down { retry_at };
    }
}

impl State {
    pub(super) fn rail_of(&mut self, id: u64) -> Option<&mut Rail> {
        self.rails.iter_mut().flatten().find(|rail| match rail.status {
            Status::Fencing { id: its, .. } => its == id,
            _ => rail.connection().is_some_and(|connection| connection.id == id),
        })
    }
}

fn scratch(port: &NicPort) -> Result<Arc<Keys>> {
    let mut known = port.nic.scratch.lock();
    let make =
        || register_alone(&port.nic, Memory::from(vec![0]), Rights::LocalWrite, "rdma scratch");
    known.upgrade().map_or_else(make, Ok).inspect(|keys| *known = Arc::downgrade(keys))
}

impl Client {
    /// Runs a step of a rail's life on the control thread, unless the client has gone by then.
    pub(super) fn later(&self, step: impl FnOnce(&Self) + Send + 'static) {
        if let Some(client) = self.me.upgrade() {
            CONTROL.post(move || step(&client));
        }
    }

    /// Makes the queue pair of a rail that has been set to `Connecting`.
    pub(super) fn connect(&self, index: usize) {
        let state = self.state.lock();
        let Some(rail) = state.rails.as_ref().and_then(|rails| rails.get(index)) else { return };
        let (port, their_port) = (rail.port.clone(), rail.ends[1]);
        let gids = state.cards[1][their_port].gids.clone();
        drop(state);
        let (id, me) = (next_key(), self.me.clone());
        let on_failure =
            move || me.upgrade().into_iter().for_each(|it| it.later(move |it| it.fence(id)));
        let made = scratch(&port).and_then(|scratch| {
            let end = End::new(&port, &gids, &self.peer.to_string(), on_failure)?;
            Ok(Arc::new(Connection {
                id,
                end,
                scratch,
                mailbox: Slots::of_mailbox(wire::MAILBOX_SLOTS),
            }))
        });
        let mut state = self.state.lock();
        // A link that closes does so on this thread too, so the rail is still there.
        let rail = &mut state.rails.as_mut().expect("they were just seen")[index];
        match made {
            Ok(connection) => {
                let from = wire::Endpoint(connection.end.endpoint);
                rail.status = Status::Connecting(Some(connection));
                drop(state);
                self.ask(Ask::Connect { rail: id, port: their_port, from });
            }
            Err(cause) => {
                rail.failures += 1;
                rail.go_down();
                state.cause = Some(cause);
                drop(state);
                self.dispatch_waiting(None);
            }
        }
    }

    pub(super) fn handle_connected(&self, id: u64, to: Result<Endpoint>) {
        let connection = self.state.lock().rail_of(id).and_then(|rail| rail.connection().cloned());
        if let Some((connection, me)) = connection.zip(self.me.upgrade()) {
            ROUTING.post(move || me.probe(&connection, to));
        }
    }

    fn probe(&self, &Connection { id, ref end, .. }: &Connection, to: Result<Endpoint>) {
        if let Err(cause) = to.and_then(|to| end.connect(&to)) {
            return end.sender.fail(&cause.to_string());
        }
        // That both ends have a queue pair says nothing of the network between them.
        let (local_address, local_key, remote_address, remote_key) = (0, 0, 0, 0);
        let probe = Request {
            is_write: true,
            local_address,
            local_key,
            remote_address,
            remote_key,
            len_bytes: 0,
        };
        let me = self.me.clone();
        let done = move || me.upgrade().into_iter().for_each(|it| it.later(move |it| it.go_up(id)));
        end.sender.errand(1, |queue, ids| queue.post(&[probe], ids), done);
    }

    fn go_up(&self, id: u64) {
        if let Some(rail) = self.state.lock().rail_of(id)
            && let Some(connection) = rail.connection()
        {
            rail.status = Status::Up(connection.clone());
        }
        self.dispatch_waiting(None);
    }

    /// Begins to fence a rail whose queue pair has failed.
    fn fence(&self, id: u64) {
        let mut state = self.state.lock();
        let Some(rail) = state.rail_of(id) else { return };
        let Some(connection) = rail.connection().cloned() else { return };
        let sender = &connection.end.sender;
        let failure = sender.failure().expect("it has said so");
        let earlier = if sender.carried() > 0 { 0 } else { rail.failures };
        // A refusal is the fault of one request, and says that the network works.
        let is_sound = failure.is_refusal() && matches!(rail.status, Status::Up(_));
        rail.failures = if is_sound { 0 } else { earlier + 1 };
        rail.status = Status::Fencing { id, wreck: None, is_confirmed: false };
        let cause =
            Error::new(ErrorKind::PeerLost, format_args!("{}: {}", rail.port, failure.cause));
        state.cause = Some(cause);
        state.carried_before += sender.carried();
        state.fences += 1;
        state.asked.retain(|(rail, _), _| *rail != id);
        self.watch(&mut state);
        drop(state);
        let me = self.me.upgrade().expect("the caller holds it");
        let unposted = sender.fence(move |wreck| me.handle_fenced(id, Some(wreck)));
        self.ask(Ask::Fence { rail: id });
        for work in unposted {
            match work {
                Work::Way(way) => self.dispatch(way.leg.clone(), way.opened.clone()),
                Work::Trip(trip) => self.retry(trip),
            }
        }
        self.dispatch_waiting(None);
    }

    /// One end of a rail has been fenced: ours, which leaves a wreck, or the owner's.
    pub(super) fn handle_fenced(&self, id: u64, ours: Option<Wreck>) {
        let mut state = self.state.lock();
        if let Some((error, peer_ended)) = state.closed.clone() {
            drop(state);
            return ours.into_iter().flatten().for_each(|(trip, _)| trip.fail(&error, peer_ended));
        }
        let Some(rail) = state.rail_of(id) else { return };
        let Status::Fencing { wreck, is_confirmed, .. } = &mut rail.status else { return };
        *is_confirmed |= ours.is_none();
        *wreck = ours.or(wreck.take());
        let Some(wreck) = wreck.take_if(|_| *is_confirmed) else { return };
        rail.go_down();
        drop(state);
        // The refused one goes first, so that the rest of its transfer is not sent again.
        let (refused, rest): (Wreck, Wreck) =
            wreck.into_iter().partition(|(_, is_refused)| *is_refused);
        for (trip, _) in refused {
            let error = trip.closed();
            trip.finish(Err(error));
        }
        rest.into_iter().for_each(|(trip, _)| self.retry(trip));
        self.dispatch_waiting(None);
    }

    /// Gives a chunk back to its leg, and finds the leg another way. Nothing of it may be in flight.
    pub(in crate::rdma) fn retry(&self, Trip { way, staging, chunk }: Trip) {
        let (leg, opened) = (way.leg.clone(), way.opened.clone());
        drop((way, staging));
        leg.give_back(chunk);
        self.dispatch(leg, opened);
    }

    /// Fences every rail without the owner, and fails all work.
    pub(super) fn fail_rails(&self, rails: Vec<Rail>, error: &Error, peer_ended: bool) {
        for rail in rails {
            if let Some(connection) = rail.connection() {
                let (me, id) = (self.me.upgrade().expect("the caller holds it"), connection.id);
                for work in
                    connection.end.sender.fence(move |wreck| me.handle_fenced(id, Some(wreck)))
                {
                    match work {
                        Work::Way(way) => way.leg.fail(error),
                        Work::Trip(trip) => trip.fail(error, true),
                    }
                }
            }
            if let Status::Fencing { wreck: Some(wreck), is_confirmed, .. } = rail.status {
                wreck
                    .into_iter()
                    .for_each(|(trip, _)| trip.fail(error, peer_ended || is_confirmed));
            }
        }
    }
}
