//! Copying through a mapping with a device: one kernel for each chunk, and chunks as large as the
//! device moves in about a millisecond.
//!
//! A few are in flight at once, so the device never idles, and a cancel or `close` waits for no more
//! than those. The waiter and the device's watcher start the next ones. A write stays inside its
//! gate until its event has passed.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use tensorweir_memory::device::{self, BUSY_WAIT, Grid, Lane, Span};
use tensorweir_memory::wait::{self, Step};
use tensorweir_memory::{Device, Error, Event, Lock, Memory, Result, Stream};

use super::verdict;
use crate::Path;
use crate::flight::{Chunk, Flight, Leg, Transport};
use crate::link::{Gate, Link, Pass};
use crate::plan::{Bound, Direction, Extent, Pattern, Side};
use crate::staging::device_of;

const WITHIN: Bound = Bound { len_bytes: 1 << 30, spans: 1 << 20 };
const OVER_BUS: Bound = Bound { len_bytes: 32 << 20, spans: 1 << 16 };
/// What may be in flight, where a full chunk counts [`FULL`] and every chunk at least 1.
const ROOM: usize = 3 * FULL;
const FULL: usize = 32;

/// A leg, with what it takes to copy it.
struct Passage {
    leg: Leg,
    path: Path,
    device: Device,
    lane: Lane,
    bound: Bound,
    remote: Arc<[Memory]>,
    gate: Gate,
}

struct Flying {
    chunk: Chunk,
    path: Path,
    gate: Gate,
    pass: Option<Pass>,
    /// Whether the gate was open at the start, or why the copy did not start whole.
    started: Result<bool>,
    event: Event,
    weight: usize,
}

#[derive(Default)]
struct Queue {
    passages: VecDeque<Arc<Passage>>,
    flying: VecDeque<Flying>,
    /// Of the chunks that have been pulled and not finished.
    weight: usize,
    last_start: Option<Instant>,
    is_watched: bool,
    closed: Option<Error>,
}

pub(crate) struct ByDevice {
    link: Weak<Link>,
    queue: Lock<Queue>,
}

impl ByDevice {
    pub(crate) fn new(link: Weak<Link>) -> Self {
        Self { link, queue: Lock::default() }
    }

    /// Takes a leg, both of whose sides `device` reaches. `is_own` says that the owner's is on it.
    pub(crate) fn start(
        self: &Arc<Self>,
        leg: Leg,
        path: Path,
        (device, is_own): (Device, bool),
        remote: Arc<[Memory]>,
        gate: Gate,
    ) {
        let Some(segment) = leg.segment() else { return };
        let place = |found: Option<Device>| found.unwrap_or(Device::Cpu);
        let (own, owners) = (place(segment.device), place(device_of(&remote)));
        let lane = match segment.direction {
            Direction::Read => Lane::between(own, owners),
            Direction::Write => Lane::between(owners, own),
        };
        let bound = if lane == Lane::Within && is_own { WITHIN } else { OVER_BUS };
        drop(segment);
        leg.flight.enlist(self);
        let mut queue = self.queue.lock();
        if let Some(error) = queue.closed.clone() {
            drop(queue);
            return leg.fail(&error);
        }
        queue.passages.push_back(Arc::new(Passage {
            leg,
            path,
            device,
            lane,
            bound,
            remote,
            gate,
        }));
        drop(queue);
        self.start_next();
        if !std::mem::replace(&mut self.queue.lock().is_watched, true) {
            let own = self.clone();
            device::watch(move || own.step_for_watcher());
        }
    }

    pub(crate) fn close(&self, error: &Error) {
        let mut queue = self.queue.lock();
        queue.closed = Some(error.clone());
        let passages = std::mem::take(&mut queue.passages);
        drop(queue);
        passages.into_iter().for_each(|passage| passage.leg.fail(error));
    }

    /// Starts a chunk, from each leg in turn, if there is room.
    fn start_next(&self) -> bool {
        let mut queue = self.queue.lock();
        while queue.weight < ROOM
            && let Some(passage) = queue.passages.pop_front()
        {
            let bound = passage.bound;
            let Some(chunk) = passage.leg.pull_within(bound) else { continue };
            queue.passages.extend((!chunk.is_last).then(|| passage.clone()));
            let weight = (chunk.window.len_bytes / (bound.len_bytes / FULL))
                .max(chunk.window.spans() / (bound.spans / FULL))
                .max(1);
            queue.weight += weight;
            drop(queue);
            let flying = passage.start(chunk, weight);
            // The flight must not end while this thread still holds the owner's memory.
            drop(passage);
            let mut queue = self.queue.lock();
            queue.flying.push_back(flying);
            queue.last_start = Some(Instant::now());
            return true;
        }
        false
    }

