//! Kernels that spread rows to many places, and sum them back.
//!
//! Both follow a [`Fan`], whose indices are checked once, when it is made. Sums are in fp32, in the
//! fan's order and with no fused multiply, so that every processor gives the same bits.

#![allow(unsafe_code)]

mod fan;
mod host;
mod lanes;
#[cfg(test)]
mod tests;

use bytemuck::cast_slice;
pub use fan::{Fan, Groups, MAX_FAN};

use super::Stream;
use super::backend::Kernel;
use crate::{Error, Memory, Result};

static SPREAD: Kernel = Kernel {
    name: c"spread_rows",
    ptx: include_str!("rows.ptx"),
    threads: 128,
    on_host: host::spread,
};
static SUM: Kernel = Kernel { name: c"sum_rows", on_host: host::sum, ..SPREAD };

/// A block of threads takes one group at a time.
const MAX_BLOCKS: usize = 1 << 20;

/// A floating-point type that we compute with. The kernels know these by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// `bfloat16`.
    Bf16 = 0,
    /// `float16`.
    F16 = 1,
    /// `float32`.
    F32 = 2,
}

impl Element {
    /// By its name in numpy and torch.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "bfloat16" => Some(Self::Bf16),
            "float16" => Some(Self::F16),
            "float32" => Some(Self::F32),
            _ => None,
        }
    }

    /// The size of one.
    pub const fn size_bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

/// The form of every row in a call.
#[derive(Clone, Copy, Debug)]
pub struct RowType {
    /// What it is made of.
    pub element: Element,
    /// How many of those it has.
    pub width: usize,
}

impl RowType {
    /// The size of a row.
    pub fn len_bytes(self) -> usize {
        self.width.saturating_mul(self.element.size_bytes())
    }

    fn count_in(self, memory: &Memory) -> usize {
        memory.len_bytes().checked_div(self.len_bytes()).unwrap_or(0)
    }

    fn check_has(self, memory: &Memory, rows: usize) -> Result<()> {
        (rows <= self.count_in(memory)).then_some(()).ok_or_else(outside)
    }
}

/// Rows of a memory, and indices that go with them.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// Where they are.
    pub memory: &'a Memory,
    /// `None` stands for 0, 1, 2 and so on, one for each row of the memory.
    pub indices: Option<&'a [u32]>,
}

impl Rows<'_> {
    /// The indices, if all are below `end`.
    fn below(&self, end: usize, row: RowType) -> Result<impl Iterator<Item = usize>> {
        let listed = self.indices.unwrap_or_default();
        let implied = if self.indices.is_some() { 0 } else { row.count_in(self.memory) };
        if implied.max(fan::end_of(listed)) > end {
            return Err(outside());
        }
        Ok(listed.iter().map(|&index| index as usize).chain(0..implied))
    }
}

/// A dot product for each row that is spread, taken before it is weighted.
#[derive(Clone, Copy, Debug)]
pub struct Dots<'a> {
    /// The other factors, laid out as the destination is.
    pub with: &'a Memory,
    /// An fp32 for each row of the destination.
    pub into: &'a Memory,
}

fn outside() -> Error {
    Error::invalid("a row is outside its memory")
}

