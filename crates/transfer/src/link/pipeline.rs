//! Moving bytes between a session and a carrier, a bounded piece at a time.
//!
//! Long spans go straight between the tensor and the carrier. Short ones are staged through a
//! buffer that stays in the cache, since a system call pays for each span that it is given.

use std::io::{self, ErrorKind};

use tensorweir_memory::{Error, SpanList};

use super::carrier::{Carrier, Traits};
use crate::protocol::Session;
use crate::protocol::wire::MAX_STRANGER_FRAME_BYTES;

/// The usual size of each buffer. One grows for a long frame, and shrinks again after it.
pub(super) const STAGE_BYTES: usize = 256 << 10;

/// Why a stream ended.
pub(crate) enum Broken {
    /// The peer closed its end, or died.
    Ended,
    Io(io::Error),
    /// We gave up, for this reason.
    Failed(Error),
}

pub(crate) struct Pipeline {
    pub(crate) carrier: Box<dyn Carrier>,
    pub(crate) traits: Traits,
    /// `input[..filled]` is the start of a frame.
    input: Vec<u8>,
    filled: usize,
    needed: usize,
    /// How much of the session's output has gone.
    sent: usize,
}

/// `None` if the call would have blocked.
fn attempt(result: io::Result<usize>) -> Result<Option<usize>, Broken> {
    match result {
        Ok(len) => Ok(Some(len)),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(cause) => Err(Broken::Io(cause)),
    }
}

impl Pipeline {
    pub(crate) fn new(carrier: Box<dyn Carrier>) -> Self {
        Self { traits: carrier.traits(), carrier, input: Vec::new(), filled: 0, needed: 0, sent: 0 }
    }

    fn stages(&self, payload: &SpanList) -> bool {
        !payload.is_empty() && payload.mean_span_bytes() < self.traits.stage_below_bytes
    }

    /// Receives once, and says whether anything came.
    pub(crate) fn receive(&mut self, session: &mut Session) -> Result<bool, Broken> {
        let read_ahead = match session.is_trusted() {
            true => self.traits.read_ahead_bytes,
            false => MAX_STRANGER_FRAME_BYTES,
        };
        let inbound = &mut session.shared.inbound;
        let mut none = SpanList::default();
        let (direct, room) = if inbound.discard_bytes > 0 || self.stages(&inbound.spans) {
            (&mut none, (inbound.left_bytes() + read_ahead).min(STAGE_BYTES))
        } else {
            (&mut inbound.spans, self.needed.saturating_sub(self.filled).max(read_ahead))
        };
        let end = self.filled + room;
        if self.input.len() < end {
            self.input.reserve_exact(end - self.input.len());
            self.input.resize(end, 0);
        }
        let direct_bytes = direct.left_bytes();
        let tail = &mut self.input[self.filled..end];
        match attempt(self.carrier.receive(direct, inbound.stores, tail))? {
            None => return Ok(false),
            Some(0) => return Err(Broken::Ended),
            Some(len) => self.filled += len.saturating_sub(direct_bytes),
        }
        let used;
        (used, self.needed) =
            session.handle_input(&self.input[..self.filled]).map_err(Broken::Failed)?;
        self.input.copy_within(used..self.filled, 0);
        self.filled -= used;
        if self.input.len() > 2 * STAGE_BYTES && self.needed <= STAGE_BYTES {
            self.input.truncate(STAGE_BYTES);
            self.input.shrink_to_fit();
        }
        Ok(true)
    }

    /// Sends once, and says whether anything went. If the session then has no output left, it has
    /// nothing to say until it is given something.
    pub(crate) fn send(&mut self, session: &mut Session) -> Result<bool, Broken> {
        self.refill(session, STAGE_BYTES);
        let staged = self.stages(&session.shared.outbound);
        let shared = &mut session.shared;
        let head = &shared.output.bytes[self.sent..];
        if head.is_empty() && shared.outbound.is_empty() {
            return Ok(false);
        }
        let mut none = SpanList::default();
        let direct = if staged { &mut none } else { &mut shared.outbound };
        let Some(len) = attempt(self.carrier.send(head, direct))? else { return Ok(false) };
        let of_head = len.min(head.len());
        self.sent += of_head;
        shared.output.offset += (len - of_head) as u64;
        if self.sent == shared.output.bytes.len() {
            shared.output.offset += std::mem::take(&mut self.sent) as u64;
            shared.output.bytes.clear();
            shared.output.bytes.shrink_to(2 * STAGE_BYTES);
        }
        session.handle_sent();
        self.refill(session, 1);
        Ok(true)
    }

    /// Fills the output up to about `most_bytes`, or to the first payload that is not staged.
    fn refill(&mut self, session: &mut Session, most_bytes: usize) {
        while let Some(room @ 1..) = most_bytes.checked_sub(session.shared.output.bytes.len()) {
            let shared = &mut session.shared;
            if room > 1 && self.stages(&shared.outbound) {
                shared.outbound.gather(&mut shared.output.bytes, room);
            } else if !session.poll_output() {
                break;
            }
        }
    }
}
