//! Plans: what a transfer will move, checked once before any byte does.
//!
//! Below this module a segment is known to fit both its ends, and no two bytes of a plan to share
//! a destination. Selections stay as compact as the caller gave them.

mod overlap;
mod selection;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use selection::Side;
pub use selection::{Blocks, Selection, Spans};
use tensorweir_memory::{Device, Error, ErrorKind, Result};
pub(crate) use window::{
    Bound, Cursor, Extent, MAX_CHUNK_BYTES, MAX_CHUNK_SPANS, Pattern, Piece, Window,
};

use crate::limits::{self, MAX_IN_FLIGHT, MAX_PLAN_SPANS};
use crate::staging::device_of;
use crate::{DType, Handle, Peer, Tensors};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// One read or write of a batch.
#[derive(Clone)]
pub struct Op {
    direction: Direction,
    handle: Handle,
    local: Tensors,
    selection: Selection,
}

impl Op {
    /// Copies the handle's tensors into `local`.
    pub fn read(handle: &Handle, local: impl Into<Tensors>) -> Self {
        let (handle, local) = (handle.clone(), local.into());
        Self { direction: Direction::Read, handle, local, selection: Selection::Whole }
    }

    /// Copies `local` into the handle's tensors.
    pub fn write(handle: &Handle, local: impl Into<Tensors>) -> Self {
        Self { direction: Direction::Write, ..Self::read(handle, local) }
    }

    /// Moves only these bytes of each tensor.
    #[must_use]
    pub fn select(self, selection: impl Into<Selection>) -> Self {
        Self { selection: selection.into(), ..self }
    }
}

/// An [`Op`] that was found to be right.
pub(crate) struct Segment {
    pub(crate) direction: Direction,
    pub(crate) handle: Handle,
    pub(crate) local: Tensors,
    pub(crate) selection: Selection,
    pub(crate) len_bytes: u64,
    /// The first device among the local tensors, other than the host.
    pub(crate) device: Option<Device>,
}

impl Segment {
    fn new(Op { direction, handle, local, selection }: Op) -> Result<Self> {
        local.check_open()?;
        if direction == Direction::Write && !handle.is_writable() {
            return Err(Error::new(
                ErrorKind::Access,
                format_args!(
                    "the handle is read-only; its owner, {}, must register it as writable",
                    Peer::owner_of(&handle)
                ),
            ));
        }
        let layout = handle.layout();
        if layout.lens.len() != local.memories.len() {
            return Err(Error::invalid(format_args!(
                "the number of tensors differs: the handle has {} and the local side {}",
                layout.lens.len(),
                local.memories.len()
            )));
        }
        let mut len_bytes = 0u64;
        for (tensor, (memory, &remote_len)) in local.memories.iter().zip(&layout.lens).enumerate() {
            if direction == Direction::Read && !memory.is_writable() {
                return Err(Error::invalid(format_args!(
                    "local tensor {tensor} is read-only, so it cannot be a destination"
                )));
            }
            selection.check_fits(Side::Remote, tensor, remote_len)?;
            selection.check_fits(Side::Local, tensor, memory.len_bytes())?;
            if let Selection::Whole = selection {
                let (remote, own) = (&layout.forms[tensor], &local.forms[tensor]);
                let dtypes = [&remote.dtype, &own.dtype];
                let dtypes_fit = dtypes[0] == dtypes[1] || dtypes.contains(&&DType::U8);
                let own_len = memory.len_bytes();
                if remote_len != own_len || !dtypes_fit {
                    let what = if dtypes_fit { "size" } else { "dtype" };
                    return Err(Error::invalid(format_args!(
                        "the {what} of tensor {tensor} differs: the remote one is {remote} \
                         ({remote_len} bytes) and the local one {own} ({own_len} bytes)"
                    )));
                }
            }
            len_bytes =
                len_bytes.saturating_add(selection.bytes_each().unwrap_or(remote_len as u64));
        }
        let device = device_of(&local.memories);
        Ok(Self { direction, handle, local, selection, len_bytes, device })
    }

    pub(crate) fn is_write(&self) -> bool {
        self.direction == Direction::Write
    }

    pub(crate) fn destination(&self) -> Side {
        match self.direction {
            Direction::Read => Side::Local,
            Direction::Write => Side::Remote,
        }
    }

    fn spans(&self) -> usize {
        self.selection.pieces() * self.local.memories.len()
    }
}

/// Everything that one transfer moves.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) segments: Vec<Segment>,
    pub(crate) len_bytes: u64,
    pub(crate) spans: usize,
}

impl Plan {
    pub(crate) fn new(ops: impl IntoIterator<Item = Op>) -> Result<Self> {
        let mut plan = Self::default();
        let mut ops = ops.into_iter().peekable();
        while let Some(op) = ops.next() {
            let (index, alone) = (plan.segments.len(), ops.peek().is_none());
            let segment = Segment::new(op).map_err(|error| match (index, alone) {
                (0, true) => error,
                _ => Error::new(error.kind(), format_args!("operation {index}: {error}")),
            })?;
            plan.len_bytes = plan.len_bytes.saturating_add(segment.len_bytes);
            plan.spans += segment.spans();
            plan.segments.push(segment);
            limits::check(plan.spans, MAX_PLAN_SPANS, "spans in one transfer")?;
            limits::check(plan.segments.len(), MAX_IN_FLIGHT, "operations in one transfer")?;
        }
        overlap::check(&plan.segments)?;
        Ok(plan)
    }

    /// A plan that moves nothing, but succeeds only if the handle's owner answers for it.
    pub(crate) fn probe(handle: &Handle) -> Self {
        let Op { direction, handle, local, selection } = Op::read(handle, Tensors::default());
        let segments =
            vec![Segment { direction, handle, local, selection, len_bytes: 0, device: None }];
        Self { segments, ..Self::default() }
    }
}
