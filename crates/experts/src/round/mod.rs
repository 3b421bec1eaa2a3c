//! [`Round`]: one call's dealings with the other ranks, whatever the call is.
//!
//! A call stocks its shelf, swaps posts, gets the others' letters and rows, runs a kernel, and ends.
//! Whatever goes wrong before the swap is posted, so that every rank raises it. A later failure goes
//! in the next heading. Rows reach the kernel in the same form from a mapping, from the mirror and from
//! a post, so every path gives the same bits.

mod incoming;
mod outgoing;

use std::ops::Range;

pub(crate) use incoming::Arrival;
pub(crate) use outgoing::Consignment;
use tensorweir_memory::{ErrorKind, Event, Memory, Result, Stream};
use tensorweir_transfer::Tensor;

use crate::Geometry;
use crate::buffer::{Buffer, Goods};
use crate::group::Group;
use crate::patience::{Patience, gave_up};
use crate::post::{self, Fault, Heading, Needs, Post, garbled};
use crate::scope::{Shared, State};

const USUAL_POST_BYTES: usize = 512;

/// Which of a shelf's rows are for one rank.
#[derive(Clone)]
pub(crate) enum Share<'a> {
    /// These ones. The reader must know them too.
    Picked(&'a [u32]),
    Run(Range<usize>),
}

impl Share<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Picked(rows) => rows.len(),
            Self::Run(rows) => rows.len(),
        }
    }
}

pub(crate) struct Round<'a> {
    pub(crate) stream: &'a mut Stream,
    pub(crate) shared: &'a Shared,
    pub(crate) number: u64,
    state: &'a mut State,
    patience: Patience<'a>,
    heading: Heading,
    row_bytes: usize,
    /// What this round has put on its shelf of rows.
    stocked: Option<Memory>,
    has_synchronised: bool,
    owes_receipts: bool,
    /// The others' posts without their headings.
    posts: Vec<Vec<u8>>,
    /// The ranks that need our engine to read this round.
    readers: Vec<usize>,
}

impl<'a> Round<'a> {
    pub(crate) fn begin(
        (shared, state): (&'a Shared, &'a mut State),
        mut patience: Patience<'a>,
        stream: &'a mut Stream,
        heading: Heading,
    ) -> Result<Self> {
        if let Some(group) = &mut state.group {
            group.prepare(&mut patience)?;
        }
        // A device that has failed says so at the next synchronisation, and that is posted.
        let _ = stream.wait(&state.last_work);
        let Geometry { hidden, dtype, .. } = &heading.geometry;
        Ok(Self {
            stream,
            shared,
            number: state.round + 1,
            state,
            patience,
            row_bytes: hidden * dtype.size_bytes(),
            heading,
            stocked: None,
            has_synchronised: false,
            owes_receipts: false,
            posts: Vec::new(),
            readers: Vec::new(),
        })
    }

    /// Builds the buffer, unless there is one on this device.
    pub(crate) fn build(&mut self) -> Result<()> {
        let (geometry, device) = (&self.heading.geometry, self.stream.device());
        if self.state.buffers.get(geometry).is_none_or(|buffer| buffer.device != device) {
            self.state.discard(geometry);
            let buffer = Buffer::new(geometry, device, self.shared.names.len())?;
            self.state.buffers.insert(geometry.clone(), buffer);
        }
        Ok(())
    }

    /// Room for rows that other ranks will read, unless there are no others or no rows.
    pub(crate) fn stock(&mut self, rows: usize) -> Result<Option<Memory>> {
        let (State { group, buffers, .. }, len_bytes) = (&mut *self.state, rows * self.row_bytes);
        let buffer = buffers.get_mut(&self.heading.geometry);
        if let Some((group, buffer)) = group.as_ref().zip(buffer).filter(|_| rows > 0) {
            self.stocked =
                Some(buffer.stock(group.engine(), self.number, Goods::Rows, len_bytes)?);
        }
        Ok(self.stocked.clone())
    }

    /// The tensors' bytes on the host. With a device this is the call's one wait for its stream, so
    /// the shelf must have been stocked.
    pub(crate) fn download<const N: usize>(&mut self, from: [&Tensor; N]) -> Result<[Memory; N]> {
        let mut memories = from.map(|tensor| tensor.memory().clone());
        for memory in memories.iter_mut().filter(|memory| !memory.device().is_host()) {
            let staged = self.stream.device().staging(memory.len_bytes())?;
            self.stream.copy(&staged, memory)?;
            *memory = staged;
        }
        self.synchronise()?;
        Ok(memories)
    }

    fn synchronise(&mut self) -> Result<()> {
        if !self.has_synchronised {
            let waited = self.stream.record()?.wait_until(&mut self.patience.deadline);
            let outcome = waited.map_err(|why| self.patience.explain(why, self.stream.device()))?;
            self.has_synchronised = true;
            outcome?;
        }
        Ok(())
    }

