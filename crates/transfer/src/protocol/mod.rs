//! The protocol of one connection, without I/O.
//!
//! A [`Session`] is given bytes and ticks (`handle_*`) and asked for bytes (`poll_output`). It reads
//! headers only: payload is named by a [`SpanList`], which the carrier fills or drains. What must
//! happen outside the connection's lock is left in `events`.
//!
//! Both ends say `Hello` with a nonce. The dialler opens a handle by a hash of both nonces under
//! the handle's secret, and the owner answers with another. Until one such exchange has succeeded
//! the other end is a stranger, which is served nothing else.

mod aside;
mod asker;
mod notices;
mod opened;
mod refusal;
mod server;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod tests;
pub(crate) mod wire;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use asker::Asker;
pub(crate) use opened::{Opened, OpenedHandles};
pub(crate) use server::{Server, Services};
use tensorweir_memory::{Error, ErrorKind, Result, SpanList, Stores};
use wire::{Encoder, Hello, Message, Nonce, PREAMBLE, Proof, Token, violation};

use crate::flight::{Chunk, Flight, Leg, Notice};
use crate::link::Bridge;
use crate::{Handle, Path, Peer};

/// How long a stranger may stay connected.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// How long a stopped flight waits for a silent peer to confirm a write or notification.
pub(crate) const CONFIRMATION_PATIENCE: Duration = Duration::from_millis(500);

/// Work for after the connection's lock is released.
pub(crate) enum Event {
    Chunk(Chunk, Result<()>),
    Notice(Notice, Result<()>),
    /// The handle of these legs is open, or will not be.
    Opened(Vec<Leg>, Result<Arc<Opened>>),
    /// The dialler has proved itself, and is served once [`Server::admit`] is called.
    Introduced {
        peer: Peer,
        attempt: u64,
    },
}

/// The payload that is arriving.
pub(crate) struct Inbound {
    pub(crate) spans: SpanList,
    /// Bytes to throw away, in place of `spans`.
    pub(crate) discard_bytes: usize,
    pub(crate) stores: Stores,
}

impl Inbound {
    pub(crate) fn left_bytes(&self) -> usize {
        self.spans.left_bytes() + self.discard_bytes
    }

    fn discard_rest(&mut self) {
        self.discard_bytes += self.spans.left_bytes();
        self.spans.clear();
    }
}

/// What both halves of a session work on.
pub(crate) struct Shared {
    pub(crate) inbound: Inbound,
    /// The payload of the last message in `output`. No message is added until it has gone.
    pub(crate) outbound: SpanList,
    pub(crate) output: Encoder,
    pub(crate) events: Vec<Event>,
    /// Present if the peer is on this host.
    pub(crate) bridge: Option<Arc<Bridge>>,
    /// Known from the start by the dialler, and from its `Hello` by the other end.
    pub(crate) peer: Option<Peer>,
    /// The dialler's and the owner's.
    nonces: [Nonce; 2],
}

impl Shared {
    /// The path of payload on this connection.
    fn path(&self) -> Path {
        if self.bridge.is_some() { Path::Shm } else { Path::Tcp }
    }

    fn proof(&self, handle: &Handle, by_owner: bool) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(handle.secret());
        hasher.update(&[by_owner.into()]).update(self.nonces.as_flattened()).finalize()
    }

    /// Compares in constant time.
    fn verify(&self, handle: &Handle, by_owner: bool, proof: &Proof) -> bool {
        self.proof(handle, by_owner) == *proof
    }

    /// Lets go of the outbound memory. The frame has promised its bytes, so the rest, at most one
    /// chunk, is copied aside.
    fn detach_outbound(&mut self) {
        self.outbound.gather(&mut self.output.bytes, usize::MAX);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Preamble,
    Hello,
    Messages,
}

/// Which half the arriving payload belongs to.
#[derive(Clone, Copy)]
enum Receiver {
    Asker,
    Server,
}

pub(crate) struct Session {
    pub(crate) shared: Shared,
    pub(crate) asker: Asker,
    pub(crate) server: Server,
    pub(crate) aside: aside::Aside,
    hello: Hello,
    is_dialler: bool,
    /// The other end's TCP address, if it dialled.
    visitor_address: Option<std::net::SocketAddr>,
    stage: Stage,
    receiver: Option<Receiver>,
    timeout: Duration,
    /// Whether the peer has shown life since the last tick.
    heard: bool,
    silence: Duration,
    age: Duration,
}

/// Which end of a connection this is.
pub(crate) enum Role {
    Dialler(Peer),
    Owner(Option<std::net::SocketAddr>),
}

