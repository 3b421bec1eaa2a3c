//! The half of a session that answers requests.
//!
//! Nothing that the peer says is trusted: a token is looked up, and an extent checked against that
//! token's own tensors, before any byte moves. The peer's window bounds `owed`.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use tensorweir_memory::{Memory, Result, Stores};

use super::wire::{
    MAX_LISTED, MAX_REQUESTS, Message, Offer, Proof, Refusal, Token, WINDOW_BYTES, violation,
};
use super::{Event, Shared};
use crate::access::{Access, Connection, Opener, Registry};
use crate::counters::{Role, Tally, count_served};
use crate::inbox::{Inbox, Notification};
use crate::limits::{MAX_NOTIFICATION_BYTES, MAX_OPEN_HANDLES};
use crate::link::Gate;
use crate::plan::{Extent, MAX_CHUNK_BYTES};
use crate::rdma::Lending;
use crate::rdma::wire::Spot;
use crate::staging::{Stage, device_of};

/// What a session serves from, and how grants reach back to it.
pub(crate) struct Services {
    pub(crate) registry: Arc<Registry>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) connection: Weak<dyn Connection>,
    pub(crate) key: u64,
}

struct Held {
    access: Arc<Access>,
    memories: Arc<[Memory]>,
    /// Where those start among the grant's.
    first: usize,
    gate: Option<Gate>,
    is_on_device: bool,
}

#[derive(Default)]
struct Slot {
    /// Odd while open. Grows by one at each opening and each closing, as the slot's gate does.
    generation: u32,
    held: Option<Held>,
}

/// A message that is due. It is made when its turn comes, from what is open then.
enum Owed {
    Opened(Token, Proof),
    Read(Token, Extent<'static>),
    /// A read that a device is gathering, as the next of `stages`.
    Gathered(Token),
    /// A write that a device is scattering, as the next of `stages`.
    Scattered,
    /// A write of so many bytes that has landed.
    Written(usize),
    Outcome(Result<(), Refusal>),
    Recall(Token),
    Ready(Token),
}

pub(crate) struct Server {
    services: Services,
    attempt: u64,
    introduced: bool,
    admitted: bool,
    has_answered: bool,
    slots: Vec<Slot>,
    free_slots: VecDeque<u32>,
    owed: VecDeque<Owed>,
    owed_replies: usize,
    owed_listed: usize,
    stages: VecDeque<Stage>,
    staged_bytes: usize,
    /// The write whose payload is arriving, and where that goes first if it is for a device.
    receiving: Option<Result<(Token, Option<Stage>), Refusal>>,
    receiving_bytes: usize,
    /// The last read served, whose payload may be outbound.
    sending: Option<Token>,
    /// Whether a notification was queued. Its reader is woken only after its `Done` has had its
    /// chance to go, so that a user who exits on seeing it does not fail its sender.
    has_queued: bool,
}

impl Server {
    pub(super) fn new(services: Services) -> Self {
        Self {
            services,
            attempt: 0,
            introduced: false,
            admitted: false,
            has_answered: false,
            slots: Vec::new(),
            free_slots: VecDeque::new(),
            owed: VecDeque::new(),
            owed_replies: 0,
            owed_listed: 0,
            stages: VecDeque::new(),
            staged_bytes: 0,
            receiving: None,
            receiving_bytes: 0,
            sending: None,
            has_queued: false,
        }
    }

    pub(super) fn set_attempt(&mut self, attempt: u64) {
        self.attempt = attempt;
    }

    pub(super) fn is_introduced(&self) -> bool {
        self.introduced
    }

    /// Whether the peer has been told of an opened handle, and so trusts us.
    pub(super) fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Starts to answer a peer whose older connections have been closed.
    pub(crate) fn admit(&mut self) {
        self.admitted = true;
    }

    /// Whether a notification has been queued since the last call.
    pub(crate) fn take_queued(&mut self) -> bool {
        std::mem::take(&mut self.has_queued)
    }

    fn held(&self, token: Token) -> Result<&Held, Refusal> {
        let slot = self.slots.get(token.slot as usize);
        let slot = slot.filter(|slot| slot.generation == token.generation);
        slot.and_then(|slot| slot.held.as_ref()).ok_or(Refusal::Closed)
    }

    /// A token's tensors, if it is open.
    pub(crate) fn lending(&self, token: Token) -> Option<Lending> {
        let Held { access, memories, first, .. } = self.held(token).ok()?;
        Some(Lending { access: access.clone(), first: *first, memories: memories.clone() })
    }

