//! The bytes of the protocol.
//!
//! Each direction starts with [`PREAMBLE`], which no version may change in form. Frames follow: a
//! 32-bit length, then one [`Message`] in postcard, then padding. `Write` and `Data` are followed
//! by raw payload, which this layer never sees. Each request gets one reply, in order.

use std::borrow::Cow;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Error, ErrorKind, Result};

use crate::identity::EngineId;
use crate::limits::MAX_NOTIFICATION_BYTES;
use crate::plan::Extent;
use crate::rdma::wire::{Answer, Ask, Spot};

const MAGIC: [u8; 6] = *b"TWEIR\0";
const VERSION: u16 = 2;

/// The start of a connection, and of a handle.
pub(crate) const PREAMBLE: [u8; 8] = {
    let ([a, b, c, d, e, f], [low, high]) = (MAGIC, VERSION.to_le_bytes());
    [a, b, c, d, e, f, low, high]
};

/// The longest frame from a peer that has proved nothing.
pub(crate) const MAX_STRANGER_FRAME_BYTES: usize = 128;
/// The longest frame: a notification, or the places of a region's tensors.
pub(crate) const MAX_FRAME_BYTES: usize = MAX_NOTIFICATION_BYTES + (512 << 10);
/// The most requests that one end may have unanswered.
pub(crate) const MAX_REQUESTS: usize = 256;
/// The most payload that may be unanswered when a chunk is asked for: enough for 100 Gb/s over 600 us.
pub(crate) const WINDOW_BYTES: usize = 8 << 20;
/// The most indices and spans that those requests may list together.
pub(crate) const MAX_LISTED: usize = 16_384;

const LENGTH_BYTES: usize = size_of::<u32>();
/// Payload starts on a cache line of the stream, and so of a ring.
const PAYLOAD_ALIGN: u64 = 64;

pub(crate) type Proof = [u8; 32];
pub(crate) type Nonce = [u8; 16];

/// An opened handle, on one connection. A slot is reused, but with a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Token {
    pub(crate) slot: u32,
    pub(crate) generation: u32,
}

/// Where a tensor is: in which of its owner's slabs or exports.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) id: u64,
    pub(crate) offset: usize,
}

/// An export's id and ticket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Exported {
    pub(crate) id: u64,
    pub(crate) device: [u8; 16],
    pub(crate) len_bytes: usize,
    pub(crate) handle: Vec<u8>,
}

/// What a peer may map of a handle's tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Offer {
    Nothing,
    /// Nothing, although some are device memory and the peer is on this host.
    Unshareable,
    Places {
        places: Vec<Place>,
        exports: Vec<Exported>,
    },
    /// Nothing, but a NIC that is near this place is best for them.
    Near(Spot),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) engine: EngineId,
    pub(crate) pid: u32,
    /// Grows each time that an engine gives up a connection and dials again.
    pub(crate) attempt: u64,
    pub(crate) nonce: Nonce,
}

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Closed,
    WrongKey,
    ReadOnly,
    OutOfRange,
    TooManyHandles,
    InboxFull,
    PathForbidden,
    DeviceFailed,
    OutOfStaging,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message<'a> {
    Hello(Hello),

    Open {
        grant: u64,
        part: Option<u32>,
        proof: Proof,
    },
    Read {
        token: Token,
        extent: Extent<'a>,
    },
    Write {
        token: Token,
        extent: Extent<'a>,
        streaming: bool,
    },
    Notify {
        channel: u64,

        #[serde(serialize_with = "serde_bytes::serialize", deserialize_with = "owned_bytes")]
        payload: Cow<'a, [u8]>,
    },

    /// Answers `Open`. Unless it `is_ready`, the token must not be used before `Ready`.
    Opened {
        token: Token,
        proof: Proof,
        offer: Offer,
        is_ready: bool,
    },
    /// Answers `Read`.
    Data,
    /// Answers `Write` once its bytes are in place, and `Notify` once it is queued.
    Done,
    Refused(Refusal),

    /// Says that a token is closed. It answers nothing.
    Recall(Token),
    /// Says that the device work that a token's tensors waited for has run. It answers nothing.
    Ready(Token),

    /// These have a window of their own, and are answered in any order.
    Ask(Ask),
    Answer(Answer),
}

/// The peer does not follow the protocol.
pub(crate) fn violation(what: impl Display) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("it broke the protocol ({what})"))
}

pub(crate) fn check_preamble(preamble: &[u8; 8], who: &str) -> Result<()> {
    let [magic @ .., low, high] = *preamble;
    match u16::from_le_bytes([low, high]) {
        _ if magic != MAGIC => {
            Err(Error::new(ErrorKind::PeerLost, format_args!("{who} is not a Tensorweir engine")))
        }
        VERSION => Ok(()),
        other => Err(Error::new(
            ErrorKind::Mismatch,
            format_args!(
                "{who} speaks protocol version {other} and this process version {VERSION}; \
                 install the same release of Tensorweir at both ends"
            ),
        )),
    }
}

/// Bytes waiting to be sent.
#[derive(Default)]
pub(crate) struct Encoder {
    pub(crate) bytes: Vec<u8>,
    /// How many bytes went before `bytes`.
    pub(crate) offset: u64,
}

impl Encoder {
    pub(crate) fn push(&mut self, message: &Message<'_>) {
        let start = self.bytes.len();
        self.bytes.extend([0; LENGTH_BYTES]);
        self.bytes = postcard::to_extend(message, std::mem::take(&mut self.bytes))
            .expect("plain data always encodes");
        if let Message::Write { .. } | Message::Data = message {
            let end = (self.offset + self.bytes.len() as u64).next_multiple_of(PAYLOAD_ALIGN);
            self.bytes.resize((end - self.offset) as usize, 0);
        }
        let len = (self.bytes.len() - start - LENGTH_BYTES) as u32;
        self.bytes[start..start + LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
    }
}

/// The length of the frame at the start of `bytes`, as far as it can be told, and its message if
/// all of it is there.
pub(crate) fn decode(bytes: &[u8], most_bytes: usize) -> Result<(usize, Option<Message<'static>>)> {
    let Some((len, rest)) = bytes.split_first_chunk() else { return Ok((LENGTH_BYTES, None)) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > most_bytes {
        return Err(violation(format_args!("a frame of {len} bytes")));
    }
    let message = rest.get(..len).map(postcard::from_bytes).transpose().map_err(violation)?;
    Ok((LENGTH_BYTES + len, message))
}

/// One copy, where serde would take a byte at a time.
fn owned_bytes<'de, 'a, D: serde::Deserializer<'de>>(from: D) -> Result<Cow<'a, [u8]>, D::Error> {
    serde_bytes::deserialize::<Vec<u8>, _>(from).map(Cow::Owned)
}