    /// Posts what is `prepared` or why it is not, hears the others, and fails unless all is well.
    pub(crate) fn swap<P>(
        &mut self,
        prepared: Result<P>,
        consign: impl for<'p> Fn(&'p P, usize) -> Consignment<'p>,
    ) -> Result<(P, Needs)> {
        let Shared { rank: own, names, .. } = self.shared;
        if self.state.group.is_none() {
            self.state.round = self.number;
            return Ok((
                prepared.map_err(|it| Fault::new(&it).raise(&names[0]))?,
                self.heading.needs,
            ));
        }
        // A post promises that the shelf is ready, and that the last round's rows have been read.
        let prepared = match prepared {
            Err(cause) if gave_up(&cause) => return Err(cause),
            _ => match self.synchronise() {
                Err(cause) if gave_up(&cause) => return Err(cause),
                synchronised => prepared.and_then(|it| synchronised.map(|()| it)),
            },
        };
        let mut heading = encode(&self.heading, &[]);
        let packed = prepared.and_then(|prepared| {
            let others =
                (0..names.len()).map(|rank| (rank != *own).then(|| consign(&prepared, rank)));
            Ok((self.pack(&heading, &others.collect::<Vec<_>>())?, prepared))
        });
        if let Err(cause) = &packed {
            self.heading.fault = Some(Fault::new(cause));
            heading = encode(&self.heading, &[]);
        }
        let group = self.state.group.as_mut().expect("there are other ranks");
        group.post(|rank| match &packed {
            Ok((posts, _)) => (&posts[rank].bytes, posts[rank].is_shelved()),
            Err(_) => (&heading, false),
        });
        (self.state.round, self.owes_receipts) = (self.number, true);
        if packed.as_ref().is_ok_and(|(posts, _)| posts.iter().any(|it| it.is_shelved())) {
            let (_, buffer) = parts(self.state, &self.heading.geometry);
            buffer.rounds[self.number as usize % 2] = self.number;
        }

        let group = self.state.group.as_mut().expect("there are other ranks");
        let heard = group.hear(&mut self.patience);
        if let (Some(fault), Err(_)) = (&self.heading.fault, &heard) {
            return Err(fault.raise(&names[*own]));
        }
        self.posts = heard?;
        let needs = self.judge(&heading)?;
        let (packed, prepared) = packed?;
        self.list_readers(&packed)?;
        Ok((prepared, needs))
    }

    /// Takes the headings off the posts, and fails unless they agree with ours, which is `encoded`.
    fn judge(&mut self, encoded: &[u8]) -> Result<Needs> {
        let Shared { rank: own, names, .. } = self.shared;
        let mut unlike: Vec<(usize, Heading)> = Vec::new();
        for (rank, bytes) in self.posts.iter_mut().enumerate().filter(|(rank, _)| rank != own) {
            let mut len_bytes = encoded.len();
            if !bytes.starts_with(encoded) {
                let (its, rest) =
                    postcard::take_from_bytes(bytes).map_err(|_| garbled(&names[rank]))?;
                len_bytes = bytes.len() - rest.len();
                unlike.push((rank, its));
            }
            bytes.drain(..len_bytes);
        }
        if unlike.is_empty() && self.heading.fault.is_none() {
            return Ok(self.heading.needs);
        }
        let mut all = vec![&self.heading; names.len()];
        unlike.iter().for_each(|(rank, its)| all[*rank] = its);
        post::judge(&all, names)
    }

    fn send_receipts(&mut self) {
        if let (true, Some(group)) =
            (std::mem::take(&mut self.owes_receipts), &mut self.state.group)
        {
            group.send_receipts();
        }
    }

    /// Ends the round, however the call went. After that, no rank needs this process to be alive.
    pub(crate) fn end<R>(mut self, result: Result<R>) -> Result<R> {
        self.send_receipts();
        let recorded = self.stream.record();
        self.state.last_work = recorded.clone().unwrap_or_default();
        let has_posted = self.state.round == self.number;
        let Some(group) = self.state.group.as_mut().filter(|_| has_posted) else {
            // The event holds the call's tensors until somebody sees that it has passed.
            if self.state.last_work.poll().is_none() {
                Event::after_all(vec![self.state.last_work.clone()], drop);
            }
            return result.and_then(|result| recorded.map(|_| result));
        };
        // What was read from memory that had been freed may have caused any error.
        let has_heard = !self.posts.is_empty();
        let checked = if has_heard { group.check_read() } else { Ok(()) };
        group.finish(&self.state.last_work);
        let result = result.and_then(|result| recorded.map(|_| result));
        if result.as_ref().is_err_and(gave_up) {
            return result;
        }
        let seen_off = group.see_off(&self.readers, &mut self.patience);
        let settled = seen_off.and_then(|()| group.settle(&mut self.patience));
        let result = checked.and(result).map_err(|error| match error.kind() {
            ErrorKind::PeerLost if has_heard => group.investigate(&error),
            _ => error,
        });
        result.and_then(|result| settled.map(|()| result))
    }
}

fn parts<'s>(state: &'s mut State, geometry: &Geometry) -> (&'s mut Group, &'s mut Buffer) {
    let parts = state.group.as_mut().zip(state.buffers.get_mut(geometry));
    parts.expect("there are other ranks, and the buffer was built")
}

/// The value's bytes, after `first`.
fn encode(value: &impl serde::Serialize, first: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(USUAL_POST_BYTES);
    bytes.extend_from_slice(first);
    postcard::to_extend(value, bytes).expect("a vector has room")
}

fn parse<'p>(bytes: &'p [u8], rank: &str) -> Result<Post<'p>> {
    postcard::from_bytes(bytes).map_err(|_| garbled(rank))
}
