//! [`Client`]: finding each leg the rails that it can take.
//!
//! A leg needs a rail that is up, the owner's keys for that rail, and keys of its own. Whatever is
//! missing is asked for, and the leg is dispatched again when something has changed. A leg holds no
//! memory, so giving it to a rail twice is harmless.

mod chances;
mod clock;
mod rail;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use chances::Chance;
use rail::{Connection, Rail};
use tensorweir_memory::{Error, ErrorKind, Lock, Result, warn_once};

use super::address::pair_up;
use super::local::local;
use super::nic::{Nic, NicPort};
use super::relay::Relay;
use super::sender::Work;
use super::slots::Slots;
use super::trip::{Local, Remote, Way};
use super::wire::{Answer, Ask, Card, Exposure, MAX_RAILS};
use crate::crews::REGISTERING;
use crate::engine::Core;
use crate::flight::Leg;
use crate::link::Link;
use crate::protocol::Opened;
use crate::protocol::wire::{Refusal, Token};
use crate::{Path, Peer};

/// What the owner has said of one handle, for each rail by its position.
#[derive(Default)]
pub(crate) struct Exposures(pub(super) Lock<HashMap<usize, Exposed>>);

#[derive(Clone)]
pub(super) struct Exposed {
    rail: u64,
    /// How many rails had been fenced. The next may free the mailbox, so a refusal is asked again.
    fences: u64,
    at: Instant,
    pub(super) remote: Result<Remote>,
}

/// A leg, and what has been found of its own tensors on each NIC.
struct Task {
    leg: Leg,
    opened: Arc<Opened>,
    locals: Vec<(u64, Result<Local>)>,
}

#[derive(Default)]
pub(super) struct State {
    has_asked_for_ports: bool,
    pub(super) rails: Option<Vec<Rail>>,
    /// Our ports and the owner's.
    cards: [Vec<Card>; 2],
    owner_allows_tcp: bool,
    waiting: HashMap<Token, Vec<Task>>,
    /// Exposures that have been asked for, by rail and token, each with how many tensors it has.
    asked: HashMap<(u64, Token), (Arc<Opened>, usize)>,
    registering: usize,
    /// Keeps the process's arena while this link may need it again.
    arena: Option<Arc<Slots>>,
    /// Why a rail last failed.
    cause: Option<Error>,
    fences: u64,
    /// The chunks of queue pairs that are gone, and the sum with the others' at the last tick.
    carried_before: u64,
    carried: u64,
    stalled: Duration,
    is_watched: bool,
    /// Why, and whether the owner has ended.
    closed: Option<(Error, bool)>,
}

pub(crate) struct Client {
    me: Weak<Self>,
    link: Weak<Link>,
    core: Arc<Core>,
    peer: Peer,
    /// Which of the nearest rails small transfers take, so that peers do not all take the first.
    seat: usize,
    pub(super) state: Lock<State>,
    relay: Arc<Relay>,
}

