//! [`Handle`]: plain bytes that name some tensors and carry the right to reach them.
//!
//! A peer proves that it knows a handle's *secret*, a hash of its key over its rights and layout.
//! So a handle with any field altered is simply a wrong key. The key of one tensor's handle is
//! derived from the list's, and does not lead back to it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Bytes, Error, Result};

use crate::checksum;
use crate::identity::{Origin, Space};
use crate::limits::{self, MAX_HANDLE_BYTES, MAX_TENSORS};
use crate::protocol::wire::{PREAMBLE, check_preamble};
use crate::tensor::Form;
use crate::{DType, Tensors};

pub(crate) type Secret = [u8; 32];

/// The tensors behind a handle.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) forms: Arc<[Form]>,
    /// Where each is in its owner's [`Space`].
    pub(crate) positions: Arc<[u64]>,
    pub(crate) lens: Vec<usize>,
    is_list: bool,
    digest: [u8; 32],
    is_apart: OnceLock<bool>,
}

impl Layout {
    fn new(forms: Arc<[Form]>, positions: Arc<[u64]>, is_list: bool) -> Result<Self> {
        limits::check(forms.len(), MAX_TENSORS, "tensors")?;
        if forms.len() != positions.len() || !(is_list || forms.len() == 1) {
            return Err(damaged("its parts disagree"));
        }
        let lens = forms.iter().map(Form::len_bytes).collect::<Result<_>>()?;
        let encoded = encode(&(&forms, &positions, is_list), Vec::new());
        limits::check(encoded.len(), MAX_HANDLE_BYTES / 2, "bytes of shapes and dtypes")?;
        let (digest, is_apart) = (blake3::hash(&encoded).into(), OnceLock::new());
        Ok(Self { forms, positions, lens, is_list, digest, is_apart })
    }

    /// Whether no two of the tensors share a byte.
    pub(crate) fn is_apart(&self) -> bool {
        *self.is_apart.get_or_init(|| {
            let all = self.positions.iter().zip(&self.lens).filter(|(_, len)| **len > 0);
            let mut ranges: Vec<_> = all.map(|(&at, &len)| (at, len as u64)).collect();
            ranges.sort_unstable();
            ranges.windows(2).all(|two| two[0].0.saturating_add(two[0].1) <= two[1].0)
        })
    }

    pub(crate) fn of(tensors: &Tensors) -> Result<Self> {
        let positions = tensors.memories.iter().map(|memory| Space::own().position(memory));
        Self::new(tensors.forms.clone(), positions.collect(), tensors.is_list)
    }
}

/// Which grant a handle opens, and how.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) grant: u64,
    /// The one tensor of the grant that this reaches, if not all.
    pub(crate) part: Option<u32>,
    pub(crate) writable: bool,
    pub(crate) key: [u8; 32],
}

type Encoded = (Arc<Origin>, Ticket, Arc<[Form]>, Arc<[u64]>, bool);

struct Inner {
    origin: Arc<Origin>,
    ticket: Ticket,
    layout: Arc<Layout>,
    secret: Secret,
}

/// What a peer needs to reach a region. Whoever has it has its rights, so send it as you would a
/// password. Clones are cheap.
#[derive(Clone)]
pub struct Handle(Arc<Inner>);

fn encode(value: &impl Serialize, buffer: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, buffer).expect("plain data always encodes")
}

fn damaged(cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("the handle is damaged: {cause}"))
}

impl Handle {
    pub(crate) fn new(origin: Arc<Origin>, ticket: Ticket, layout: Arc<Layout>) -> Self {
        let Ticket { grant, part, writable, key } = ticket;
        let covered = ("secret", origin.engine, grant, part, writable, layout.digest);
        let secret = blake3::keyed_hash(&key, &encode(&covered, Vec::with_capacity(80))).into();
        Self(Arc::new(Inner { origin, ticket, layout, secret }))
    }

    /// The handle as bytes, to send by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Inner { origin, ticket, layout, .. } = &*self.0;
        let (forms, positions) = (layout.forms.clone(), layout.positions.clone());
        let fields: Encoded = (origin.clone(), *ticket, forms, positions, layout.is_list);
        checksum::append(encode(&fields, PREAMBLE.to_vec()))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        limits::check(bytes.len(), MAX_HANDLE_BYTES, "bytes in a handle")?;
        let checked = checksum::strip(bytes).ok_or_else(|| damaged(checksum::WRONG))?;
        let (preamble, body) = checked.split_first_chunk().ok_or_else(|| damaged("too short"))?;
        check_preamble(preamble, "the handle's owner")?;
        let (origin, ticket, forms, positions, is_list): Encoded =
            postcard::from_bytes(body).map_err(damaged)?;
        Ok(Self::new(origin, ticket, Arc::new(Layout::new(forms, positions, is_list)?)))
    }

    /// How many tensors it reaches.
    pub fn len(&self) -> usize {
        self.0.layout.lens.len()
    }

    /// Whether it reaches an empty list.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether a list was registered, even of one tensor.
    pub fn is_list(&self) -> bool {
        self.0.layout.is_list
    }

    /// A handle that reaches only this tensor of the list.
    pub fn get(&self, index: usize) -> Option<Self> {
        let Inner { origin, ticket, layout, .. } = &*self.0;
        let form = layout.forms.get(index)?;
        if !layout.is_list {
            return Some(self.clone());
        }
        let part = index as u32;
        let key = blake3::keyed_hash(&ticket.key, &encode(&("part", part), Vec::new())).into();
        let layout = Layout::new([form.clone()].into(), [layout.positions[index]].into(), false);
        let ticket = Ticket { part: Some(part), key, ..*ticket };
        Some(Self::new(origin.clone(), ticket, Arc::new(layout.ok()?)))
    }

    fn common<T: PartialEq + ?Sized>(&self, field: impl Fn(&Form) -> &T) -> Option<&T> {
        let (first, rest) = self.0.layout.forms.split_first()?;
        rest.iter().all(|form| field(form) == field(first)).then(|| field(first))
    }

    /// The shape of its tensor, or of all its tensors if they agree.
    pub fn shape(&self) -> Option<&[usize]> {
        self.common(|form| &form.shape[..])
    }

    /// The dtype of its tensor, or of all its tensors if they agree.
    pub fn dtype(&self) -> Option<&DType> {
        self.common(|form| &form.dtype)
    }

    /// The size of all its tensors together.
    pub fn len_bytes(&self) -> u64 {
        self.0.layout.lens.iter().fold(0, |total, &len| total.saturating_add(len as u64))
    }

    /// Whether it allows writes.
    pub fn is_writable(&self) -> bool {
        self.0.ticket.writable
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.0.origin
    }

    pub(crate) fn ticket(&self) -> &Ticket {
        &self.0.ticket
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.0.secret
    }
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        self.0.secret == other.0.secret
    }
}

impl Eq for Handle {}

impl std::hash::Hash for Handle {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.0.origin.engine, self.0.ticket.grant, self.0.ticket.part).hash(state);
    }
}

/// Never shows the key.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.layout.forms[..] {
            [form] if !self.is_list() => write!(f, "Handle({form}")?,
            forms => write!(f, "Handle({} tensors, {}", forms.len(), Bytes(self.len_bytes()))?,
        }
        let rights = if self.is_writable() { "writable" } else { "read-only" };
        write!(f, ", {rights}, {})", crate::Peer::owner_of(self))
    }
}

impl Serialize for Handle {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