impl Stream {
    /// Copies one row to every row of `to` in its group, times that link's weight. The groups' rows
    /// are those that `from` picks, in order.
    pub fn spread_rows(
        &mut self,
        row: RowType,
        to: &Memory,
        from: &[Rows<'_>],
        groups: Groups<'_>,
        dots: Option<Dots<'_>>,
    ) -> Result<()> {
        self.make_room()?;
        let (reach, row_bytes) = (groups.fan.reach(), row.len_bytes() as u64);
        row.check_has(to, reach)?;
        let target = self.writable(to)?;
        let (mut sources, mut bits) = (Vec::with_capacity(groups.range.len()), target);
        for rows in from {
            let base = self.readable(rows.memory)?;
            let picked = rows.below(row.count_in(rows.memory), row)?;
            sources.extend(picked.map(|index| base + index as u64 * row_bytes));
            bits |= base;
        }
        if sources.len() != groups.range.len() {
            return Err(Error::invalid("there is not one row for each group"));
        }
        let (mut factors, mut products) = (0, 0);
        if let Some(Dots { with, into }) = dots {
            row.check_has(with, reach)?;
            RowType { element: Element::F32, width: 1 }.check_has(into, reach)?;
            (factors, products) = (self.readable(with)?, self.writable(into)?);
            self.check_aligned(products, Element::F32)?;
        }
        let memories = [target, factors, products];
        // SAFETY: each source is a row of a held memory, and the others have all the fan's rows.
        unsafe { self.follow(&SPREAD, row, groups, bits | factors, (&sources, &[]), memories) }
    }

    /// Sets row `i` of `to` to the weighted sum of the rows of `from` in group `i`, rounded. If
    /// there are `addends`, that is then summed with them, between the first list and the second.
    /// An addend's indices are the rows of `to` that its rows belong to.
    pub fn sum_rows(
        &mut self,
        row: RowType,
        to: &Memory,
        from: &Memory,
        groups: Groups<'_>,
        addends: [&[Rows<'_>]; 2],
    ) -> Result<()> {
        self.make_room()?;
        let (count, row_bytes) = (groups.range.len(), row.len_bytes() as u64);
        row.check_has(to, count)?;
        row.check_has(from, groups.fan.reach())?;
        let (target, source) = (self.writable(to)?, self.readable(from)?);
        let sides = || (0..2).flat_map(|side| addends[side].iter().map(move |rows| (side, rows)));

        // Row `i` has the addends from mark `2i` to `2i + 1` before its own sum, and from there to
        // `2i + 2` after it. While they are sorted, each mark is kept one place further on.
        let mut marks = vec![0u32; if sides().next().is_some() { 2 * count + 2 } else { 0 }];
        for (side, rows) in sides() {
            row.check_has(rows.memory, rows.indices.map_or(0, <[u32]>::len))?;
            for index in rows.below(count, row)? {
                marks[2 * index + side + 1] = marks[2 * index + side + 1].saturating_add(1);
            }
        }
        let mut total = 0u32;
        for pair in marks.get_mut(1..).unwrap_or_default().as_chunks_mut().0 {
            let [before, after]: [u32; 2] = *pair;
            let both = Some(before.saturating_add(after)).filter(|&both| both as usize <= MAX_FAN);
            let end = both.and_then(|both| total.checked_add(both)).ok_or_else(fan::too_wide)?;
            (*pair, total) = ([total, total + before], end);
        }
        let (mut addresses, mut bits) = (vec![0; total as usize], target | source);
        for (side, rows) in sides() {
            let base = self.readable(rows.memory)?;
            for (place, index) in rows.below(count, row)?.enumerate() {
                let mark = &mut marks[2 * index + side + 1];
                addresses[*mark as usize] = base + place as u64 * row_bytes;
                *mark += 1;
            }
            bits |= base;
        }
        // SAFETY: each address is a row of a held memory, `to` has a row for each group, and `from`
        // has all the fan's rows.
        unsafe { self.follow(&SUM, row, groups, bits, (&addresses, &marks), [target, source, 0]) }
    }

    fn check_aligned(&self, address_bits: u64, element: Element) -> Result<()> {
        if self.device().is_host() || address_bits.is_multiple_of(element.size_bytes() as u64) {
            return Ok(());
        }
        Err(Error::invalid("rows on a device must be aligned to their elements"))
    }

    /// Runs a kernel over groups. `address_bits` is the union of the addresses of its rows.
    ///
    /// # Safety
    /// The tables and `memories` must be as `rows.cu` describes them, inside memories that are held.
    unsafe fn follow(
        &mut self,
        kernel: &'static Kernel,
        row: RowType,
        groups: Groups<'_>,
        address_bits: u64,
        (addresses, marks): (&[u64], &[u32]),
        [to, from, products]: [u64; 3],
    ) -> Result<()> {
        self.check_aligned(address_bits, row.element)?;
        let (starts, rows, weights) = groups.tables().ok_or_else(outside)?;
        let (count, origin) = (starts.len() - 1, starts[0].into());
        if count == 0 || row.width == 0 {
            return Ok(());
        }
        let tables: [&[u8]; 5] = [
            cast_slice(starts),
            cast_slice(rows),
            cast_slice(weights),
            cast_slice(addresses),
            cast_slice(marks),
        ];
        let [starts, rows, weights, addresses, marks] = self.lend(tables)?;
        let (element, row_bytes) = (row.element as u64, row.len_bytes() as u64);
        let (bits, groups) = (address_bits | row_bytes, count as u64);
        let arguments = [
            element, row_bytes, bits, groups, starts, rows, weights, addresses, marks, origin, to,
            from, products,
        ];
        // SAFETY: the caller's promise. On the host the kernel runs while the tables are borrowed.
        unsafe { self.launch(kernel, count.min(MAX_BLOCKS) as u32, &arguments) }
    }

    /// Where a kernel that is launched next finds each table; 0 for one that is empty.
    fn lend<const N: usize>(&mut self, tables: [&[u8]; N]) -> Result<[u64; N]> {
        let mut places = tables.map(|table| table.as_ptr() as u64);
        if !self.device().is_host() {
            let words = tables.map(|table| table.len().div_ceil(size_of::<u64>()));
            let base = self.table(words.iter().sum(), |all| {
                let mut at = 0;
                for ((table, place), words) in tables.iter().zip(&mut places).zip(words) {
                    bytemuck::cast_slice_mut(&mut all[at..])[..table.len()].copy_from_slice(table);
                    (*place, at) = ((at * size_of::<u64>()) as u64, at + words);
                }
            })?;
            places = places.map(|offset| base + offset);
        }
        Ok(std::array::from_fn(|index| if tables[index].is_empty() { 0 } else { places[index] }))
    }
}
