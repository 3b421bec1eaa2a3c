//! Descriptors: ranges of memory, as programs name them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::envelope::Envelope;

/// An address, a length and a device's number.
pub type Desc = [u64; 3];

/// A descriptor, then a stride and a count: that many like it, each a stride after the last.
pub type Strided = [u64; 5];

/// Descriptors in one list, unless it is strided.
pub const MAX_DESCS: usize = 1 << 27;

const SERIALIZED: Envelope =
    Envelope { label: b"TWNXDSC1", what: "the descriptor list", most_bytes: MAX_DESCS * 3 };

/// What a descriptor's address lies in. The numbers are NIXL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// The host's memory.
    Dram,
    /// A GPU's memory.
    Vram,
    /// A block device, which cannot be registered.
    Block,
    /// An object store, which cannot be registered.
    Object,
    /// A file, which cannot be registered.
    File,
}

impl Kind {
    /// Every kind, by its number.
    pub const ALL: [Self; 5] = [Self::Dram, Self::Vram, Self::Block, Self::Object, Self::File];

    pub(crate) fn show(self, [address, len, device]: Desc) -> impl fmt::Display {
        let kind = format!("{self:?}").to_uppercase();
        format!("{len} bytes of {kind} at {address:#x} on device {device}")
    }
}

/// What a list is for, which decides what stands beside each descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// Nothing.
    Transfer,
    /// Bytes of the program's own.
    Registration,
    /// An agent's name.
    Remote,
}

/// A list of descriptors of one kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Descs {
    /// What they lie in.
    pub kind: Kind,
    /// What they are for.
    pub form: Form,
    /// The descriptors.
    pub rows: Vec<Desc>,
    /// What stands beside the first so many, end to end, and where each ends.
    tags: Vec<u8>,
    tag_ends: Vec<usize>,
}

impl Descs {
    /// A list of these descriptors, with nothing beside them.
    pub fn new(kind: Kind, form: Form, rows: Vec<Desc>) -> Self {
        Self { kind, form, rows, tags: Vec::new(), tag_ends: Vec::new() }
    }

    fn tag_range(&self, index: usize) -> std::ops::Range<usize> {
        let end = |index| self.tag_ends.get(index).copied().unwrap_or(self.tags.len());
        index.checked_sub(1).map_or(0, end)..end(index)
    }

    /// What stands beside a descriptor.
    pub fn tag(&self, index: usize) -> &[u8] {
        self.tags.get(self.tag_range(index)).unwrap_or_default()
    }

    /// Sets what stands beside a descriptor.
    pub fn set_tag(&mut self, index: usize, tag: &[u8]) {
        if self.tag(index) != tag {
            self.tag_ends.resize(self.tag_ends.len().max(index + 1), self.tags.len());
            let old = self.tags.splice(self.tag_range(index), tag.iter().copied()).len();
            self.tag_ends[index..].iter_mut().for_each(|end| *end = *end - old + tag.len());
        }
    }

    /// Removes a descriptor, which must be there.
    pub fn remove(&mut self, index: usize) {
        self.set_tag(index, &[]);
        self.rows.remove(index);
        if index < self.tag_ends.len() {
            self.tag_ends.remove(index);
        }
    }

    /// The list as bytes, to send by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        SERIALIZED.seal(self)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let list: Self = SERIALIZED.open(bytes)?;
        let is_sound = list.tag_ends.is_sorted()
            && list.tag_ends.len() <= list.rows.len()
            && list.tag_ends.last().copied().unwrap_or(0) == list.tags.len();
        is_sound.then_some(list).ok_or_else(|| SERIALIZED.refuse("its parts disagree"))
    }
}

impl PartialEq for Descs {
    fn eq(&self, other: &Self) -> bool {
        let tagged = self.tag_ends.len().max(other.tag_ends.len());
        (self.kind, self.form, &self.rows) == (other.kind, other.form, &other.rows)
            && (0..tagged).all(|index| self.tag(index) == other.tag(index))
    }
}
