//! Scattered copies: one kernel for any number of pieces, whose table stays in host memory.
//!
//! Every piece is checked as it is written to the table. Long pieces go to the copy engines.

#![allow(unsafe_code)]

use super::backend::Kernel;
use super::{Device, Stream};
use crate::{Error, Memory, Result};

/// What one warp copies at a time. Longer pieces are cut, so that work is shared evenly.
const TILE_BYTES: u64 = 16 << 10;
/// A call for one piece costs less than it saves from these lengths on: across the bus, and not.
const LONG_BYTES: [u64; 2] = [1 << 20, 32 << 20];
const THREADS: u32 = 256;
const WARP: u64 = 32;
/// Enough to fill the bus even with tiles of 512 bytes, and to leave most of the device to the program.
const BUS_BLOCKS: u32 = 32;

static COPY_BLOCKS: Kernel = Kernel {
    name: c"copy_blocks",
    ptx: include_str!("cuda/copies.ptx"),
    threads: THREADS,
    on_host: copy_blocks_on_host,
};
static COPY_SPANS: Kernel =
    Kernel { name: c"copy_spans", on_host: copy_spans_on_host, ..COPY_BLOCKS };

/// One side of a copy of blocks. In each memory, block `n` starts at `n * stride + offset`.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    /// The memories, each of which is paired with one of the other side.
    pub memories: &'a [Memory],
    /// The blocks, each of which is paired with one of the other side.
    pub indices: &'a [u64],
    /// The distance from one block to the next.
    pub stride_bytes: u64,
    /// Where block 0 starts.
    pub offset_bytes: u64,
}

impl Grid<'_> {
    /// The largest index whose block lies inside every memory.
    fn last_index(&self, size_bytes: u64) -> Option<u64> {
        let shortest = self.memories.iter().map(Memory::len_bytes).min()? as u64;
        let room = shortest.checked_sub(size_bytes)?.checked_sub(self.offset_bytes)?;
        Some(room.checked_div(self.stride_bytes).unwrap_or(u64::MAX))
    }

    fn start(&self, block: usize) -> u64 {
        self.indices[block].saturating_mul(self.stride_bytes).saturating_add(self.offset_bytes)
    }
}

/// One piece of a copy. Each end is the index of a memory, and an offset in it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Where it goes.
    pub to: (usize, u64),
    /// Where it is.
    pub from: (usize, u64),
    /// Its length.
    pub len_bytes: u64,
}

fn outside() -> Error {
    Error::invalid("a piece of the copy is outside its memory")
}

fn crosses_bus(to: &[Memory], from: &[Memory]) -> bool {
    to.iter().chain(from).any(|memory| memory.device().is_host() && memory.len_bytes() > 0)
}

impl Device {
    /// Whether [`warm_up`](Self::warm_up) would return at once.
    #[doc(hidden)]
    pub fn is_warm(self) -> bool {
        self.backend().and_then(|it| it.has_loaded(&COPY_SPANS, false)).unwrap_or(true)
    }

    /// Loads the copy kernels, which waits once for all that the process has queued on the device.
    /// Otherwise the first copy would do that, on a thread that others depend on.
    #[doc(hidden)]
    pub fn warm_up(self) -> Result<()> {
        [&COPY_BLOCKS, &COPY_SPANS]
            .into_iter()
            .try_for_each(|kernel| self.backend()?.has_loaded(kernel, true).map(drop))
    }
}

impl Stream {
    /// Copies equal blocks between each pair of memories, all of which the device must reach.
    pub fn copy_blocks(&mut self, to: Grid<'_>, from: Grid<'_>, size_bytes: u64) -> Result<()> {
        let (pairs, blocks) = (to.memories.len(), to.indices.len());
        if (pairs, blocks) != (from.memories.len(), from.indices.len()) {
            return Err(Error::invalid("the two sides of the copy differ in length"));
        }
        if pairs == 0 || blocks == 0 || size_bytes == 0 {
            return Ok(());
        }
        let lasts = to.last_index(size_bytes).zip(from.last_index(size_bytes));
        let (to_last, from_last) = lasts.ok_or_else(outside)?;
        let on_bus = crosses_bus(to.memories, from.memories);
        // The table has 32 bits for an index.
        if to_last.max(from_last) > u32::MAX.into()
            || size_bytes >= LONG_BYTES[usize::from(!on_bus)]
            || pairs * blocks == 1
        {
            let span = |index: usize| {
                let (pair, block) = (index / blocks, index % blocks);
                let len_bytes = size_bytes;
                Span { to: (pair, to.start(block)), from: (pair, from.start(block)), len_bytes }
            };
            return self.copy_spans(to.memories, from.memories, (0..pairs * blocks).map(span));
        }
        self.make_room()?;
        let mut bases = Vec::with_capacity(2 * pairs);
        for (to_memory, from_memory) in to.memories.iter().zip(from.memories) {
            bases.push(self.writable(to_memory)? + to.offset_bytes);
            bases.push(self.readable(from_memory)? + from.offset_bytes);
        }
        // Sign bits in place of comparisons, so that the loop is vectorised on any processor.
        let mut beyond = 0;
        let table = self.table(bases.len() + blocks, |table| {
            let (head, words) = table.split_at_mut(bases.len());
            head.copy_from_slice(&bases);
            for ((word, &to), &from) in words.iter_mut().zip(to.indices).zip(from.indices) {
                beyond |= to | from | to_last.wrapping_sub(to) | from_last.wrapping_sub(from);
                *word = to | from << 32;
            }
        })?;
        if beyond >> 63 != 0 {
            return Err(outside());
        }
        let (pairs, blocks, tiles) = (pairs as u64, blocks as u64, size_bytes.div_ceil(TILE_BYTES));
        let (grid, group) = self.shape(pairs * blocks * tiles, on_bus);
        let (to, from) = (to.stride_bytes, from.stride_bytes);
        let arguments = [table, pairs, blocks, size_bytes, to, from, TILE_BYTES, group];
        // SAFETY: every index was checked against the shortest memory of its side.
        unsafe { self.launch(&COPY_BLOCKS, grid, &arguments) }
    }

