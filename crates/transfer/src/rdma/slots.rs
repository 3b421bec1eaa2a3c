//! Staging slots: the credits of the pipeline for memory that no NIC reaches.
//!
//! This process has one arena of them for all its engines and peers. No peer gets more than half, so
//! one that stalls does not stop the others.

use std::sync::{Arc, Weak};

use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::{Lock, Memory, Result, pool};

use super::locking::is_locking_tight;
use super::registration::Registrations;
use super::relay::Relay;
use super::wire::SLOT_BYTES;

const ARENA_SLOTS: usize = 32;
/// Where small pages or `ulimit -l` make a NIC's budgets tight.
const TIGHT_ARENA_SLOTS: usize = 8;

const HOLDER: &str = "rdma staging";

#[derive(Default)]
struct Takers {
    by_slot: Vec<Option<Weak<Relay>>>,
    /// Those that were refused since a slot was last given back.
    waiting: Vec<Weak<Relay>>,
}

pub(super) struct Slots {
    takers: Lock<Takers>,
    most_each: usize,
    /// Present for the arena. A mailbox's memory is its owner's.
    pub(super) arena: Option<(Memory, Registrations)>,
}

impl Slots {
    fn new(count: usize, most_each: usize, arena: Option<(Memory, Registrations)>) -> Arc<Self> {
        let takers = Lock::new(Takers { by_slot: vec![None; count], waiting: Vec::new() });
        Arc::new(Self { takers, most_each, arena })
    }

    pub(super) fn of_mailbox(count: usize) -> Arc<Self> {
        Self::new(count, count, None)
    }

    /// The process's arena, which lives while a link has used it.
    pub(super) fn arena() -> Result<Arc<Self>> {
        static ARENA: PerProcess<Lock<Weak<Slots>>> = PerProcess::new();
        let mut known = ARENA.get_or_init(Lock::default).lock();
        if let Some(arena) = known.upgrade() {
            return Ok(arena);
        }
        let mut memory = pool::allocate(TIGHT_ARENA_SLOTS * SLOT_BYTES, HOLDER)?;
        let is_huge = memory.page_bytes() > SLOT_BYTES;
        if is_huge && !is_locking_tight() {
            memory = pool::allocate(ARENA_SLOTS * SLOT_BYTES, HOLDER).unwrap_or(memory);
        }
        let count = memory.len_bytes() / SLOT_BYTES;
        let arena = Self::new(count, count / 2, Some((memory, Registrations::local(HOLDER))));
        *known = Arc::downgrade(&arena);
        Ok(arena)
    }

    fn find(&self, takers: &mut Takers, relay: &Weak<Relay>) -> Option<usize> {
        let held = takers.by_slot.iter().flatten().filter(|taker| taker.ptr_eq(relay)).count();
        let free =
            takers.by_slot.iter().position(Option::is_none).filter(|_| held < self.most_each);
        if free.is_none() && !takers.waiting.iter().any(|known| known.ptr_eq(relay)) {
            takers.waiting.push(relay.clone());
        }
        free
    }

    /// Whether [`take`](Self::take) would succeed now. If not, the relay is woken when it might.
    pub(super) fn has_one_for(&self, relay: &Weak<Relay>) -> bool {
        self.find(&mut self.takers.lock(), relay).is_some()
    }

    pub(super) fn take(self: &Arc<Self>, relay: &Weak<Relay>) -> Option<Slot> {
        let mut takers = self.takers.lock();
        let index = self.find(&mut takers, relay)?;
        takers.by_slot[index] = Some(relay.clone());
        Some(Slot { slots: self.clone(), index })
    }
}

pub(super) struct Slot {
    slots: Arc<Slots>,
    pub(super) index: usize,
}

impl Slot {
    pub(super) fn offset(&self) -> usize {
        self.index * SLOT_BYTES
    }

    /// The first bytes of a slot of the arena.
    pub(super) fn memory(&self, len_bytes: usize) -> Memory {
        let (arena, _) = self.slots.arena.as_ref().expect("it is of the arena");
        arena.slice(self.offset()..self.offset() + len_bytes).expect("a chunk fits a slot")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut takers = self.slots.takers.lock();
        takers.by_slot[self.index] = None;
        let waiting = std::mem::take(&mut takers.waiting);
        drop(takers);
        waiting.iter().filter_map(Weak::upgrade).for_each(|relay| relay.wake());
    }
}
