//! Turning pairs of descriptors into the engine's operations: one for each two registrations.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorweir_transfer::{Blocks, Op, Selection, Spans};

use crate::table::{Entry, Resolver};
use crate::{Desc, Result, Status};

/// Which way bytes go, as the agent that starts a transfer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// From the remote side to the local one.
    Read,
    /// From the local side to the remote one.
    Write,
}

/// The pieces between one local place and one remote place, by offset.
#[derive(Default)]
pub(crate) struct Group {
    places: (u32, u32),
    local: Vec<u64>,
    remote: Vec<u64>,
    /// Of every piece while they are equal, and then `lens` has each one's.
    len: u64,
    lens: Vec<u64>,
    /// Stands for all of the above, until more is added.
    ready: Option<Selection>,
}

impl Group {
    pub(crate) fn is_empty(&self) -> bool {
        self.local.is_empty() && self.ready.is_none()
    }

    /// Gives an empty group these pieces.
    pub(crate) fn start_with(&mut self, blocks: Blocks) {
        self.ready = Some(blocks.into());
    }

    #[cold]
    fn unpack(&mut self, selection: &Selection) {
        selection.for_each(|remote, local, len| self.extend([local], [remote], len));
    }

    #[inline]
    pub(crate) fn extend(
        &mut self,
        local: impl IntoIterator<Item = u64>,
        remote: impl IntoIterator<Item = u64>,
        len: u64,
    ) {
        if let Some(ready) = self.ready.take() {
            self.unpack(&ready);
        }
        let before = self.local.len();
        self.local.extend(local);
        self.remote.extend(remote);
        if before == 0 {
            self.len = len;
        } else if len != self.len || !self.lens.is_empty() {
            self.lens.resize(before, self.len);
            self.lens.resize(self.local.len(), len);
        }
    }

    fn into_selection(mut self) -> Result<Selection> {
        if let Some(ready) = self.ready {
            return Ok(ready);
        }
        if self.len == 0 || !self.lens.is_empty() {
            self.lens.resize(self.local.len(), self.len);
            return Ok(Spans::new(self.remote, self.local, self.lens)?.into());
        }
        let [local, remote] = [&mut self.local, &mut self.remote].map(|side| to_indices(side));
        let blocks = Blocks::new(self.len, self.remote, self.local)?;
        Ok(blocks.local_layout(local.0, local.1).remote_layout(remote.0, remote.1).into())
    }
}

/// Turns offsets into indices of the coarsest power of two that they allow, which takes no
/// division. Returns that stride, and the offset of index 0.
fn to_indices(offsets: &mut [u64]) -> (u64, u64) {
    let first = offsets[0];
    let shift =
        offsets.iter().fold(1 << 40, |bits, offset| bits | (offset ^ first)).trailing_zeros();
    offsets.iter_mut().for_each(|offset| *offset >>= shift);
    (1 << shift, first & ((1 << shift) - 1))
}

/// A transfer's pieces, as they are gathered.
#[derive(Default)]
pub(crate) struct Pairs {
    groups: Vec<Group>,
    by_places: FxHashMap<(u32, u32), usize>,
    latest: usize,
}

impl Pairs {
    #[inline]
    pub(crate) fn same_len(at: usize, local: u64, remote: u64) -> Result<u64> {
        if local == remote {
            return Ok(local);
        }
        Err(Status::InvalidParam.error(format_args!(
            "at position {at}, the local descriptor has {local} bytes and the remote one {remote}"
        )))
    }

    #[inline]
    pub(crate) fn between(&mut self, local: u32, remote: u32) -> &mut Group {
        let places = (local, remote);
        if self.groups.get(self.latest).is_none_or(|group| group.places != places) {
            self.latest = match self.groups.len() {
                // The first is kept out of the map, so that a small transfer makes none.
                0 => 0,
                _ if self.groups[0].places == places => 0,
                count => *self.by_places.entry(places).or_insert(count),
            };
            if self.latest == self.groups.len() {
                self.groups.push(Group { places, ..Group::default() });
            }
        }
        &mut self.groups[self.latest]
    }

    /// Pairs two lists of one length, in order.
    pub(crate) fn of_lists(
        (own, local): (&mut Resolver<'_>, &[Desc]),
        (theirs, remote): (&mut Resolver<'_>, &[Desc]),
    ) -> Result<Self> {
        let mut pairs = Self::default();
        for (at, (&local, &remote)) in local.iter().zip(remote).enumerate() {
            let len = Self::same_len(at, local[1], remote[1])?;
            let (local, remote) = (own.resolve(at, local)?, theirs.resolve(at, remote)?);
            pairs.between(local.0, remote.0).extend([local.1], [remote.1], len);
        }
        Ok(pairs)
    }

    /// Takes the registrations that the places on each side stand for.
    pub(crate) fn into_legs(self, own: &[Arc<Entry>], theirs: &[Arc<Entry>]) -> Result<Vec<Leg>> {
        let leg = |group: Group| {
            let (local, remote) = (&own[group.places.0 as usize], &theirs[group.places.1 as usize]);
            let (local, remote) = (local.clone(), remote.clone());
            Ok(Leg { local, remote, selection: group.into_selection()? })
        };
        self.groups.into_iter().map(leg).collect()
    }
}

/// What moves between two registrations.
pub(crate) struct Leg {
    local: Arc<Entry>,
    remote: Arc<Entry>,
    selection: Selection,
}

impl Leg {
    pub(crate) fn op(&self, operation: Operation) -> Op {
        let local = self.local.region.as_ref().expect("the local side is from our own table");
        let op = match operation {
            Operation::Read => Op::read(&self.remote.handle, local),
            Operation::Write => Op::write(&self.remote.handle, local),
        };
        op.select(self.selection.clone())
    }

    /// Its pieces, counting as one those that follow each other on both sides.
    pub(crate) fn joined_pieces(&self) -> usize {
        let (mut count, mut ends) = (0, None);
        self.selection.for_each(|remote, local, len| {
            count += usize::from(ends != Some((remote, local)));
            ends = Some((remote.wrapping_add(len), local.wrapping_add(len)));
        });
        count
    }
}

/// The legs with only the last of the pieces that have one destination, if any share one. NIXL
/// lets programs list a padding block many times, and the engine writes no byte twice.
pub(crate) fn without_repeats(legs: &[Leg], operation: Operation) -> Option<Vec<Leg>> {
    let (mut written, mut kept, mut has_repeats) = (FxHashSet::default(), Vec::new(), false);
    for leg in legs.iter().rev() {
        let (mut pieces, mut group) = (Vec::new(), Group::default());
        leg.selection.for_each(|remote, local, len| pieces.push((remote, local, len)));
        for (remote, local, len) in pieces.into_iter().rev() {
            let ([start, _, device], offset) = match operation {
                Operation::Read => (leg.local.desc, local),
                Operation::Write => (leg.remote.desc, remote),
            };
            match written.insert([start.wrapping_add(offset), len, device]) {
                true => group.extend([local], [remote], len),
                false => has_repeats = true,
            }
        }
        let (local, remote) = (leg.local.clone(), leg.remote.clone());
        kept.push(Leg { local, remote, selection: group.into_selection().ok()? });
    }
    has_repeats.then_some(kept)
}