    /// Copies pieces between memories, all of which the device must reach. If a piece is outside
    /// its memory, none is copied.
    pub fn copy_spans(
        &mut self,
        to: &[Memory],
        from: &[Memory],
        spans: impl Iterator<Item = Span>,
    ) -> Result<()> {
        self.make_room()?;
        let to_bases = to.iter().map(|it| self.writable(it)).collect::<Result<Vec<_>>>()?;
        let from_bases = from.iter().map(|it| self.readable(it)).collect::<Result<Vec<_>>>()?;
        let on_bus = crosses_bus(to, from);
        let locate = |memories: &[Memory], bases: &[u64], (index, offset): (usize, u64), len| {
            let fits = offset.checked_add(len)? <= memories.get(index)?.len_bytes() as u64;
            fits.then(|| bases[index] + offset)
        };
        let (mut long, mut tiles) = (Vec::new(), Vec::with_capacity(spans.size_hint().0));
        let mut count = 0;
        for Span { to: target, from: source, len_bytes: len } in spans {
            let target = locate(to, &to_bases, target, len).ok_or_else(outside)?;
            let source = locate(from, &from_bases, source, len).ok_or_else(outside)?;
            count += usize::from(len > 0);
            if len >= LONG_BYTES[usize::from(!on_bus)] {
                long.push([target, source, len]);
            } else {
                let tile = |at| [target + at, source + at, TILE_BYTES.min(len - at)];
                tiles.extend((0..len).step_by(TILE_BYTES as usize).map(tile));
            }
        }
        if let (1, Some(&[target, source, _])) = (count, tiles.first()) {
            long.push([target, source, tiles.drain(..).map(|[_, _, len]| len).sum()]);
        }
        for [target, source, len] in long {
            // SAFETY: the piece was checked against two memories that are held.
            unsafe { self.queue.copy(target as usize, source as usize, len as usize) }?;
        }
        if tiles.is_empty() {
            return Ok(());
        }
        let words = tiles.as_flattened();
        let table = self.table(words.len(), |table| table.copy_from_slice(words))?;
        let (grid, group) = self.shape(tiles.len() as u64, on_bus);
        // SAFETY: every piece was checked against two memories that are held.
        unsafe { self.launch(&COPY_SPANS, grid, &[table, tiles.len() as u64, group]) }
    }

    /// How many blocks of threads copy this many tiles, and how many tiles a warp looks up at once.
    fn shape(&self, tiles: u64, on_bus: bool) -> (u32, u64) {
        let most = if on_bus { BUS_BLOCKS } else { 2 * self.processors() };
        let warps_each = u64::from(THREADS) / WARP;
        let group = tiles.div_ceil(u64::from(most) * warps_each).min(WARP);
        (tiles.div_ceil(group * warps_each).min(most.into()) as u32, group)
    }
}

/// # Safety
/// As for the kernel in `cuda/copies.cu`.
unsafe fn copy_blocks_on_host(arguments: &[u64]) {
    let &[table, pairs, blocks, size, to_stride, from_stride, ..] = arguments else { return };
    // SAFETY: the table has two words for each pair and one for each block.
    let table = unsafe { std::slice::from_raw_parts(table as _, (2 * pairs + blocks) as usize) };
    let (bases, words): (&[u64], _) = table.split_at(2 * pairs as usize);
    for &[to, from] in bases.as_chunks().0 {
        for word in words {
            let to = (to + (word & u64::from(u32::MAX)) * to_stride) as *mut u8;
            // SAFETY: the caller has checked each block.
            unsafe { to.copy_from((from + (word >> 32) * from_stride) as _, size as usize) };
        }
    }
}

/// # Safety
/// As for the kernel in `cuda/copies.cu`.
unsafe fn copy_spans_on_host(arguments: &[u64]) {
    let &[table, tiles, _] = arguments else { return };
    // SAFETY: the table has three words for each tile.
    let table: &[[u64; 3]] = unsafe { std::slice::from_raw_parts(table as _, tiles as usize) };
    for &[to, from, len] in table {
        // SAFETY: the caller has checked each tile.
        unsafe { (to as *mut u8).copy_from(from as _, len as usize) };
    }
}
