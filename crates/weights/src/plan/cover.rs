//! Cutting a wanted part into [`Cell`]s: boxes that each source holds wholly or not at all.
//!
//! One dimension after another is cut at the edges of the sources that are still in play, so the
//! work grows with the cells and their holders, and not with the product of ranks and cells.

use std::ops::Range;
use std::rc::Rc;

use tensorweir_transfer::DType;

use crate::placement::Part;

/// Cells and holders that one plan may consider. It bounds what forged manifests can cost.
pub(super) const MAX_STEPS: usize = 1 << 25;

/// One rank's tensor of some name.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) rank: usize,
    pub(super) tensor: usize,
    pub(super) dtype: &'a DType,
    pub(super) part: &'a Part,
}

/// Where a cell starts in a contiguous tensor, and that tensor's strides, in bytes.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) offset: usize,
    pub(super) strides: Rc<[usize]>,
}

impl Place {
    fn start_of(part: &Part, element_bytes: usize) -> Self {
        let (mut strides, mut stride) = (vec![0; part.runs.len()], element_bytes);
        for (dim, runs) in part.runs.iter().enumerate().rev() {
            strides[dim] = stride;
            stride *= runs.iter().map(Range::len).sum::<usize>();
        }
        Self { offset: 0, strides: strides.into() }
    }

    fn advance(&mut self, dim: usize, steps: usize) {
        self.offset += steps * self.strides[dim];
    }
}

#[derive(Clone)]
pub(super) struct Holder {
    pub(super) rank: usize,
    pub(super) tensor: usize,
    pub(super) place: Place,
}

#[derive(Clone)]
pub(super) struct Cell {
    /// Of the target.
    pub(super) tensor: usize,
    pub(super) target: Place,
    pub(super) extents: Vec<usize>,
    pub(super) element_bytes: usize,
    /// Never empty.
    pub(super) holders: Vec<Holder>,
}

impl Cell {
    pub(super) fn len_bytes(&self) -> usize {
        self.extents.iter().product::<usize>() * self.element_bytes
    }

    /// Takes away its second half, unless it is one element.
    pub(super) fn split_off(&mut self) -> Option<Self> {
        let dim = self.extents.iter().position(|&extent| extent > 1)?;
        let (mut rest, kept) = (self.clone(), self.extents[dim] / 2);
        self.extents[dim] = kept;
        rest.extents[dim] -= kept;
        rest.target.advance(dim, kept);
        rest.holders.iter_mut().for_each(|holder| holder.place.advance(dim, kept));
        Some(rest)
    }
}

pub(super) enum Fault {
    /// No source holds this box of the whole.
    Gap(Vec<Range<usize>>),
    TooIntricate,
}

/// The cells of a target so far.
#[derive(Default)]
pub(super) struct Cover {
    pub(super) cells: Vec<Cell>,
    steps: usize,
}

struct Wanted<'a> {
    tensor: usize,
    part: &'a Part,
    element_bytes: usize,
    /// What the dimensions so far have been cut to.
    cut: Vec<Range<usize>>,
}

impl Cover {
    /// Adds the cells of a part. It and its sources are not empty, and agree in dtype and dimensions.
    pub(super) fn add(
        &mut self,
        tensor: usize,
        part: &Part,
        element_bytes: usize,
        sources: &[Source<'_>],
    ) -> Result<(), Fault> {
        let holders = sources.iter().map(|&Source { rank, tensor, part, .. }| {
            (part, Holder { rank, tensor, place: Place::start_of(part, element_bytes) })
        });
        let wanted = &mut Wanted { tensor, part, element_bytes, cut: Vec::new() };
        self.cut(wanted, Place::start_of(part, element_bytes), holders.collect())
    }

    fn spend(&mut self, steps: usize) -> Result<(), Fault> {
        self.steps += steps;
        if self.steps > MAX_STEPS { Err(Fault::TooIntricate) } else { Ok(()) }
    }

    fn cut(
        &mut self,
        wanted: &mut Wanted<'_>,
        mut target: Place,
        holders: Vec<(&Part, Holder)>,
    ) -> Result<(), Fault> {
        let (dim, &mut Wanted { tensor, part, element_bytes, .. }) =
            (wanted.cut.len(), &mut *wanted);
        if holders.is_empty() {
            return Err(Fault::Gap([&wanted.cut[..], &part.bounds()[dim..]].concat()));
        }
        let Some(runs) = part.runs.get(dim) else {
            let extents = wanted.cut.iter().map(Range::len).collect();
            let holders = holders.into_iter().map(|(_, holder)| holder).collect();
            self.cells.push(Cell { tensor, target, extents, element_bytes, holders });
            return Ok(());
        };

        let all = holders.iter().flat_map(|(held, _)| &held.runs[dim]).chain(runs);
        let mut edges: Vec<_> = all.flat_map(|run| [run.start, run.end]).collect();
        self.spend(edges.len() / 2)?;
        edges.sort_unstable();
        edges.dedup();
        let between = |run: &Range<usize>| {
            edges.partition_point(|&edge| edge < run.start)
                ..edges.partition_point(|&edge| edge < run.end)
        };
        let mut segments: Vec<_> = runs
            .iter()
            .flat_map(between)
            .map(|at| (edges[at]..edges[at + 1], Vec::new()))
            .collect();
        for (held, holder) in holders {
            let mut passed = 0;
            for run in &held.runs[dim] {
                let first = segments.partition_point(|(segment, _)| segment.start < run.start);
                for (segment, its) in
                    segments[first..].iter_mut().take_while(|(it, _)| it.end <= run.end)
                {
                    self.spend(1)?;
                    let mut holder = holder.clone();
                    holder.place.advance(dim, passed + (segment.start - run.start));
                    its.push((held, holder));
                }
                passed += run.len();
            }
        }
        for (segment, holders) in segments {
            let len = segment.len();
            wanted.cut.push(segment);
            self.cut(wanted, target.clone(), holders)?;
            wanted.cut.pop();
            target.advance(dim, len);
        }
        Ok(())
    }
}
