//! [`Home`]: where the saved version of a block is.

use std::sync::Arc;

use tensorweir_memory::{Memory, Result, Stream};

use super::core::Core;
use super::{Block, copy};
use crate::Part;
use crate::files::{self, Chunk, Spilled};

#[derive(Clone, Default)]
pub(super) enum Home {
    #[default]
    Zeros,
    Parts(Arc<[Part]>),
    Spilled(Arc<Spilled>),
    /// Below a GPU whose host has no budget.
    Pinned(Memory),
    /// Below a GPU whose host has one.
    Lower(Block),
}

impl Home {
    /// The work of filling host memory, for the homes that a host's cache has.
    pub(super) fn chunks(&self, into: &Memory, is_direct: bool) -> Vec<Chunk> {
        let clear = |(_, part): (usize, Memory)| -> Chunk {
            Box::new(move || {
                part.fill(0);
                Ok(())
            })
        };
        match self {
            Self::Zeros => files::cut(into).map(clear).collect(),
            Self::Parts(parts) => Part::chunks(parts, into, is_direct),
            Self::Spilled(range) => range.read(into, is_direct),
            Self::Pinned(_) | Self::Lower(_) => unreachable!("only a GPU's cache has these"),
        }
    }

    /// Fills any memory, on the calling thread.
    pub(super) fn read(&self, core: &Core, into: &Memory, stream: Option<&Stream>) -> Result<()> {
        match self {
            Self::Pinned(memory) => copy(into, memory, stream),
            Self::Lower(block) => core.lower().get(block, into, stream),
            _ if into.device().is_host() => {
                let is_direct = core.is_direct(&core.state.lock());
                files::run(self.chunks(into, is_direct))
            }
            _ => {
                let staged = into.device().staging(into.len_bytes())?;
                self.read(core, &staged, None)?;
                copy(into, &staged, stream)
            }
        }
    }
}
