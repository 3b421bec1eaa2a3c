//! Two sessions joined in memory, on a virtual clock, with their streams cut at any byte.

use std::collections::VecDeque;
use std::io;
use std::iter::Cycle;
use std::os::fd::BorrowedFd;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rustix::event::epoll::EventFlags;
use tensorweir_memory::{Lock, Memory};

use super::wire::{MAX_FRAME_BYTES, MAX_LISTED, MAX_REQUESTS, Place, Refusal};
use super::*;
use crate::access::{Registry, Revoke};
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
        session.server.deliver();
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

impl Revoke for End {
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

fn origin() -> Arc<Origin> {
    let engine = EngineId([1; 16]);
    Arc::new(Origin { engine, pid: 1, space: 1, host: [1; 8], shm: true, addresses: vec![] })
}

fn filled(lens: &[usize], byte: u8) -> Tensors {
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
}

impl Pair {
    fn new(lens: &[usize], cuts: &[usize]) -> Self {
        let registry = Arc::new(Registry::new(origin(), Reactor::get().unwrap(), TIMEOUT));
        let tensors = filled(lens, 1);
        let region = Region::new(&registry, tensors.clone(), RegionOptions::writable("r")).unwrap();
        let end = |role, engine, incoming: &Stream, outgoing: &Stream| {
            let (incoming, outgoing) = (incoming.clone(), outgoing.clone());
            let pipe = Pipe {
                incoming: incoming.clone(),
                outgoing,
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

#[test]
fn a_handle_with_another_key_or_other_rights_is_a_wrong_key() {
    let pair = Pair::new(&[8, 8], &[1000]);
    let grant = pair.region.grant(false).unwrap();
    let (list, part) = (*grant.handle().ticket(), *grant.handle().get(0).unwrap().ticket());
    let forge =
        |ticket| Handle::new(origin(), ticket, Arc::new(Layout::of(&pair.tensors).unwrap()));
    for ticket in [
        Ticket { key: [0; 32], ..list },
        Ticket { writable: true, ..list },
        Ticket { grant: pair.region.handle().ticket().grant, writable: true, ..list },
        Ticket { part: None, ..part },
        Ticket { part: Some(1), ..part },
        Ticket { part: Some(2), ..list },
    ] {
        assert_fails(pair.open(&forge(ticket)), ErrorKind::Access, "key is wrong");
        assert!(!pair.owner.session.lock().is_trusted());
    }
    pair.open(&forge(list)).unwrap();
    assert!(pair.owner.session.lock().is_trusted() && pair.dialler.session.lock().is_trusted());
}

#[test]
fn a_proof_holds_only_on_its_own_connection_and_in_its_own_direction() {
    let [pair, earlier] = [(); 2].map(|()| Pair::new(&[8], &[1000]));
    earlier.dialler.session.lock().shared.nonces[0] = pair.dialler.session.lock().hello.nonce;
    [&pair, &earlier].iter().for_each(|pair| pair.run_until(|| false).unwrap());
    let handle = pair.region.handle();
    let proof =
        |of: &Pair, by_owner| of.dialler.session.lock().shared.proof(handle, by_owner).into();
    for proof in [proof(&earlier, false), proof(&pair, true)] {
        let open = Message::Open { grant: handle.ticket().grant, part: None, proof };
        pair.assert_refuses(open, Refusal::WrongKey);
    }

    // An owner without the key can only send the dialler's proof back.
    pair.start(Plan::probe(handle), None);
    pair.dialler.step().unwrap();
    let echo = Message::Opened { token: FIRST, proof: proof(&pair, false), places: None };
    assert_fails(pair.dialler.hear(&frames([echo])), ErrorKind::PeerLost, "does not know");
}

#[test]
fn a_stranger_is_served_nothing_and_not_for_long() {
    let [read, write] = read_and_write(FIRST, span(0, 0, 8));
    let notify = |len| Message::Notify { channel: 0, payload: vec![0; len].into() };
    for (message, cause) in
        [(read, "turn"), (write, "turn"), (notify(1), "turn"), (notify(200), "frame")]
    {
        let pair = Pair::new(&[8], &[1000]);
        pair.run_until(|| false).unwrap();
        pair.owner.tick(STRANGER_PATIENCE - TICK).unwrap();
        assert_fails(pair.owner.hear(&frames([message])), ErrorKind::PeerLost, cause);
        assert!(pair.dialler.incoming.lock().is_empty() && pair.owner.notifications().is_empty());
        assert_eq!(bytes(&pair.tensors), [1; 8]);
        assert_fails(pair.owner.tick(TICK), ErrorKind::PeerLost, "no proof");
    }
}

#[test]
fn a_token_reaches_only_its_own_bytes_with_its_own_rights() {
    let pair = Pair::new(&[8, 8], &[1000]);
    let read_only = pair.region.grant(false).unwrap();
    pair.open(&pair.region.handle().get(0).unwrap()).unwrap();
    pair.open(read_only.handle()).unwrap();
    let second = Token { slot: 1, ..FIRST };
    for (token, extent, refusal) in [
        (FIRST, span(1, 0, 8), Refusal::OutOfRange),
        (FIRST, span(0, 1, 8), Refusal::OutOfRange),
        (FIRST, span(0, u64::MAX, 2), Refusal::OutOfRange),
        (FIRST, Extent { tensors: 0..2, len_bytes: 16, ..span(0, 0, 8) }, Refusal::OutOfRange),
        (Token { generation: 3, ..FIRST }, span(0, 0, 8), Refusal::Closed),
        (Token { slot: 2, ..FIRST }, span(0, 0, 8), Refusal::Closed),
    ] {
        read_and_write(token, extent).into_iter().for_each(|ask| pair.assert_refuses(ask, refusal));
    }
    let [read, write] = read_and_write(second, span(1, 0, 8));
    pair.assert_refuses(write, Refusal::ReadOnly);

    // A closed token stays closed when its slot is used again.
    read_only.close().unwrap();
    pair.run_until(|| false).unwrap();
    assert_fails(pair.open(read_only.handle()), ErrorKind::Access, "closed");
    pair.open(pair.region.handle()).unwrap();
    assert_eq!(pair.dialler.session.lock().asker.opened.lock()[pair.region.handle()].token.slot, 1);
    pair.assert_refuses(read, Refusal::Closed);
}

#[test]
fn another_version_program_or_engine_is_named_as_such() {
    let hello = Hello { engine: EngineId([3; 16]), pid: 1, attempt: 0, nonce: [0; 16] };
    for (greeting, kind, cause) in [
        ([&PREAMBLE[..6], &[99, 0]].concat(), ErrorKind::Mismatch, "version 99"),
        (b"HTTP/1.1 400".to_vec(), ErrorKind::PeerLost, "not a Tensorweir engine"),
        ([&PREAMBLE[..], &frames([Message::Done])].concat(), ErrorKind::PeerLost, "no greeting"),
        (
            [&PREAMBLE[..], &frames([Message::Hello(hello)])].concat(),
            ErrorKind::Access,
            "restarted",
        ),
    ] {
        assert_fails(Pair::new(&[], &[3]).dialler.hear(&greeting), kind, cause);
    }
}

#[test]
fn a_close_in_the_middle_of_a_payload_lets_no_later_byte_in_or_out() {
    for is_write in [false, true] {
        let (pair, local) = (Pair::opened(&[50_000]), filled(&[50_000], 2));
        let grant = pair.region.grant(true).unwrap();
        let flight = match is_write {
            true => pair.interrupt(Op::write(grant.handle(), local.clone()), &pair.tensors),
            false => pair.interrupt(Op::read(grant.handle(), local.clone()), &local),
        };
        grant.close().unwrap();
        pair.tensors.memories[0].fill(3);
        if is_write {
            assert_fails(pair.finish(&flight), ErrorKind::Access, "closed");
            assert!(pair.owner.notifications().is_empty());
        } else {
            pair.finish(&flight).unwrap();
            assert!(bytes(&local) == [1; 50_000]);
        }
        let read = Plan::new([Op::read(pair.region.handle(), local.clone())]).unwrap();
        pair.finish(&pair.start(read, None)).unwrap();
        assert!(bytes(&local) == [3; 50_000]);
    }
}

#[test]
fn an_aborted_read_ends_without_the_peer_and_the_stream_stays_in_step() {
    let (pair, local) = (Pair::opened(&[3 << 19]), filled(&[3 << 19], 2));
    let flight = pair.interrupt(Op::read(pair.region.handle(), local.clone()), &local);
    flight.stop(&Error::new(ErrorKind::Cancelled, "stop"));
    local.memories[0].fill(3);
    pair.dialler.step().unwrap();
    assert_fails(flight.outcome().unwrap(), ErrorKind::Cancelled, "stop");
    let write = Plan::new([Op::write(pair.region.handle(), local)]).unwrap();
    pair.finish(&pair.start(write, None)).unwrap();
    assert!(
        bytes(&pair.tensors).iter().all(|&byte| byte == 3) && pair.owner.notifications().is_empty()
    );
}

#[test]
fn an_aborted_write_is_unconfirmed_only_if_its_target_stays_silent() {
    for is_silent in [false, true] {
        let (pair, local) = (Pair::opened(&[3 << 19]), filled(&[3 << 19], 2));
        let flight = pair.interrupt(Op::write(pair.region.handle(), local.clone()), &pair.tensors);
        flight.stop(&Error::new(ErrorKind::Cancelled, "stop"));
        local.memories[0].fill(3);
        pair.dialler.hear(&[]).unwrap();
        assert!(flight.outcome().is_none(), "only the target can fence a write");
        if is_silent {
            pair.dialler.tick(CONFIRMATION_PATIENCE + TICK).unwrap();
        }
        let error = assert_fails(pair.finish(&flight), ErrorKind::Cancelled, "stop");
        assert_eq!(error.may_still_land(), is_silent);
        assert!(!bytes(&pair.tensors).contains(&3) && pair.owner.notifications().is_empty());
        pair.open(&pair.region.handle().get(0).unwrap()).unwrap();
    }
}

#[test]
fn only_unbroken_silence_times_out() {
    let (pair, local) = (Pair::opened(&[50_000]), filled(&[50_000], 2));
    let flight = pair.interrupt(Op::read(pair.region.handle(), local.clone()), &local);
    for _ in 0..3 {
        pair.owner.step().unwrap();
        pair.dialler.step().unwrap();
        pair.dialler.tick(TIMEOUT).unwrap();
    }
    let error = assert_fails(pair.dialler.tick(TICK), ErrorKind::PeerSilent, "no progress");
    pair.dialler.close(&error);
    assert!(!assert_fails(flight.outcome().unwrap(), ErrorKind::PeerSilent, "").may_still_land());
    assert_eq!(Arc::strong_count(&local.memories), 1);
}

#[test]
fn a_peer_that_oversteps_its_window_or_a_limit_is_dropped() {
    let reads = |count, pieces, len_bytes| {
        let pattern =
            Pattern::Blocks { size: 1, stride: 1, offset: 0, indices: vec![0; pieces].into() };
        let extent = Extent { pattern, len_bytes, ..span(0, 0, 0) };
        frames(vec![Message::Read { token: FIRST, extent }; count])
    };
    let notify = |len| frames([Message::Notify { channel: 0, payload: vec![0; len].into() }]);
    let frame = |len: usize| (len as u32).to_le_bytes().to_vec();
    let cases: [(&dyn Fn(usize) -> Vec<u8>, _, _); 6] = [
        (&|count| reads(count, 1, 1), MAX_REQUESTS, "window"),
        (&|count| reads(count, MAX_CHUNK_SPANS, 1), MAX_LISTED / MAX_CHUNK_SPANS, "window"),
        (&|pieces| reads(1, pieces, 1), MAX_CHUNK_SPANS, "oversized"),
        (&|len| reads(1, 1, len), MAX_CHUNK_BYTES, "oversized"),
        (&notify, MAX_NOTIFICATION_BYTES, "beyond the limit"),
        (&frame, MAX_FRAME_BYTES, "a frame of"),
    ];
    for (input, limit, cause) in cases {
        let hear = |size| Pair::opened(&[8]).owner.session.lock().handle_input(&input(size));
        hear(limit).unwrap();
        assert_fails(hear(limit + 1), ErrorKind::PeerLost, cause);
    }
    for reply in [Message::Data, Message::Done, Message::Refused(Refusal::Closed)] {
        assert_fails(
            Pair::opened(&[8]).dialler.hear(&frames([reply])),
            ErrorKind::PeerLost,
            "early",
        );
    }
}

#[test]
fn an_honest_asker_fills_its_window_and_no_more() {
    for (ops, blocks) in [(2 * MAX_REQUESTS, 1), (20, MAX_CHUNK_SPANS)] {
        let pair = Pair::opened(&[blocks]);
        let indices: Vec<_> = (0..blocks as u64).collect();
        let selection = Blocks::new(1, indices.clone(), indices).unwrap();
        let op = |_| Op::read(pair.region.handle(), filled(&[blocks], 0)).select(selection.clone());
        let flight = pair.start(Plan::new((0..ops).map(op)).unwrap(), None);
        // The owner takes in all that the dialler will ask before it answers any.
        let receive = || pair.owner.pipeline.lock().receive(&mut pair.owner.session.lock()).ok();
        while pair.dialler.step().unwrap() | receive().expect("the window is kept") {}
        assert!(flight.legs().any(|leg| leg.segment().is_some()));
        pair.finish(&flight).unwrap();
    }
}

fn message() -> impl Strategy<Value = Message<'static>> {
    let number = || prop_oneof![9 => 0..10u64, 1 => any::<u64>()];
    let other = (0..2u32, 0..3u32).prop_map(|(slot, generation)| Token { slot, generation });
    let token = prop_oneof![9 => Just(FIRST), 1 => other];
    let fields = (0..14usize, token, [number(), number(), number()], any::<Proof>());
    fields.prop_map(|(kind, token, [a, b, c], proof)| match kind {
        0 => Message::Open { grant: a, part: Some(b as u32), proof },
        1 => Message::Notify { channel: a, payload: proof.to_vec().into() },
        2 => Message::Opened { token, proof, places: Some(vec![Place { slab: a, offset: 0 }]) },
        3 => Message::Data,
        4 => Message::Done,
        5 => Message::Refused(Refusal::Closed),
        6 => Message::Recall(token),
        _ => read_and_write(token, span(a as usize % 2, b, c as usize))[kind % 2].clone(),
    })
}

/// Places at which to put a byte in place of up to two others.
fn edits() -> impl Strategy<Value = Vec<(Index, usize, u8)>> {
    vec((any::<Index>(), prop_oneof![4 => Just(1), 1 => 0..3usize], any::<u8>()), 0..4)
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, usize, u8)]) -> Vec<u8> {
    for &(at, len, byte) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + len), [byte]);
    }
    bytes
}

