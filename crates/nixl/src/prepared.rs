//! [`Prepared`]: a list whose addresses have been resolved, to choose from by index.
//!
//! Descriptors that follow each other at one stride are kept as one run. So a cache of millions of
//! blocks takes a run for each layer, however the program listed it.

use std::sync::Arc;

use tensorweir_transfer::Blocks;

use crate::pairs::Pairs;
use crate::remote::Remote;
use crate::table::{Entry, Resolver};
use crate::{Desc, Result, Status, Strided, raw};

/// A list with this many runs has little order, and is given room for the worst at once.
const MANY_RUNS: usize = 1 << 16;

/// Fewer blocks than this are not worth remembering as a [`Choice`].
const LEAST_CHOICE: usize = 2;

#[derive(Clone, Copy)]
struct Run {
    offset: u64,
    len: u64,
    stride: u64,
    /// The index of its first descriptor.
    first: u32,
    count: u32,
    place: u32,
}

impl Run {
    #[inline]
    fn has(&self, index: u64) -> bool {
        index.wrapping_sub(self.first.into()) < self.count.into()
    }

    /// Indices lie in the program's own array, so one may have changed since it was checked. The
    /// engine checks the result.
    fn offsets(self, indices: &[u64]) -> impl ExactSizeIterator<Item = u64> {
        let origin = self.offset.wrapping_sub(self.stride.wrapping_mul(self.first.into()));
        indices.iter().map(move |index| index.wrapping_mul(self.stride).wrapping_add(origin))
    }
}

/// One side of the transfers that are made from it.
pub struct Prepared {
    pub(crate) owner: Arc<Remote>,
    /// Whether it is the side of the agent that starts them.
    pub(crate) is_local: bool,
    pub(crate) places: Vec<Arc<Entry>>,
    runs: Vec<Run>,
    /// For every `1 << shift` indices, the run of the first. About as long as `runs`.
    directory: Vec<u32>,
    shift: u32,
}

/// Runs, as they are gathered.
#[derive(Default)]
pub(crate) struct Runs(Vec<Run>);

impl Runs {
    fn count(&self) -> u32 {
        self.0.last().map_or(0, |run| run.first + run.count)
    }

    fn push(
        &mut self,
        (place, offset): (u32, u64),
        len: u64,
        stride: u64,
        count: u64,
    ) -> Result<()> {
        let first = self.count();
        let fitting = u32::try_from(count).ok().filter(|&count| count <= u32::MAX - first);
        let count = fitting.ok_or_else(|| {
            Status::InvalidParam.error(format_args!("a list holds at most {} blocks", u32::MAX))
        })?;
        self.0.push(Run { offset, len, stride, first, count, place });
        Ok(())
    }

    pub(crate) fn of_descs(resolver: &mut Resolver<'_>, descs: &[Desc]) -> Result<Self> {
        let (mut runs, mut index) = (Self::default(), 0);
        while let Some(&desc @ [address, len, device]) = descs.get(index) {
            let (place, offset) = resolver.resolve(index, desc)?;
            let rest = &descs[index + 1..];
            // How much further a descriptor can start, and still be in this place.
            let room = resolver.places[place as usize].desc[1] - offset - len;
            let stride = rest.first().map_or(0, |next| next[0].wrapping_sub(address));
            let mut distance = 0u64;
            // Field by field, since comparing arrays goes through memory and is several times slower.
            let follows = |next: &&Desc| {
                distance = distance.saturating_add(stride);
                let is_alike = next[1] == len && next[2] == device;
                distance <= room && is_alike && next[0] == address.wrapping_add(distance)
            };
            let count = 1 + rest.iter().take_while(follows).count();
            runs.push((place, offset), len, stride, count as u64)?;
            index += count;
            if runs.0.len() == MANY_RUNS {
                let mut roomy = raw::roomy(MANY_RUNS + descs.len() - index);
                roomy.append(&mut runs.0);
                runs.0 = roomy;
            }
        }
        runs.0.shrink_to_fit();
        Ok(runs)
    }

    pub(crate) fn of_strided(resolver: &mut Resolver<'_>, rows: &[Strided]) -> Result<Self> {
        let mut runs = Self::default();
        for (index, &[address, len, device, stride, count]) in rows.iter().enumerate() {
            if len == 0 || count == 0 || stride < len {
                return Err(Status::NotFound.error(format_args!(
                    "row {index} has {count} blocks of {len} bytes at a stride of {stride}; it \
                     needs at least one block of one byte, and a stride of at least a block"
                )));
            }
            let reach = (count - 1).saturating_mul(stride).saturating_add(len);
            runs.push(resolver.resolve(index, [address, reach, device])?, len, stride, count)?;
        }
        Ok(runs)
    }
}