impl Session {
    pub(crate) fn new(role: Role, hello: Hello, services: Services, timeout: Duration) -> Self {
        let (peer, visitor_address) = match role {
            Role::Dialler(peer) => (Some(peer), None),
            Role::Owner(address) => (None, address),
        };
        let inbound =
            Inbound { spans: SpanList::default(), discard_bytes: 0, stores: Stores::Cached };
        let mut session = Self {
            is_dialler: peer.is_some(),
            shared: Shared {
                inbound,
                outbound: SpanList::default(),
                output: Encoder::default(),
                events: Vec::new(),
                bridge: None,
                peer,
                nonces: [hello.nonce; 2],
            },
            asker: Asker::default(),
            server: Server::new(services),
            aside: aside::Aside::default(),
            hello,
            visitor_address,
            stage: Stage::Preamble,
            receiver: None,
            timeout,
            heard: true,
            silence: Duration::ZERO,
            age: Duration::ZERO,
        };
        session.greet();
        session
    }

    /// Starts again on another carrier. Only before the peer is trusted, when nothing has moved.
    pub(crate) fn restart(&mut self, nonce: Nonce) {
        assert!(self.is_dialler && !self.is_trusted());
        (self.hello.nonce, self.shared.nonces) = (nonce, [nonce; 2]);
        self.asker.restart();
        self.greet();
    }

    fn greet(&mut self) {
        self.stage = Stage::Preamble;
        self.shared.output = Encoder { bytes: PREAMBLE.to_vec(), offset: 0 };
        self.shared.output.push(&Message::Hello(self.hello));
    }

    pub(crate) fn is_greeted(&self) -> bool {
        self.stage == Stage::Messages
    }

    /// Whether either end has opened a handle of the other.
    pub(crate) fn is_trusted(&self) -> bool {
        self.asker.has_opened() || self.server.is_introduced()
    }

    /// Takes what it can from the front of `bytes`. Returns how many it took, and how many it
    /// needs at once to go on.
    pub(crate) fn handle_input(&mut self, bytes: &[u8]) -> Result<(usize, usize)> {
        self.heard = true;
        let mut used = 0;
        loop {
            let rest = &bytes[used..];
            if let Some(receiver) = self.receiver {
                let inbound = &mut self.shared.inbound;
                let discarded = inbound.discard_bytes.min(rest.len());
                inbound.discard_bytes -= discarded;
                used += discarded + inbound.spans.scatter(rest, inbound.stores);
                if inbound.left_bytes() > 0 {
                    return Ok((used, 0));
                }
                self.receiver = None;
                match receiver {
                    Receiver::Asker => self.asker.handle_payload_end(&mut self.shared),
                    Receiver::Server => self.server.handle_payload_end(),
                }
            } else if self.stage == Stage::Preamble {
                let Some(preamble) = rest.first_chunk() else { return Ok((used, PREAMBLE.len())) };
                wire::check_preamble(preamble, "it")?;
                (used, self.stage) = (used + PREAMBLE.len(), Stage::Hello);
            } else {
                let is_expected = self.is_trusted() || (self.is_dialler && self.is_greeted());
                let most = if is_expected {
                    wire::MAX_FRAME_BYTES
                } else {
                    wire::MAX_STRANGER_FRAME_BYTES
                };
                let (len, message) = wire::decode(rest, most)?;
                let Some(message) = message else { return Ok((used, len)) };
                used += len;
                self.handle_message(message)?;
            }
        }
    }

    fn handle_message(&mut self, message: Message<'static>) -> Result<()> {
        let (trusted, shared) = (self.is_trusted(), &mut self.shared);
        match message {
            Message::Hello(hello) if self.stage == Stage::Hello => self.handle_hello(hello),
            _ if self.stage == Stage::Hello => Err(violation("no greeting")),
            Message::Open { grant, part, proof } if !self.is_dialler => {
                self.server.handle_open(shared, grant, part, &proof)
            }
            Message::Read { token, extent } if trusted && !self.is_dialler => {
                self.server.handle_read(shared, token, extent)
            }
            Message::Write { token, extent, streaming } if trusted && !self.is_dialler => {
                self.receiver = Some(Receiver::Server);
                shared.inbound.stores = if streaming { Stores::Streaming } else { Stores::Cached };
                self.server.handle_write(shared, token, &extent)
            }
            Message::Notify { channel, payload } if trusted => {
                self.server.handle_notify(shared, channel, payload.into_owned())
            }
            Message::Opened { token, proof, offer, is_ready } => {
                self.asker.handle_opened(shared, token, &proof, offer, is_ready)
            }
            Message::Data => {
                self.receiver = Some(Receiver::Asker);
                self.asker.handle_data(shared)
            }
            Message::Done => self.asker.handle_done(shared),
            Message::Refused(refusal) => self.asker.handle_refusal(shared, refusal),
            Message::Recall(token) if self.is_dialler => {
                self.asker.handle_recall(shared, token);
                Ok(())
            }
            Message::Ready(token) if self.is_dialler => {
                self.asker.handle_ready(shared, token);
                Ok(())
            }
            Message::Ask(_) if self.server.has_answered() && !self.is_dialler => {
                self.aside.handle(message)
            }
            Message::Answer(_) if self.is_dialler => self.aside.handle(message),
            _ => Err(violation("a message out of turn")),
        }
    }

