//! [`Host`]: an owner's side of RDMA, which opens a handle's tensors to one queue pair.
//!
//! Each tensor gets a window with its exact range and the handle's rights. Where there can be none, it
//! gets a registration of that kind for each grant. Either is given out and taken back only under the
//! handle's lock, as a mailbox is copied to and from, so once a handle is revoked nothing reaches it.

mod rail;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rail::{Opening, Rail};
use tensorweir_memory::{Error, ErrorKind, Lock, Memory, Result, pool, warn_once, workers};
use tensorweir_verbs::Endpoint;

use super::local::warn_staged;
use super::nic::NicPort;
use super::pair::End;
use super::registration::Registrations;
use super::wire::{self, Answer, Ask, Exposure, MAILBOX_SLOTS, MAX_RAILS, SLOT_BYTES};
use crate::access::Access;
use crate::counters::{Role, Tally, count_served};
use crate::crews::{CONTROL, REGISTERING, ROUTING};
use crate::engine::Core;
use crate::link::Link;
use crate::plan::Extent;
use crate::protocol::wire::{Refusal, Token};
use crate::staging::Stage;
use crate::{Path, Peer};

/// An open handle's tensors: those of its grant from `first` on.
#[derive(Clone)]
pub(crate) struct Lending {
    pub(crate) access: Arc<Access>,
    pub(crate) first: usize,
    pub(crate) memories: Arc<[Memory]>,
}

struct Lent {
    lending: Lending,
    by_rail: HashMap<u64, Opening>,
}

/// `None` once revoked.
type Shared = Arc<Lock<Option<Lent>>>;

#[derive(Default)]
struct Tables {
    lent: HashMap<Token, Shared>,
    rails: HashMap<u64, Arc<Rail>>,
    is_closed: bool,
}

pub(crate) struct Host {
    link: Weak<Link>,
    core: Arc<Core>,
    peer: Peer,
    tables: Lock<Tables>,
}

impl Host {
    pub(crate) fn new(link: Weak<Link>, core: Arc<Core>, peer: Peer) -> Arc<Self> {
        Arc::new(Self { link, core, peer, tables: Lock::default() })
    }

    fn answer(&self, answer: Answer) {
        self.link.upgrade().into_iter().for_each(|link| link.answer(answer.clone()));
    }

    /// Takes an ask under the link's lock, with its token's tensors if that is open.
    pub(crate) fn receive(self: &Arc<Self>, ask: Ask, lending: Option<Lending>) {
        let lent = |token| {
            let lent = Lent { lending: lending?, by_rail: HashMap::new() };
            let mut tables = self.tables.lock();
            Some(
                tables.lent.entry(token).or_insert_with(|| Arc::new(Lock::new(Some(lent)))).clone(),
            )
        };
        let host = self.clone();
        match ask {
            Ask::Ports => CONTROL.post(move || {
                let cards = host.core.nics.ports().iter().map(NicPort::card).collect();
                host.answer(Answer::Ports {
                    cards,
                    allows_tcp: host.core.paths.contains(&Path::Tcp),
                });
            }),
            Ask::Connect { rail, port, from } => {
                CONTROL.post(move || host.connect(rail, port, from.0));
            }
            Ask::Fence { rail } => CONTROL.post(move || host.fence(rail)),
            Ask::Expose { rail, token } => {
                let lent = lent(token);
                REGISTERING.post(move || {
                    let exposure = lent.map_or(Exposure::Closed, |lent| host.expose(rail, &lent));
                    host.answer(Answer::Exposed { rail, token, exposure });
                });
            }
            Ask::Relay { rail, slot, token, extent, is_write } => {
                let lent = lent(token);
                workers::post_once(move || {
                    let stage = host.relay((rail, slot), lent.as_ref(), &extent, is_write);
                    let answer =
                        move |outcome| host.answer(Answer::Relayed { rail, slot, outcome });
                    match stage {
                        Some(Ok(stage)) => {
                            stage.then(move |it| answer(Some(it.map_err(Refusal::of_device))))
                        }
                        Some(Err(refusal)) => answer(Some(Err(refusal))),
                        None => answer(None),
                    }
                });
            }
        }
    }

