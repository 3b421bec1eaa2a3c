//! [`SpanList`]: a resumable cursor over scattered bytes.
//!
//! Every span was checked against a [`Memory`] that the list holds, so the code above can move
//! payload without `unsafe`. The list lets go of its memory as soon as the last byte has moved.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::Memory;
use crate::kernel::{self, Ahead, PREFETCH_BYTES, Stores};

/// The most spans given to one system call, within Linux's limit of 1,024.
const MAX_IOVECS: usize = 256;

#[derive(Clone, Copy, Debug)]
struct Span {
    address: usize,
    len: usize,
}

/// The bytes of one side of a copy, in order. Reused, so that it allocates only while it grows.
#[derive(Debug, Default)]
pub struct SpanList {
    memories: Option<Arc<[Memory]>>,
    destination: bool,
    spans: Vec<Span>,
    next: usize,
    left_bytes: usize,
}

impl SpanList {
    /// Starts again, over these memories. Only a `destination` list can be written to.
    pub fn reset(&mut self, memories: &Arc<[Memory]>, destination: bool) {
        self.clear();
        self.memories = Some(memories.clone());
        self.destination = destination;
    }

    /// Forgets the remaining spans and lets go of their memory.
    pub fn clear(&mut self) {
        self.spans.clear();
        self.next = 0;
        self.left_bytes = 0;
        self.memories = None;
    }

    /// Appends ranges of one memory, each an offset and a length, and joins neighbours. Stops with
    /// `None` at one that does not fit, if the memory is on a device, or if a destination is read-only.
    #[inline]
    pub fn extend(&mut self, index: usize, ranges: impl Iterator<Item = (u64, u64)>) -> Option<()> {
        let memory = self.memories.as_ref()?.get(index)?;
        let is_here = memory.device().is_host() || memory.len_bytes() == 0;
        if !is_here || (self.destination && !memory.is_writable()) {
            return None;
        }
        for (offset, len) in ranges {
            let len = usize::try_from(len).ok()?;
            let address = memory.address_of(usize::try_from(offset).ok()?, len)?;
            self.left_bytes = self.left_bytes.checked_add(len)?;
            match self.spans[self.next..].last_mut() {
                Some(last) if last.address + last.len == address => last.len += len,
                _ if len == 0 => {}
                _ => self.spans.push(Span { address, len }),
            }
        }
        Some(())
    }

    /// The bytes not yet moved.
    pub fn left_bytes(&self) -> usize {
        self.left_bytes
    }

    /// Whether every byte has moved.
    pub fn is_empty(&self) -> bool {
        self.left_bytes == 0
    }

    /// The mean length of the spans not yet moved.
    pub fn mean_span_bytes(&self) -> usize {
        self.left_bytes / (self.spans.len() - self.next).max(1)
    }

    /// Takes up to `most` bytes off the front span. The list must not be empty.
    #[inline]
    fn pop(&mut self, most: usize) -> Span {
        let front = &mut self.spans[self.next];
        let taken = Span { address: front.address, len: front.len.min(most) };
        front.address += taken.len;
        front.len -= taken.len;
        self.next += usize::from(front.len == 0);
        self.left_bytes -= taken.len;
        taken
    }

    /// Where reading will be shortly after `current`, which was just popped. Short spans look
    /// further down the list, since a miss takes longer than one of them does.
    #[inline]
    fn ahead(&self, current: Span) -> Ahead {
        let further = ((2 * PREFETCH_BYTES) >> current.len.max(256).ilog2()).saturating_sub(1);
        let span = self.spans.get(self.next + further);
        Ahead { address: span.map_or(current.address, |span| span.address) }
    }

    fn skip(&mut self, mut len_bytes: usize) {
        while len_bytes > 0 {
            len_bytes -= self.pop(len_bytes).len;
        }
        self.release_if_empty();
    }

    fn release_if_empty(&mut self) {
        if self.is_empty() {
            self.clear();
        }
    }

