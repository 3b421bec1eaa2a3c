//! The end that owns memory, and fills and checks it when asked.
//!
//! Its token is the handle of one read-only byte. Requests are notifications, which the engine takes
//! only from a peer that has proved that it holds a handle. So nothing else listens.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Buffer, token};
use crate::cli::output::{self, Outcome, Stop};
use crate::{Engine, EngineOptions, Error, ErrorKind, Handle, Peer, Region, RegionOptions};
use crate::{Result, Tensor};

const MAX_CLIENTS: usize = 16;
/// How often either end looks whether the other has gone.
pub(super) const LOOK_PERIOD: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Open {
        place: String,
        len_bytes: usize,
    },
    Fill {
        seed: u64,
        len_bytes: usize,
    },
    Check {
        seed: u64,
        len_bytes: usize,
    },
    /// It has no reply.
    Leave {
        has_passed: bool,
    },
}

/// With a handle for `Open`.
pub(super) type Reply = Result<Option<Handle>, String>;

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("plain data always encodes")
}

pub(super) fn decode<T: for<'a> Deserialize<'a>>(payload: &[u8]) -> Result<T> {
    let message = "the two ends run different versions of `tensorweir bench`";
    serde_json::from_slice(payload).map_err(|_| Error::new(ErrorKind::Mismatch, message))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    FirstClient,
    Killed,
    InputEnds,
}

struct Server {
    engine: Engine,
    /// With no buffer if that was refused.
    clients: HashMap<Peer, Option<(Region, Buffer)>>,
}

impl Server {
    fn buffer(&self, peer: &Peer) -> Result<&Buffer> {
        let opened = self.clients.get(peer).and_then(Option::as_ref);
        opened.map(|(_, buffer)| buffer).ok_or_else(|| Error::invalid("no buffer is open"))
    }

    fn open(&mut self, peer: &Peer, place: &str, len_bytes: usize) -> Result<Handle> {
        if self.clients.len() >= MAX_CLIENTS {
            let message = format_args!("it has {MAX_CLIENTS} clients already");
            return Err(Error::new(ErrorKind::Resource, message));
        }
        self.clients.insert(peer.clone(), None);
        let buffer = Buffer::new(place.parse()?, len_bytes)?;
        let tensor = Tensor::from(buffer.memory.clone());
        let region = self.engine.register(tensor, RegionOptions::writable("tensorweir bench"))?;
        let handle = region.handle().clone();
        self.clients.insert(peer.clone(), Some((region, buffer)));
        Ok(handle)
    }

    /// Answers a request. If it is a client's last, says how that client has fared.
    fn answer(&mut self, peer: &Peer, payload: &[u8]) -> Option<Result<(), &'static str>> {
        let outcome = match decode(payload) {
            Ok(Request::Open { place, len_bytes }) => self.open(peer, &place, len_bytes).map(Some),
            Ok(Request::Fill { seed, len_bytes }) => {
                self.buffer(peer).and_then(|it| it.fill(seed, len_bytes)).map(|()| None)
            }
            Ok(Request::Check { seed, len_bytes }) => {
                self.buffer(peer).and_then(|it| it.check(seed, len_bytes)).map(|()| None)
            }
            Ok(Request::Leave { has_passed }) => {
                let end = has_passed.then_some(()).ok_or("has failed");
                return self.clients.remove(peer).map(|_| end);
            }
            Err(error) => Err(error),
        };
        let reply: Reply = outcome.map_err(|error| error.to_string());
        // If this fails the client has gone, which is noticed anyway.
        let _ = self.engine.notify(peer, &encode(&reply)).and_then(|sent| sent.wait());
        None
    }
}

fn announce(engine: &Engine, door: &Handle, until: Until, json: bool) -> Outcome {
    let (token, addresses) = (token::encode(door), engine.addresses());
    if json {
        return output::json(&json!({ "addresses": addresses, "token": token }));
    }
    if until != Until::InputEnds {
        let listed: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let is_local = addresses.iter().all(|address| address.ip().is_loopback());
        let who =
            if is_local { "Only this host can reach that. Here" } else { "On the other host" };
        output::tell(&format!(
            "Listening on {}. {who}, run `tensorweir bench --connect TOKEN`.\n\
             Whoever has this token can use this server:",
            listed.join(", ")
        ));
    }
    output::line(&token)
}

pub(super) fn serve(options: EngineOptions, until: Until, json: bool) -> Outcome {
    let mut server = Server { engine: Engine::with_options(options)?, clients: HashMap::new() };
    let door = server.engine.register(Tensor::from(vec![0]), RegionOptions::read_only("door"))?;
    announce(&server.engine, door.handle(), until, json)?;
    if until == Until::InputEnds {
        let watch = || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0);
        };
        std::thread::Builder::new()
            .spawn(watch)
            .map_err(|it| Error::system("start a thread", it))?;
    }
    loop {
        // Asked first, so that the last words of those who are lost are heard before.
        let lost = server.engine.lost_peers(Duration::ZERO)?;
        let mut ended = Vec::new();
        for note in server.engine.notifications(LOOK_PERIOD)? {
            ended.extend(server.answer(&note.peer, &note.payload).map(|end| (note.peer, end)));
        }
        let unfinished = lost.into_iter().filter(|peer| server.clients.remove(peer).is_some());
        ended.extend(unfinished.map(|peer| (peer, Err("was lost before it had finished"))));
        for (peer, end) in ended.into_iter().filter(|_| until != Until::InputEnds) {
            output::tell(&format!("The client, {peer}, {}.", end.err().unwrap_or("has finished")));
            if until == Until::FirstClient {
                return end.map_err(|_| Stop::Reported);
            }
        }
    }
}
