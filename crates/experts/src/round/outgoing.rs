//! What a round sends: small parcels inside its posts, and large ones on its shelves.

use std::borrow::Cow;

use tensorweir_memory::{Memory, Result};

use super::{Round, Share, encode, parse, parts};
use crate::buffer::Goods;
use crate::post::{Parcel, Post};

/// What goes to one rank.
pub(crate) struct Consignment<'a> {
    pub(crate) letter: Vec<u32>,
    pub(crate) rows: Share<'a>,
}

/// A post, ready to send.
#[derive(Default)]
pub(super) struct Packed {
    pub(super) bytes: Vec<u8>,
    /// Whether it points to the shelf of each kind of goods.
    uses: [bool; 2],
}

impl Packed {
    pub(super) fn is_shelved(&self) -> bool {
        self.uses.contains(&true)
    }
}

impl Round<'_> {
    /// Encloses what is small, and shelves the rest.
    pub(super) fn pack(
        &mut self,
        heading: &[u8],
        consignments: &[Option<Consignment<'_>>],
    ) -> Result<Vec<Packed>> {
        let (group, buffer) = parts(self.state, &self.heading.geometry);
        let (round, row_bytes) = (self.number, self.row_bytes);
        let letter = |rank: usize| -> &[u8] {
            consignments[rank].as_ref().map_or(&[], |it| bytemuck::cast_slice(&it.letter))
        };
        let is_long = |&rank: &usize| letter(rank).len() > group.room_bytes(rank);
        let long_bytes = (0..consignments.len()).filter(is_long).map(|it| letter(it).len()).sum();
        if long_bytes > 0 {
            buffer.stock(group.engine(), round, Goods::Letters, long_bytes)?;
        }
        let (mut packed, mut letters_end) = (Vec::with_capacity(consignments.len()), 0);
        for (rank, consignment) in consignments.iter().enumerate() {
            let Some(Consignment { rows: share, .. }) = consignment else {
                packed.push(Packed::default());
                continue;
            };
            let letter = match buffer.shelf(round, Goods::Letters).filter(|_| is_long(&rank)) {
                Some(shelf) => {
                    let start = letters_end;
                    shelf.memory.write(start, letter(rank));
                    letters_end += letter(rank).len();
                    shelf.parcel(start..letters_end)
                }
                None => Parcel::Enclosed(Cow::Borrowed(letter(rank))),
            };
            let can_enclose = buffer.device.is_host() && !group.is_near(rank);
            let stock = self.stocked.as_ref().zip(buffer.shelf(round, Goods::Rows));
            let rows = match (stock.filter(|_| share.len() > 0), share) {
                (None, _) => Parcel::EMPTY,
                (Some((stocked, _)), _)
                    if can_enclose && share.len() * row_bytes <= group.room_bytes(rank) =>
                {
                    Parcel::Enclosed(Cow::Owned(copy_out(stocked, share, row_bytes)))
                }
                (Some((stocked, shelf)), Share::Picked(_)) => shelf.parcel(0..stocked.len_bytes()),
                (Some((_, shelf)), Share::Run(run)) => {
                    shelf.parcel(run.start * row_bytes..run.end * row_bytes)
                }
            };
            let uses = [letter.is_shelved(), rows.is_shelved()];
            let post = Post { letter, rows, cannot_map: buffer.cannot_map(rank) };
            let bytes = encode(&post, heading);
            packed.push(Packed { bytes, uses });
        }
        Ok(packed)
    }

    /// Notes who will need our engine to read these posts.
    pub(super) fn list_readers(&mut self, packed: &[Packed]) -> Result<()> {
        let (group, buffer) = parts(self.state, &self.heading.geometry);
        for (rank, packed) in packed.iter().enumerate().filter(|(_, it)| it.is_shelved()) {
            let post = parse(&self.posts[rank], &self.shared.names[rank])?;
            let mut needs_engine = post.cannot_map || !group.is_near(rank);
            for goods in
                [Goods::Letters, Goods::Rows].into_iter().filter(|&it| packed.uses[it as usize])
            {
                let shelf = buffer.shelf_mut(self.number, goods).expect("it was stocked");
                needs_engine |= !std::mem::replace(&mut shelf.known_to[rank], true);
            }
            self.readers.extend(needs_engine.then_some(rank));
        }
        Ok(())
    }
}

fn copy_out(stocked: &Memory, share: &Share<'_>, row_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; share.len() * row_bytes];
    match share {
        Share::Run(rows) => stocked.read(rows.start * row_bytes, &mut bytes),
        Share::Picked(rows) => (rows.iter().zip(bytes.chunks_exact_mut(row_bytes)))
            .for_each(|(&row, into)| stocked.read(row as usize * row_bytes, into)),
    }
    bytes
}
