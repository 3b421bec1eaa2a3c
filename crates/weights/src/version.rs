//! The version protocol: a sequence lock across processes.
//!
//! A rank's *status* lies beside its weights, where workers read it with no work by the rank.
//!
//! ```text
//! | updates begun << 2 | phase |  version  |  repeats  |  rewinds  |
//! ```
//!
//! The rank changes the first word before it touches a weight, and says `Ready` only after its last
//! write. So what a worker reads between two equal, ready statuses is of their version. Ranks agree
//! when the other three words do. The last two tell apart the uses of one number, as when a loop
//! starts with the version that was published, or goes back to a checkpoint.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use tensorweir_memory::{Device, Error, Event, Lock, Memory, Result};

pub(crate) const STATUS_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Updating,
    Ready,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Stamp {
    version: u64,
    repeats: u64,
    rewinds: u64,
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {}", self.version)?;
        if self.repeats > 0 {
            write!(f, " (given {} times in a row)", self.repeats.saturating_add(1))?;
        }
        if self.rewinds > 0 {
            write!(f, " (after going back {} times)", self.rewinds)?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct State {
    begun: u64,
    stamp: Stamp,
    is_updating: bool,
}

/// A rank's own status.
pub(crate) struct Board {
    pub(crate) memory: Memory,
    state: Lock<State>,
}

impl Board {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let memory = Device::Cpu.allocate(STATUS_BYTES, "published weights")?;
        memory.fill(0);
        Ok(Arc::new(Self { memory, state: Lock::default() }))
    }

    pub(crate) fn version(&self) -> u64 {
        self.state.lock().stamp.version
    }

    pub(crate) fn begin(self: &Arc<Self>, version: u64) -> Result<Update> {
        let mut state = self.state.lock();
        let last = state.stamp;
        if state.is_updating {
            return Err(Error::invalid(format_args!("the update to {last} has not ended")));
        }
        let repeats = if state.begun > 0 && version == last.version { last.repeats + 1 } else { 0 };
        let rewinds = last.rewinds + u64::from(version < last.version);
        let begun = state.begun + 1;
        *state = State { begun, stamp: Stamp { version, repeats, rewinds }, is_updating: true };
        self.memory.word(0).store(begun << 2 | Phase::Updating as u64, SeqCst);
        fence(SeqCst);
        for (offset, word) in [(8, version), (16, repeats), (24, rewinds)] {
            self.memory.word(offset).store(word, Relaxed);
        }
        Ok(Update { board: self.clone(), begun, after: None })
    }

    /// Does nothing if a later update has begun.
    fn end(&self, begun: u64, phase: Phase) {
        let word = |phase| begun << 2 | phase as u64;
        // Also orders streaming stores to the weights, which a release alone does not.
        fence(SeqCst);
        let _ = self.memory.word(0).compare_exchange(
            word(Phase::Updating),
            word(phase),
            Release,
            Relaxed,
        );
    }
}

/// While this lives, the published weights may be changed, and no pull succeeds.
///
/// Dropping it unfinished says that the change failed: pulls then fail until a later one finishes.
#[must_use = "an update that is not finished has failed"]
pub struct Update {
    board: Arc<Board>,
    begun: u64,
    /// Set when it is finished.
    after: Option<Vec<Event>>,
}

impl Update {
    /// Says that the weights are of the new version.
    pub fn finish(self) {
        self.finish_after([]);
    }

    /// Says that they will be when these events have passed. No thread waits for that.
    pub fn finish_after(mut self, events: impl IntoIterator<Item = Event>) {
        self.after = Some(events.into_iter().collect());
    }
}

impl Drop for Update {
    fn drop(&mut self) {
        let (board, begun) = (self.board.clone(), self.begun);
        let end = move |outcome: Result<()>| {
            board.end(begun, if outcome.is_ok() { Phase::Ready } else { Phase::Failed });
        };
        match self.after.take().map(|events| (Event::poll_all(&events), events)) {
            None => self.board.end(begun, Phase::Failed),
            Some((Some(outcome), _)) => end(outcome),
            Some((None, events)) => Event::after_all(events, end),
        }
        self.board.state.lock().is_updating = false;
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Update(to version {})", self.board.version())
    }
}

/// Why there is no version to be had.
#[derive(Clone, Debug)]
pub(crate) enum Obstacle {
    /// It may pass.
    Pending(String),
    /// So may this, if some ranks have only yet to begin an update.
    Disagreement(String),
    Failure(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Pending(why) | Self::Disagreement(why) | Self::Failure(why)) = self;
        f.write_str(why)
    }
}

/// The version that ranks have, given their statuses end to end. There must be one at least.
pub(crate) fn agreed(statuses: &[u8], at_least: u64) -> Result<u64, Obstacle> {
    let words: Vec<_> = statuses.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)).collect();
    let decode = |&[first, version, repeats, rewinds]: &[u64; 4]| {
        let phase = [Phase::Updating, Phase::Ready, Phase::Failed, Phase::Failed];
        (phase[first as usize & 3], Stamp { version, repeats, rewinds })
    };
    let ranks: Vec<_> = words.as_chunks().0.iter().map(decode).collect();
    let find = |is_it: &dyn Fn(Phase, Stamp) -> bool| {
        let rank = ranks.iter().position(|&(phase, stamp)| is_it(phase, stamp))?;
        Some((rank, ranks[rank].1))
    };
    let first = ranks[0].1;
    if let Some((rank, stamp)) = find(&|phase, _| phase == Phase::Failed) {
        Err(Obstacle::Failure(format!(
            "trainer {rank} failed in its update to {stamp}, and has no whole version until it \
             finishes another"
        )))
    } else if let Some((rank, stamp)) = find(&|phase, _| phase == Phase::Updating) {
        Err(Obstacle::Pending(format!("trainer {rank} is in the middle of its update to {stamp}")))
    } else if let Some((rank, stamp)) = find(&|_, stamp| stamp != first) {
        Err(Obstacle::Disagreement(format!("trainer 0 has {first} and trainer {rank} has {stamp}")))
    } else if first.version < at_least {
        Err(Obstacle::Pending(format!("the trainers have {first}, and {at_least} is wanted")))
    } else {
        Ok(first.version)
    }
}
