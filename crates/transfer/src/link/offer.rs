//! Lending an owner's memory to a peer on this host, and borrowing it there.
//!
//! A slab's file goes over the socket once, and an export's ticket in each reply that needs it. The
//! borrower keeps both across handles, since mapping is slow, until it is told that they are gone.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use tensorweir_memory::device::{Export, Ticket};
use tensorweir_memory::{Memory, Slab, Tag, warn_once};

use super::bridge::{BATCH, Bridge, Packet};
use crate::Path;
use crate::limits::MAX_OPEN_HANDLES;
use crate::mapped::{Foreign, Lodging, Mapping};
use crate::protocol::wire::{Exported, Offer, Place, Token};
use crate::staging::device_of;

/// As many tickets as fit in a frame beside the places of the largest region.
const MAX_EXPORTS: usize = 4096;

/// Something that peers map.
trait Tagged: Send + Sync {
    fn tag(&self) -> &Tag;
}

impl Tagged for Slab {
    fn tag(&self) -> &Tag {
        self.tag()
    }
}

impl Tagged for Export {
    fn tag(&self) -> &Tag {
        &self.tag
    }
}

#[derive(Default)]
pub(super) struct Lent {
    by_id: HashMap<u64, Weak<dyn Tagged>>,
    /// Gone, but the peer has not been told since its socket was full.
    untold: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Borrowed {
    pub(super) slabs: HashMap<u64, Memory>,
    pub(super) exports: HashMap<u64, Arc<Foreign>>,
}

/// Attached to what the peer has been lent.
struct Loan(Weak<Bridge>, u64);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(bridge) = self.0.upgrade() {
            let mut lent = bridge.lent.lock();
            lent.by_id.remove(&self.1);
            lent.untold.push(self.1);
            bridge.tell_untold(&mut lent);
        }
    }
}

impl Bridge {
    pub(super) fn tell_untold(&self, lent: &mut Lent) {
        while !lent.untold.is_empty() {
            let from = lent.untold.len().saturating_sub(BATCH);
            if self.send(&Packet::Forget(lent.untold[from..].to_vec()), &[]).is_err() {
                return;
            }
            lent.untold.truncate(from);
        }
    }

    fn lend(self: &Arc<Self>, lent: &mut Lent, what: Arc<dyn Tagged>) {
        let id = what.tag().id();
        if lent.by_id.insert(id, Arc::downgrade(&what)).is_none() {
            what.tag().attach(self.key, Box::new(Loan(Arc::downgrade(self), id)));
        }
    }

    /// Lends the peer these tensors and says where each is, if it can map all of them by `paths`.
    pub(crate) fn offer(self: &Arc<Self>, memories: &[Memory], paths: &[Path]) -> Offer {
        self.send_lifeline();
        let could_be_ipc = paths.contains(&Path::CudaIpc) && device_of(memories).is_some();
        let refusal = if could_be_ipc { Offer::Unshareable } else { Offer::Nothing };
        self.try_offer(memories, paths.contains(&Path::Shm)).unwrap_or(refusal)
    }

    fn try_offer(self: &Arc<Self>, memories: &[Memory], lends_slabs: bool) -> Option<Offer> {
        let mut places = Vec::with_capacity(memories.len());
        let (mut slabs, mut exports) = (HashMap::new(), HashMap::new());
        for memory in memories {
            let (id, offset) = if memory.len_bytes() == 0 {
                (0, 0)
            } else if let Some((export, offset)) = memory.export() {
                (exports.entry(export.tag.id()).or_insert(export).tag.id(), offset)
            } else {
                let (slab, offset) = memory.slab().filter(|_| lends_slabs)?;
                (slabs.entry(slab.tag().id()).or_insert(slab).tag().id(), offset)
            };
            places.push(Place { id, offset });
        }
        if exports.len() > MAX_EXPORTS {
            return None;
        }
        let mut lent = self.lent.lock();
        let new: Vec<_> = slabs.iter().filter(|(id, _)| !lent.by_id.contains_key(id)).collect();
        for batch in new.chunks(BATCH) {
            let (ids, files): (_, Vec<_>) =
                batch.iter().map(|&(&id, slab)| (id, slab.as_fd())).unzip();
            if let Err(cause) = self.send(&Packet::Slabs(ids), &files) {
                if !self.is_closed() {
                    warn_once!(
                        "pool memory cannot be passed to a peer ({cause}), so it goes through a \
                         ring and is copied twice"
                    );
                }
                return None;
            }
            batch.iter().for_each(|&(_, slab)| self.lend(&mut lent, slab.clone()));
        }
        let describe = |(id, export): (u64, &Arc<Export>)| {
            self.lend(&mut lent, export.clone());
            let Ticket { device, len_bytes, handle } = export.ticket.clone();
            Exported { id, device, len_bytes, handle }
        };
        Some(Offer::Places { places, exports: exports.into_iter().map(describe).collect() })
    }

    /// The tensors that the peer offered, in this process.
    pub(crate) fn map(
        self: &Arc<Self>,
        token: Token,
        places: &[Place],
        exports: Vec<Exported>,
        lens: &[usize],
    ) -> Option<Mapping> {
        let gate = ((token.slot as usize) < MAX_OPEN_HANDLES).then(|| self.gate(token))?;
        let mut borrowed = self.borrowed.lock();
        // A gate shuts before its exports go, so none that is kept here has been forgotten already.
        for Exported { id, device, len_bytes, handle } in
            exports.into_iter().filter(|_| gate.is_open())
        {
            let ticket = Ticket { device, len_bytes, handle };
            borrowed.exports.entry(id).or_insert_with(|| Arc::new(Foreign::new(ticket)));
        }
        drop(borrowed);
        let find = || -> Option<Vec<Lodging>> {
            let borrowed = self.borrowed.lock();
            let find = |(tensor, &len): (usize, &usize)| {
                let Place { id, offset } = places.get(tensor)?;
                let range = *offset..offset.checked_add(len)?;
                match borrowed.exports.get(id) {
                    _ if len == 0 => self.shared()?.slice(range).map(Lodging::Host),
                    Some(foreign) => Some(Lodging::Device(foreign.clone(), range)),
                    None => borrowed.slabs.get(id)?.slice(range).map(Lodging::Host),
                }
            };
            lens.iter().enumerate().map(find).collect()
        };
        let lodgings = find().or_else(|| self.receive().ok().and_then(|_| find()));
        if lodgings.is_none() && gate.is_open() {
            warn_once!(
                "a peer's pool memory cannot be mapped (this process is out of descriptors or \
                 address space), so it goes through a ring and is copied twice"
            );
        }
        Some(Mapping::new(gate, lodgings?))
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        for lent in self.lent.lock().by_id.values().filter_map(Weak::upgrade) {
            lent.tag().detach(self.key);
        }
    }
}
