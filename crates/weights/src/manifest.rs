//! [`Manifest`]: what one trainer rank has published, and the right to read it.
//!
//! ```text
//! | "TWWEIGHT" | format: u16 | postcard: (handle, entries) | checksum: 8 bytes |
//! ```
//!
//! The handle reaches the rank's distinct tensors and then its status. Every entry of a manifest
//! that exists is known to fit its tensor, so nothing that reads one checks again.

use std::fmt;
use std::sync::Arc;

use tensorweir_memory::{Bytes, Error, ErrorKind, Result};
use tensorweir_transfer::{DType, Handle, checksum, limits};

use crate::layout::{Entry, Layout};
use crate::version::STATUS_BYTES;

/// Bytes in a manifest. A weight adds about 40 and its name.
pub const MAX_MANIFEST_BYTES: usize = 16 << 20;

const MAGIC: &[u8] = b"TWWEIGHT";
const FORMAT: u16 = 1;

struct Inner {
    bytes: Vec<u8>,
    layout: Layout,
    /// One for each tensor of the layout.
    handles: Vec<Handle>,
    status: Handle,
}

/// What a worker needs to pull from one trainer rank. It stays good from version to version.
/// Whoever has it can read the weights, so send it as you would a password. Clones are cheap.
#[derive(Clone)]
pub struct Manifest(Arc<Inner>);

fn damaged(cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("the manifest is damaged: {cause}"))
}

impl Manifest {
    pub(crate) fn new(handle: &Handle, entries: &[Entry]) -> Result<Self> {
        let head = [MAGIC, &FORMAT.to_le_bytes()].concat();
        let bytes = postcard::to_extend(&(handle, entries), head).expect("plain data encodes");
        Self::from_bytes(&checksum::append(bytes))
    }

    /// The manifest as bytes, to send by any means.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        limits::check(bytes.len(), MAX_MANIFEST_BYTES, "bytes in a manifest")?;
        if !bytes.starts_with(MAGIC) {
            return Err(Error::invalid("these bytes are not a manifest of weights"));
        }
        let checked = checksum::strip(bytes).ok_or_else(|| damaged(checksum::WRONG))?;
        let rest = checked.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk);
        let (&format, body) = rest.ok_or_else(|| damaged("too short"))?;
        let format = u16::from_le_bytes(format);
        if format != FORMAT {
            return Err(Error::new(
                ErrorKind::Mismatch,
                format_args!(
                    "the manifest has format {format} and this Tensorweir reads format {FORMAT}; \
                     run the same release on trainers and workers"
                ),
            ));
        }
        let (handle, entries): (Handle, Vec<Entry>) =
            postcard::from_bytes(body).map_err(damaged)?;

        let mut handles: Vec<_> = (0..handle.len()).map_while(|index| handle.get(index)).collect();
        let status = handles.pop().filter(|status| {
            status.len_bytes() == STATUS_BYTES as u64 && handles.len() + 1 == handle.len()
        });
        let status = status.ok_or_else(|| damaged("it has no status"))?;
        let form = |handle: &Handle| Some((handle.dtype()?.clone(), handle.shape()?.to_vec()));
        let forms: Vec<_> = handles.iter().map_while(form).collect();
        for Entry { name, tensor, part } in &entries {
            let form = forms.get(*tensor).ok_or_else(|| Error::invalid("it has no tensor"));
            form.and_then(|(_, shape)| part.check(shape))
                .map_err(|cause| damaged(format_args!("{name:?}: {cause}")))?;
        }
        let layout = Layout { entries, forms };
        Ok(Self(Arc::new(Inner { bytes: bytes.to_vec(), layout, handles, status })))
    }

    /// The name, dtype and whole shape of each weight. A slice may not know that shape.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &DType, Option<&[usize]>)> {
        let Layout { entries, forms } = self.layout();
        entries.iter().map(|it| (&*it.name, &forms[it.tensor].0, it.part.whole.as_deref()))
    }

    /// The size of what this rank holds, with tied weights counted once.
    pub fn len_bytes(&self) -> u64 {
        self.0.handles.iter().fold(0, |total, handle| total.saturating_add(handle.len_bytes()))
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(crate) fn handle(&self, tensor: usize) -> &Handle {
        &self.0.handles[tensor]
    }

    pub(crate) fn status(&self) -> &Handle {
        &self.0.status
    }
}

impl PartialEq for Manifest {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.bytes == other.0.bytes
    }
}

impl Eq for Manifest {}

impl std::hash::Hash for Manifest {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.status.hash(state);
    }
}

/// Never shows the key.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Manifest({} weights, {})", self.layout().entries.len(), Bytes(self.len_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tensorweir_transfer::{Engine, Tensor, checksum};

    use super::*;
    use crate::plan::Plan;
    use crate::{Placement, Published, Shard, Weight};

    fn sample() -> (Vec<u8>, Layout) {
        let tensor = Tensor::zeros([4, 3], DType::F32, "test").unwrap();
        let shards = vec![Shard { dim: 0, count: 2, index: 1, split_factor: 2 }];
        let strided = Placement::Sharded { whole: vec![8, 3], shards };
        let weights = [Weight::new("a", &tensor).placed(strided), Weight::new("b", &tensor)];
        let published = Published::new(&Engine::new().unwrap(), &weights, 0).unwrap();
        (published.manifest().as_bytes().to_vec(), Layout::of(&weights[..1]).unwrap().0)
    }

    #[test]
    fn a_cut_or_another_format_is_refused_with_the_cause() {
        let (mut bytes, _) = sample();
        assert!((0..bytes.len()).all(|len| Manifest::from_bytes(&bytes[..len]).is_err()));
        bytes.truncate(bytes.len() - checksum::BYTES);
        bytes[MAGIC.len()] = 9;
        let error = Manifest::from_bytes(&checksum::append(bytes)).unwrap_err();
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("format 9"));
    }

    #[test]
    fn forged_entries_are_refused_or_plan_reads_of_exactly_the_target() {
        let (bytes, target) = sample();
        let edits = prop::collection::vec((0..40usize, prop_oneof![0..10u8, any::<u8>()]), 1..4);
        proptest!(ProptestConfig::with_cases(2000), |(edits in edits)| {
            let mut forged = bytes[..bytes.len() - checksum::BYTES].to_vec();
            edits.into_iter().for_each(|(back, byte)| *forged.iter_mut().nth_back(back).unwrap() = byte);
            let plan = Manifest::from_bytes(&checksum::append(forged)).and_then(|it| Plan::new(&[it], &target));
            prop_assert_eq!(plan.map_or(48, |plan| plan.len_bytes), 48);
        });
    }
}
