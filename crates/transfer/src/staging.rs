//! [`Stage`]: one chunk's bytes in pinned host memory, on their way to or from a device.
//!
//! A carrier moves only host memory. So a sender gathers a few chunks ahead while it sends one, and
//! a receiver scatters each while the next arrives. The request window bounds how many there are.

use std::sync::Arc;

use tensorweir_memory::device::{Lane, Span};
use tensorweir_memory::{Device, Error, Event, Memory, Result, SpanList};

use crate::plan::Piece;

/// The first of these memories' devices that is not the host.
pub(crate) fn device_of(memories: &[Memory]) -> Option<Device> {
    let on_device = |memory: &&Memory| !memory.device().is_host() && memory.len_bytes() > 0;
    memories.iter().find(on_device).map(Memory::device)
}

/// Waits for every staged copy that has begun on these devices.
pub(crate) fn flush(devices: &[Device]) {
    for device in devices {
        for lane in [Lane::In, Lane::Out] {
            // On a device that has failed, nothing lands either.
            let _ = device.lane(lane).and_then(|mut lane| lane.record_if_busy()?.wait());
        }
    }
}

pub(crate) struct Stage {
    buffer: Arc<[Memory]>,
    memories: Arc<[Memory]>,
    pieces: Vec<Piece>,
    events: Vec<Event>,
    failure: Option<Error>,
    /// Changes only in [`poll`](Self::poll), so that whoever finds it false can ask to be woken.
    is_over: bool,
}

impl Stage {
    /// Room for these pieces of `memories`, some of which are on `device`.
    pub(crate) fn new(
        device: Device,
        memories: &Arc<[Memory]>,
        pieces: Vec<Piece>,
    ) -> Result<Self> {
        let buffer = device.staging(pieces.iter().map(|piece| piece.len_bytes as usize).sum())?;
        Ok(Self::over(buffer, memories, pieces))
    }

    /// The same in a buffer that has the pieces' length, wherever they are.
    pub(crate) fn over(buffer: Memory, memories: &Arc<[Memory]>, pieces: Vec<Piece>) -> Self {
        let (buffer, memories) = (Arc::from([buffer]), memories.clone());
        Self { buffer, memories, pieces, events: Vec::new(), failure: None, is_over: false }
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.buffer[0].len_bytes()
    }

    /// Sets `list` to the buffer.
    pub(crate) fn expand(&self, destination: bool, list: &mut SpanList) {
        list.reset(&self.buffer, destination);
        list.extend(0, [(0, self.len_bytes() as u64)].into_iter()).expect("it is the whole buffer");
        if list.is_empty() {
            list.clear();
        }
    }

    /// Starts to fill the buffer from the pieces.
    pub(crate) fn gather(self) -> Self {
        self.start(Lane::Out)
    }

    /// Starts to fill the pieces from the buffer.
    pub(crate) fn scatter(self) -> Self {
        self.start(Lane::In)
    }

    fn start(mut self, lane: Lane) -> Self {
        // From here on the events hold the tensors, for as long as they are needed and no longer.
        let (memories, pieces) =
            (std::mem::take(&mut self.memories), std::mem::take(&mut self.pieces));
        let device = |piece: &Piece| memories[piece.tensor].device();
        let mut packed = 0;
        for run in pieces.chunk_by(|one, next| device(one) == device(next)) {
            let first = run[0].tensor;
            let tensors = &memories[first..=run[run.len() - 1].tensor];
            let spans = run.iter().map(|&Piece { tensor, offset, len_bytes }| {
                let (own, staged) = ((tensor - first, offset), (0, packed));
                packed += len_bytes;
                let (to, from) = if lane == Lane::In { (own, staged) } else { (staged, own) };
                Span { to, from, len_bytes }
            });
            let started = device(&run[0]).lane(lane).and_then(|mut stream| {
                let copied = match lane {
                    Lane::In => stream.copy_spans(tensors, &self.buffer, spans),
                    _ => stream.copy_spans(&self.buffer, tensors, spans),
                };
                self.events.push(stream.record()?);
                copied
            });
            if let Err(error) = started {
                self.failure = Some(error);
                break;
            }
        }
        self
    }

    /// Asks the devices, and says whether the copy is over.
    pub(crate) fn poll(&mut self) -> bool {
        if let (false, Some(outcome)) = (self.is_over, Event::poll_all(&self.events)) {
            self.failure = self.failure.take().or(outcome.err());
            self.is_over = true;
        }
        self.is_over
    }

    /// How the copy had ended at the last poll, if it had.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.is_over.then(|| self.failure.clone().map_or(Ok(()), Err))
    }

    /// What the copy was waiting for at the last poll.
    pub(crate) fn awaited(&self) -> Option<Vec<Event>> {
        (!self.is_over).then(|| self.events.clone())
    }

    /// Runs `then` when the copy is over, which on the host it is already.
    pub(crate) fn then(mut self, then: impl FnOnce(Result<()>) + Send + 'static) {
        if self.poll() { then(self.outcome().expect("it is over")) } else { self.abandon(then) }
    }

    /// Runs `then` on another thread, once the copy touches the tensors no more.
    pub(crate) fn abandon(self, then: impl FnOnce(Result<()>) + Send + 'static) {
        Event::after_all(self.events, |outcome| then(self.failure.map_or(outcome, Err)));
    }
}
