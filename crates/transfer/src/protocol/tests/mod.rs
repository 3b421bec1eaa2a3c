//! Two sessions joined in memory, on a virtual clock, with their streams cut at any byte.

#![cfg_attr(not(test), allow(dead_code, unused_imports, reason = "the fuzz target uses a part"))]

pub(crate) mod fuzz;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod rules;

use std::collections::VecDeque;
use std::io;
use std::iter::Cycle;
use std::os::fd::BorrowedFd;

use rustix::event::epoll::EventFlags;
use tensorweir_memory::{Lock, Memory};

use super::wire::{MAX_FRAME_BYTES, MAX_LISTED, MAX_REQUESTS, Offer, Place, Refusal};
use super::*;
use crate::access::{Connection, Registry};
use crate::flight::{Note, Recipient, Transport};
use crate::handle::{Layout, Ticket};
use crate::identity::{EngineId, Origin, random};
use crate::inbox::Inbox;
use crate::limits::MAX_NOTIFICATION_BYTES;
use crate::link::carrier::{Traits, Wanted};
use crate::link::{Broken, Carrier, Pipeline};
use crate::plan::{Extent, MAX_CHUNK_BYTES, MAX_CHUNK_SPANS, Pattern, Plan};
use crate::reactor::{Reactor, TICK};
use crate::{Blocks, Op, Path, Region, RegionOptions, Tensor, Tensors};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The token of the first handle that a connection opens.
const FIRST: Token = Token { slot: 0, generation: 1 };

type Stream = Arc<Lock<VecDeque<u8>>>;

/// Moves as many bytes in each call as `cuts` says, and buffers about 4 KiB.
struct Pipe {
    incoming: Stream,
    outgoing: Stream,
    sent: Arc<Lock<Vec<u8>>>,
    cuts: Cycle<std::vec::IntoIter<usize>>,
}

impl Carrier for Pipe {
    fn traits(&self) -> Traits {
        Traits { path: Path::Tcp, cost_bytes: 0, read_ahead_bytes: 512, stage_below_bytes: 64 }
    }

    fn send(&mut self, head: &[u8], payload: &mut SpanList) -> io::Result<usize> {
        if self.outgoing.lock().len() >= 4096 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let most = self.cuts.next().unwrap();
        let mut bytes = head[..most.min(head.len())].to_vec();
        payload.gather(&mut bytes, most.saturating_sub(head.len()));
        self.sent.lock().extend(&bytes);
        io::Write::write(&mut *self.outgoing.lock(), &bytes)
    }

    fn receive(
        &mut self,
        spans: &mut SpanList,
        stores: Stores,
        tail: &mut [u8],
    ) -> io::Result<usize> {
        let mut incoming = self.incoming.lock();
        let len =
            incoming.len().min(self.cuts.next().unwrap()).min(spans.left_bytes() + tail.len());
        let bytes: Vec<_> = incoming.drain(..len).collect();
        let rest = &bytes[spans.scatter(&bytes, stores)..];
        tail[..rest.len()].copy_from_slice(rest);
        if len == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(len) }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        unreachable!("no reactor watches a pipe")
    }

    fn events(&self, _: Wanted) -> EventFlags {
        EventFlags::empty()
    }

    fn shut_down(&mut self) {}
}

/// What a link does for its session, without threads.
struct End {
    session: Lock<Session>,
    pipeline: Lock<Pipeline>,
    incoming: Stream,
    inbox: Arc<Inbox>,
}

impl End {
    /// Receives and sends once. Says whether anything happened.
    fn step(&self) -> Result<bool> {
        let (mut session, mut pipeline) = (self.session.lock(), self.pipeline.lock());
        let came = pipeline.receive(&mut session);
        let moved = came.and_then(|came| Ok(came | pipeline.send(&mut session)?));
        drop(session);
        match moved {
            Ok(moved) => Ok(moved | self.run_events()),
            Err(Broken::Failed(error)) => Err(error),
            Err(_) => unreachable!("a pipe does not break"),
        }
    }

    fn close(&self, error: &Error) {
        self.run_events();
        self.session.lock().close(error, false);
        self.run_events();
    }

