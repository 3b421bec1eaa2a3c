//! The pool: slabs shared by every user in the process, divided among tensors and recycled.
//!
//! Slabs grow with the pool, so that a small first allocation commits one huge page and a large
//! pool needs few descriptors. A request is placed only in a slab of its own NUMA node that is
//! not vastly larger than itself, since one survivor keeps a whole slab from the system.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::fork::{ForkGuard, PerProcess};
use crate::ledger::{self, Claim, Resource};
use crate::settings::{self, HUGE_PAGES, POOL_KEEP_MS};
use crate::space::Space;
use crate::wait::{Deadline, Signal};
use crate::{Bytes, Error, ErrorKind, Lock, Memory, Result, Slab, device, pages, reaper, system};

/// No two tensors share a cache line, and every dtype is aligned.
const ALIGN_BYTES: usize = 256;
/// The smallest slab.
const MIN_SLAB_BYTES: usize = 2 << 20;
/// Any request may be placed in a slab up to this size.
const COMMON_SLAB_BYTES: usize = 32 << 20;
/// Beyond that, a slab is at most this many times any request in it.
const MAX_SLAB_RATIO: usize = 64;
/// Growth stops here; a larger slab holds the one request that needed it.
const MAX_GROWTH_BYTES: usize = 1 << 30;
/// A free slab is kept for at most this many times `pool_keep_ms`.
const MAX_KEEP_RATIO: u32 = 30;
/// The holder of what is committed and not allocated.
const FREE: &str = "(free)";

struct Shelf {
    slab: Arc<Slab>,
    node: usize,
    space: Space,
    /// The free part of the slab's claims: `pool_bytes`, and `small_page_bytes` if it has them.
    claims: Vec<Claim>,
    empty_since: Option<Instant>,
}

/// How long free slabs are kept. A training step may need its memory again only after many seconds,
/// so each time that the pool grows back, it learns to outlast that pause.
#[derive(Default)]
struct Keeping {
    /// When the last slab that timed out had become free.
    paused_since: Option<Instant>,
    learnt: Duration,
}

impl Keeping {
    fn least() -> Duration {
        Duration::from_millis(POOL_KEEP_MS.get().unwrap_or_default())
    }

    fn duration(&self) -> Duration {
        self.learnt.clamp(Self::least(), Self::least() * MAX_KEEP_RATIO)
    }

    fn note_growth(&mut self) {
        if let Some(pause) = self.paused_since.take().map(|since| since.elapsed()) {
            let can_outlast = pause < Self::least() * MAX_KEEP_RATIO;
            self.learnt = if can_outlast { 2 * pause } else { Duration::ZERO };
        }
    }
}

#[derive(Default)]
struct Pool {
    /// By the slab's address.
    shelves: Lock<BTreeMap<usize, Shelf>>,
    /// Held while a slab is made or released, so that growth sees the ledger as it will stay.
    resizing: Lock<Keeping>,
    has_trimmer: AtomicBool,
    newly_empty: AtomicBool,
    trimmer: Signal,
}

fn pool() -> &'static Pool {
    static POOL: PerProcess<Pool> = PerProcess::new();
    POOL.get_or_init(Pool::default)
}

/// Part of a slab, given back on drop.
struct Allocation {
    slab_address: usize,
    offset: u64,
    claims: Vec<Claim>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let pool = pool();
        let mut shelves = pool.shelves.lock();
        let shelf = shelves.get_mut(&self.slab_address).expect("only empty slabs are released");
        shelf.space.give_back(self.offset);
        for (whole, part) in shelf.claims.iter_mut().zip(self.claims.drain(..)) {
            whole.merge(part);
        }
        if shelf.space.free_bytes() == shelf.slab.len_bytes() as u64 {
            shelf.empty_since = Some(Instant::now());
            if !pool.newly_empty.swap(true, Relaxed) {
                pool.trimmer.notify_all();
            }
        }
    }
}

impl Shelf {
    fn take(&mut self, len_bytes: usize, holder: &Arc<str>) -> Option<Allocation> {
        let offset = self.space.take(len_bytes as u64, 0)?;
        self.empty_since = None;
        let claims = self.claims.iter_mut().map(|all| all.split(holder, len_bytes as u64));
        Some(Allocation { slab_address: self.slab.address(), offset, claims: claims.collect() })
    }
}

fn largest_slab_for(len_bytes: usize) -> usize {
    len_bytes.saturating_mul(MAX_SLAB_RATIO).max(COMMON_SLAB_BYTES)
}

impl Pool {
    /// Takes from the smallest slab that has room, so that large ones can empty.
    fn reuse(&self, len_bytes: usize, node: usize, holder: &Arc<str>) -> Option<Allocation> {
        let mut shelves = self.shelves.lock();
        let sizes = len_bytes..=largest_slab_for(len_bytes);
        shelves
            .values_mut()
            .filter(|shelf| shelf.node == node && sizes.contains(&shelf.slab.len_bytes()))
            .filter(|shelf| shelf.space.largest_gap_bytes() >= len_bytes as u64)
            .min_by_key(|shelf| shelf.slab.len_bytes())?
            .take(len_bytes, holder)
    }

