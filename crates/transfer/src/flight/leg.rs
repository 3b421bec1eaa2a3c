//! [`Leg`] and [`Chunk`]: what a transport is given, and what it pulls from that.

use std::sync::Arc;

use tensorweir_memory::{Error, Result, SpanList, Stores};

use super::{Flight, Hold};
use crate::Path;
use crate::counters::{Role, Tally};
use crate::plan::{Bound, Cursor, Extent, MAX_CHUNK_SPANS, Piece, Segment, Side, Window};
use crate::staging::Stage;

/// The part of a leg that nobody has pulled.
pub(super) struct Rest {
    segment: Arc<Segment>,
    /// `None` once it has reached the end.
    cursor: Option<Cursor>,
    /// Where chunks that were given back start, and their lengths.
    returned: Vec<(Cursor, usize)>,
}

impl Rest {
    pub(super) fn all_of(segment: Segment) -> Self {
        Self { segment: Arc::new(segment), cursor: Some(Cursor::default()), returned: Vec::new() }
    }
}

/// One segment of a flight. It holds no memory, so a stale one in a queue is harmless.
#[derive(Clone)]
pub(crate) struct Leg {
    pub(crate) flight: Arc<Flight>,
    pub(super) index: usize,
}

impl Leg {
    /// Its segment, unless all of it has been pulled.
    pub(crate) fn segment(&self) -> Option<Arc<Segment>> {
        self.flight.legs[self.index].lock().as_ref().map(|rest| rest.segment.clone())
    }

    /// The next chunk, of at most `most_bytes`.
    pub(crate) fn pull(&self, most_bytes: usize) -> Option<Chunk> {
        self.pull_within(Bound { len_bytes: most_bytes, spans: MAX_CHUNK_SPANS })
    }

    /// A hold on its flight, unless all of it has been pulled.
    pub(crate) fn hold(&self) -> Option<Hold> {
        self.flight.legs[self.index].lock().as_ref().map(|_| Hold::new(&self.flight))
    }

    pub(crate) fn pull_within(&self, bound: Bound) -> Option<Chunk> {
        let mut slot = self.flight.legs[self.index].lock();
        let Rest { segment, cursor, returned } = slot.as_mut()?;
        let window = match returned.pop() {
            Some((mut start, len_bytes)) => {
                let bound = Bound { len_bytes: bound.len_bytes.min(len_bytes), ..bound };
                let window = start.advance(segment, bound);
                returned.extend(
                    (window.len_bytes < len_bytes).then(|| (start, len_bytes - window.len_bytes)),
                );
                window
            }
            None => cursor.as_mut()?.advance(segment, bound),
        };
        cursor.take_if(|cursor| cursor.is_at_end(segment));
        let is_last = cursor.is_none() && returned.is_empty();
        let (segment, hold) = match is_last {
            true => (slot.take()?.segment, Hold::adopt(self.flight.clone())),
            false => (segment.clone(), Hold::new(&self.flight)),
        };
        Some(Chunk { segment, window, is_last, hold })
    }

    /// Takes back one of its chunks that is quiet but not done. The leg must then be routed again,
    /// since a transport that saw its last chunk has let go of it.
    pub(crate) fn give_back(&self, chunk: Chunk) {
        let mut slot = self.flight.legs[self.index].lock();
        if let Some(reason) = self.flight.stopped() {
            drop(slot);
            return chunk.finish(Err(reason.clone()));
        }
        if chunk.window.len_bytes > 0 {
            let rest = slot.get_or_insert_with(|| {
                self.flight.completion.hold();
                Rest { segment: chunk.segment.clone(), cursor: None, returned: Vec::new() }
            });
            rest.returned.push((chunk.window.start(), chunk.window.len_bytes));
        }
        drop(slot);
        chunk.finish(Ok(()));
    }

    /// Fails the flight if any of this leg has not been pulled.
    pub(crate) fn fail(&self, error: &Error) {
        let rest = self.flight.legs[self.index].lock().take();
        if let Some(rest) = rest {
            drop(rest);
            Hold::adopt(self.flight.clone()).finish(Err(error.clone()));
        }
    }
}

/// A bounded part of a leg. It keeps its local memory alive until it is finished.
pub(crate) struct Chunk {
    // Dropped before the hold, so that a flight that is over has let go of its memory.
    pub(crate) segment: Arc<Segment>,
    pub(crate) window: Window,
    pub(crate) is_last: bool,
    pub(crate) hold: Hold,
}

impl Chunk {
    pub(crate) fn extent(&self, side: Side) -> Extent<'_> {
        self.window.extent(&self.segment, side)
    }

    /// Sets `list` to the chunk's bytes in this process.
    pub(crate) fn expand_local(&self, list: &mut SpanList) {
        let is_destination = self.segment.destination() == Side::Local;
        self.extent(Side::Local)
            .expand(&self.segment.local.memories, is_destination, list)
            .expect("the plan was checked");
    }

    /// Its bytes in this process, wherever they live.
    pub(crate) fn local_pieces(&self) -> Vec<Piece> {
        self.extent(Side::Local).pieces(&self.segment.local.memories).expect("the plan was checked")
    }

    /// Room for the chunk's bytes on their way to or from a device, if its tensors need that.
    pub(crate) fn stage(&self) -> Option<Result<Stage>> {
        Some(Stage::new(self.segment.device?, &self.segment.local.memories, self.local_pieces()))
    }

    pub(crate) fn stores(&self) -> Stores {
        Stores::for_transfer(self.hold.flight.len_bytes)
    }

    /// Counts its bytes, if they have arrived by `path`.
    pub(crate) fn count(&self, path: Path, result: &Result<()>) {
        if result.is_ok() {
            let tally = Tally::bytes(self.segment.is_write());
            tally.add(Role::Caller, path, self.window.len_bytes as u64);
        }
    }

    /// Counts it under `path`, and finishes it.
    pub(crate) fn finish_by(self, path: Path, result: Result<()>) {
        self.count(path, &result);
        self.finish(result);
    }

    /// Says that the chunk is done, or has failed and will not touch local memory again.
    pub(crate) fn finish(self, result: Result<()>) {
        drop(self.segment);
        self.hold.finish(result);
    }
}