    fn connect(self: Arc<Self>, id: u64, port: usize, from: Endpoint) {
        let rail = self.add_rail(id, port, &from).inspect_err(|cause| {
            if cause.kind() != ErrorKind::PeerLost {
                warn_once!("{} cannot use one of this engine's NICs: {cause}", self.peer);
            }
        });
        ROUTING.post(move || {
            let to = rail.and_then(|rail| rail.end.connect(&from).map(|()| rail.end.endpoint));
            let to = to.map(wire::Endpoint).map_err(|cause| cause.to_string());
            self.answer(Answer::Connected { rail: id, to });
        });
    }

    fn add_rail(&self, id: u64, port: usize, from: &Endpoint) -> Result<Arc<Rail>> {
        let refused = |cause: &str| Error::new(ErrorKind::PeerLost, cause);
        let port =
            self.core.nics.ports().get(port).ok_or_else(|| refused("there is no such port"))?;
        // Its failure is the client's to find, which then has it fenced.
        let end = End::new(port, &[from.gid], &self.peer.to_string(), || ())?;
        let mut tables = self.tables.lock();
        if tables.is_closed || tables.rails.len() == MAX_RAILS || tables.rails.contains_key(&id) {
            return Err(refused("the connection has no room for that rail"));
        }
        let rail = Rail::new(port.nic.clone(), end);
        Ok(tables.rails.entry(id).or_insert(Arc::new(rail)).clone())
    }

    fn fence(self: &Arc<Self>, id: u64) {
        let mut tables = self.tables.lock();
        let (rail, all): (_, Vec<_>) =
            (tables.rails.remove(&id), tables.lent.values().cloned().collect());
        drop(tables);
        let Some(rail) = rail else { return self.answer(Answer::Fenced { rail: id }) };
        // The pair is destroyed by a later task of this thread, when no window holds it any more.
        let host = self.clone();
        rail.end.sender.fence(move |_| host.answer(Answer::Fenced { rail: id }));
        for lent in all {
            lent.lock().iter_mut().for_each(|lent| drop(lent.by_rail.remove(&id)));
        }
        rail.mailbox.lock().take();
    }

    /// When this returns, nothing reaches the token's memory but staged copies that a device has begun.
    pub(crate) fn revoke(&self, token: Token) {
        let lent = self.tables.lock().lent.get(&token).cloned();
        lent.into_iter().for_each(|lent| drop(lent.lock().take()));
        self.tables.lock().lent.remove(&token);
    }

    /// The same for every token, and no rail serves the peer any more.
    pub(crate) fn close(&self) {
        let mut tables = self.tables.lock();
        tables.is_closed = true;
        // The tokens stay listed, so that a `revoke` meanwhile still waits for its windows to go.
        let (lent, rails) = (tables.lent.clone(), std::mem::take(&mut tables.rails));
        drop(tables);
        rails.values().for_each(|rail| drop(rail.end.sender.fence(drop)));
        lent.values().for_each(|lent| drop(lent.lock().take()));
        rails.values().for_each(|rail| drop(rail.mailbox.lock().take()));
    }

    fn rail(&self, id: u64) -> Option<Arc<Rail>> {
        let rail = self.tables.lock().rails.get(&id).cloned();
        rail.filter(|rail| rail.end.sender.failure().is_none())
    }