    fn run_events(&self) -> bool {
        let events = std::mem::take(&mut self.session.lock().shared.events);
        let any = !events.is_empty();
        for event in events {
            match event {
                Event::Chunk(chunk, result) => chunk.finish(result),
                Event::Notice(notice, result) => notice.hold.finish(result),
                Event::Opened(legs, Ok(opened)) => legs
                    .into_iter()
                    .for_each(|leg| self.session.lock().asker.stream(leg, opened.token)),
                Event::Opened(legs, Err(error)) => legs.iter().for_each(|leg| leg.fail(&error)),
                Event::Introduced { .. } => self.session.lock().server.admit(),
            }
        }
        any
    }

    /// Takes in these bytes as if its peer had sent them, while that peer does nothing.
    fn hear(&self, bytes: &[u8]) -> Result<()> {
        self.incoming.lock().extend(bytes);
        while self.step()? {}
        Ok(())
    }

    fn tick(&self, time: Duration) -> Result<()> {
        (0..time.as_millis() / TICK.as_millis())
            .try_for_each(|_| self.session.lock().handle_tick(TICK))
    }

    fn notifications(&self) -> Vec<Vec<u8>> {
        let taken = self.inbox.wait(Some(Duration::ZERO), |queues| queues.take_notifications(0));
        taken.unwrap().into_iter().map(|note| note.payload).collect()
    }
}

impl Connection for End {
    fn announce(&self, token: Token) {
        self.session.lock().server.announce(token);
    }

    fn revoke(&self, token: Token) {
        self.session.lock().revoke(token);
    }
}

impl Transport for End {
    fn abort(&self, flight: &Flight) {
        self.session.lock().abort(flight);
    }

    fn help(&self) -> bool {
        false
    }
}

impl Recipient for End {
    fn notify(&self, notice: Notice) {
        let Session { asker, shared, .. } = &mut *self.session.lock();
        asker.notify(shared, notice);
    }
}

pub(crate) fn origin() -> Arc<Origin> {
    let engine = EngineId([1; 16]);
    Arc::new(Origin {
        engine,
        pid: 1,
        space: 1,
        host: [1; 8],
        shm: true,
        rdma: false,
        addresses: vec![],
    })
}

pub(crate) fn filled(lens: &[usize], byte: u8) -> Tensors {
    lens.iter().map(|&len| Tensor::from(vec![byte; len])).collect::<Vec<_>>().into()
}

fn bytes(tensors: &Tensors) -> Vec<u8> {
    tensors.memories.iter().flat_map(Memory::to_vec).collect()
}

/// The frames of these messages, with a payload of 9s for each write.
fn frames<'a>(messages: impl IntoIterator<Item = Message<'a>>) -> Vec<u8> {
    let mut encoder = Encoder::default();
    for message in messages {
        encoder.push(&message);
        if let Message::Write { extent, .. } = message {
            encoder.bytes.extend(vec![9; extent.len_bytes.min(4096)]);
        }
    }
    encoder.bytes
}

fn span(tensor: usize, offset: u64, len_bytes: usize) -> Extent<'static> {
    let (offsets, lengths) = (vec![offset].into(), vec![len_bytes as u64].into());
    let pattern = Pattern::Spans { offsets, lengths };
    Extent { tensors: tensor..tensor + 1, pattern, skip_bytes: 0, len_bytes }
}

fn read_and_write(token: Token, extent: Extent<'_>) -> [Message<'_>; 2] {
    [
        Message::Read { token, extent: extent.clone() },
        Message::Write { token, extent, streaming: false },
    ]
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, cause: &str) -> Error {
    let Err(error) = result else { panic!("it succeeded, and should fail with {cause:?}") };
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    error
}

/// A dialler, and an owner with one region whose bytes are all 1. Neither has spoken yet.
struct Pair {
    dialler: Arc<End>,
    owner: Arc<End>,
    tensors: Tensors,
    region: Region,
    registry: Arc<Registry>,
    /// All that either end has sent.
    sent: Arc<Lock<Vec<u8>>>,
}