    fn grow(&'static self, len_bytes: usize, node: usize, holder: &Arc<str>) -> Result<Allocation> {
        settings::check()?;
        let mut keeping = self.resizing.lock();
        if let Some(freed_meanwhile) = self.reuse(len_bytes, node, holder) {
            return Ok(freed_meanwhile);
        }
        keeping.note_growth();
        if !self.has_trimmer.load(Relaxed) {
            crate::workers::spawn("tw-pool", || self.trim_forever())?;
            self.has_trimmer.store(true, Relaxed);
        }
        // Free slabs did not fit this request; keeping them would let changing sizes pile up.
        self.release(|shelf| shelf.empty_since.is_some() && shelf.slab.len_bytes() < len_bytes);

        let total: usize = self.shelves.lock().values().map(|shelf| shelf.slab.len_bytes()).sum();
        let growth = (total / 4).min(MAX_GROWTH_BYTES).min(largest_slab_for(len_bytes) / 2);
        let roomy = (growth / len_bytes).max(1) * len_bytes;
        // Where a huge page is 512 MiB, small tensors do not get one: their like could not share it.
        let huge = HUGE_PAGES.get()? != 0 && pages::huge_bytes() <= largest_slab_for(len_bytes) / 2;
        let mut shelf = Self::new_shelf(roomy, huge, node, holder).or_else(|_| {
            self.release(|shelf| shelf.empty_since.is_some());
            Self::new_shelf(len_bytes, huge, node, holder)
        })?;
        let allocation = shelf.take(len_bytes, holder).expect("the slab was sized for it");
        self.shelves.lock().insert(shelf.slab.address(), shelf);
        Ok(allocation)
    }

    fn new_shelf(least_bytes: usize, huge: bool, node: usize, holder: &str) -> Result<Shelf> {
        let len_bytes =
            least_bytes.next_multiple_of(if huge { pages::huge_bytes() } else { MIN_SLAB_BYTES });
        let claim = |resource| -> Result<Claim> {
            let amount = len_bytes as u64;
            Ok(ledger::claim(resource, "cpu", holder, amount)?.split(&FREE.into(), amount))
        };
        let mut claims = vec![claim(Resource::PoolBytes)?];
        let mut make = || {
            if !huge {
                claims.push(claim(Resource::SmallPageBytes)?);
            }
            let slab = Slab::new(len_bytes, huge)?;
            if huge && slab.page_bytes() < pages::huge_bytes() {
                claims.push(claim(Resource::SmallPageBytes)?);
            }
            Ok(slab)
        };
        let slab = make().inspect_err(|_: &Error| claims.drain(..).for_each(Claim::withdraw))?;
        let space = Space::new(len_bytes as u64);
        Ok(Shelf { slab: Arc::new(slab), node, space, claims, empty_since: None })
    }

    /// Attachments and unmapping run outside the lock on the shelves.
    fn release(&self, mut chosen: impl FnMut(&Shelf) -> bool) {
        let mut shelves = self.shelves.lock();
        let addresses = shelves.iter().filter(|(_, shelf)| chosen(shelf)).map(|(&at, _)| at);
        let addresses: Vec<_> = addresses.collect();
        let released: Vec<_> = addresses.iter().map(|at| shelves.remove(at)).collect();
        drop(shelves);
        drop(released);
    }

    fn trim_forever(&self) {
        loop {
            self.newly_empty.store(false, Relaxed);
            let mut keeping = self.resizing.lock();
            let (keep, now) = (keeping.duration(), Instant::now());
            let due = |shelf: &Shelf| Some(shelf.empty_since? + keep);
            self.release(|shelf| {
                let is_due = due(shelf).is_some_and(|due| due <= now);
                if is_due {
                    keeping.paused_since = shelf.empty_since;
                }
                is_due
            });
            drop(keeping);
            // A slab that empties later is due later, so with one pending there is no need to wake.
            let next = self.shelves.lock().values().filter_map(due).min();
            self.newly_empty.fetch_or(next.is_some(), Relaxed);
            let woken = || next.is_none() && self.newly_empty.load(Relaxed);
            let _ = self.trimmer.sleep(&mut Deadline::at(next), woken);
        }
    }
}

/// Allocates pool memory, counted under `holder`. It is zeros if its slab is new, and otherwise
/// holds what this process last wrote there.
#[allow(unsafe_code)]
pub fn allocate(len_bytes: usize, holder: &str) -> Result<Memory> {
    if len_bytes > isize::MAX as usize / 2 {
        let size = Bytes(len_bytes as u64);
        return Err(Error::new(ErrorKind::Resource, format_args!("cannot allocate {size}")));
    }
    let padded = len_bytes.max(1).next_multiple_of(ALIGN_BYTES);
    let (pool, node, holder) = (pool(), system::current_node(), Arc::from(holder));
    let allocation = match pool.reuse(padded, node, &holder) {
        Some(allocation) => allocation,
        None => pool.grow(padded, node, &holder)?,
    };
    let address = allocation.slab_address + allocation.offset as usize;
    // SAFETY: the range is writable, and its slab stays mapped until the allocation is dropped. A
    // forked child never drops it, and keeps a private mapping there.
    Ok(unsafe {
        Memory::from_raw(address as _, len_bytes, true, Arc::new(ForkGuard::new(allocation)))
    })
}

/// Returns spare staging memory and every wholly free slab to the system now.
pub fn trim() {
    device::trim_staging();
    let resizing = pool().resizing.lock();
    pool().release(|shelf| shelf.empty_since.is_some());
    drop(resizing);
    reaper::settle(None);
}

/// Frees memory that turned out to be of no use, and its slab too if that is then empty.
pub(crate) fn discard(memory: Memory) {
    let address = memory.slab().map(|(slab, _)| slab.address());
    drop(memory);
    let _resizing = pool().resizing.lock();
    pool().release(|shelf| shelf.empty_since.is_some() && Some(shelf.slab.address()) == address);
}

/// The slab that holds all of these addresses, and their offset in it.
pub(crate) fn locate(address: usize, len_bytes: usize) -> Option<(Arc<Slab>, usize)> {
    let shelves = pool().shelves.lock();
    let (start, shelf) = shelves.range(..=address).next_back()?;
    let offset = address - start;
    (offset + len_bytes.max(1) <= shelf.slab.len_bytes()).then(|| (shelf.slab.clone(), offset))
}