    fn count_request(&mut self, listed: usize) -> Result<()> {
        self.owed_replies += 1;
        self.owed_listed += listed;
        if self.owed_replies > MAX_REQUESTS || self.owed_listed > MAX_LISTED {
            return Err(violation("more requests than its window"));
        }
        Ok(())
    }

    pub(super) fn handle_open(
        &mut self,
        shared: &mut Shared,
        grant: u64,
        part: Option<u32>,
        proof: &Proof,
    ) -> Result<()> {
        self.count_request(0)?;
        let owed = self.open(shared, grant, part.map(|part| part as usize), proof);
        self.owed.push_back(owed.unwrap_or_else(|refusal| Owed::Outcome(Err(refusal))));
        Ok(())
    }

    fn open(
        &mut self,
        shared: &mut Shared,
        grant: u64,
        part: Option<usize>,
        proof: &Proof,
    ) -> Result<Owed, Refusal> {
        let access = self.services.registry.find(grant).ok_or(Refusal::Closed)?;
        let handle = part.map_or(Some(access.handle().clone()), |part| access.handle().get(part));
        let handle =
            handle.filter(|handle| shared.verify(handle, false, proof)).ok_or(Refusal::WrongKey)?;
        let peer = shared.peer.clone().expect("the peer has said hello");

        let token = self.next_token(shared).ok_or(Refusal::TooManyHandles)?;
        let gate = shared.bridge.as_ref().map(|bridge| bridge.gate(token));
        let connection = self.services.connection.clone();
        let opener = Opener { connection, token, peer: peer.clone(), gate: gate.clone() };
        let Some(memories) = access.open(self.services.key, opener) else {
            self.free_slots.push_back(token.slot);
            return Err(Refusal::Closed);
        };
        let memories = part.map_or(memories.clone(), |part| memories[part..=part].into());
        gate.iter().for_each(Gate::open);
        let is_on_device = device_of(&memories).is_some();
        let held = Some(Held { access, memories, first: part.unwrap_or(0), gate, is_on_device });
        self.slots[token.slot as usize] = Slot { generation: token.generation, held };

        if !std::mem::replace(&mut self.introduced, true) {
            shared.events.push(Event::Introduced { peer, attempt: self.attempt });
        }
        Ok(Owed::Opened(token, shared.proof(&handle, true).into()))
    }

    /// A free slot that no stopped writer is still inside, or a new one.
    fn next_token(&mut self, shared: &Shared) -> Option<Token> {
        let is_clear =
            |&slot: &u32| shared.bridge.as_ref().is_none_or(|bridge| bridge.is_clear(slot));
        let slot = match self.free_slots.iter().position(is_clear) {
            Some(position) => self.free_slots.remove(position)?,
            None if self.slots.len() < MAX_OPEN_HANDLES => {
                self.slots.push(Slot::default());
                self.slots.len() as u32 - 1
            }
            None => return None,
        };
        Some(Token { slot, generation: self.slots[slot as usize].generation.wrapping_add(1) })
    }

    /// The tensors that a request may move bytes of over this connection.
    fn reachable(
        &self,
        shared: &Shared,
        token: Token,
        extent: &Extent<'_>,
    ) -> Result<&Held, Refusal> {
        let path = shared.path();
        let is_allowed = extent.len_bytes == 0 || self.services.registry.paths.contains(&path);
        self.held(token).and_then(|held| is_allowed.then_some(held).ok_or(Refusal::PathForbidden))
    }

    /// Refuses a peer that asks for more staging than its window allows.
    fn check_window(&self) -> Result<()> {
        let fits = self.staged_bytes < WINDOW_BYTES + MAX_CHUNK_BYTES;
        fits.then_some(()).ok_or_else(|| violation("more bytes than its window"))
    }

    fn owe_staged(&mut self, owed: Owed, stage: Stage) {
        self.staged_bytes += stage.len_bytes();
        self.stages.push_back(stage);
        self.owed.push_back(owed);
    }

    pub(super) fn handle_read(
        &mut self,
        shared: &Shared,
        token: Token,
        extent: Extent<'static>,
    ) -> Result<()> {
        let listed = check_bounded(&extent)?;
        self.check_window()?;
        let staged = self.reachable(shared, token, &extent).and_then(|held| held.stage(&extent));
        self.count_request(if matches!(staged, Ok(None)) { listed } else { 0 })?;
        match staged {
            Ok(None) => self.owed.push_back(Owed::Read(token, extent)),
            Ok(Some(stage)) => self.owe_staged(Owed::Gathered(token), stage.gather()),
            Err(refusal) => self.owed.push_back(Owed::Outcome(Err(refusal))),
        }
        Ok(())
    }