    fn handle_hello(&mut self, hello: Hello) -> Result<()> {
        match &self.shared.peer {
            Some(expected) if expected.engine() != hello.engine => {
                return Err(Error::new(
                    ErrorKind::Access,
                    "another engine listens there now, so the handle's owner has closed or \
                     restarted; get a new handle",
                ));
            }
            Some(_) => {}
            None => {
                self.shared.peer =
                    Some(Peer::visitor(hello.engine, hello.pid, self.visitor_address));
                self.server.set_attempt(hello.attempt);
            }
        }
        self.shared.nonces[usize::from(self.is_dialler)] = hello.nonce;
        self.stage = Stage::Messages;
        Ok(())
    }

    /// Adds one message to `shared.output`, if one is due. Each end sends its short messages first.
    pub(crate) fn poll_output(&mut self) -> bool {
        let Self { asker, server, aside, shared, .. } = self;
        if self.stage != Stage::Messages || !shared.outbound.is_empty() {
            false
        } else if aside.poll_output(&mut shared.output) {
            true
        } else if self.is_dialler {
            server.poll_output(shared) || asker.poll_output(shared)
        } else {
            (server.has_answered() && asker.poll_output(shared)) || server.poll_output(shared)
        }
    }

    /// Asks the devices about staged copies, and says whether one has ended.
    pub(crate) fn poll_stages(&mut self) -> bool {
        self.asker.poll_stages(&mut self.shared) | self.server.poll_stages()
    }

    /// Events after which [`poll_stages`](Self::poll_stages) must be called, if there are any.
    pub(crate) fn awaited(&self) -> Option<Vec<tensorweir_memory::Event>> {
        self.asker.awaited().or_else(|| self.server.awaited())
    }

    /// Says that the carrier took bytes. That shows life only if no answer is awaited, since a
    /// stopped peer's kernel takes bytes too.
    pub(crate) fn handle_sent(&mut self) {
        self.heard |= !self.awaits_answer();
    }

    fn awaits_answer(&self) -> bool {
        self.asker.is_waiting() || (self.is_dialler && self.aside.is_waiting())
    }

    /// Ends a stopped flight's work here, as far as that can be done without the peer.
    pub(crate) fn abort(&mut self, flight: &Flight) {
        let receiving = matches!(self.receiver, Some(Receiver::Asker));
        self.asker.abort(&mut self.shared, flight, receiving);
    }

    pub(crate) fn revoke(&mut self, token: Token) {
        self.server.revoke(&mut self.shared, token);
    }

    /// Whether it needs the clock.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_owed() || self.asker.awaits_readiness()
    }

    /// Whether the peer owes us something: an answer, a proof, or room for our output.
    fn is_owed(&self) -> bool {
        self.awaits_answer() || !self.is_trusted() || self.has_output()
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.shared.output.bytes.is_empty() || !self.shared.outbound.is_empty()
    }

    /// Starts the clock of silence, when waiting begins.
    pub(crate) fn start_waiting(&mut self) {
        self.heard = true;
    }

    /// Call while [`is_waiting`](Self::is_waiting). Fails if the peer has been silent too long.
    pub(crate) fn handle_tick(&mut self, elapsed: Duration) -> Result<()> {
        self.age += elapsed;
        self.asker.tick_unready(&mut self.shared, elapsed, self.timeout);
        self.heard |= !self.is_owed();
        self.silence =
            if std::mem::take(&mut self.heard) { Duration::ZERO } else { self.silence + elapsed };
        if self.silence >= CONFIRMATION_PATIENCE {
            self.asker.give_up_on_stopped(&mut self.shared);
        }
        if !self.is_dialler && !self.is_trusted() {
            return if self.age < STRANGER_PATIENCE { Ok(()) } else { Err(violation("no proof")) };
        }
        // Every handle was refused. Hang up before the owner does, which could fail a new request.
        if self.is_dialler
            && !self.is_trusted()
            && !self.asker.is_waiting()
            && self.age > STRANGER_PATIENCE / 10
        {
            return Err(Error::new(ErrorKind::PeerLost, "it accepted no handle"));
        }
        if self.silence >= self.timeout {
            let message = format_args!("it made no progress for {:?}", self.timeout);
            return Err(Error::new(ErrorKind::PeerSilent, message));
        }
        Ok(())
    }

    /// Lets go of all memory and fails all work. `peer_ended` says that the peer closed its end,
    /// and so applies no more writes.
    pub(crate) fn close(&mut self, error: &Error, peer_ended: bool) {
        self.shared.inbound.spans.clear();
        self.shared.outbound.clear();
        self.server.close();
        self.asker.close(&mut self.shared, error, peer_ended);
    }
}
