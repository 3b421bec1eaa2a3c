//! What a round receives. A shelf that can be mapped is read in place by the kernel. The engine
//! copies from any other into the mirror, by whatever path it has.

use std::borrow::Cow;
use std::ops::Range;

use tensorweir_memory::device::Rows;
use tensorweir_memory::{Memory, Result, pool};
use tensorweir_transfer::{Blocks, Handle, Op, Path, Selection, Spans, Tensor, Transfer};

use super::{Round, Share, parse, parts};
use crate::buffer::{Goods, HOLDER};
use crate::post::{Parcel, garbled};
use crate::scope::Shared;

/// Each rank's part of the mirror starts at a multiple of this.
const MIRROR_ALIGN_BYTES: usize = 256;

/// The rows that came from one rank.
pub(crate) struct Arrival<'a> {
    memory: Memory,
    /// Where they are in the memory, unless they are all of it.
    picked: Option<&'a [u32]>,
    pub(crate) path: Option<Path>,
}

impl Arrival<'_> {
    pub(crate) fn rows(&self) -> Rows<'_> {
        Rows { memory: &self.memory, indices: self.picked }
    }
}

/// Where bytes for the mirror come from.
enum Source<'a> {
    Post(Cow<'a, [u8]>),
    Shelf(Handle, Selection),
}

/// Reads into the mirror, none of which may go on once the round has failed.
struct Reads(Vec<(usize, Transfer)>);

impl Drop for Reads {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, read)| read.cancel());
    }
}