impl Prepared {
    pub(crate) fn new(
        owner: Arc<Remote>,
        is_local: bool,
        places: Vec<Arc<Entry>>,
        runs: Runs,
    ) -> Result<Self> {
        let (count, Runs(runs)) = (u64::from(runs.count()), runs);
        if runs.is_empty() {
            return Err(Status::NotFound.error("the list has no descriptors"));
        }
        let shift = (count / runs.len() as u64).ilog2();
        let mut directory = Vec::with_capacity((count >> shift) as usize + 1);
        for (number, run) in runs.iter().enumerate() {
            let end = u64::from(run.first + run.count).div_ceil(1 << shift);
            directory.resize(end as usize, number as u32);
        }
        Ok(Self { owner, is_local, places, runs, directory, shift })
    }

    fn find(&self, index: u64) -> Option<Run> {
        let slot = usize::try_from(index >> self.shift).ok()?;
        let from = *self.directory.get(slot)? as usize;
        let to = self.directory.get(slot + 1).map_or(self.runs.len(), |&next| next as usize + 1);
        let near = &self.runs[from..to];
        let run = near[near.partition_point(|run| u64::from(run.first) <= index) - 1];
        run.has(index).then_some(run)
    }

    fn run_of(&self, indices: &[u64], at: usize) -> Result<Run> {
        self.find(indices[at]).ok_or_else(|| {
            Status::InvalidParam.error(format_args!(
                "{} index {}, at position {at}, is outside a list of {} descriptors",
                if self.is_local { "local" } else { "remote" },
                indices[at].cast_signed(),
                self.runs.last().map_or(0, |run| run.first + run.count)
            ))
        })
    }

    /// Pairs descriptor `own[i]` of this list with `theirs[i]` of the other, of which there are as many.
    pub(crate) fn pair(&self, own: &[u64], other: &Self, theirs: &[u64]) -> Result<Pairs> {
        let (mut pairs, mut at, mut latest) = (Pairs::default(), 0, Choice::default());
        while at < own.len() {
            let (local, remote) = (self.run_of(own, at)?, other.run_of(theirs, at)?);
            let len = Pairs::same_len(at, local.len, remote.len)?;
            let group = pairs.between(local.place, remote.place);
            let (own, theirs) = (&own[at..], &theirs[at..]);
            let known = group.is_empty().then(|| latest.repeated((local, own), (remote, theirs)));
            if let Some(blocks) = known.flatten() {
                at += latest.own.len();
                group.start_with(blocks);
                continue;
            }
            let stays = |&(&own, &theirs): &(&u64, &u64)| local.has(own) && remote.has(theirs);
            let count = 1 + own[1..].iter().zip(&theirs[1..]).take_while(stays).count();
            let (own, theirs) = (&own[..count], &theirs[..count]);
            if group.is_empty() && count >= LEAST_CHOICE && len > 0 {
                group.start_with(latest.replace((local, own), (remote, theirs))?);
            } else {
                group.extend(local.offsets(own), remote.offsets(theirs), len);
            }
            at += count;
        }
        Ok(pairs)
    }
}

/// Some blocks of two runs, counted from the start of each. Programs mostly choose the same blocks
/// of every layer, and the layers then share one selection, which is copied and checked once.
#[derive(Default)]
struct Choice {
    own: Vec<u64>,
    theirs: Vec<u64>,
    /// With the length of a block and the runs' counts, for which it is known to be right.
    blocks: Option<(Blocks, (u64, u32, u32))>,
}

/// A run, and indices into its list.
type Side<'a> = (Run, &'a [u64]);

impl Choice {
    fn placed(blocks: &Blocks, local: Run, remote: Run) -> Blocks {
        let blocks = blocks.clone().local_layout(local.stride, local.offset);
        blocks.remote_layout(remote.stride, remote.offset)
    }

    fn replace(&mut self, local: Side<'_>, remote: Side<'_>) -> Result<Blocks> {
        [self.own, self.theirs] = [local, remote].map(|(run, indices)| {
            indices.iter().map(|index| index.wrapping_sub(run.first.into())).collect()
        });
        let blocks = Blocks::new(local.0.len, &self.theirs, &self.own)?;
        let (blocks, _) =
            self.blocks.insert((blocks, (local.0.len, local.0.count, remote.0.count)));
        Ok(Self::placed(blocks, local.0, remote.0))
    }

    /// Its blocks in these runs, if that is what the indices start with.
    fn repeated(&self, local: Side<'_>, remote: Side<'_>) -> Option<Blocks> {
        let (blocks, sizes) = self.blocks.as_ref()?;
        let starts_with = |(run, indices): Side<'_>, known: &[u64]| {
            let difference =
                |(index, known): (&u64, &u64)| index.wrapping_sub(run.first.into()) ^ known;
            // In parts, so that the loop is vectorised and a mismatch still ends it early.
            let mut parts = indices.chunks(64).zip(known.chunks(64));
            indices.len() >= known.len()
                && parts
                    .all(|(a, b)| a.iter().zip(b).map(difference).fold(0, |all, it| all | it) == 0)
        };
        let is_same = *sizes == (local.0.len, local.0.count, remote.0.count)
            && starts_with(local, &self.own)
            && starts_with(remote, &self.theirs);
        is_same.then(|| Self::placed(blocks, local.0, remote.0))
    }
}
