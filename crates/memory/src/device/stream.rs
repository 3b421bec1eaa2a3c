//! [`Stream`]: work that a device does in order, and later.
//!
//! A stream holds every memory that it is given, and hands those to the next event that it records.
//! So no memory is freed under work that has not run.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::backend::{Backend, Kernel, Queue};
use super::{Device, Event};
use crate::{Error, Memory, Result};

/// A stream that has this many memories records an event by itself, to let go of them in time.
const MAX_HELD: usize = 4096;

/// The streams that a process shares on each device, one for each way so that they overlap. They
/// never wait for a program's own work, so whatever is on them ends soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// From the host.
    In,
    /// To the host.
    Out,
    /// Between device memories.
    Within,
}

impl Lane {
    /// Every lane.
    pub const ALL: [Self; 3] = [Self::In, Self::Out, Self::Within];

    /// The lane for a copy.
    pub fn between(to: Device, from: Device) -> Self {
        match (to.is_host(), from.is_host()) {
            (true, _) => Self::Out,
            (false, true) => Self::In,
            (false, false) => Self::Within,
        }
    }
}

/// A queue of work on a device. A clone adds to the same queue. On the host, work is done at once.
pub struct Stream {
    device: Device,
    backend: &'static dyn Backend,
    pub(super) queue: Arc<dyn Queue>,
    held: Vec<Memory>,
}

impl Device {
    /// A new stream, which is ordered with no other.
    pub fn stream(self) -> Result<Stream> {
        Stream::new(self, |backend| backend.new_queue())
    }

    /// One of the process's shared streams. Never make it [`wait`](Stream::wait).
    #[doc(hidden)]
    pub fn lane(self, lane: Lane) -> Result<Stream> {
        Stream::new(self, |backend| backend.lane(lane))
    }
}