impl Round<'_> {
    /// Each rank's letter to us.
    pub(crate) fn letters(&mut self) -> Result<Vec<Vec<u32>>> {
        let mut letters = vec![Vec::new(); self.shared.names.len()];
        let (Shared { rank: own, names, .. }, mut are_all_enclosed) = (self.shared, true);
        for (rank, post) in self.posts.iter().enumerate().filter(|(rank, _)| rank != own) {
            match parse(post, &names[rank])?.letter {
                Parcel::Enclosed(bytes) => letters[rank] = bytemuck::pod_collect_to_vec(&bytes),
                Parcel::Shelved { .. } => are_all_enclosed = false,
            }
        }
        if are_all_enclosed {
            return Ok(letters);
        }
        for (letter, Arrival { memory, .. }) in
            letters.iter_mut().zip(self.fetch(Goods::Letters, 1, |_| None)?)
        {
            letter.resize(memory.len_bytes() / size_of::<u32>(), 0);
            memory.read(0, bytemuck::cast_slice_mut(letter));
        }
        Ok(letters)
    }

    /// Each rank's rows for us, which must be as many as `expected` has. Ours are none.
    pub(crate) fn rows<'p>(
        &mut self,
        expected: impl Fn(usize) -> Share<'p>,
    ) -> Result<Vec<Arrival<'p>>> {
        let fetched = self.fetch(Goods::Rows, self.row_bytes, |rank| Some(expected(rank)));
        self.send_receipts();
        fetched
    }

    fn fetch<'p>(
        &mut self,
        goods: Goods,
        unit_bytes: usize,
        expected: impl Fn(usize) -> Option<Share<'p>>,
    ) -> Result<Vec<Arrival<'p>>> {
        let Shared { rank: own, names, .. } = self.shared;
        let nothing = Memory::from(Vec::new());
        let none = || Arrival { memory: nothing.clone(), picked: None, path: None };
        let mut arrivals: Vec<_> = names.iter().map(|_| none()).collect();
        if self.state.group.is_none() {
            return Ok(arrivals);
        }
        let (group, buffer) = parts(self.state, &self.heading.geometry);
        let is_on_host = matches!(goods, Goods::Letters) || buffer.device.is_host();
        let (mut wanted, mut mirror_bytes) = (Vec::new(), 0);
        for (rank, name) in names.iter().enumerate().filter(|(rank, _)| rank != own) {
            let (post, share) = (parse(&self.posts[rank], name)?, expected(rank));
            let picked = if let Some(Share::Picked(rows)) = share { Some(rows) } else { None };
            let parcel = if matches!(goods, Goods::Rows) { post.rows } else { post.letter };
            let len_bytes = match (&parcel, picked) {
                (Parcel::Enclosed(bytes), _) => bytes.len(),
                (Parcel::Shelved { .. }, Some(rows)) => rows.len() * unit_bytes,
                (Parcel::Shelved { len_bytes, .. }, None) => *len_bytes,
            };
            if share.is_some_and(|share| share.len() * unit_bytes != len_bytes) {
                return Err(garbled(name));
            }
            let source = match parcel {
                _ if len_bytes == 0 => continue,
                Parcel::Enclosed(bytes) if is_on_host => {
                    let memory = Memory::from(bytes.into_owned());
                    arrivals[rank] = Arrival { memory, picked: None, path: group.path(rank) };
                    continue;
                }
                Parcel::Enclosed(bytes) => Source::Post(bytes),
                Parcel::Shelved { handle, offset_bytes, len_bytes: shelved_bytes } => {
                    let place = (self.number, goods);
                    let shelf = buffer.open(group, (rank, name), place, handle, &self.patience)?;
                    let range = within(shelf.handle.len_bytes(), offset_bytes, shelved_bytes)
                        .ok_or_else(|| garbled(name))?;
                    if let Some(whole) = shelf.view.as_ref().and_then(|it| it.memories().first()) {
                        let memory = whole.slice(range).ok_or_else(|| garbled(name))?;
                        let path =
                            if memory.device().is_host() { Path::Shm } else { Path::CudaIpc };
                        arrivals[rank] = Arrival { memory, picked, path: Some(path) };
                        continue;
                    }
                    Source::Shelf(shelf.handle.clone(), select(range, picked, unit_bytes)?)
                }
            };
            wanted.push((rank, source, mirror_bytes..mirror_bytes + len_bytes));
            mirror_bytes += len_bytes.next_multiple_of(MIRROR_ALIGN_BYTES);
        }
        if wanted.is_empty() {
            return Ok(arrivals);
        }

        let mirror = match goods {
            Goods::Letters => pool::allocate(mirror_bytes, HOLDER)?,
            Goods::Rows => buffer.mirror(mirror_bytes)?,
        };
        let mut reads = Reads(Vec::new());
        for (rank, source, range) in wanted {
            let memory = mirror.slice(range).expect("the mirror was sized for it");
            match source {
                Source::Post(bytes) => self.stream.upload(&memory, &bytes)?,
                Source::Shelf(handle, selection) => {
                    let read = Op::read(&handle, Tensor::from(memory.clone())).select(selection);
                    reads.0.push((rank, group.engine().submit([read], None)?));
                }
            }
            arrivals[rank] = Arrival { memory, picked: None, path: group.path(rank) };
        }
        for (rank, read) in &reads.0 {
            self.patience.wait(read, &names[*rank])?;
            arrivals[*rank].path = read.path();
        }
        Ok(arrivals)
    }
}

/// The bytes that a post names, if its shelf has them. The mirror is sized by them.
fn within(shelf_bytes: u64, offset_bytes: usize, len_bytes: usize) -> Option<Range<usize>> {
    let end = offset_bytes.checked_add(len_bytes).filter(|&end| end as u64 <= shelf_bytes)?;
    Some(offset_bytes..end)
}

/// A range of a shelf, or some rows of it, to be put one after another.
fn select(range: Range<usize>, picked: Option<&[u32]>, row_bytes: usize) -> Result<Selection> {
    let (start, size) = (range.start as u64, row_bytes as u64);
    let Some(rows) = picked.filter(|rows| rows.len() * row_bytes != range.len()) else {
        return Ok(Spans::new([start], [0], [range.len() as u64])?.into());
    };
    let remote: Vec<_> = rows.iter().map(|&row| u64::from(row)).collect();
    let local: Vec<_> = (0..rows.len() as u64).collect();
    Ok(Blocks::new(size, remote, local)?.remote_layout(size, start).into())
}

#[test]
fn a_post_cannot_name_more_than_its_shelf_has() {
    assert_eq!(within(64, 16, 48), Some(16..64));
    let beyond = [(16, 49), (0, usize::MAX), (usize::MAX, 2)];
    assert!(beyond.into_iter().all(|(offset, len)| within(64, offset, len).is_none()));
}