    /// Copies from another list until one of the two ends.
    pub fn copy_from(&mut self, source: &mut SpanList, stores: Stores) {
        assert!(self.destination, "the list is not a destination");
        while !self.is_empty() && !source.is_empty() {
            let from = source.pop(self.spans[self.next].len);
            let to = self.pop(from.len);
            // SAFETY: both spans lie in memory that their lists hold, and ours is writable.
            unsafe {
                kernel::copy(
                    to.address as _,
                    from.address as _,
                    to.len,
                    source.ahead(from),
                    stores,
                );
            }
        }
        kernel::finish(stores);
        self.release_if_empty();
        source.release_if_empty();
    }

    /// # Safety
    /// `to` must be writable for `room` bytes.
    unsafe fn gather_raw(&mut self, to: *mut u8, room: usize, stores: Stores) -> usize {
        let total = room.min(self.left_bytes);
        let mut done = 0;
        while done < total {
            let from = self.pop(total - done);
            let next = self.ahead(from);
            // SAFETY: the span lies in memory that we hold, and `done + from.len <= room`.
            unsafe { kernel::copy(to.add(done), from.address as _, from.len, next, stores) };
            done += from.len;
        }
        kernel::finish(stores);
        self.release_if_empty();
        total
    }

    /// # Safety
    /// `from` must be readable for `len` bytes.
    unsafe fn scatter_raw(&mut self, from: *const u8, len: usize, stores: Stores) -> usize {
        let total = len.min(self.left_bytes);
        assert!(self.destination || total == 0, "the list is not a destination");
        let mut done = 0;
        while done < total {
            let to = self.pop(total - done);
            let next = Ahead { address: from as usize + done + to.len.max(PREFETCH_BYTES) };
            // SAFETY: the span lies in writable memory that we hold, and `done + to.len <= len`.
            unsafe { kernel::copy(to.address as _, from.add(done), to.len, next, stores) };
            done += to.len;
        }
        kernel::finish(stores);
        self.release_if_empty();
        total
    }

    /// Appends up to `most` bytes to a buffer, and returns how many.
    pub fn gather(&mut self, buffer: &mut Vec<u8>, most: usize) -> usize {
        let room = most.min(self.left_bytes);
        buffer.reserve_exact(room);
        // SAFETY: `room` bytes were reserved, and all of them are written before the length grows.
        unsafe {
            self.gather_raw(buffer.as_mut_ptr().add(buffer.len()), room, Stores::Cached);
            buffer.set_len(buffer.len() + room);
        }
        room
    }

    /// Fills spans from the front of `bytes`, and returns how many it took.
    pub fn scatter(&mut self, bytes: &[u8], stores: Stores) -> usize {
        // SAFETY: a slice is readable for its length.
        unsafe { self.scatter_raw(bytes.as_ptr(), bytes.len(), stores) }
    }

    /// Copies up to `most` bytes into `memory` at `offset`, and returns how many.
    pub fn gather_into(
        &mut self,
        memory: &Memory,
        offset: usize,
        most: usize,
        stores: Stores,
    ) -> usize {
        // SAFETY: `expect_inside` checks the range and that it is writable.
        unsafe { self.gather_raw(memory.expect_inside(offset, most, true), most, stores) }
    }

    /// Fills spans with up to `most` bytes of `memory` at `offset`, and returns how many.
    pub fn scatter_from(
        &mut self,
        memory: &Memory,
        offset: usize,
        most: usize,
        stores: Stores,
    ) -> usize {
        // SAFETY: `expect_inside` checks the range.
        unsafe { self.scatter_raw(memory.expect_inside(offset, most, false), most, stores) }
    }

    /// Sends `head` and then spans on a socket, in one call that does not block. Returns the bytes
    /// sent of both together.
    pub fn send(&mut self, socket: BorrowedFd<'_>, head: &[u8]) -> io::Result<usize> {
        let own = Span { address: head.as_ptr() as usize, len: head.len() };
        let spans = self.spans[self.next..].iter().take(MAX_IOVECS - 1);
        let sent = with_message(std::iter::once(&own).chain(spans), |message| {
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            // SAFETY: the message names `head` and spans of memory that we hold, all readable.
            unsafe { libc::sendmsg(socket.as_raw_fd(), message, flags) }
        })?;
        self.skip(sent.saturating_sub(head.len()));
        Ok(sent)
    }