impl Pair {
    fn new(lens: &[usize], cuts: &[usize]) -> Self {
        Self::over(filled(lens, 1), cuts)
    }

    fn over(tensors: Tensors, cuts: &[usize]) -> Self {
        let registry =
            Arc::new(Registry::new(origin(), Reactor::get().unwrap(), TIMEOUT, Path::ALL.to_vec()));
        let sent = Arc::<Lock<Vec<u8>>>::default();
        let region = Region::new(&registry, tensors.clone(), RegionOptions::writable("r")).unwrap();
        let end = |role, engine, incoming: &Stream, outgoing: &Stream| {
            let (incoming, outgoing) = (incoming.clone(), outgoing.clone());
            let pipe = Pipe {
                incoming: incoming.clone(),
                outgoing,
                sent: sent.clone(),
                cuts: Vec::from(cuts).into_iter().cycle(),
            };
            let (hello, inbox) =
                (Hello { engine, pid: 1, attempt: 0, nonce: random() }, Arc::<Inbox>::default());
            Arc::new_cyclic(|me: &std::sync::Weak<End>| {
                let (registry, connection) = (registry.clone(), me.clone());
                let services = Services { registry, inbox: inbox.clone(), connection, key: 1 };
                let session = Lock::new(Session::new(role, hello, services, TIMEOUT));
                End { session, pipeline: Lock::new(Pipeline::new(Box::new(pipe))), incoming, inbox }
            })
        };
        let (up, down) = (Stream::default(), Stream::default());
        let dialler =
            end(Role::Dialler(Peer::owner_of(region.handle())), EngineId([2; 16]), &down, &up);
        Self {
            dialler,
            owner: end(Role::Owner(None), origin().engine, &up, &down),
            tensors,
            region,
            registry,
            sent,
        }
    }

    /// A pair whose dialler has opened the region's handle as [`FIRST`].
    fn opened(lens: &[usize]) -> Self {
        let pair = Self::new(lens, &[1000]);
        pair.open(pair.region.handle()).unwrap();
        pair
    }

    fn run_until(&self, mut stop: impl FnMut() -> bool) -> Result<()> {
        while !stop() && (self.dialler.step()? | self.owner.step()?) {}
        Ok(())
    }

    fn start(&self, plan: Plan, payload: Option<&[u8]>) -> Arc<Flight> {
        let note = payload.map(|payload| Note { channel: 0, payload: payload.to_vec() });
        let starting = Flight::new(plan, note, &Arc::default()).unwrap();
        let flight = starting.flight.clone();
        flight.enlist(&self.dialler);
        flight.add_recipient(&self.dialler, None);
        for leg in flight.legs() {
            let Session { asker, shared, .. } = &mut *self.dialler.session.lock();
            asker.open(shared, &leg.segment().unwrap().handle, Some(leg));
        }
        starting.finish(Ok(()));
        flight
    }

    fn finish(&self, flight: &Flight) -> Result<()> {
        self.run_until(|| false)?;
        flight.outcome().expect("nothing moves, so the flight must be over")
    }

    fn open(&self, handle: &Handle) -> Result<()> {
        self.finish(&self.start(Plan::probe(handle), None))
    }

    /// Starts `op`, and runs until the first byte of its destination has changed.
    fn interrupt(&self, op: Op, destination: &Tensors) -> Arc<Flight> {
        let before = bytes(destination);
        let flight = self.start(Plan::new([op]).unwrap(), Some(b"over"));
        self.run_until(|| bytes(destination)[0] != before[0]).unwrap();
        assert_eq!(bytes(destination).last(), before.last(), "the payload is under way");
        flight
    }

    /// Asserts that the owner answers this request with this refusal alone, and changes nothing.
    #[track_caller]
    fn assert_refuses(&self, request: Message<'_>, refusal: Refusal) {
        self.owner.hear(&frames([request])).unwrap();
        let answer = std::mem::take(&mut *self.dialler.incoming.lock());
        assert_eq!(answer, frames([Message::Refused(refusal)]));
        assert!(bytes(&self.tensors).iter().all(|&byte| byte == 1));
    }
}
