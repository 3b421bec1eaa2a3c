//! [`Order`]: when each block is used next.
//!
//! Uses are numbered as they are announced, and kept in a log of bounded length:
//!
//! ```text
//! start            now              end              end + period
//!   |---- used -----|-- announced ---|.... guessed ....|
//! ```
//!
//! Guesses repeat the last period of the log, once that has earned trust. A period is found as a
//! compressor finds a match, by where the last three uses occurred before. So it may hold a block
//! many times, and have loops inside it.

use std::collections::VecDeque;

use super::Id;

/// The most uses that may be announced and not yet made.
pub(super) const MAX_ANNOUNCED: u64 = 1 << 16;
/// No longer period is noticed.
const MAX_LOG: usize = 1 << 18;
const CONTEXT: u64 = 3;
const CONTEXT_BITS: u32 = 16;
/// A period is trusted once this share of it has repeated, and a break costs twice that. Requests
/// that only share a prefix break too often to be trusted.
const PROOF_SHARE: u64 = 16;
const MAX_DEBT: i64 = 4096;
const NEVER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    Announced(u64),
    Guessed(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    id: Id,
    /// How much later the block is used again; 0 if that is not in the log.
    gap: u32,
}

#[derive(Clone, Copy, Debug)]
struct Times {
    next: u64,
    last: u64,
    guess: u64,
}

const UNUSED: Times = Times { next: NEVER, last: NEVER, guess: NEVER };

#[derive(Debug, Default)]
pub(super) struct Order {
    log: VecDeque<Use>,
    start: u64,
    now: u64,
    blocks: Vec<Times>,
    /// Where each context was last seen, by its hash.
    contexts: Vec<u32>,
    /// The period that the latest uses follow, or 0, and how many of them do.
    period: u64,
    run: u64,
    credit: i64,
    /// The period that the guesses came from, when that was, and the uses since it was broken.
    trusted: u64,
    trusted_at: u64,
    doubts: u64,
    guessed: Vec<Id>,
    /// Blocks whose [`Due`] may have changed. The policy empties this.
    pub(super) changed: Vec<Id>,
}

impl Order {
    pub(super) fn now(&self) -> u64 {
        self.now
    }

    fn end(&self) -> u64 {
        self.start + self.log.len() as u64
    }

    pub(super) fn announced(&self) -> u64 {
        self.end() - self.now
    }

    /// Whether guesses are good enough to load for. Others still serve to rank.
    pub(super) fn is_sure(&self) -> bool {
        self.trusted != 0 && self.doubts == 0
    }

    pub(super) fn due(&self, id: Id) -> Due {
        match self.blocks[id as usize] {
            Times { next: NEVER, guess: NEVER, .. } => Due::Unknown,
            Times { next: NEVER, guess, .. } => Due::Guessed(guess),
            Times { next, .. } => Due::Announced(next),
        }
    }

    /// Starts a block afresh. Ids are dense, and none is announced when it is reused.
    pub(super) fn reset(&mut self, id: Id) {
        match self.blocks.get_mut(id as usize) {
            Some(times) => *times = UNUSED,
            None => self.blocks.push(UNUSED),
        }
    }

    fn at(&self, position: u64) -> Use {
        self.log[(position - self.start) as usize]
    }

    pub(super) fn announce(&mut self, id: Id) {
        if self.log.len() == MAX_LOG {
            self.log.pop_front();
            self.start += 1;
        }
        let position = self.end();
        let times = &mut self.blocks[id as usize];
        if (self.start..position).contains(&times.last) {
            self.log[(times.last - self.start) as usize].gap = (position - times.last) as u32;
        }
        times.last = position;
        times.next = times.next.min(position);
        self.log.push_back(Use { id, gap: 0 });
        self.changed.push(id);
        let follows = self.follow(id, position);
        self.guess(id, position, follows);
    }

    /// Passes the first announced use.
    pub(super) fn advance(&mut self) {
        let Use { id, gap } = self.at(self.now);
        self.blocks[id as usize].next = if gap == 0 { NEVER } else { self.now + u64::from(gap) };
        self.changed.push(id);
        self.now += 1;
    }

    /// Whether this use follows the period. If not, looks for another.
    fn follow(&mut self, id: Id, position: u64) -> bool {
        let known = position - self.start;
        if known < CONTEXT {
            return false;
        }
        let mix = |hash: u64, back| {
            (hash ^ u64::from(self.at(position - back).id)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let slot = ((0..CONTEXT).fold(1, mix) >> (64 - CONTEXT_BITS)) as usize;
        self.contexts.resize(1 << CONTEXT_BITS, 0);
        let seen = std::mem::replace(&mut self.contexts[slot], position as u32);
        if self.period != 0 && self.at(position - self.period).id == id {
            self.run += 1;
            let least = if self.run >= self.period { self.period as i64 / 2 } else { -MAX_DEBT };
            self.credit = (self.credit + 1).clamp(least, self.period.max(64) as i64);
            return true;
        }
        if self.period != 0 {
            self.credit = (self.credit - 1 - (2 * self.period / PROOF_SHARE) as i64).max(-MAX_DEBT);
        }
        let distance = u64::from((position as u32).wrapping_sub(seen));
        let agrees = |back| self.at(position - back).id == self.at(position - back - distance).id;
        let is_match = distance + CONTEXT <= known + 1 && (0..CONTEXT).all(agrees);
        (self.period, self.run) = (if is_match { distance } else { 0 }, 0);
        false
    }

    fn guess(&mut self, id: Id, position: u64, follows: bool) {
        if follows && self.is_sure() {
            let gap = self.at(position - self.period).gap;
            // No gap means that the id was another block's then.
            if gap != 0 && self.blocks[id as usize].guess != NEVER {
                self.blocks[id as usize].guess = position + u64::from(gap);
            } else {
                self.blocks[id as usize].guess = NEVER;
            }
            return;
        }
        // The second bound spreads the cost of guessing afresh over the uses since the last time.
        let proof = self.period / PROOF_SHARE;
        if follows && self.credit >= proof as i64 && position - self.trusted_at >= proof {
            self.forget();
            (self.trusted, self.trusted_at) = (self.period, position);
            for earlier in position + 1 - self.period..=position {
                let id = self.at(earlier).id;
                let times = &mut self.blocks[id as usize];
                if times.guess == NEVER {
                    times.guess = earlier + self.period;
                    self.guessed.push(id);
                }
            }
            self.changed.extend(&self.guessed);
        } else if self.trusted != 0 {
            // A skipped layer must not throw the ranking back to recency, so guesses linger a while.
            self.doubts += 1;
            let guess = &mut self.blocks[id as usize].guess;
            *guess = if *guess == NEVER { NEVER } else { position + self.trusted };
            if self.credit < 0 || self.doubts > self.trusted / 4 + 2 * CONTEXT {
                self.forget();
            }
        }
    }

    fn forget(&mut self) {
        for id in self.guessed.drain(..) {
            self.blocks[id as usize].guess = NEVER;
            self.changed.push(id);
        }
        (self.trusted, self.doubts) = (0, 0);
    }
}
