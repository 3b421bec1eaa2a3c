//! [`Member`]: what a rank knows of another, and how it learns that the other has gone.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tensorweir_memory::{Device, Error, ErrorKind, Result};
use tensorweir_transfer::{Engine, Handle, Op, Spans, Tensor, Transfer, View};

use super::board::Board;
use crate::patience::{Patience, blame};

/// A notification. It starts with its sender's rank and this, and some bytes may follow.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Message {
    /// The handle of the sender's board follows.
    Hello,
    /// Answers `Hello`.
    Ready { reads_board: bool },
    /// The post follows.
    Post { round: u64, wants_receipt: bool },
    /// The sender has read all that it will of this round.
    Receipt { round: u64 },
}

/// A post that came as a notification.
#[derive(Default)]
pub(super) struct Delivered {
    pub(super) round: u64,
    pub(super) wants_receipt: bool,
    pub(super) bytes: Vec<u8>,
}

pub(super) struct Member {
    /// Its door until it has said hello, and then its board. Either is closed when it leaves.
    pub(super) handle: Handle,
    pub(super) has_greeted: bool,
    pub(super) was_answered: bool,
    /// Its board, if we map that.
    pub(super) mapped: Option<(Board, View)>,
    /// Whether it maps ours, once it has said.
    pub(super) reads_board: Option<bool>,
    /// By the round's parity. It cannot be two rounds ahead of us.
    pub(super) posts: [Delivered; 2],
    /// The last round of which it has sent a receipt, or must have finished.
    pub(super) finished: u64,
    /// The last even and odd rounds in which it was to read our memory.
    pub(super) owes: [u64; 2],
    probe: Option<Transfer>,
    /// Why it is taken to be gone, and since when.
    pub(super) lost: Option<(Error, Instant)>,
}

/// Starts a transfer that moves nothing, and succeeds if the handle is open.
fn probe(engine: &Engine, handle: &Handle) -> Result<Transfer> {
    let nothing = Op::read(handle, Tensor::from(Vec::new())).select(Spans::new([], [], [])?);
    engine.submit([nothing], None)
}

/// Opens a handle of the rank of this name, and maps it for `device` if there is one and it can.
pub(crate) fn open(
    engine: &Engine,
    (handle, name): (&Handle, &str),
    device: Option<Device>,
    patience: &Patience<'_>,
) -> Result<Option<View>> {
    // Mapping would wait for the engine's timeout, so the handle is opened first.
    patience.wait(&probe(engine, handle)?, name)?;
    let view = device.map_or(Ok(None), |device| engine.map(handle, device));
    view.map_err(|cause| blame(name, &cause))
}

impl Member {
    pub(super) fn new(door: Handle) -> Self {
        Self {
            handle: door,
            has_greeted: false,
            was_answered: false,
            mapped: None,
            reads_board: None,
            posts: Default::default(),
            finished: 0,
            owes: [0; 2],
            probe: None,
            lost: None,
        }
    }

    pub(super) fn handle_message(&mut self, message: Message, rest: Vec<u8>) {
        match message {
            Message::Hello => match Handle::from_bytes(&rest) {
                Ok(handle) => (self.handle, self.has_greeted) = (handle, true),
                Err(cause) => self.lose(cause),
            },
            Message::Ready { reads_board } => self.reads_board = Some(reads_board),
            Message::Post { round, wants_receipt } => {
                self.posts[round as usize % 2] = Delivered { round, wants_receipt, bytes: rest };
                self.finished = self.finished.max(round.saturating_sub(1));
            }
            Message::Receipt { round } => self.finished = self.finished.max(round),
        }
    }

    pub(super) fn has_posted(&self, reader: usize, round: u64) -> bool {
        match &self.mapped {
            Some((board, _)) => board.has_post(reader, round),
            None => self.posts[round as usize % 2].round == round,
        }
    }

    pub(super) fn has_finished(&self, round: u64) -> bool {
        self.finished >= round || self.mapped.as_ref().is_some_and(|it| it.0.has_finished(round))
    }

    pub(super) fn lose(&mut self, cause: Error) {
        self.lost.get_or_insert((cause, Instant::now()));
    }

    /// Looks whether it is still there, without waiting: an answer is seen at the next look.
    pub(super) fn look(&mut self, engine: &Engine) {
        let outcome = match (&self.mapped, &self.probe) {
            _ if self.lost.is_some() => return,
            (Some((_, view)), _) => view.check(),
            (None, Some(asked)) if !asked.is_done() => return,
            (None, _) => (self.probe.take().as_ref().map_or(Ok(()), Transfer::wait))
                .and_then(|()| probe(engine, &self.handle))
                .map(|asked| self.probe = Some(asked)),
        };
        // A limit that is reached says nothing about the rank.
        if let Some(cause) = outcome.err().filter(|it| it.kind() != ErrorKind::Resource) {
            self.lose(cause);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // One that is only dropped would log its failure.
        self.probe.iter().for_each(Transfer::cancel);
    }
}
