//! Waiting for other ranks, which may be minutes late but must not be gone.

use std::fmt::Write;
use std::time::{Duration, Instant};

use tensorweir_memory::wait::{self, Deadline, Step};
use tensorweir_memory::{Error, Result};
use tensorweir_transfer::Transfer;

use super::Group;
use super::board::News;
use super::member::Member;
use crate::patience::{Patience, blame};

/// How often a wait looks whether the others are still there.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A rank that is missed is reported this much later, when the others have answered too.
const MISSED_GRACE: Duration = Duration::from_millis(150);
/// A rank that has posted may have heard everybody and left. Then the rest is about to arrive.
const POSTED_GRACE: Duration = Duration::from_millis(500);
const MAX_NAMED: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Hello,
    Ready,
    Post(u64),
    /// The end of its reading, which a rank that is gone has reached too.
    Receipt(u64),
}

impl Awaited {
    fn is_from(self, member: &Member, reader: usize) -> bool {
        match self {
            Self::Hello => member.has_greeted,
            Self::Ready => member.reads_board.is_some(),
            Self::Post(round) => member.has_posted(reader, round),
            Self::Receipt(round) => member.has_finished(round) || member.lost.is_some(),
        }
    }
}

impl Group {
    /// Waits until it has come from every rank.
    pub(super) fn wait(&mut self, awaited: Awaited, patience: &mut Patience<'_>) -> Result<()> {
        self.wait_for(self.others(), awaited, patience)
    }

    pub(super) fn wait_for(
        &mut self,
        ranks: impl Iterator<Item = usize> + Clone,
        awaited: Awaited,
        patience: &mut Patience<'_>,
    ) -> Result<()> {
        let (own, mut last_look) = (self.roster.rank, None);
        let news = match awaited {
            Awaited::Hello | Awaited::Ready => None,
            Awaited::Post(_) => Some(News::Posted),
            Awaited::Receipt(_) => Some(News::Finished),
        };
        // One spin for all the boards, or each would cost a rank that shares this core some time.
        let mapped =
            || ranks.clone().map(|rank| &self.members[rank]).filter(|it| it.mapped.is_some());
        let step =
            || if mapped().all(|it| awaited.is_from(it, own)) { Step::Done } else { Step::Idle };
        let _ = wait::spin(&mut Deadline::at(None), step);
        for rank in ranks.clone() {
            while !awaited.is_from(&self.members[rank], own) {
                let late = ranks.clone().filter(|&it| !awaited.is_from(&self.members[it], own));
                let pause = patience.check(LOOK_EVERY, || self.list(late))?;
                let member = &self.members[rank];
                match member.mapped.as_ref().zip(news) {
                    Some(((board, _), news)) => {
                        board.sleep(news, pause, || awaited.is_from(member, own))
                    }
                    None => self.receive(pause)?,
                }
                if last_look.get_or_insert_with(Instant::now).elapsed() >= LOOK_EVERY / 2 {
                    last_look = Some(Instant::now());
                    self.look(awaited)?;
                }
            }
        }
        Ok(())
    }

    fn list(&self, ranks: impl Iterator<Item = usize>) -> String {
        let mut names: Vec<_> = ranks.map(|rank| &*self.roster.names[rank]).collect();
        if names.len() > MAX_NAMED {
            names.splice(MAX_NAMED.., ["more"]);
        }
        names.join(", ")
    }

    /// Fails, naming every rank that is gone, if what is awaited will not come.
    fn look(&mut self, awaited: Awaited) -> Result<()> {
        let done: Vec<_> = self.unsettled.extract_if(.., |(_, it)| it.is_done()).collect();
        done.iter().for_each(|(rank, transfer)| self.conclude(*rank, transfer));
        self.others().for_each(|rank| self.members[rank].look(&self.node.engine));
        // What a rank said before it went still counts.
        self.receive(Duration::ZERO)?;
        let has_come = |rank: usize| awaited.is_from(&self.members[rank], self.roster.rank);
        if matches!(awaited, Awaited::Receipt(_)) || self.others().all(has_come) {
            return Ok(());
        }
        self.check_unbroken()?;
        let grace = |rank| if has_come(rank) { POSTED_GRACE } else { MISSED_GRACE };
        let missed = self.lost().filter(|&(rank, (_, since))| since.elapsed() >= grace(rank));
        match missed.min_by_key(|&(_, (_, since))| since) {
            Some((rank, (cause, _))) => {
                Err(self.with_all_lost(&blame(&self.roster.names[rank], cause)))
            }
            None => Ok(()),
        }
    }

    fn lost(&self) -> impl Iterator<Item = (usize, &(Error, Instant))> {
        self.others().filter_map(|rank| Some((rank, self.members[rank].lost.as_ref()?)))
    }

    /// Adds the other ranks that are gone to an error about one, which may only have left because
    /// of them.
    fn with_all_lost(&self, error: &Error) -> Error {
        let mut message = error.to_string();
        let first = message.clone();
        let named = self.lost().map(|(rank, (cause, _))| (&self.roster.names[rank], cause));
        let others = named.filter(|(name, _)| !first.starts_with(&format!("{name} ")));
        for (index, (name, cause)) in others.enumerate() {
            let _ = match index {
                ..MAX_NAMED => write!(message, "\n  {}", blame(name, cause)),
                MAX_NAMED => write!(message, "\n  also gone: {name}"),
                _ => write!(message, ", {name}"),
            };
        }
        Error::new(error.kind(), message)
    }

    /// The same for an error that came from reading a rank's rows, when nobody has looked yet.
    pub(crate) fn investigate(&mut self, error: &Error) -> Error {
        for pause in [MISSED_GRACE, Duration::ZERO] {
            self.others().for_each(|rank| self.members[rank].look(&self.node.engine));
            std::thread::sleep(pause);
        }
        self.with_all_lost(error)
    }

    /// Waits until a notification is over. Unlike the transfer's own wait, giving up leaves it going.
    pub(super) fn deliver(
        &self,
        transfer: &Transfer,
        rank: usize,
        patience: &mut Patience<'_>,
    ) -> Result<()> {
        while !transfer.is_done() {
            transfer.is_done_within(patience.check(LOOK_EVERY, || &self.roster.names[rank])?);
        }
        Ok(())
    }
}
