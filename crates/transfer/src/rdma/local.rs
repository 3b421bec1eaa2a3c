//! Whether this process's tensors are reached directly or through staging slots.

use std::sync::Arc;

use tensorweir_memory::{Error, Result, warn_once};

use super::nic::Nic;
use super::registration::{known_in_pool, register_in_pool};
use super::slots::Slots;
use super::trip::Local;
use crate::plan::Segment;
use crate::tensor::Source;

/// How a NIC reaches a segment's own tensors. Unless `may_wait`, only if that is known already.
///
/// Pool memory and a region's are registered. Any other is staged, since registering it for one
/// transfer would take longer than copying it.
pub(super) fn local(
    nic: &Nic,
    segment: &Segment,
    arena: Option<&Arc<Slots>>,
    may_wait: bool,
) -> Option<Result<Local>> {
    let memories = &segment.local.memories;
    let is_pool =
        || memories.iter().all(|memory| memory.len_bytes() == 0 || memory.slab().is_some());
    let direct = match &segment.local.source {
        Source::Region(region) if may_wait => Some(region.on_nics.register(nic, 0, memories)),
        Source::Region(region) => Some(region.on_nics.known(nic, 0, memories.len())?),
        _ => match known_in_pool(nic, memories) {
            None if is_pool() => Some(may_wait.then(|| register_in_pool(nic, memories))?),
            known => known.map(Ok),
        },
    };
    match direct {
        Some(Ok(keys)) => return Some(Ok(Local::Direct(keys))),
        Some(Err(cause)) => warn_staged(&cause),
        None => {}
    }
    let staged = |arena: Arc<Slots>| {
        let (memory, on_nics) = arena.arena.as_ref().expect("it is the arena");
        let keys = match may_wait {
            true => on_nics.register(nic, 0, std::slice::from_ref(memory)),
            false => on_nics.known(nic, 0, 1)?,
        };
        Some(keys.map(|keys| Local::Staged(arena.clone(), keys)))
    };
    if may_wait {
        Slots::arena().map_or_else(|cause| Some(Err(cause)), staged)
    } else {
        staged(arena?.clone())
    }
}

pub(super) fn warn_staged(cause: &Error) {
    warn_once!("memory is staged through the pool for rdma, which costs a copy: {cause}");
}
