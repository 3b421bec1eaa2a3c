//! Copying through a mapping with this process's threads.
//!
//! Small transfers run on the submitter; large ones are shared chunk by chunk among workers and the
//! waiter.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use tensorweir_memory::wait::Step;
use tensorweir_memory::workers::{self, Job};
use tensorweir_memory::{Error, Lock, SpanList};

use super::{Mapping, verdict};
use crate::Path;
use crate::flight::{Chunk, Flight, Leg, Transport, Turns};
use crate::link::Link;
use crate::plan::Side;
use crate::protocol::Opened;

/// Short enough to share evenly and to cancel at once; long enough to hide the cost of a chunk.
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Queue {
    legs: Turns<Arc<Opened>>,
    workers: usize,
    closed: Option<Error>,
}

pub(crate) struct ByHost {
    link: Weak<Link>,
    queue: Lock<Queue>,
}

impl ByHost {
    pub(crate) fn new(link: Weak<Link>) -> Self {
        Self { link, queue: Lock::default() }
    }

    pub(crate) fn start(self: &Arc<Self>, leg: Leg, opened: &Arc<Opened>, may_copy: bool) {
        if may_copy && leg.flight.is_small() {
            while let Some(chunk) = leg.pull(CHUNK_BYTES) {
                self.carry(chunk, opened);
            }
            return;
        }
        leg.flight.enlist(self);
        let mut queue = self.queue.lock();
        if let Some(error) = queue.closed.clone() {
            drop(queue);
            return leg.fail(&error);
        }
        let useful = (leg.flight.len_bytes as usize / CHUNK_BYTES).clamp(1, workers::helpers());
        let more = useful.saturating_sub(queue.workers);
        queue.workers += more;
        queue.legs.join(leg, opened.clone());
        drop(queue);
        (0..more).for_each(|_| workers::post(self.clone()));
    }

    pub(crate) fn close(&self, error: &Error) {
        let mut queue = self.queue.lock();
        queue.closed = Some(error.clone());
        let legs = queue.legs.take_all();
        drop(queue);
        legs.for_each(|leg| leg.fail(error));
    }

    /// Copies the next chunk, from each flight in turn. A worker that finds none is counted out.
    fn carry_next(&self, is_worker: bool) -> bool {
        let mut queue = self.queue.lock();
        if let Some((chunk, opened)) = queue.legs.pull(CHUNK_BYTES, |_| true) {
            drop(queue);
            self.carry(chunk, &opened);
            return true;
        }
        queue.workers -= usize::from(is_worker);
        false
    }

    fn carry(&self, chunk: Chunk, opened: &Opened) {
        let mapping = opened.mapping.as_ref().expect("only mapped handles are routed here");
        let was_open = copy(&chunk, mapping);
        let result = verdict(&self.link, &mapping.gate, &chunk.segment.handle, was_open);
        chunk.finish_by(Path::Shm, result);
    }
}

/// Says whether the handle was open for the whole copy.
fn copy(chunk: &Chunk, Mapping { on_host, gate, .. }: &Mapping) -> bool {
    thread_local! {
        static LISTS: RefCell<[SpanList; 2]> = RefCell::default();
    }
    // Only an empty leg comes here with device memory.
    let Some(memories) = on_host else { return gate.is_open() };
    LISTS.with_borrow_mut(|[local, remote]| {
        let is_write = chunk.segment.is_write();
        chunk.expand_local(local);
        chunk
            .extent(Side::Remote)
            .expand(memories, is_write, remote)
            .expect("the plan was checked");
        let was_open = match is_write {
            true => gate.write(|| remote.copy_from(local, chunk.stores())),
            false => gate.read(|| local.copy_from(remote, chunk.stores())),
        };
        local.clear();
        remote.clear();
        was_open
    })
}

impl Job for ByHost {
    fn step(&self) -> Step {
        if self.carry_next(true) { Step::Progress } else { Step::Done }
    }
}

impl Transport for ByHost {
    /// A chunk that has been pulled is already being copied.
    fn abort(&self, _: &Flight) {}

    fn help(&self) -> bool {
        self.carry_next(false)
    }

    fn replace_waiter(self: Arc<Self>) {
        let mut queue = self.queue.lock();
        if !queue.legs.is_empty() && queue.workers == workers::helpers() {
            queue.workers += 1;
            drop(queue);
            workers::post(self);
        }
    }
}
