//! The half of a session that makes requests.
//!
//! Replies come in the order of the requests, so `asked` is a queue and nothing needs an id. Chunks
//! are pulled only while the window has room, from each leg in turn, so neither end holds more than
//! a window of a plan and no transfer waits for the whole of another.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tensorweir_memory::{Error, ErrorKind, Result, Stores};

use super::notices::Notices;
use super::wire::{
    MAX_LISTED, MAX_REQUESTS, Message, Offer, Proof, Refusal, Token, WINDOW_BYTES, violation,
};
use super::{Event, Opened, OpenedHandles, Shared};
use crate::flight::{Chunk, Flight, Leg, Notice, Turns};
use crate::plan::{Direction, MAX_CHUNK_BYTES, MAX_CHUNK_SPANS, Side};
use crate::rdma::wire::Spot;
use crate::staging::Stage;
use crate::{Handle, Peer};

/// How many chunks of writes are gathered from a device while another is sent.
const GATHERED_AHEAD: usize = 4;

/// A request that awaits its reply. A `None` was given up, and its reply will be ignored.
enum Asked {
    Open(Handle),
    Chunk { chunk: Option<Chunk>, direction: Direction, share: Share },
    Notify(Option<Notice>),
}

/// What a chunk takes of the window, from when it is pulled until its last copy has ended.
#[derive(Clone, Copy, Default)]
struct Share {
    len_bytes: usize,
    listed: usize,
}

impl Share {
    fn give_back(&mut self, part: Self) {
        self.len_bytes -= part.len_bytes;
        self.listed -= part.listed;
    }
}

/// A chunk that a device is gathering or scattering.
struct Staged {
    chunk: Chunk,
    stage: Stage,
    share: Share,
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
    /// Those of them that wait only for their owner's device, and for how long their legs have.
    unready: HashMap<Handle, (Arc<Opened>, Duration)>,
    /// Each with whether it is a write from a device.
    legs: Turns<(Token, bool)>,
    gathering: VecDeque<(Staged, Token)>,
    asked: VecDeque<Asked>,
    /// Where the payload that is arriving goes first, if it is for a device.
    arriving: Option<Stage>,
    scattering: VecDeque<Staged>,
    window: Share,
}

