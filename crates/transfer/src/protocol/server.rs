//! The half of a session that answers requests.
//!
//! Nothing that the peer says is trusted: a token is looked up, and an extent checked against that
//! token's own tensors, before any byte moves. The peer's window bounds `owed`.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use tensorweir_memory::{Memory, Result};

use super::wire::{MAX_LISTED, MAX_REQUESTS, Message, Proof, Refusal, Token, violation};
use super::{Event, Shared};
use crate::access::{Access, Opener, Registry, Revoke};
use crate::inbox::{Inbox, Notification};
use crate::limits::{MAX_NOTIFICATION_BYTES, MAX_OPEN_HANDLES};
use crate::link::Gate;
use crate::plan::Extent;

/// What a session serves from, and how grants reach back to it.
pub(crate) struct Services {
    pub(crate) registry: Arc<Registry>,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) connection: Weak<dyn Revoke>,
    pub(crate) key: u64,
}

struct Held {
    access: Arc<Access>,
    memories: Arc<[Memory]>,
    gate: Option<Gate>,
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
    Outcome(Result<(), Refusal>),
    Recall(Token),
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
    /// The write whose payload is arriving.
    receiving: Option<Result<Token, Refusal>>,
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
            receiving: None,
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
        let held = Some(Held { access, memories, gate });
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

    pub(super) fn handle_read(&mut self, token: Token, extent: Extent<'static>) -> Result<()> {
        self.count_request(check_bounded(&extent)?)?;
        self.owed.push_back(Owed::Read(token, extent));
        Ok(())
    }

    pub(super) fn handle_write(
        &mut self,
        shared: &mut Shared,
        token: Token,
        extent: &Extent<'_>,
    ) -> Result<()> {
        check_bounded(extent)?;
        self.count_request(0)?;
        let accepted = self.held(token).and_then(|held| {
            if !held.access.handle().is_writable() {
                return Err(Refusal::ReadOnly);
            }
            extent
                .expand(&held.memories, true, &mut shared.inbound.spans)
                .ok_or(Refusal::OutOfRange)
        });
        if accepted.is_err() {
            shared.inbound.discard_bytes = extent.len_bytes;
        }
        self.receiving = Some(accepted.map(|()| token));
        Ok(())
    }

    pub(super) fn handle_payload_end(&mut self) {
        self.owed.extend(self.receiving.take().map(|write| Owed::Outcome(write.map(drop))));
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
        let Some(owed) = self.owed.pop_front() else { return false };
        self.owed_replies -= usize::from(!matches!(owed, Owed::Recall(_)));
        let message = match owed {
            Owed::Outcome(outcome) => outcome.map(|()| Message::Done),
            Owed::Recall(token) => {
                self.free_slots.push_back(token.slot);
                Ok(Message::Recall(token))
            }
            Owed::Opened(token, proof) => self.held(token).map(|held| {
                let places = shared.bridge.as_ref().and_then(|bridge| bridge.offer(&held.memories));
                Message::Opened { token, proof, places }
            }),
            Owed::Read(token, extent) => {
                self.owed_listed -= extent.pattern.pieces();
                self.sending = Some(token);
                self.held(token).and_then(|held| {
                    let expanded = extent.expand(&held.memories, false, &mut shared.outbound);
                    expanded.map(|()| Message::Data).ok_or(Refusal::OutOfRange)
                })
            }
        };
        self.has_answered |= matches!(message, Ok(Message::Opened { .. }));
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
        if self.receiving == Some(Ok(token)) {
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

/// Returns how many indices or spans the extent lists.
fn check_bounded(extent: &Extent<'_>) -> Result<usize> {
    extent
        .is_bounded()
        .then(|| extent.pattern.pieces())
        .ok_or_else(|| violation("an oversized chunk"))
}
