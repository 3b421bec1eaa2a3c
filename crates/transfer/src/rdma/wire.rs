//! What the two ends of a link say to set RDMA up. Every ask gets one answer, in any order.

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Locality, Memory};
use tensorweir_verbs::Gid;

use crate::plan::Extent;
use crate::protocol::wire::{Refusal, Token};

/// The most ports of an engine, and the most rails between two.
pub(crate) const MAX_RAILS: usize = 32;
/// The most asks that may be unanswered.
pub(crate) const MAX_ASKS: usize = 256;
/// The most that one staging slot holds.
pub(crate) const SLOT_BYTES: usize = 256 << 10;
/// The slots of an owner's mailbox.
pub(crate) const MAILBOX_SLOTS: usize = 4;

#[derive(Serialize, Deserialize)]
#[serde(remote = "Locality")]
struct LocalityFields {
    node: Option<u64>,
    bus: Option<String>,
}

/// Where a port or a tensor is in its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spot(#[serde(with = "LocalityFields")] pub(crate) Locality);

impl Spot {
    /// Of the first of these that has bytes.
    pub(crate) fn of(memories: &[Memory]) -> Self {
        Self(
            memories
                .iter()
                .find(|memory| memory.len_bytes() > 0)
                .map(Memory::locality)
                .unwrap_or_default(),
        )
    }
}

/// A port, as its engine describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) name: String,
    pub(crate) is_ethernet: bool,
    pub(crate) is_active: bool,
    pub(crate) place: Spot,
    /// The best first.
    pub(crate) gids: Vec<Gid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "tensorweir_verbs::Endpoint")]
struct EndpointFields {
    number: u32,
    first_packet: u32,
    lid: u16,
    gid: Gid,
    mtu_bytes: u32,
    reads: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Endpoint(#[serde(with = "EndpointFields")] pub(crate) tensorweir_verbs::Endpoint);

/// How a NIC finds some bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// How one rail reaches a handle's tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Exposure {
    /// Directly, with a key for each.
    Keys(Vec<Key>),
    /// Through this mailbox, to and from which the owner copies.
    Mailbox(Key),
    /// Not at all, for this reason.
    Nothing(String),
    Closed,
    RailFailed,
}

/// A rail is named by a number that its client never uses again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ask {
    Ports,
    Connect {
        rail: u64,
        port: usize,
        from: Endpoint,
    },
    Expose {
        rail: u64,
        token: Token,
    },
    /// Copy between a token's tensors and a slot of a rail's mailbox.
    Relay {
        rail: u64,
        slot: usize,
        token: Token,
        extent: Extent<'static>,
        is_write: bool,
    },
    /// Let nothing through this rail any more.
    Fence {
        rail: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    Ports {
        cards: Vec<Card>,
        allows_tcp: bool,
    },
    Connected {
        rail: u64,
        to: Result<Endpoint, String>,
    },
    Exposed {
        rail: u64,
        token: Token,
        exposure: Exposure,
    },
    /// `None` if the rail had failed, and nothing was copied.
    Relayed {
        rail: u64,
        slot: usize,
        outcome: Option<Result<(), Refusal>>,
    },
    Fenced {
        rail: u64,
    },
}
