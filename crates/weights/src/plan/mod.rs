//! [`Plan`]: which bytes of which rank fill each byte of a target.
//!
//! It is made from layouts alone, so one serves every pull into tensors of the same layout.
//!
//! ```text
//! matching (names, shapes, dtypes) -> cover (cells, each with its holders) -> spreading -> reads
//! ```

mod cover;
mod matching;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use cover::Cell;
use tensorweir_memory::Result;
use tensorweir_transfer::limits::MAX_PLAN_SPANS;
use tensorweir_transfer::{Blocks, Handle, Op, Selection, Tensor, random};

use crate::Manifest;
use crate::layout::Layout;

/// Replicas share no cell that is smaller than this.
const SHARED_BYTES: usize = 1 << 20;
/// Bounds the blocks of one read.
const MAX_ROWS: usize = 1 << 20;
const MAX_BATCH_READS: usize = 1 << 16;

struct Read {
    handle: Handle,
    tensor: usize,
    /// The bytes of that tensor from the first that it writes to the last. Reads that are apart
    /// then need no search for overlap.
    reach: Range<usize>,
    selection: Selection,
}

pub(crate) struct Plan {
    reads: Vec<Read>,
    pub(crate) len_bytes: u64,
}

impl Plan {
    pub(crate) fn new(manifests: &[Manifest], target: &Layout) -> Result<Self> {
        let cells = matching::cells(manifests, target)?;
        let len_bytes: usize = cells.iter().map(Cell::len_bytes).sum();
        let mut cells = divide(cells, SHARED_BYTES.max(len_bytes / manifests.len() / 8));

        // Those with no choice go first, and then the largest, each to its least loaded holder.
        // Ties are broken differently in each worker.
        cells.sort_by_key(|cell| (cell.holders.len() > 1, Reverse(cell.len_bytes())));
        let (mut loads, turn) = (vec![0; manifests.len()], u32::from_ne_bytes(random()) as usize);
        let mut patterns = HashMap::new();
        let read = |cell: &Cell| {
            let cost = |rank: usize| (loads[rank], (rank + turn) % manifests.len());
            let holder = cell.holders.iter().min_by_key(|it| cost(it.rank)).expect("it has one");
            loads[holder.rank] += cell.len_bytes();
            let pattern = Pattern::of(cell, &holder.place.strides);
            let reach = cell.target.offset..cell.target.offset + pattern.local_reach();
            let handle = manifests[holder.rank].handle(holder.tensor).clone();
            let selection =
                if cell.len_bytes() as u64 == handle.len_bytes() && pattern.is_one_span() {
                    Selection::Whole
                } else {
                    let stride = pattern.unit(REMOTE) as u64;
                    let blocks = match patterns.get(&pattern) {
                        Some(known) => Blocks::clone(known),
                        None => {
                            let made = pattern.blocks()?;
                            patterns.entry(pattern).or_insert(made).clone()
                        }
                    };
                    blocks.remote_layout(stride, holder.place.offset as u64).into()
                };
            Ok(Read { handle, tensor: cell.tensor, reach, selection })
        };
        let reads = cells.iter().map(read).collect::<Result<_>>()?;
        Ok(Self { reads, len_bytes: len_bytes as u64 })
    }

    /// Its reads into tensors of its layout: one batch, unless that would pass the engine's limits.
    pub(crate) fn batches(&self, tensors: &[Tensor]) -> Vec<Vec<Op>> {
        let (mut batches, mut spans) = (Vec::<Vec<Op>>::new(), 0);
        for Read { handle, tensor, reach, selection } in &self.reads {
            let local = tensors[*tensor].memory().slice(reach.clone()).expect("a cell is inside");
            let op = Op::read(handle, Tensor::from(local)).select(selection.clone());
            spans += selection.pieces();
            match batches.last_mut() {
                Some(last) if spans <= MAX_PLAN_SPANS && last.len() < MAX_BATCH_READS => {
                    last.push(op)
                }
                _ => {
                    batches.push(vec![op]);
                    spans = selection.pieces();
                }
            }
        }
        batches
    }
}

/// Halves cells until replicas can share them evenly, and each fits in a selection.
fn divide(mut cells: Vec<Cell>, shared_bytes: usize) -> Vec<Cell> {
    let mut small = Vec::with_capacity(cells.len());
    while let Some(mut cell) = cells.pop() {
        let rows: usize = cell.extents.iter().rev().skip(1).product();
        let is_large =
            rows > MAX_ROWS || (cell.holders.len() > 1 && cell.len_bytes() > shared_bytes);
        match is_large.then(|| cell.split_off()).flatten() {
            Some(half) => cells.extend([half, cell]),
            None => small.push(cell),
        }
    }
    small
}

const REMOTE: usize = 0;
const LOCAL: usize = 1;

/// A cell as equal blocks. Every layer of a model has the same few, which share their indices.
#[derive(PartialEq, Eq, Hash)]
struct Pattern {
    block_bytes: usize,
    /// The dimensions outside a block, innermost first: an extent, and a stride for each side.
    outer: Vec<(usize, [usize; 2])>,
}

impl Pattern {
    fn of(cell: &Cell, remote_strides: &[usize]) -> Self {
        let mut pattern = Self { block_bytes: cell.element_bytes, outer: Vec::new() };
        for (dim, &extent) in cell.extents.iter().enumerate().rev().filter(|&(_, &it)| it > 1) {
            let strides = [remote_strides[dim], cell.target.strides[dim]];
            if pattern.is_one_span() && strides == [pattern.block_bytes; 2] {
                pattern.block_bytes *= extent;
            } else {
                pattern.outer.push((extent, strides));
            }
        }
        pattern
    }

    fn is_one_span(&self) -> bool {
        self.outer.is_empty()
    }

    /// What a side's indices count. In a contiguous tensor it divides every outer stride.
    fn unit(&self, side: usize) -> usize {
        self.outer.first().map_or(self.block_bytes, |(_, strides)| strides[side])
    }

    fn local_reach(&self) -> usize {
        let last = self.outer.iter().map(|(extent, strides)| (extent - 1) * strides[LOCAL]);
        last.sum::<usize>() + self.block_bytes
    }

    fn blocks(&self) -> Result<Blocks> {
        let indices = |side| {
            self.outer.iter().fold(vec![0], |inner: Vec<u64>, (extent, strides)| {
                let starts =
                    (0..*extent).map(|index| (index * (strides[side] / self.unit(side))) as u64);
                starts.flat_map(|start| inner.iter().map(move |index| start + index)).collect()
            })
        };
        let blocks = Blocks::new(self.block_bytes as u64, indices(REMOTE), indices(LOCAL))?;
        Ok(blocks.local_layout(self.unit(LOCAL) as u64, 0))
    }
}
