//! The asks and answers that set RDMA up. They overtake payload, and each other.

use std::collections::VecDeque;

use tensorweir_memory::Result;

use super::wire::{Encoder, Message, violation};
use crate::rdma::wire::{Answer, Ask, MAX_ASKS};

#[derive(Default)]
pub(crate) struct Aside {
    /// To be handed on in order, under the connection's lock.
    pub(crate) heard: Vec<Message<'static>>,
    unsent: VecDeque<Message<'static>>,
    /// Asks that have crossed the wire, and whose answers have not.
    unanswered: usize,
}

impl Aside {
    pub(crate) fn ask(&mut self, ask: Ask) {
        self.unsent.push_back(Message::Ask(ask));
    }

    pub(crate) fn answer(&mut self, answer: Answer) {
        self.unsent.push_back(Message::Answer(answer));
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.unanswered > 0
    }

    pub(super) fn handle(&mut self, message: Message<'static>) -> Result<()> {
        let unanswered = match message {
            Message::Ask(_) => Some(self.unanswered + 1).filter(|&count| count <= MAX_ASKS),
            _ => self.unanswered.checked_sub(1),
        };
        self.unanswered = unanswered.ok_or_else(|| violation("an ask or answer out of turn"))?;
        self.heard.push(message);
        Ok(())
    }

    pub(super) fn poll_output(&mut self, output: &mut Encoder) -> bool {
        self.unanswered = match self.unsent.front() {
            Some(Message::Ask(_)) if self.unanswered < MAX_ASKS => self.unanswered + 1,
            Some(Message::Answer(_)) => self.unanswered - 1,
            _ => return false,
        };
        self.unsent.pop_front().iter().for_each(|message| output.push(message));
        true
    }
}