    pub(super) fn handle_write(
        &mut self,
        shared: &mut Shared,
        token: Token,
        extent: &Extent<'_>,
    ) -> Result<()> {
        check_bounded(extent)?;
        self.check_window()?;
        self.count_request(0)?;
        let accepted = self.reachable(shared, token, extent).and_then(|held| {
            if !held.access.handle().is_writable() {
                return Err(Refusal::ReadOnly);
            }
            let (stage, inbound) = (held.stage(extent)?, &mut shared.inbound);
            match &stage {
                Some(stage) => {
                    inbound.stores = Stores::Streaming;
                    stage.expand(true, &mut inbound.spans);
                }
                None => extent
                    .expand(&held.memories, true, &mut inbound.spans)
                    .ok_or(Refusal::OutOfRange)?,
            }
            Ok((token, stage))
        });
        if accepted.is_err() {
            shared.inbound.discard_bytes = extent.len_bytes;
        }
        (self.receiving, self.receiving_bytes) = (Some(accepted), extent.len_bytes);
        Ok(())
    }

    pub(super) fn handle_payload_end(&mut self) {
        match self.receiving.take() {
            Some(Ok((_, Some(stage)))) => self.owe_staged(Owed::Scattered, stage.scatter()),
            Some(Ok(_)) => self.owed.push_back(Owed::Written(self.receiving_bytes)),
            Some(Err(refusal)) => self.owed.push_back(Owed::Outcome(Err(refusal))),
            None => {}
        }
    }

    /// Says whether a staged copy has ended. Those behind the first that has not cannot be answered.
    pub(super) fn poll_stages(&mut self) -> bool {
        let unfinished = self.stages.iter_mut().filter(|stage| stage.outcome().is_none());
        unfinished.map(Stage::poll).take_while(|&is_over| is_over).count() > 0
    }

    pub(super) fn awaited(&self) -> Option<Vec<tensorweir_memory::Event>> {
        self.stages.iter().find_map(Stage::awaited)
    }

    fn take_stage(&mut self) -> Result<Stage, Refusal> {
        let stage = self.stages.pop_front().expect("each staged reply has one");
        self.staged_bytes -= stage.len_bytes();
        stage.outcome().expect("it was seen to be over").map(|()| stage).map_err(Refusal::of_device)
    }

    /// Says that a token's tensors are ready, unless it has closed.
    pub(crate) fn announce(&mut self, token: Token) {
        self.owed.extend(self.held(token).is_ok().then_some(Owed::Ready(token)));
    }

    /// Whether a peer may touch a token's tensors now. If not, it is told when.
    fn is_ready(&self, token: Token, access: &Access) -> Result<bool, Refusal> {
        if let Some(outcome) = tensorweir_memory::Event::poll_all(&access.after) {
            return outcome.map(|()| true).map_err(Refusal::of_device);
        }
        let connection = self.services.connection.clone();
        tensorweir_memory::Event::after_all(access.after.clone(), move |outcome| {
            match (connection.upgrade(), outcome) {
                (Some(connection), Ok(())) => connection.announce(token),
                (Some(connection), Err(_)) => connection.revoke(token),
                (None, _) => {}
            }
        });
        Ok(false)
    }

    pub(super) fn handle_notify(
        &mut self,
        shared: &Shared,
        channel: u64,
        payload: Vec<u8>,
    ) -> Result<()> {
        self.count_request(0)?;
        if payload.len() > MAX_NOTIFICATION_BYTES {
            return Err(violation("a notification beyond the limit"));
        }
        let peer = shared.peer.clone().expect("the peer has said hello");
        let has_room = self.services.inbox.push(channel, Notification { peer, payload });
        self.has_queued |= has_room;
        self.owed.push_back(Owed::Outcome(if has_room { Ok(()) } else { Err(Refusal::InboxFull) }));
        Ok(())
    }

