//! The half of a session that makes requests.
//!
//! Replies come in the order of the requests, so `asked` is a queue and nothing needs an id. Chunks
//! are pulled only while the window has room, from each leg in turn, so neither end holds more than
//! a window of a plan and no transfer waits for the whole of another.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use tensorweir_memory::{Bytes, Count, Error, ErrorKind, Lock, Result, Stores};

use super::wire::{MAX_LISTED, MAX_REQUESTS, Message, Place, Proof, Refusal, Token, violation};
use super::{Event, Shared};
use crate::flight::{Chunk, Flight, Leg, Notice};
use crate::limits::{MAX_OPEN_HANDLES, MAX_QUEUED_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATIONS};
use crate::link::Mapping;
use crate::plan::{Direction, MAX_CHUNK_BYTES, MAX_CHUNK_SPANS, Side};
use crate::{Handle, Peer};

/// The most payload that may be unanswered: enough for 100 Gb/s over 600 us.
const WINDOW_BYTES: usize = 8 << 20;

/// A handle that its owner has accepted on this connection.
pub(crate) struct Opened {
    pub(crate) token: Token,
    /// Present if its tensors are mapped into this process.
    pub(crate) mapping: Option<Mapping>,
}

/// Has a lock of its own, so that mapped transfers never wait for the connection's.
pub(crate) type OpenedHandles = Lock<HashMap<Handle, Arc<Opened>>>;

/// A request that awaits its reply. A `None` was given up, and its reply will be ignored.
enum Asked {
    Open(Handle),
    Chunk { chunk: Option<Chunk>, direction: Direction, len_bytes: usize, listed: usize },
    Notify(Option<Notice>),
}

/// Notices that have not been sent, in order. A flight has at most one, which is found at once.
#[derive(Default)]
struct Notices {
    by_turn: BTreeMap<u64, Notice>,
    turn_of: HashMap<usize, u64>,
    next_turn: u64,
}

impl Notices {
    fn key(flight: &Flight) -> usize {
        std::ptr::from_ref(flight).addr()
    }

    fn push(&mut self, notice: Notice) {
        self.next_turn += 1;
        self.turn_of.insert(Self::key(&notice.hold.flight), self.next_turn);
        self.by_turn.insert(self.next_turn, notice);
    }

    fn remove(&mut self, flight: &Flight) -> Option<Notice> {
        self.by_turn.remove(&self.turn_of.remove(&Self::key(flight))?)
    }

    fn iter(&self) -> impl Iterator<Item = &Notice> {
        self.by_turn.values()
    }
}

#[derive(Default)]
pub(crate) struct Asker {
    pub(crate) opened: Arc<OpenedHandles>,
    handle_of: HashMap<Token, Handle>,
    has_opened: bool,
    /// Handles that are being opened, with the legs that wait for each.
    opening: HashMap<Handle, Vec<Leg>>,
    unsent_opens: VecDeque<Handle>,
    notices: Notices,
    legs: VecDeque<(Leg, Token)>,
    asked: VecDeque<Asked>,
    asked_bytes: usize,
    asked_listed: usize,
}

pub(crate) fn explain(refusal: Refusal, peer: &Peer) -> Error {
    let (kind, cause) = match refusal {
        Refusal::Closed => (ErrorKind::Access, "the handle's region or grant is closed".to_owned()),
        Refusal::WrongKey => (ErrorKind::Access, "the handle's key is wrong".to_owned()),
        Refusal::ReadOnly => (ErrorKind::Access, "the handle is read-only".to_owned()),
        Refusal::OutOfRange => (ErrorKind::Access, "the bytes are outside the region".to_owned()),
        Refusal::TooManyHandles => (
            ErrorKind::Resource,
            format!(
                "this engine has opened the limit of {} of its handles; it must close some grants",
                Count(MAX_OPEN_HANDLES as u64)
            ),
        ),
        Refusal::InboxFull => (
            ErrorKind::Resource,
            format!(
                "its queue of notifications is full (the limit is {}, or {}), so this one was not \
                 delivered; it must call notifications()",
                Count(MAX_QUEUED_NOTIFICATIONS as u64),
                Bytes(MAX_QUEUED_NOTIFICATION_BYTES as u64)
            ),
        ),
    };
    Error::new(kind, format_args!("{peer} refused: {cause}"))
}