impl Stream {
    fn new(
        device: Device,
        queue: impl FnOnce(&'static dyn Backend) -> Result<Arc<dyn Queue>>,
    ) -> Result<Self> {
        let backend = device.backend()?;
        Ok(Self { device, backend, queue: queue(backend)?, held: Vec::new() })
    }

    /// Wraps a stream that something else made, such as torch's current one; 0 is the default
    /// stream. One that is being captured into a graph is refused.
    ///
    /// # Safety
    /// `raw` must be a stream of the device's primary context, and outlive the result and its clones.
    pub unsafe fn from_raw(device: Device, raw: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(device, |backend| unsafe { backend.borrow_queue(raw) })
    }

    /// The driver's handle for it, such as a `CUstream`.
    pub fn as_raw(&self) -> usize {
        self.queue.raw()
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Copies one memory to another of the same length. Pool memory is pinned for that. Other host
    /// memory that is not pinned is slower, and makes this call wait for the stream.
    pub fn copy(&mut self, to: &Memory, from: &Memory) -> Result<()> {
        let len_bytes = from.len_bytes();
        if to.len_bytes() != len_bytes {
            let room = to.len_bytes();
            return Err(Error::invalid(format_args!("cannot copy {len_bytes} bytes into {room}")));
        }
        check_writable(to)?;
        if len_bytes == 0 {
            return Ok(());
        }
        self.make_room()?;
        for memory in [to, from] {
            let (own, its) = (self.device, memory.device());
            if its.is_host() {
                own.prepare(memory);
            } else if std::mem::discriminant(&own) != std::mem::discriminant(&its) {
                return Err(unreachable(own, memory));
            }
            self.held.push(memory.clone());
        }
        // SAFETY: both ranges are whole memories, which are held.
        unsafe { self.queue.copy(to.as_ptr() as usize, from.as_ptr() as usize, len_bytes) }
    }

    /// Sets every byte.
    pub fn fill(&mut self, to: &Memory, byte: u8) -> Result<()> {
        self.make_room()?;
        let address = self.writable(to)?;
        if to.len_bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the range is a whole memory, which is held.
        unsafe { self.queue.fill(address as usize, byte, to.len_bytes()) }
    }

    /// Copies bytes into a memory of the same length. They are taken before this returns.
    pub fn upload(&mut self, to: &Memory, bytes: &[u8]) -> Result<()> {
        let staged = self.device.staging(bytes.len())?;
        staged.write(0, bytes);
        self.copy(to, &staged)
    }

    /// Waits for the stream, and returns a copy of a memory.
    pub fn download(&mut self, from: &Memory) -> Result<Vec<u8>> {
        let staged = self.device.staging(from.len_bytes())?;
        self.copy(&staged, from)?;
        self.finish()?;
        Ok(staged.to_vec())
    }

    /// An event that passes when the work so far has run.
    pub fn record(&mut self) -> Result<Event> {
        let held = std::mem::take(&mut self.held);
        let mark = self.queue.record().inspect_err(|_| {
            // Unless the device has failed, the work still needs its memory.
            while matches!(self.queue.is_idle(), Ok(false)) {
                std::thread::yield_now();
            }
        })?;
        Ok(mark.map_or_else(Event::passed, |mark| Event::new(mark, held)))
    }

    /// The same, but cheaper to wait for if the stream is likely to be idle.
    pub fn record_if_busy(&mut self) -> Result<Event> {
        if self.queue.is_idle()? {
            self.held.clear();
            return Ok(Event::passed());
        }
        self.record()
    }

    /// Holds later work back until an event has passed. The calling thread waits only if the event
    /// is of another kind of device, as any is to the host.
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        match event.mark() {
            Some(mark) if self.queue.wait(mark)? => Ok(()),
            _ => event.wait(),
        }
    }

    /// Waits until the work so far has run.
    pub fn finish(&mut self) -> Result<()> {
        self.record()?.wait()
    }

    /// Call before each operation, since it may let go of what earlier ones were given.
    pub(super) fn make_room(&mut self) -> Result<()> {
        if self.device.is_host() || self.held.len() >= MAX_HELD {
            self.record()?;
        }
        Ok(())
    }

    /// Holds a memory, and returns the address by which this stream's kernels reach it.
    pub(super) fn readable(&mut self, memory: &Memory) -> Result<u64> {
        if memory.len_bytes() == 0 {
            return Ok(0);
        }
        let reach = || self.backend.reach(memory);
        let address = reach().or_else(|| self.device.prepare(memory).then(reach)?);
        let address = address.ok_or_else(|| unreachable(self.device, memory))?;
        self.held.push(memory.clone());
        Ok(address as u64)
    }

    /// The same for a destination.
    pub(super) fn writable(&mut self, memory: &Memory) -> Result<u64> {
        check_writable(memory)?;
        self.readable(memory)
    }

    /// Has `fill` write a table for a kernel, in host memory, and returns the table's address.
    pub(super) fn table(&mut self, words: usize, fill: impl FnOnce(&mut [u64])) -> Result<u64> {
        let table = self.device.staging(words * size_of::<u64>())?;
        // SAFETY: staging memory is aligned and initialised, and nothing else has this piece.
        fill(unsafe { std::slice::from_raw_parts_mut(table.as_ptr().cast(), words) });
        self.readable(&table)
    }

    /// How many blocks of threads run side by side, at one to a processor.
    pub(super) fn processors(&self) -> u32 {
        self.backend.processors()
    }

    /// # Safety
    /// With these arguments the kernel must stay inside memories that this stream holds, and write
    /// only to those that were given to [`writable`](Self::writable).
    pub(super) unsafe fn launch(
        &mut self,
        kernel: &'static Kernel,
        blocks: u32,
        arguments: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.launch(kernel, blocks, arguments) }
    }
}

fn check_writable(memory: &Memory) -> Result<()> {
    memory.is_writable().then_some(()).ok_or_else(|| Error::invalid("the destination is read-only"))
}

fn unreachable(device: Device, memory: &Memory) -> Error {
    let pinned = if memory.device().is_host() { " that is not pinned" } else { "" };
    Error::invalid(format_args!("{device} cannot reach memory on {}{pinned}", memory.device()))
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), held: Vec::new(), ..*self }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.held.is_empty() {
            let _ = self.record();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.as_raw(), self.device)
    }
}
