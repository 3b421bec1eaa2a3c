//! Which part of a whole tensor a process holds.
//!
//! Every kind of [`Placement`] comes down to a [`Part`]: for each dimension, the runs of the whole's
//! indices that are held, in ascending order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Error, Result};
use tensorweir_transfer::limits::{self, MAX_DIMENSIONS};

/// Runs along one dimension of one tensor.
const MAX_RUNS: usize = 65_536;

/// One division of a tensor, as one dimension of a device mesh makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The dimension that is divided.
    pub dim: usize,
    /// Into how many chunks. As with `torch.chunk`, the last ones may be shorter or empty.
    pub count: usize,
    /// Which of them is held.
    pub index: usize,
    /// 1, or into how many pieces the dimension is cut first, each to be divided by itself. That
    /// is how FSDP shards what tensor parallelism has sharded already.
    pub split_factor: usize,
}

/// Where a tensor lies in the whole of its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// It is the whole.
    #[default]
    Whole,
    /// It is a box of the whole.
    Slice {
        /// The index of its first element.
        offset: Vec<usize>,
        /// The whole's shape, if it is known.
        whole: Option<Vec<usize>>,
    },
    /// It is what remains of the whole after some divisions.
    Sharded {
        /// The whole's shape.
        whole: Vec<usize>,
        /// The divisions, in order.
        shards: Vec<Shard>,
    },
}

impl Placement {
    /// A box that starts at this index, of a whole of any shape.
    pub fn at(offset: impl Into<Vec<usize>>) -> Self {
        Self::Slice { offset: offset.into(), whole: None }
    }

    /// What a tensor of this shape holds.
    pub(crate) fn part(&self, shape: &[usize]) -> Result<Part> {
        let boxed = |offset: &[usize], shape: &[usize]| -> Vec<Runs> {
            let run = |(&start, &len): (&usize, &usize)| {
                (len > 0).then(|| start..start.saturating_add(len)).into_iter().collect()
            };
            offset.iter().zip(shape).map(run).collect()
        };
        let all = |shape: &[usize]| boxed(&vec![0; shape.len()], shape);
        let part = match self {
            Self::Whole => Part { whole: Some(shape.to_vec()), runs: all(shape) },
            Self::Slice { offset, .. } if offset.len() != shape.len() => {
                return Err(Error::invalid(format_args!(
                    "its offset {offset:?} needs one index for each dimension of its shape {shape:?}"
                )));
            }
            Self::Slice { offset, whole } => {
                Part { whole: whole.clone(), runs: boxed(offset, shape) }
            }
            Self::Sharded { whole, shards } => {
                let mut runs = all(whole);
                shards.iter().try_for_each(|shard| shard.divide(&mut runs))?;
                Part { whole: Some(whole.clone()), runs }
            }
        };
        part.check(shape).map(|()| part)
    }
}

/// Chunk `index` of `count` of a range, as `torch.chunk` cuts it.
fn chunk(range: &Range<usize>, count: usize, index: usize) -> Range<usize> {
    let step = range.len().div_ceil(count);
    let edge = |index: usize| range.start + step.saturating_mul(index).min(range.len());
    edge(index)..edge(index + 1)
}

impl Shard {
    fn divide(self, dims: &mut [Runs]) -> Result<()> {
        let Self { dim, count, index, split_factor } = self;
        let is_sound = index < count && (1..=MAX_RUNS).contains(&split_factor);
        let Some(runs) = dims.get_mut(dim).filter(|_| is_sound) else {
            return Err(Error::invalid(format_args!("it cannot be divided by {self:?}")));
        };
        let (held, mut kept) = (0..runs.iter().map(Range::len).sum(), Runs::new());
        let (mut rest, mut passed) = (runs.iter().peekable(), 0);
        for piece in 0..split_factor {
            let mut wanted = chunk(&chunk(&held, split_factor, piece), count, index);
            while let Some(&run) = rest.peek().filter(|_| !wanted.is_empty()) {
                let end = wanted.end.min(passed + run.len());
                if wanted.start < end {
                    let found = run.start + (wanted.start - passed)..run.start + (end - passed);
                    match kept.last_mut() {
                        Some(last) if last.end == found.start => last.end = found.end,
                        _ => kept.push(found),
                    }
                    wanted.start = end;
                } else {
                    passed += run.len();
                    rest.next();
                }
            }
        }
        *runs = kept;
        Ok(())
    }
}

pub(crate) type Runs = Vec<Range<usize>>;

/// The elements of a whole that one tensor holds: the product of its dimensions' runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) whole: Option<Vec<usize>>,
    pub(crate) runs: Vec<Runs>,
}

impl Part {
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.iter().any(Vec::is_empty)
    }

    /// From its first index to its last, along each dimension.
    pub(crate) fn bounds(&self) -> Vec<Range<usize>> {
        let bound =
            |runs: &Runs| runs.first().zip(runs.last()).map_or(0..0, |(a, z)| a.start..z.end);
        self.runs.iter().map(bound).collect()
    }

    pub(crate) fn fits(&self, whole: &[usize]) -> bool {
        let is_inside = |(runs, &len): (&Runs, _)| runs.last().is_none_or(|run| run.end <= len);
        self.runs.len() == whole.len() && self.runs.iter().zip(whole).all(is_inside)
    }

    /// Refuses one that is not in order, or that a tensor of this shape cannot be.
    pub(crate) fn check(&self, shape: &[usize]) -> Result<()> {
        limits::check(self.runs.len(), MAX_DIMENSIONS, "dimensions")?;
        for runs in &self.runs {
            limits::check(runs.len(), MAX_RUNS, "runs of indices")?;
            if runs.iter().any(Range::is_empty) || !runs.is_sorted_by(|a, b| a.end <= b.start) {
                return Err(Error::invalid("its indices are out of range or out of order"));
            }
        }
        let held: Vec<usize> =
            self.runs.iter().map(|runs| runs.iter().map(Range::len).sum()).collect();
        // Frameworks give an empty shard any empty shape.
        if held != shape && !(self.is_empty() && shape.contains(&0)) {
            return Err(Error::invalid(format_args!(
                "its placement makes a part of shape {held:?}, but its tensor has shape {shape:?}"
            )));
        }
        match &self.whole {
            Some(whole) if !self.fits(whole) => Err(Error::invalid(format_args!(
                "its part {:?} is outside its whole shape {whole:?}",
                self.bounds()
            ))),
            _ => Ok(()),
        }
    }
}