proptest! {
    #[test]
    fn transfers_and_notifications_survive_any_fragmentation(
        contents in vec(vec(any::<u8>(), 0..1500), 0..4),
        cuts in vec(prop_oneof![1..10usize, 1..5000usize], 1..5),
        payload in vec(any::<u8>(), 0..1000),
    ) {
        let lens: Vec<_> = contents.iter().map(Vec::len).collect();
        let (pair, copy) = (Pair::new(&lens, &cuts), filled(&lens, 0));
        let source: Vec<_> = contents.iter().cloned().map(Tensor::from).collect();
        let (handle, all) = (pair.region.handle(), contents.concat());
        let (write, read) = (Op::write(handle, source), Op::read(handle, copy.clone()));
        for (op, to) in [(write, &pair.tensors), (read, &copy)] {
            let flight = pair.start(Plan::new([op]).unwrap(), Some(&payload));
            let mut heard = Vec::new();
            pair.run_until(|| { heard = pair.owner.notifications(); !heard.is_empty() })?;
            prop_assert!(heard == [&payload[..]] && bytes(to) == all);
            pair.finish(&flight)?;
            prop_assert!(pair.owner.notifications().is_empty());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn a_frame_decodes_to_its_message_and_no_damage_panics(
        sent in message(), cut: Index, edits in edits(),
    ) {
        let frame = frames([sent.clone()]);
        let (len, message) = wire::decode(&frame, MAX_FRAME_BYTES)?;
        prop_assert_eq!(message, Some(sent));
        let (needed, message) = wire::decode(&frame[..cut.index(len)], MAX_FRAME_BYTES)?;
        prop_assert!(message.is_none() && (cut.index(len) + 1..=len).contains(&needed));
        let damaged = edited(frame, &edits);
        if let Ok((len, Some(_))) = wire::decode(&damaged, MAX_FRAME_BYTES) {
            prop_assert!(len <= damaged.len());
        }
    }

    #[test]
    fn no_input_panics_a_session_or_reaches_bytes_that_were_not_opened(
        input in prop_oneof![1 => any::<Vec<u8>>(), 9 => vec(message(), 1..6).prop_map(frames)],
        edits in edits(),
        steps in 0..12,
    ) {
        let (pair, local) = (Pair::new(&[8, 8], &[1000]), Memory::from(vec![0; 24]));
        let (part, middle) = (pair.region.handle().get(0).unwrap(), local.slice(8..16).unwrap());
        let flight = pair.start(Plan::new([Op::read(&part, Tensor::from(middle))])?, Some(b""));
        let mut left = 0..steps;
        pair.run_until(|| left.next().is_none())?;
        for end in [&pair.dialler, &pair.owner] {
            let _ = end.hear(&edited(input.clone(), &edits));
            end.close(&Error::new(ErrorKind::PeerLost, "closed"));
        }
        prop_assert!(flight.outcome().is_some());
        prop_assert_eq!(pair.tensors.memories[1].to_vec(), [1; 8]);
        prop_assert!(local.to_vec()[..8] == [0; 8] && local.to_vec()[16..] == [0; 8]);
    }

    #[test]
    fn a_handle_survives_its_bytes_and_a_changed_one_is_refused_or_another(
        lens in vec(0..200usize, 0..4), writable: bool, edits in edits(), noise: Vec<u8>,
    ) {
        let ticket = Ticket { grant: 7, part: None, writable, key: [7; 32] };
        let handle = Handle::new(origin(), ticket, Arc::new(Layout::of(&filled(&lens, 0))?));
        let sent = handle.to_bytes();
        let received = Handle::from_bytes(&sent)?;
        prop_assert!(received == handle && received.to_bytes() == sent);
        let damaged = edited(sent.clone(), &edits);
        prop_assert_eq!(Handle::from_bytes(&damaged).is_ok(), damaged == sent);
        // With its checksum made right, the damage reaches the parser.
        let changed = edited(sent[..sent.len() - 8].to_vec(), &edits);
        for body in [changed, [&PREAMBLE, &noise[..]].concat()] {
            let sealed = [&body, &blake3::hash(&body).as_bytes()[..8]].concat();
            let Ok(other) = Handle::from_bytes(&sealed) else { continue };
            let is_same = other.layout().lens == lens && other.is_writable() == writable;
            prop_assert!(is_same || other != handle);
            prop_assert_eq!(other.get(0).is_none(), other.is_empty());
        }
    }
}
