//! [`Roster`]: who the ranks are and how to reach them. Only making one uses the caller's group.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::{Error, ErrorKind, Lock, Result};
use tensorweir_transfer::{Engine, EngineOptions, Handle, Region, RegionOptions, Tensor};

use super::address::Addresses;
use crate::ScopeOptions;
use crate::post::{Fault, garbled};

/// A message that was on its way when its scope closed has long arrived after this many more closes.
const MAX_RETIRED: usize = 64;

/// An engine, which all scopes with its options share and the last of them closes.
pub(crate) struct Node {
    pub(crate) engine: Engine,
    retired: Lock<VecDeque<u64>>,
}

impl Node {
    fn shared(options: EngineOptions) -> Result<Arc<Self>> {
        type ByOptions = Vec<(String, Weak<Node>)>;
        static NODES: PerProcess<Lock<ByOptions>> = PerProcess::new();
        let (mut nodes, key) = (NODES.get_or_init(Lock::default).lock(), format!("{options:?}"));
        nodes.retain(|(_, node)| node.strong_count() > 0);
        if let Some(node) = nodes.iter().filter(|it| it.0 == key).find_map(|it| it.1.upgrade()) {
            return Ok(node);
        }
        let engine = Engine::with_options(options)?;
        let node = Arc::new(Self { engine, retired: Lock::default() });
        nodes.push((key, Arc::downgrade(&node)));
        Ok(node)
    }

    /// Drops what has come for this closed scope, and for those before it.
    pub(super) fn retire(&self, channel: u64) {
        let mut retired = self.retired.lock();
        retired.push_front(channel);
        retired.truncate(MAX_RETIRED);
        for &channel in retired.iter() {
            let _ = self.engine.channel(channel).notifications(Duration::ZERO);
        }
    }
}

#[derive(Clone)]
pub(crate) struct Roster {
    /// The same on every rank, and for no other scope.
    pub(crate) scope: u64,
    pub(crate) rank: usize,
    /// What errors call each rank.
    pub(crate) names: Arc<[String]>,
    /// Lets other ranks say hello before they know anything else of a scope. It closes with the last
    /// of the scope and its copies, which tells those that never got our hello that we have left.
    _door: Option<Arc<Region>>,
    /// This rank's engine and every rank's door, unless it is alone.
    pub(super) reach: Option<(Arc<Node>, Arc<[Handle]>)>,
}

#[derive(Serialize, Deserialize)]
struct Card {
    nonce: u64,
    host: [u8; 8],
    job_rank: Option<usize>,
}

type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// Every rank's value. After the first time, the number of `ranks` is known.
fn gather<T: Serialize + DeserializeOwned>(
    all_gather: AllGather<'_>,
    own: &T,
    ranks: Option<usize>,
) -> Result<Vec<T>> {
    let all = all_gather(&postcard::to_stdvec(own).expect("a vector has room"))?;
    if ranks.is_some_and(|ranks| ranks != all.len()) {
        return Err(Error::invalid("all_gather returned lists of different lengths"));
    }
    let parse = |(rank, bytes): (usize, &Vec<u8>)| {
        postcard::from_bytes(bytes).map_err(|_| garbled(&format!("rank {rank}")))
    };
    all.iter().enumerate().map(parse).collect()
}

impl Roster {
    pub(crate) fn new(all_gather: AllGather<'_>, options: &ScopeOptions) -> Result<Self> {
        let nonce = u64::from_ne_bytes(tensorweir_transfer::random());
        let own = Card { nonce, host: tensorweir_transfer::host_id(), job_rank: options.job_rank };
        let cards = gather(all_gather, &own, None)?;
        let rank = cards.iter().position(|card| card.nonce == nonce).ok_or_else(|| {
            Error::invalid("all_gather must return every rank's bytes, this rank's too")
        })?;
        let name = |(rank, card): (usize, &Card)| match card.job_rank {
            Some(global) if global != rank => format!("rank {rank} (global rank {global})"),
            _ => format!("rank {rank}"),
        };
        let names: Arc<[String]> = cards.iter().enumerate().map(name).collect();
        let mut roster = Self { scope: cards[0].nonce, rank, names, _door: None, reach: None };
        if cards.len() == 1 {
            return Ok(roster);
        }

        let (mut engine, ranks) = (Ok(options.engine.clone()), Some(cards.len()));
        if cards.iter().any(|card| card.host != own.host) {
            let here = Addresses::own(options.interface.as_deref(), options.landmark.as_deref());
            let all = gather(all_gather, &here, ranks)?;
            let others = all.iter().zip(&cards).filter(|(_, card)| card.host != own.host);
            let chosen = || here.choose(&others.map(|(its, _)| its).collect::<Vec<_>>());
            let host = options.engine.host.clone().or_else(|| Some(chosen()?.to_string()));
            engine = match host {
                Some(_) => Ok(EngineOptions { host, ..options.engine.clone() }),
                None => Err(Error::new(
                    ErrorKind::System,
                    "no interface has a route to the other hosts' ranks; give an address as host",
                )),
            };
        }
        let own = engine.and_then(Node::shared).and_then(|node| {
            let options = RegionOptions::read_only("experts");
            Ok((node.engine.register(Tensor::from(vec![0]), options)?, node))
        });
        let door = own.as_ref().map(|(door, _)| door.handle().to_bytes()).map_err(Fault::new);
        let open = |(door, name): (Result<Vec<u8>, Fault>, &String)| {
            Handle::from_bytes(&door.map_err(|fault| fault.raise(name))?)
        };
        let doors = gather(all_gather, &door, ranks)?.into_iter().zip(&*roster.names).map(open);
        let doors = doors.collect::<Result<_>>()?;
        let (door, node) = own?;
        (roster._door, roster.reach) = (Some(Arc::new(door)), Some((node, doors)));
        Ok(roster)
    }

    /// The same ranks, for the scope that is this one's `number`-th copy.
    pub(crate) fn copy(&self, number: u64) -> Self {
        Self { scope: derive(!self.scope, number), ..self.clone() }
    }

    /// Where a rank gets this scope's notifications. Ranks may share an engine.
    pub(super) fn channel(&self, rank: usize) -> u64 {
        derive(self.scope, rank as u64)
    }
}

/// A number that looks unrelated to either, by SplitMix64.
fn derive(seed: u64, index: u64) -> u64 {
    let mixed = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