    /// Receives into spans and, once they are all filled, into `tail`, in one call that does not
    /// block. Returns the bytes received into both together; 0 is the end of the stream.
    pub fn receive(&mut self, socket: BorrowedFd<'_>, tail: &mut [u8]) -> io::Result<usize> {
        assert!(self.destination || self.is_empty(), "the list is not a destination");
        let own = Span { address: tail.as_mut_ptr() as usize, len: tail.len() };
        let spans = self.spans[self.next..].iter().chain([&own]).take(MAX_IOVECS);
        let received = with_message(spans, |message| {
            // SAFETY: the message names spans of memory that we hold and `tail`, all writable.
            unsafe { libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_DONTWAIT) }
        })?;
        self.skip(received.min(self.left_bytes));
        Ok(received)
    }
}

fn with_message<'a>(
    spans: impl Iterator<Item = &'a Span>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut iovecs = [const { std::mem::MaybeUninit::<libc::iovec>::uninit() }; MAX_IOVECS];
    let mut count = 0;
    for (slot, span) in iovecs.iter_mut().zip(spans) {
        slot.write(libc::iovec { iov_base: span.address as _, iov_len: span.len });
        count += 1;
    }
    // SAFETY: all zeros is a valid, empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = iovecs.as_mut_ptr().cast();
    message.msg_iovlen = count;
    usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Ranges of these lengths, each after its gap, last first.
    fn list(memory: &Memory, layout: &[(u64, u64)], destination: bool) -> (SpanList, Vec<usize>) {
        let mut end = 0;
        let place = |&(gap, len): &(u64, u64)| {
            end += gap + len;
            (end - len, len)
        };
        let mut ranges: Vec<_> = layout.iter().map(place).collect();
        ranges.rotate_left(layout.len() / 2);
        let mut list = SpanList::default();
        list.reset(&Arc::from([memory.clone()]), destination);
        list.extend(0, ranges.iter().copied()).unwrap();
        (list, ranges.iter().flat_map(|&(at, len)| at as usize..(at + len) as usize).collect())
    }

    proptest! {
        #[test]
        fn every_way_of_copying_moves_exactly_the_listed_bytes(
            from in prop::collection::vec((0..3u64, 0..3000u64), 0..12),
            to in prop::collection::vec((0..70u64, 0..3000u64), 0..12),
            streaming: bool,
            piece in prop::option::of(1..5000usize),
        ) {
            let bytes: Vec<u8> = (0..40_000u32).map(|at| (at % 251) as u8 + 1).collect();
            let (source, target) = (Memory::from(bytes.clone()), Memory::from(vec![0; 40_000]));
            let (mut from, read) = list(&source, &from, false);
            let (mut to, written) = list(&target, &to, true);
            let stores = if streaming { Stores::Streaming } else { Stores::Cached };
            match piece {
                None => to.copy_from(&mut from, stores),
                Some(piece) => while !from.is_empty() {
                    let mut buffer = Vec::new();
                    from.gather(&mut buffer, piece);
                    to.scatter(&buffer, stores);
                },
            }
            let mut expected = vec![0; 40_000];
            for (&from, &to) in read.iter().zip(&written) {
                expected[to] = bytes[from];
            }
            prop_assert!(target.to_vec() == expected);
        }
    }

    #[test]
    fn a_range_outside_its_memory_is_refused() {
        let mut list = SpanList::default();
        list.reset(&Arc::from([Memory::from(vec![0; 8])]), true);
        for (index, range) in [(0, (1, 8)), (0, (u64::MAX, 2)), (1, (0, 1))] {
            assert!(list.extend(index, [range].into_iter()).is_none());
        }
        assert!(list.is_empty());
    }
}