impl Asker {
    pub(crate) fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !(self.asked.is_empty() && self.opening.is_empty() && self.notices.by_turn.is_empty())
    }

    /// Opens a handle unless it is open. [`Event::Opened`] follows for `leg`.
    pub(crate) fn open(&mut self, shared: &mut Shared, handle: &Handle, leg: Option<Leg>) {
        if let Some(opened) = self.opened.lock().get(handle) {
            shared.events.extend(leg.map(|leg| Event::Opened(vec![leg], Ok(opened.clone()))));
            return;
        }
        let waiting = self.opening.entry(handle.clone()).or_insert_with(|| {
            self.unsent_opens.push_back(handle.clone());
            Vec::new()
        });
        waiting.extend(leg);
    }

    /// Has the handles that are being opened asked for again. Nothing else can have been sent.
    pub(super) fn restart(&mut self) {
        self.asked.clear();
        self.unsent_opens = self.opening.keys().cloned().collect();
    }

    pub(crate) fn stream(&mut self, leg: Leg, token: Token) {
        self.legs.push_back((leg, token));
    }

    /// Notices are sent in the order given.
    pub(crate) fn notify(&mut self, shared: &mut Shared, notice: Notice) {
        if let Some(reason) = notice.hold.flight.stopped().cloned() {
            return shared.events.push(Event::Notice(notice, Err(reason)));
        }
        if let Some(handle) = &notice.via {
            self.open(shared, handle, None);
        }
        self.notices.push(notice);
    }

    pub(super) fn poll_output(&mut self, shared: &mut Shared) -> bool {
        if self.asked.len() == MAX_REQUESTS {
            return false;
        }
        let asked = self.next_open(shared).or_else(|| self.next_notice(shared));
        let Some(asked) = asked.or_else(|| self.next_chunk(shared)) else { return false };
        self.asked.push_back(asked);
        true
    }

    fn next_open(&mut self, shared: &mut Shared) -> Option<Asked> {
        let handle = self.unsent_opens.pop_front()?;
        let (ticket, proof) = (handle.ticket(), shared.proof(&handle, false).into());
        shared.output.push(&Message::Open { grant: ticket.grant, part: ticket.part, proof });
        Some(Asked::Open(handle))
    }

    fn next_notice(&mut self, shared: &mut Shared) -> Option<Asked> {
        let first = self.notices.iter().next()?;
        if first.via.as_ref().is_some_and(|via| self.opening.contains_key(via)) {
            return None;
        }
        let notice = self.notices.remove(&first.hold.flight.clone())?;
        let (channel, payload) = (notice.note.channel, notice.note.payload[..].into());
        shared.output.push(&Message::Notify { channel, payload });
        Some(Asked::Notify(Some(notice)))
    }

    fn next_chunk(&mut self, shared: &mut Shared) -> Option<Asked> {
        if self.asked_bytes >= WINDOW_BYTES || self.asked_listed + MAX_CHUNK_SPANS > MAX_LISTED {
            return None;
        }
        let (chunk, token) = loop {
            let (leg, token) = self.legs.pop_front()?;
            if let Some(chunk) = leg.pull(MAX_CHUNK_BYTES) {
                self.legs.extend((!chunk.is_last).then_some((leg, token)));
                break (chunk, token);
            }
        };
        let (direction, extent) = (chunk.segment.direction, chunk.extent(Side::Remote));
        let (len_bytes, listed) = (extent.len_bytes, extent.pattern.pieces());
        if direction == Direction::Read {
            shared.output.push(&Message::Read { token, extent });
        } else {
            let streaming = chunk.stores() == Stores::Streaming;
            shared.output.push(&Message::Write { token, extent, streaming });
            chunk.expand_local(&mut shared.outbound);
        }
        self.asked_bytes += len_bytes;
        self.asked_listed += listed;
        Some(Asked::Chunk { chunk: Some(chunk), direction, len_bytes, listed })
    }

    /// Ends the oldest request.
    fn settle(&mut self, shared: &mut Shared, result: Result<()>) {
        match self.asked.pop_front() {
            Some(Asked::Chunk { chunk, len_bytes, listed, .. }) => {
                self.asked_bytes -= len_bytes;
                self.asked_listed -= listed;
                shared.events.extend(chunk.map(|chunk| Event::Chunk(chunk, result)));
            }
            Some(Asked::Notify(notice)) => {
                shared.events.extend(notice.map(|notice| Event::Notice(notice, result)));
            }
            Some(Asked::Open(handle)) => {
                let legs = self.opening.remove(&handle).unwrap_or_default();
                if let Err(error) = &result {
                    self.fail_notices(shared, error, |notice| notice.via.as_ref() == Some(&handle));
                }
                let opened = result.map(|()| self.opened.lock()[&handle].clone());
                shared.events.push(Event::Opened(legs, opened));
            }
            None => {}
        }
    }

    fn fail_notices(
        &mut self,
        shared: &mut Shared,
        error: &Error,
        chosen: impl Fn(&Notice) -> bool,
    ) {
        let flights: Vec<_> = self
            .notices
            .iter()
            .filter(|notice| chosen(notice))
            .map(|notice| notice.hold.flight.clone())
            .collect();
        let removed = flights.iter().filter_map(|flight| self.notices.remove(flight));
        shared.events.extend(removed.map(|notice| Event::Notice(notice, Err(error.clone()))));
    }

    /// The request that the next reply answers. One whose payload has not all gone has none yet.
    fn answered(&self, shared: &Shared) -> Result<&Asked> {
        let is_write =
            |asked: &Asked| matches!(asked, Asked::Chunk { direction: Direction::Write, .. });
        let unsent =
            |asked| self.asked.len() == 1 && is_write(asked) && !shared.outbound.is_empty();
        self.asked.front().filter(|asked| !unsent(asked)).ok_or_else(|| violation("an early reply"))
    }

    pub(super) fn handle_opened(
        &mut self,
        shared: &mut Shared,
        token: Token,
        proof: &Proof,
        places: Option<Vec<Place>>,
    ) -> Result<()> {
        let Asked::Open(handle) = self.answered(shared)? else {
            return Err(violation("a wrong reply"));
        };
        if !shared.verify(handle, true, proof) {
            return Err(violation("it does not know the handle's key"));
        }
        let offer = shared.bridge.as_ref().zip(places);
        let mapping =
            offer.and_then(|(bridge, places)| bridge.map(token, &places, &handle.layout().lens));
        self.opened.lock().insert(handle.clone(), Arc::new(Opened { token, mapping }));
        self.handle_of.insert(token, handle.clone());
        self.has_opened = true;
        self.settle(shared, Ok(()));
        Ok(())
    }

    pub(super) fn handle_data(&mut self, shared: &mut Shared) -> Result<()> {
        match self.answered(shared)? {
            Asked::Chunk { chunk: Some(chunk), direction: Direction::Read, .. } => {
                shared.inbound.stores = chunk.stores();
                chunk.expand_local(&mut shared.inbound.spans);
            }
            Asked::Chunk { len_bytes, direction: Direction::Read, .. } => {
                shared.inbound.discard_bytes = *len_bytes;
            }
            _ => return Err(violation("a wrong reply")),
        }
        Ok(())
    }

    pub(super) fn handle_payload_end(&mut self, shared: &mut Shared) {
        self.settle(shared, Ok(()));
    }

    pub(super) fn handle_done(&mut self, shared: &mut Shared) -> Result<()> {
        match self.answered(shared)? {
            Asked::Chunk { direction: Direction::Write, .. } | Asked::Notify(_) => {
                self.settle(shared, Ok(()));
                Ok(())
            }
            _ => Err(violation("a wrong reply")),
        }
    }

    pub(super) fn handle_refusal(&mut self, shared: &mut Shared, refusal: Refusal) -> Result<()> {
        self.answered(shared)?;
        let error = explain(refusal, shared.peer.as_ref().expect("the peer has said hello"));
        self.settle(shared, Err(error));
        Ok(())
    }

    pub(super) fn handle_recall(&mut self, token: Token) {
        if let Some(handle) = self.handle_of.remove(&token) {
            self.opened.lock().remove(&handle);
        }
    }

    /// Ends the flight's reads and unsent notices now. A write or notice that was sent lets go of
    /// local memory, and ends when the peer answers: only the target can fence a write.
    pub(super) fn abort(&mut self, shared: &mut Shared, flight: &Flight, receiving: bool) {
        let Some(reason) = flight.stopped() else { return };
        let is_its = |other: &Arc<Flight>| std::ptr::eq(&**other, flight);
        shared.events.extend(
            self.notices.remove(flight).map(|notice| Event::Notice(notice, Err(reason.clone()))),
        );
        let count = self.asked.len();
        for (position, asked) in self.asked.iter_mut().enumerate() {
            let Asked::Chunk { chunk, direction, .. } = asked else { continue };
            if !chunk.as_ref().is_some_and(|chunk| is_its(&chunk.hold.flight)) {
                continue;
            }
            if *direction == Direction::Read {
                if position == 0 && receiving {
                    shared.inbound.discard_rest();
                }
                shared
                    .events
                    .extend(chunk.take().map(|chunk| Event::Chunk(chunk, Err(reason.clone()))));
            } else if position + 1 == count {
                shared.detach_outbound();
            }
        }
    }

    /// Stops waiting for a silent peer to answer what stopped flights have sent.
    pub(super) fn give_up_on_stopped(&mut self, shared: &mut Shared) {
        let count = self.asked.len();
        for (position, asked) in self.asked.iter_mut().enumerate() {
            match asked {
                Asked::Chunk { chunk, direction: Direction::Write, .. } => {
                    let stopped =
                        chunk.as_ref().and_then(|chunk| chunk.hold.flight.stopped().cloned());
                    let Some(reason) = stopped else { continue };
                    if position + 1 == count {
                        shared.detach_outbound();
                    }
                    shared.events.extend(
                        chunk.take().map(|chunk| Event::Chunk(chunk, Err(reason.unconfirmed()))),
                    );
                }
                Asked::Notify(notice) => {
                    let stopped =
                        notice.as_ref().and_then(|notice| notice.hold.flight.stopped().cloned());
                    let Some(reason) = stopped else { continue };
                    shared
                        .events
                        .extend(notice.take().map(|notice| Event::Notice(notice, Err(reason))));
                }
                _ => {}
            }
        }
    }

    pub(super) fn close(&mut self, shared: &mut Shared, error: &Error, peer_ended: bool) {
        self.opened.lock().clear();
        while let Some(asked) = self.asked.front() {
            let unconfirmed =
                !peer_ended && matches!(asked, Asked::Chunk { direction: Direction::Write, .. });
            self.settle(
                shared,
                Err(if unconfirmed { error.clone().unconfirmed() } else { error.clone() }),
            );
        }
        self.fail_notices(shared, error, |_| true);
        let unopened = self.opening.drain().flat_map(|(_, legs)| legs);
        let legs = unopened.chain(self.legs.drain(..).map(|(leg, _)| leg)).collect();
        shared.events.push(Event::Opened(legs, Err(error.clone())));
    }
}