    pub(super) fn poll_output(&mut self, shared: &mut Shared) -> bool {
        if self.introduced && !self.admitted {
            return false;
        }
        let is_staged = matches!(self.owed.front(), Some(Owed::Gathered(_) | Owed::Scattered));
        if is_staged && self.stages[0].outcome().is_none() {
            return false;
        }
        let Some(owed) = self.owed.pop_front() else { return false };
        self.owed_replies -= usize::from(!matches!(owed, Owed::Recall(_) | Owed::Ready(_)));
        let path = shared.path();
        let served = |is_write, len_bytes| {
            count_served(path, is_write, len_bytes);
            if is_write { Message::Done } else { Message::Data }
        };
        let message = match owed {
            Owed::Written(len_bytes) => Ok(served(true, len_bytes)),
            Owed::Outcome(outcome) => outcome.map(|()| Message::Done),
            Owed::Recall(token) => {
                self.free_slots.push_back(token.slot);
                Ok(Message::Recall(token))
            }
            Owed::Ready(token) => Ok(Message::Ready(token)),
            Owed::Opened(token, proof) => self.held(token).and_then(|held| {
                let is_ready = self.is_ready(token, &held.access)?;
                let paths = &self.services.registry.paths;
                let offer = match &shared.bridge {
                    Some(bridge) => bridge.offer(&held.memories, paths),
                    None if held.access.handle().origin().rdma => {
                        Offer::Near(Spot::of(&held.memories))
                    }
                    None => Offer::Nothing,
                };
                Ok(Message::Opened { token, proof, offer, is_ready })
            }),
            Owed::Scattered => self.take_stage().map(|stage| served(true, stage.len_bytes())),
            Owed::Gathered(token) => self.take_stage().and_then(|stage| {
                self.held(token)?;
                self.sending = None;
                stage.expand(false, &mut shared.outbound);
                Ok(served(false, stage.len_bytes()))
            }),
            Owed::Read(token, extent) => {
                self.owed_listed -= extent.pattern.pieces();
                self.sending = Some(token);
                self.held(token).and_then(|held| {
                    let expanded = extent.expand(&held.memories, false, &mut shared.outbound);
                    expanded.map(|()| served(false, extent.len_bytes)).ok_or(Refusal::OutOfRange)
                })
            }
        };
        self.has_answered |= matches!(message, Ok(Message::Opened { .. }));
        if message.is_err() {
            Tally::Errors.add(Role::Owner, path, 1);
        }
        shared.output.push(&message.unwrap_or_else(Message::Refused));
        true
    }

    fn shut(&mut self, slot: u32) -> Option<Held> {
        let slot = &mut self.slots[slot as usize];
        let held = slot.held.take()?;
        slot.generation = slot.generation.wrapping_add(1);
        held.gate.iter().for_each(Gate::shut);
        Some(held)
    }

    pub(super) fn revoke(&mut self, shared: &mut Shared, token: Token) {
        if self.held(token).is_err() {
            return;
        }
        if matches!(self.receiving, Some(Ok((its, _))) if its == token) {
            self.receiving = Some(Err(Refusal::Closed));
            shared.inbound.discard_rest();
        }
        if self.sending == Some(token) {
            shared.detach_outbound();
        }
        self.shut(token.slot);
        self.owed.push_back(Owed::Recall(token));
    }

    pub(super) fn close(&mut self) {
        for slot in 0..self.slots.len() as u32 {
            let token = Token { slot, generation: self.slots[slot as usize].generation };
            // A writer that is still inside stays on record, for the grant's `close` to wait for.
            if let Some(Held { access, gate, .. }) = self.shut(slot)
                && !gate.as_ref().is_some_and(Gate::has_writers)
            {
                access.forget(self.services.key, token);
            }
        }
    }
}

impl Held {
    /// Room for an extent's bytes, if the tensors are on a device.
    fn stage(&self, extent: &Extent<'_>) -> Result<Option<Stage>, Refusal> {
        let tensors = self.memories.get(extent.tensors.clone());
        let tensors = tensors.filter(|_| self.is_on_device && extent.len_bytes > 0);
        let Some(device) = tensors.and_then(device_of) else { return Ok(None) };
        let pieces = extent.pieces(&self.memories).ok_or(Refusal::OutOfRange)?;
        Stage::new(device, &self.memories, pieces).map(Some).map_err(Refusal::of_device)
    }
}

/// Returns how many indices or spans the extent lists.
fn check_bounded(extent: &Extent<'_>) -> Result<usize> {
    extent
        .is_bounded()
        .then(|| extent.pattern.pieces())
        .ok_or_else(|| violation("an oversized chunk"))
}