impl Asker {
    pub(crate) fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !(self.asked.is_empty() && self.notices.is_empty())
            || self.opening.len() > self.unready.len()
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
        let gathers = leg.segment().is_some_and(|it| it.is_write() && it.device.is_some());
        self.legs.join(leg, (token, gathers));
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
        let is_unanswered = |via| self.opening.contains_key(via) && !self.unready.contains_key(via);
        if first.via.as_ref().is_some_and(is_unanswered) {
            return None;
        }
        let notice = self.notices.remove(&first.hold.flight.clone())?;
        let (channel, payload) = (notice.note.channel, notice.note.payload[..].into());
        shared.output.push(&Message::Notify { channel, payload });
        Some(Asked::Notify(Some(notice)))
    }

    /// A chunk of the next leg, if the window has room and the leg is of this kind.
    fn pull(&mut self, gathers: bool) -> Option<(Chunk, Token, Share)> {
        let Share { len_bytes, listed } = self.window;
        if len_bytes >= WINDOW_BYTES || listed + MAX_CHUNK_SPANS > MAX_LISTED {
            return None;
        }
        let (chunk, (token, _)) = self.legs.pull(MAX_CHUNK_BYTES, |&(_, kind)| kind == gathers)?;
        let listed = chunk.extent(Side::Remote).pattern.pieces();
        let share = Share { len_bytes: chunk.window.len_bytes, listed };
        self.window.len_bytes += share.len_bytes;
        self.window.listed += share.listed;
        Some((chunk, token, share))
    }

    fn next_chunk(&mut self, shared: &mut Shared) -> Option<Asked> {
        loop {
            let legs = self.legs.len();
            while self.gathering.len() < GATHERED_AHEAD
                && let Some((chunk, token, share)) = self.pull(true)
            {
                match chunk.stage().expect("its leg has a device") {
                    Ok(stage) => {
                        let staged = Staged { chunk, stage: stage.gather(), share };
                        self.gathering.push_back((staged, token));
                    }
                    Err(error) => {
                        // Its flight is stopped only after the lock is released.
                        self.legs.remove(&chunk.hold.flight);
                        self.end(shared, Some(chunk), share, Err(error));
                    }
                }
            }
            if let Some(Ok(())) = self.gathering.front().and_then(|(it, _)| it.stage.outcome()) {
                let (Staged { chunk, stage, share }, token) = self.gathering.pop_front()?;
                return Some(Self::ask(shared, chunk, token, share, Some(&stage)));
            }
            if let Some((chunk, token, share)) = self.pull(false) {
                return Some(Self::ask(shared, chunk, token, share, None));
            }
            // Unless legs that had ended stood before one of the other kind.
            if self.legs.len() == legs {
                return None;
            }
        }
    }

    fn ask(
        shared: &mut Shared,
        chunk: Chunk,
        token: Token,
        share: Share,
        gathered: Option<&Stage>,
    ) -> Asked {
        let (direction, extent) = (chunk.segment.direction, chunk.extent(Side::Remote));
        if direction == Direction::Read {
            shared.output.push(&Message::Read { token, extent });
        } else {
            let streaming = chunk.stores() == Stores::Streaming;
            shared.output.push(&Message::Write { token, extent, streaming });
            match gathered {
                Some(stage) => stage.expand(false, &mut shared.outbound),
                None => chunk.expand_local(&mut shared.outbound),
            }
        }
        Asked::Chunk { chunk: Some(chunk), direction, share }
    }

    fn end(&mut self, shared: &mut Shared, chunk: Option<Chunk>, share: Share, result: Result<()>) {
        self.window.give_back(share);
        let chunk = chunk.inspect(|chunk| chunk.count(shared.path(), &result));
        shared.events.extend(chunk.map(|chunk| Event::Chunk(chunk, result)));
    }

    /// Ends the reads that have landed, and the gathered writes that will not be sent.
    pub(super) fn poll_stages(&mut self, shared: &mut Shared) -> bool {
        let mut moved = false;
        while self.scattering.front_mut().is_some_and(|staged| staged.stage.poll()) {
            let Staged { chunk, stage, share } = self.scattering.pop_front().expect("it is there");
            self.end(shared, Some(chunk), share, stage.outcome().expect("it is over"));
            moved = true;
        }
        let mut position = 0;
        while let Some((Staged { chunk, stage, .. }, _)) = self.gathering.get_mut(position) {
            moved |= stage.outcome().is_none() && stage.poll();
            let stopped = || chunk.hold.flight.stopped().cloned();
            match stage.outcome().and_then(|outcome| outcome.err().or_else(stopped)) {
                Some(error) => {
                    let (staged, _) = self.gathering.remove(position).expect("it is there");
                    self.end(shared, Some(staged.chunk), staged.share, Err(error));
                }
                None => position += 1,
            }
        }
        moved
    }

    pub(super) fn awaited(&self) -> Option<Vec<tensorweir_memory::Event>> {
        let gathering = self.gathering.iter().map(|(staged, _)| staged);
        self.scattering.iter().chain(gathering).find_map(|staged| staged.stage.awaited())
    }

    /// Ends the oldest request.
    fn settle(&mut self, shared: &mut Shared, result: Result<()>) {
        match self.asked.pop_front() {
            Some(Asked::Chunk { chunk, share, .. }) => match (chunk, self.arriving.take()) {
                (Some(chunk), Some(stage)) if result.is_ok() => {
                    self.scattering.push_back(Staged { chunk, stage: stage.scatter(), share });
                }
                (chunk, _) => self.end(shared, chunk, share, result),
            },
            Some(Asked::Notify(notice)) => {
                shared.events.extend(notice.map(|notice| Event::Notice(notice, result)));
            }
            Some(Asked::Open(handle)) => {
                result.unwrap_or_else(|error| self.end_opening(shared, &handle, Err(error)));
            }
            None => {}
        }
    }

    fn end_opening(&mut self, shared: &mut Shared, handle: &Handle, result: Result<Arc<Opened>>) {
        match &result {
            Ok(opened) => drop(self.opened.lock().insert(handle.clone(), opened.clone())),
            Err(error) => self.fail_notices(shared, error, |it| it.via.as_ref() == Some(handle)),
        }
        shared.events.push(Event::Opened(self.opening.remove(handle).unwrap_or_default(), result));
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
        offer: Offer,
        is_ready: bool,
    ) -> Result<()> {
        let Asked::Open(handle) = self.answered(shared)? else {
            return Err(violation("a wrong reply"));
        };
        if !shared.verify(handle, true, proof) {
            return Err(violation("it does not know the handle's key"));
        }
        let (handle, is_unshareable) = (handle.clone(), offer == Offer::Unshareable);
        let place = if let Offer::Near(place) = &offer { place.clone() } else { Spot::default() };
        let mapping = match (&shared.bridge, offer) {
            (Some(bridge), Offer::Places { places, exports }) => {
                bridge.map(token, &places, exports, &handle.layout().lens)
            }
            _ => None,
        };
        let opened = Arc::new(Opened { mapping, is_unshareable, place, ..Opened::new(token) });
        self.unready.insert(handle.clone(), (opened, Duration::ZERO));
        self.handle_of.insert(token, handle);
        self.has_opened = true;
        self.settle(shared, Ok(()));
        if is_ready {
            self.handle_ready(shared, token);
        }
        Ok(())
    }

    pub(super) fn handle_ready(&mut self, shared: &mut Shared, token: Token) {
        if let Some(handle) = self.handle_of.get(&token).cloned()
            && let Some((opened, _)) = self.unready.remove(&handle)
        {
            self.end_opening(shared, &handle, Ok(opened));
        }
    }

    /// Whether legs wait for their owner's device.
    pub(super) fn awaits_readiness(&self) -> bool {
        self.unready.keys().any(|handle| self.opening.get(handle).is_some_and(|it| !it.is_empty()))
    }

    /// Fails the legs that have waited for it too long. The peer is not at fault, so the rest go on.
    pub(super) fn tick_unready(
        &mut self,
        shared: &mut Shared,
        elapsed: Duration,
        timeout: Duration,
    ) {
        for (handle, (_, waited)) in &mut self.unready {
            let Some(legs) = self.opening.get_mut(handle) else { continue };
            legs.retain(|leg| leg.segment().is_some());
            *waited = if legs.is_empty() { Duration::ZERO } else { *waited + elapsed };
            if *waited >= timeout {
                let message = format_args!(
                    "the GPU work that {} queued before it shared the handle has not run in {timeout:?}",
                    Peer::owner_of(handle)
                );
                let error = Error::new(ErrorKind::TimedOut, message);
                shared.events.push(Event::Opened(std::mem::take(legs), Err(error)));
            }
        }
    }

    pub(super) fn handle_data(&mut self, shared: &mut Shared) -> Result<()> {
        self.answered(shared)?;
        let Some(Asked::Chunk { chunk: slot, direction: Direction::Read, share }) =
            self.asked.front_mut()
        else {
            return Err(violation("a wrong reply"));
        };
        let inbound = &mut shared.inbound;
        match slot.as_ref().map(|chunk| (chunk, chunk.stage())) {
            Some((chunk, None)) => {
                inbound.stores = chunk.stores();
                chunk.expand_local(&mut inbound.spans);
            }
            Some((_, Some(Ok(stage)))) => {
                inbound.stores = Stores::Streaming;
                self.arriving.insert(stage).expand(true, &mut inbound.spans);
            }
            Some((_, Some(Err(error)))) => {
                inbound.discard_bytes = share.len_bytes;
                shared.events.extend(slot.take().map(|chunk| Event::Chunk(chunk, Err(error))));
            }
            None => inbound.discard_bytes = share.len_bytes,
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
        let error = refusal.by(shared.peer.as_ref().expect("the peer has said hello"));
        self.settle(shared, Err(error));
        Ok(())
    }

    pub(super) fn handle_recall(&mut self, shared: &mut Shared, token: Token) {
        let Some(handle) = self.handle_of.remove(&token) else { return };
        if let Some(opened) = self.opened.lock().remove(&handle) {
            opened.is_recalled.store(true, Relaxed);
        }
        if self.unready.remove(&handle).is_some() {
            let closed = Refusal::Closed.by_owner(&handle);
            self.end_opening(shared, &handle, Err(closed));
        }
    }

    /// Ends the flight's reads and unsent notices now. A write or notice that was sent lets go of
    /// local memory, and ends when the peer answers: only the target can fence a write.
    pub(super) fn abort(&mut self, shared: &mut Shared, flight: &Flight, receiving: bool) {
        let Some(reason) = flight.stopped() else { return };
        self.poll_stages(shared);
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
                    self.arriving = None;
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
        self.unready.clear();
        for Staged { chunk, stage, .. } in self.gathering.drain(..).map(|(staged, _)| staged) {
            let error = error.clone();
            stage.abandon(|_| chunk.finish(Err(error)));
        }
        // These have all their bytes, whatever has become of the peer.
        for Staged { chunk, stage, .. } in self.scattering.drain(..) {
            let path = shared.path();
            stage.abandon(move |outcome| chunk.finish_by(path, outcome));
        }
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
        let legs = unopened.chain(self.legs.take_all()).collect();
        shared.events.push(Event::Opened(legs, Err(error.clone())));
    }
}