impl Client {
    pub(crate) fn new(link: Weak<Link>, core: Arc<Core>, peer: Peer) -> Arc<Self> {
        let (seat, state) =
            (usize::from(core.origin.engine.0[0] ^ peer.engine().0[0]), Lock::default());
        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            link,
            core,
            peer,
            seat,
            state,
            relay: Relay::new(me.clone()),
        })
    }

    pub(super) fn ask(&self, ask: Ask) {
        self.link.upgrade().into_iter().for_each(|link| link.ask(ask.clone()));
    }

    /// Takes a leg whose handle is open. It goes by TCP if no rail can take it.
    pub(crate) fn dispatch(&self, leg: Leg, opened: Arc<Opened>) {
        self.dispatch_task(Task { leg, opened, locals: Vec::new() });
    }

    /// Dispatches the legs that wait for one token, or all that wait.
    fn dispatch_waiting(&self, token: Option<Token>) {
        let mut state = self.state.lock();
        let tasks: Vec<_> = match token {
            Some(token) => state.waiting.remove(&token).unwrap_or_default(),
            None => state.waiting.drain().flat_map(|(_, tasks)| tasks).collect(),
        };
        drop(state);
        tasks.into_iter().for_each(|task| self.dispatch_task(task));
    }

    fn dispatch_task(&self, task: Task) {
        let Some(segment) = task.leg.segment() else { return };
        let mut state = self.state.lock();
        if let Some((error, _)) = state.closed.clone() {
            drop((state, segment));
            return task.leg.fail(&error);
        }
        self.watch(&mut state);
        let mut asks = Vec::new();
        let chances = self.chances(&mut state, &task, &segment, &mut asks);
        let (leg, opened, is_empty) =
            (task.leg.clone(), task.opened.clone(), segment.len_bytes == 0);
        drop(segment);
        let (mut fallback, mut ready, mut nics) = (None, Vec::new(), Vec::new());
        let (is_stranded, mut waits) = (chances.is_empty(), false);
        for chance in chances {
            match chance {
                Chance::Ready(connection, local, remote) => ready.push((connection, local, remote)),
                Chance::Register(nic) => nics.push(nic),
                _ => waits = true,
            }
        }
        if is_stranded {
            fallback = self.fallback(&state);
            waits = fallback.is_none();
        }
        if !nics.is_empty() {
            state.registering += 1;
            let me = self.me.upgrade().expect("the caller holds it");
            REGISTERING.post(move || me.register(task, &nics));
        } else if waits {
            state.waiting.entry(opened.token).or_default().push(task);
        }
        drop(state);
        asks.into_iter().for_each(|ask| self.ask(ask));
        let stream = |path| {
            self.link.upgrade().into_iter().for_each(|link| link.stream(&leg, &opened, path))
        };
        match fallback {
            Some(Ok(())) => stream(None),
            Some(Err(error)) => leg.fail(&error),
            // It has nothing to move, but its owner must still answer for the handle.
            None if is_empty && !ready.is_empty() => stream(Some(Path::Rdma)),
            None => ready
                .into_iter()
                .for_each(|(on, local, remote)| self.start(&leg, &opened, &on, local, remote)),
        }
    }

    /// What becomes of a leg that no rail can take: TCP, an error, or waiting for a rail to return.
    fn fallback(&self, state: &State) -> Option<Result<()>> {
        let peer = &self.peer;
        if state.owner_allows_tcp && self.core.paths.contains(&Path::Tcp) {
            if let Some(cause) = &state.cause {
                warn_once!("{peer} is reached by tcp, not rdma: {cause}");
            }
            return Some(Ok(()));
        }
        let refuse = |kind, cause: &dyn std::fmt::Display| {
            let message =
                format_args!("cannot reach {peer} by rdma, and tcp is forbidden: {cause}");
            Some(Err(Error::new(kind, message)))
        };
        match &state.cause {
            Some(cause) if cause.kind() == ErrorKind::PeerLost => None,
            Some(cause) => refuse(cause.kind(), cause),
            None => refuse(ErrorKind::Access, &"the two engines have no kind of NIC in common"),
        }
    }

    fn register(&self, mut task: Task, nics: &[Arc<Nic>]) {
        if let Some(segment) = task.leg.segment() {
            let found =
                |nic: &Arc<Nic>| (nic.key, local(nic, &segment, None, true).expect("it may wait"));
            task.locals.extend(nics.iter().map(found));
        }
        let arena = task.locals.iter().find_map(|(_, local)| match local {
            Ok(Local::Staged(arena, _)) => Some(arena.clone()),
            _ => None,
        });
        let mut state = self.state.lock();
        state.registering -= 1;
        state.arena = arena.filter(|_| state.closed.is_none()).or(state.arena.take());
        drop(state);
        self.dispatch_task(task);
    }

    fn start(
        &self,
        leg: &Leg,
        opened: &Arc<Opened>,
        on: &Connection,
        local: Local,
        remote: Remote,
    ) {
        let is_direct = matches!((&local, &remote), (Local::Direct(_), Remote::Direct(_)));
        let (scratch, message_bytes) =
            (on.scratch.local[0], on.end.state.message_bytes.max(1) as usize);
        let way = Arc::new(Way {
            leg: leg.clone(),
            opened: opened.clone(),
            local,
            remote,
            scratch,
            message_bytes,
        });
        if !is_direct {
            self.relay.submit((way, on.id, on.end.sender.clone()));
        } else if on.end.sender.submit(Work::Way(way)).is_some() {
            self.dispatch(leg.clone(), opened.clone());
        }
    }

    /// Takes an answer, under the link's lock.
    pub(crate) fn receive(&self, answer: Answer) {
        self.later(move |client| match answer {
            Answer::Ports { cards, allows_tcp } => client.handle_ports(&cards, allows_tcp),
            Answer::Connected { rail, to } => {
                client.handle_connected(
                    rail,
                    to.map(|to| to.0).map_err(|it| quoted(ErrorKind::PeerLost, &it)),
                );
            }
            Answer::Exposed { rail, token, exposure } => {
                client.handle_exposed(rail, token, exposure)
            }
            Answer::Relayed { rail, slot, outcome } => {
                client.relay.handle_relayed((rail, slot), outcome)
            }
            Answer::Fenced { rail } => client.handle_fenced(rail, None),
        });
    }

    fn handle_ports(&self, theirs: &[Card], allows_tcp: bool) {
        let ports = if theirs.is_empty() { &[] } else { self.core.nics.ports() };
        let own = ports.iter().map(NicPort::card).collect();
        let cards = [own, theirs.iter().take(MAX_RAILS).cloned().collect()];
        let rails = pair_up(&cards, |_, _| true).into_iter().map(|ends| Rail::new(ports, ends));
        let mut state = self.state.lock();
        if state.closed.is_none() && state.rails.is_none() {
            (state.rails, state.cards) = (Some(rails.collect()), cards);
            state.owner_allows_tcp = allows_tcp;
        }
        drop(state);
        self.dispatch_waiting(None);
    }

    fn handle_exposed(&self, id: u64, token: Token, exposure: Exposure) {
        let mut state = self.state.lock();
        let Some((opened, tensors)) = state.asked.remove(&(id, token)) else { return };
        let is_it = |(index, rail): (usize, &Rail)| {
            Some((index, rail.connection().filter(|it| it.id == id)?.clone()))
        };
        let Some((index, connection)) = state.rails.iter().flatten().enumerate().find_map(is_it)
        else {
            return;
        };
        let remote = match exposure {
            Exposure::Keys(keys) if keys.len() == tensors => Ok(Remote::Direct(keys.into())),
            Exposure::Mailbox(key) => Ok(Remote::Staged(connection.mailbox.clone(), key)),
            Exposure::Nothing(cause) => Err(quoted(ErrorKind::Resource, &cause)),
            Exposure::Closed => {
                let tasks = state.waiting.remove(&token).unwrap_or_default();
                drop(state);
                let error = Refusal::Closed.by(&self.peer);
                return tasks.into_iter().for_each(|task| task.leg.fail(&error));
            }
            Exposure::Keys(_) | Exposure::RailFailed => {
                drop(state);
                return connection.end.sender.fail("its other end has failed");
            }
        };
        opened
            .exposures
            .0
            .lock()
            .insert(index, Exposed { rail: id, fences: state.fences, at: Instant::now(), remote });
        drop(state);
        self.dispatch_waiting(Some(token));
    }

    /// Fails all work. It takes no lock, so it may be called under the link's.
    pub(crate) fn close(&self, error: &Error, peer_ended: bool) {
        let error = error.clone();
        self.later(move |client| {
            let mut state = client.state.lock();
            state.closed = Some((error.clone(), peer_ended));
            let rails = state.rails.take().unwrap_or_default();
            let _rest = (std::mem::take(&mut state.asked), state.arena.take());
            drop(state);
            client.relay.close(&error, peer_ended);
            client.fail_rails(rails, &error, peer_ended);
            client.dispatch_waiting(None);
        });
    }
}

/// An owner's words, as text.
fn quoted(kind: ErrorKind, words: &str) -> Error {
    let lines =
        words.lines().take(8).map(|line| line.chars().take(300).filter(|it| !it.is_control()));
    let lines: Vec<String> = lines.map(Iterator::collect).collect();
    Error::new(kind, format_args!("at the other end, {}", lines.join("\n")))
}