    fn expose(&self, id: u64, shared: &Shared) -> Exposure {
        let Some(rail) = self.rail(id) else { return Exposure::RailFailed };
        // Slow, and tells the peer no key yet, so nothing that closes need wait for it.
        let own = shared.lock().as_ref().map(|lent| lent.lending.clone());
        if let Some(Lending { access, first, memories }) = own {
            let uses_windows = rail.uses_windows(&access.on_nics, &memories);
            let registrations = if uses_windows { &access.on_nics } else { &access.for_peers };
            registrations.prepare(&rail.nic, first, &memories);
        }
        let mut guard = shared.lock();
        let Some(Lent { lending: Lending { access, first, memories }, by_rail }) = &mut *guard
        else {
            return Exposure::Closed;
        };
        let registrations = [&*access.on_nics, &access.for_peers];
        let opened = rail.open(registrations, *first, memories, access.handle().is_writable());
        // A fence fails the sender before it takes this lock.
        if rail.end.sender.failure().is_some() {
            return Exposure::RailFailed;
        }
        match opened {
            Ok(opening) => Exposure::Keys(by_rail.entry(id).or_insert(opening).keys.clone()),
            Err(cause) => {
                drop(guard);
                self.offer_mailbox(&rail, &cause)
            }
        }
    }

    /// One mailbox serves a peer: its copies, and not the wire, set the pace.
    fn offer_mailbox(&self, rail: &Arc<Rail>, cause: &Error) -> Exposure {
        let rails: Vec<_> = self.tables.lock().rails.values().cloned().collect();
        if rails.iter().any(|other| !Arc::ptr_eq(other, rail) && other.mailbox.lock().is_some()) {
            return Exposure::Nothing(cause.to_string());
        }
        let mut mailbox = rail.mailbox.lock();
        let make = || {
            let memory = pool::allocate(MAILBOX_SLOTS * SLOT_BYTES, "rdma mailboxes")?;
            memory.fill(0);
            let local = Registrations::local("rdma mailboxes");
            let opening =
                rail.open([&local, &local.remote(true)], 0, std::slice::from_ref(&memory), true)?;
            Ok((opening, memory))
        };
        let made = mailbox.take().map_or_else(make, Ok::<_, Error>);
        match made {
            _ if rail.end.sender.failure().is_some() => Exposure::RailFailed,
            Ok(made) => {
                warn_staged(cause);
                Exposure::Mailbox(mailbox.insert(made).0.keys[0])
            }
            Err(also) => {
                warn_once!(
                    "a peer cannot reach memory by rdma, even through staging: {cause}\n{also}"
                );
                Exposure::Nothing(cause.to_string())
            }
        }
    }

    /// Starts a copy between a token's tensors and a slot. `None` if the rail has failed.
    fn relay(
        &self,
        (rail, slot): (u64, usize),
        lent: Option<&Shared>,
        extent: &Extent<'_>,
        is_write: bool,
    ) -> Option<Result<Stage, Refusal>> {
        let mailbox = self.rail(rail)?.mailbox.lock().as_ref()?.1.clone();
        let start = || {
            let guard = lent.ok_or(Refusal::Closed)?.lock();
            let Lending { access, memories, .. } = &guard.as_ref().ok_or(Refusal::Closed)?.lending;
            if is_write && !access.handle().is_writable() {
                return Err(Refusal::ReadOnly);
            }
            let fits =
                extent.is_bounded() && extent.len_bytes <= SLOT_BYTES && slot < MAILBOX_SLOTS;
            let pieces =
                fits.then(|| extent.pieces(memories)).flatten().ok_or(Refusal::OutOfRange)?;
            let buffer = mailbox.slice(slot * SLOT_BYTES..slot * SLOT_BYTES + extent.len_bytes);
            let stage = Stage::over(buffer.expect("it fits"), memories, pieces);
            Ok(if is_write { stage.scatter() } else { stage.gather() })
        };
        let started = start();
        match &started {
            Ok(_) => count_served(Path::Rdma, is_write, extent.len_bytes),
            Err(_) => Tally::Errors.add(Role::Owner, Path::Rdma, 1),
        }
        Some(started)
    }
}
