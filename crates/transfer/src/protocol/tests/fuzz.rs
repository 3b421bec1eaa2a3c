//! A fuzz target: two honest sessions at work, into whose streams anything is put at any time.
//!
//! Whatever either end hears, every flight ends, no byte beside the tensors or in a read-only or
//! closed region changes, and no byte of a region whose handle was never given out is sent.

use serde::{Deserialize, Serialize};
use tensorweir_memory::Locality;

use super::*;
use crate::fuzz::{Target, encode};
use crate::rdma::address::{distances, pair_up};
use crate::rdma::wire::{Answer, Ask, Card, Spot};

/// The protocol, from the preamble on.
pub const SESSION: Target = Target { run, seeds };

const TENSOR_BYTES: usize = 300;
const GUARD: u8 = 0xa5;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Who {
    Dialler,
    Owner,
}

#[derive(Clone, Serialize, Deserialize)]
enum Action {
    Bytes(Who, Vec<u8>),
    Frame(Who, Message<'static>),
    /// The same frame many times.
    Flood(Who, Message<'static>, u16),
    /// An owner that knows this handle's key accepts it in its own way.
    Accept {
        handle: u8,
        token: Token,
        offer: Offer,
        is_ready: bool,
    },
    Start {
        handle: u8,
        is_write: bool,
        is_scattered: bool,
        notifies: bool,
    },
    Pose(Ask),
    Step(Who),
    Settle,
    Cancel(u8),
    Tick(Who, u8),
    CloseRegion,
}

/// Tensors of 1s, with guards around each.
struct Guarded(Memory);

impl Guarded {
    fn new(count: usize) -> (Self, Tensors) {
        let whole = Memory::from(vec![GUARD; (2 * count + 1) * TENSOR_BYTES]);
        let tensor = |index: usize| {
            let start = (2 * index + 1) * TENSOR_BYTES;
            let memory = whole.slice(start..start + TENSOR_BYTES).unwrap();
            memory.fill(1);
            Tensor::from(memory)
        };
        let tensors = (0..count).map(tensor).collect::<Vec<_>>().into();
        (Self(whole), tensors)
    }

    fn check(&self) {
        let bytes = self.0.to_vec();
        assert!(bytes.chunks(TENSOR_BYTES).step_by(2).all(|it| it == [GUARD; TENSOR_BYTES]));
    }
}

struct World {
    pair: Pair,
    handles: [Handle; 3],
    flights: Vec<(Arc<Flight>, Guarded)>,
    /// The region's bytes when it closed.
    at_close: Option<Vec<u8>>,
}

impl World {
    fn end(&self, who: Who) -> &End {
        if let Who::Dialler = who { &self.pair.dialler } else { &self.pair.owner }
    }

    fn put(&self, who: Who, bytes: &[u8]) {
        self.end(who).incoming.lock().extend(bytes);
    }

    fn act(&mut self, action: Action) -> Result<()> {
        let chosen = |index: u8| &self.handles[usize::from(index) % self.handles.len()];
        match action {
            Action::Bytes(who, bytes) => self.put(who, &bytes),
            Action::Frame(who, message) => self.put(who, &frames([message])),
            Action::Flood(who, message, count) => {
                let frame = frames([message]);
                self.put(who, &frame.repeat(usize::from(count).min((16 << 10) / frame.len())));
            }
            Action::Accept { handle, token, offer, is_ready } => {
                let session = self.pair.dialler.session.lock();
                let proof = session.shared.proof(chosen(handle), true).into();
                let opened = Message::Opened { token, proof, offer, is_ready };
                self.put(Who::Dialler, &frames([opened]));
            }
            Action::Start { handle, is_write, is_scattered, notifies } => {
                let (handle, make) = (chosen(handle), if is_write { Op::write } else { Op::read });
                let (guards, local) = Guarded::new(handle.len());
                let mut op = make(handle, local);
                if is_scattered {
                    op = op.select(Blocks::new(20, [14, 0, 3], [0, 14, 7])?);
                }
                if let Ok(plan) = Plan::new([op]) {
                    self.flights.push((self.pair.start(plan, notifies.then_some(b"over")), guards));
                }
            }
            Action::Pose(ask) => self.pair.dialler.session.lock().aside.ask(ask),
            Action::Step(who) => _ = self.end(who).step()?,
            Action::Settle => self.pair.run_until(|| false)?,
            Action::Cancel(index) => {
                if let Some((flight, _)) = self.flights.get(usize::from(index)) {
                    flight.stop(&Error::new(ErrorKind::Cancelled, "cancelled"));
                }
            }
            Action::Tick(who, ticks) => {
                self.end(who).tick(TICK * u32::from(ticks).pow(2).min(999))?
            }
            Action::CloseRegion => {
                self.pair.region.close().expect("no peer maps it");
                self.at_close.get_or_insert_with(|| bytes(&self.pair.tensors));
            }
        }
        self.serve_rdma();
        Ok(())
    }

    /// Does with RDMA's messages all that needs no NIC.
    fn serve_rdma(&self) {
        for end in [&self.pair.dialler, &self.pair.owner] {
            let Session { aside, server, .. } = &mut *end.session.lock();
            for message in std::mem::take(&mut aside.heard) {
                match message {
                    Message::Ask(Ask::Relay { rail, slot, token, extent, .. }) => {
                        if let Some(lent) = server.lending(token).filter(|_| extent.is_bounded()) {
                            for piece in extent.pieces(&lent.memories).unwrap_or_default() {
                                assert!(piece.offset + piece.len_bytes <= TENSOR_BYTES as u64);
                            }
                        }
                        aside.answer(Answer::Relayed { rail, slot, outcome: None });
                    }
                    Message::Ask(_) => aside.answer(Answer::Fenced { rail: 0 }),
                    Message::Answer(Answer::Ports { cards, .. }) => pair_any(&cards),
                    _ => {}
                }
            }
        }
    }
}

/// Pairs some of these ports with the others.
fn pair_any(cards: &[Card]) {
    let Some(Card { place, .. }) = cards.first() else { return };
    let sides = [0, 1].map(|side| cards.iter().skip(side).step_by(2).take(8).cloned().collect());
    let distances = distances(&sides, [place; 2]);
    for [own, its] in pair_up(&sides, |side, port| distances[side][port] < 2) {
        assert_eq!(sides[0][own].is_ethernet, sides[1][its].is_ethernet);
    }
}

fn run(input: &[u8]) -> Option<()> {
    let (&cut, mut rest) = input.split_first()?;
    let (guards, tensors) = Guarded::new(2);
    let pair = Pair::over(tensors, &[usize::from(cut) + 16, 1000, 3]);
    let secret = random::<8>();
    let register = |tensors: &Tensors, options| {
        Region::new(&pair.registry, tensors.clone(), options).expect("the registry is open")
    };
    let (fixed, hidden) = (filled(&[TENSOR_BYTES], 2), Tensor::from(secret.repeat(40)).into());
    let others = [
        register(&fixed, RegionOptions::read_only("fixed")),
        register(&hidden, RegionOptions::writable("hidden")),
    ];
    let list = pair.region.handle().clone();
    let handles = [list.get(1)?, list, others[0].handle().clone()];
    let mut world = World { pair, handles, flights: Vec::new(), at_close: None };

    let mut outcome = Ok(());
    while let (Ok(()), Ok((action, more))) = (&outcome, postcard::take_from_bytes(rest)) {
        (outcome, rest) = (world.act(action), more);
    }
    let World { pair, flights, at_close, .. } = world;
    for end in [&pair.dialler, &pair.owner] {
        end.close(&Error::new(ErrorKind::PeerLost, "closed"));
    }
    for (flight, guards) in flights {
        assert!(flight.outcome().is_some());
        guards.check();
    }
    guards.check();
    assert!(at_close.is_none_or(|then| then == bytes(&pair.tensors)));
    assert!(bytes(&fixed) == [2; TENSOR_BYTES] && bytes(&hidden) == secret.repeat(40));
    assert!(pair.sent.lock().windows(secret.len()).all(|it| it != secret));
    outcome.ok()
}

fn seeds() -> Vec<Vec<u8>> {
    use Action::*;
    use Who::*;
    let start =
        |handle, is_write, is_scattered| Start { handle, is_write, is_scattered, notifies: true };
    let opened = |then: &[Action]| [&[start(1, false, false), Settle], then].concat();
    let to_owner = |message| opened(&[Frame(Owner, message), Step(Owner), Step(Owner)]);
    let indices = vec![2, 0].into();
    let pattern = Pattern::Blocks { size: 8, stride: 16, offset: 1, indices };
    let blocks = Extent { tensors: 0..2, pattern, skip_bytes: 3, len_bytes: 29 };
    let relay = |extent| {
        Message::Ask(Ask::Relay { rail: 1, slot: 0, token: FIRST, extent, is_write: true })
    };
    let place = Spot(Locality { node: Some(0), bus: Some("/pci0/1".into()) });
    let card =
        Card { name: "nic".into(), is_ethernet: true, is_active: true, place, gids: vec![[1; 16]] };
    let ports = Message::Answer(Answer::Ports { cards: vec![card; 2], allows_tcp: true });
    let hello = Hello { engine: origin().engine, pid: 1, attempt: 0, nonce: [0; 16] };
    let greet = |who| [Bytes(who, PREAMBLE.into()), Frame(who, Message::Hello(hello))];
    let accept =
        Accept { handle: 1, token: FIRST, offer: Offer::Near(Spot::default()), is_ready: false };
    let stranger = Message::Open { grant: 1, part: Some(0), proof: [0; 32] };
    let mut scripts = vec![
        vec![start(0, true, true), start(2, false, true), start(1, true, false), Settle],
        opened(&[start(1, true, false), Step(Dialler), Cancel(1), Tick(Dialler, 4), Settle]),
        opened(&[start(1, false, true), Step(Dialler), Step(Owner), CloseRegion, Settle]),
        opened(&[Pose(Ask::Ports), Step(Dialler), Frame(Dialler, ports), Step(Dialler)]),
        opened(&[Flood(Dialler, Message::Recall(FIRST), 3), start(1, false, false)]),
        to_owner(Message::Notify { channel: 0, payload: vec![1, 2].into() }),
        to_owner(relay(blocks.clone())),
        [&greet(Owner)[..], &[Frame(Owner, stranger), Step(Owner)]].concat(),
        [
            &greet(Dialler)[..],
            &[
                start(1, false, false),
                Step(Dialler),
                Step(Dialler),
                accept,
                Frame(Dialler, Message::Ready(FIRST)),
                Step(Dialler),
            ],
        ]
        .concat(),
    ];
    let requests = [span(1, 5, 20), blocks].map(|extent| read_and_write(FIRST, extent));
    scripts.extend(requests.into_iter().flatten().map(to_owner));
    let script =
        |actions: &Vec<Action>| [255].into_iter().chain(actions.iter().flat_map(encode)).collect();
    scripts.iter().map(script).collect()
}