    /// Finishes the oldest chunk if its event has passed.
    fn finish_next(&self) -> bool {
        let Some(mut queue) = self.queue.try_lock() else { return false };
        let Some(outcome) = queue.flying.front().and_then(|flying| flying.event.poll()) else {
            return false;
        };
        let Flying { chunk, path, gate, pass, started, weight, .. } =
            queue.flying.pop_front().expect("it was just polled");
        queue.weight -= weight;
        drop(queue);
        let stayed_open = pass.is_some() || gate.read(|| ());
        drop(pass);
        let was_open = !matches!(started, Ok(false)) && stayed_open;
        let result = verdict(&self.link, &gate, &chunk.segment.handle, was_open);
        let result = result.and(started).and(outcome);
        chunk.finish_by(path, result);
        true
    }

    fn step(&self) -> bool {
        self.start_next() | self.finish_next()
    }

    fn step_for_watcher(&self) -> Step {
        if self.step() {
            return Step::Progress;
        }
        let mut queue = self.queue.lock();
        queue.is_watched = queue.weight > 0 || !queue.passages.is_empty();
        if queue.is_watched { Step::Idle } else { Step::Done }
    }
}

impl Passage {
    fn start(&self, chunk: Chunk, weight: usize) -> Flying {
        let is_write = chunk.segment.is_write();
        let pass = is_write.then(|| self.gate.enter()).flatten();
        let (mut event, mut started) = (Event::passed(), Ok(false));
        if pass.is_some() || (!is_write && self.gate.is_open()) {
            let local = (chunk.extent(Side::Local), &chunk.segment.local.memories[..]);
            let remote = (chunk.extent(Side::Remote), &self.remote[..]);
            let (to, from) = if is_write { (remote, local) } else { (local, remote) };
            started = self.device.lane(self.lane).and_then(|mut stream| {
                let copied = copy(&mut stream, to, from);
                event = stream.record()?;
                copied.map(|()| true)
            });
        }
        Flying { chunk, path: self.path, gate: self.gate.clone(), pass, started, event, weight }
    }
}

type End<'a> = (Extent<'a>, &'a [Memory]);

/// An end as a grid and its block size, unless it cuts a block.
fn grid<'a>((extent, memories): &'a End<'_>) -> Option<(Grid<'a>, u64)> {
    let Pattern::Blocks { size, stride, offset, indices } = &extent.pattern else { return None };
    let memories = &memories[extent.tensors.clone()];
    let grid = Grid { memories, indices, stride_bytes: *stride, offset_bytes: *offset };
    let whole_bytes = (memories.len() * indices.len()) as u64 * size;
    (extent.len_bytes as u64 == whole_bytes).then_some((grid, *size))
}

fn copy(stream: &mut Stream, to: End<'_>, from: End<'_>) -> Result<()> {
    if let Some(((to, size_bytes), (from, _))) = grid(&to).zip(grid(&from)) {
        return stream.copy_blocks(to, from, size_bytes);
    }
    let tensors = to.0.tensors.clone();
    let [targets, sources] = [&to, &from]
        .map(|(extent, memories)| extent.pieces(memories).expect("the plan was checked"));
    let spans = targets.iter().zip(&sources).map(|(target, source)| {
        let tensor = target.tensor - tensors.start;
        let len_bytes = target.len_bytes;
        Span { to: (tensor, target.offset), from: (tensor, source.offset), len_bytes }
    });
    stream.copy_spans(&to.1[tensors.clone()], &from.1[tensors.clone()], spans)
}

impl Transport for ByDevice {
    /// A chunk that has been pulled is already being copied.
    fn abort(&self, _: &Flight) {}

    /// A copy that has just begun counts as progress: it ends sooner than a sleeper would wake.
    fn help(&self) -> bool {
        self.step() || {
            let queue = self.queue.lock();
            let idle = queue.last_start.filter(|_| queue.weight > 0).map(|start| start.elapsed());
            drop(queue);
            idle.filter(|&idle| idle < BUSY_WAIT).map(wait::relax).is_some()
        }
    }
}
