//! The one way to wait: spin briefly, then sleep.
//!
//! Waking a sleeper costs about 25 us, so a wait first spins for twice that. It yields while it
//! spins, so that more waiters than cores still make progress.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

use rustix::thread::futex;

/// How long a thread spins without progress before it sleeps.
pub const SPIN: Duration = Duration::from_micros(50);
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// A yield that takes longer has let another thread run.
const LONE_YIELD: Duration = Duration::from_micros(2);
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

thread_local! {
    static INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    static SHARES_CORE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, whose waits on this thread give up when `interrupted` returns true. It is asked
/// every 50 ms. This is how a host language's Ctrl-C gets through.
pub fn interruptible<R>(interrupted: fn() -> bool, body: impl FnOnce() -> R) -> R {
    let outer = INTERRUPTED.replace(Some(interrupted));
    let result = body();
    INTERRUPTED.set(outer);
    result
}

/// Why a wait gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GaveUp {
    /// The deadline passed.
    TimedOut,
    /// See [`interruptible`].
    Interrupted,
}

/// When a wait gives up.
#[derive(Debug)]
pub struct Deadline {
    at: Option<Instant>,
    interrupt: Option<(fn() -> bool, Instant)>,
}

impl Deadline {
    /// After `timeout`, if there is one, or on an interrupt.
    pub fn after(timeout: Option<Duration>) -> Self {
        let now = Instant::now();
        let interrupt = INTERRUPTED.get().map(|ask| (ask, now + INTERRUPT_PERIOD));
        Self { at: timeout.and_then(|timeout| now.checked_add(timeout)), interrupt }
    }

    /// At this time, if there is one, and never on an interrupt.
    pub fn at(at: Option<Instant>) -> Self {
        Self { at, interrupt: None }
    }

    /// Gives up if it is time, and otherwise says how long until it must be asked again.
    pub fn check(&mut self, now: Instant) -> Result<Option<Duration>, GaveUp> {
        if self.at.is_some_and(|at| at <= now) {
            return Err(GaveUp::TimedOut);
        }
        if let Some((interrupted, due)) = &mut self.interrupt
            && *due <= now
        {
            *due = now + INTERRUPT_PERIOD;
            if interrupted() {
                return Err(GaveUp::Interrupted);
            }
        }
        let next = self.at.into_iter().chain(self.interrupt.map(|(_, due)| due)).min();
        Ok(next.map(|next| next - now))
    }
}

/// What one attempt achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There is nothing more to do.
    Done,
    /// Something moved.
    Progress,
    /// Nothing moved.
    Idle,
}

/// Pauses between two attempts of a spin that has been `idle` for so long. A thread that shares
/// its core yields at once, since it may be waiting for the very thread that it keeps from running.
pub fn relax(idle: Duration) {
    if idle < YIELD_AFTER && !SHARES_CORE.get() {
        return std::hint::spin_loop();
    }
    let start = Instant::now();
    std::thread::yield_now();
    SHARES_CORE.set(start.elapsed() > LONE_YIELD);
}

/// Repeats `step` until it is done (true) or has been idle for [`SPIN`] (false).
pub fn spin(deadline: &mut Deadline, mut step: impl FnMut() -> Step) -> Result<bool, GaveUp> {
    let mut idle_since = None;
    loop {
        let step = step();
        if step == Step::Done {
            return Ok(true);
        }
        let now = Instant::now();
        deadline.check(now)?;
        if step == Step::Progress {
            idle_since = None;
            continue;
        }
        let idle = now - *idle_since.get_or_insert(now);
        if idle >= SPIN {
            return Ok(false);
        }
        relax(idle);
    }
}

/// Wakes threads that sleep until a condition holds. Costs no system call when nobody sleeps.
///
/// A notifier changes the condition, fences and reads `sleepers`; a sleeper raises `sleepers`,
/// fences and reads the condition. So one of the two sees the other.
#[derive(Debug, Default)]
pub struct Signal {
    round: AtomicU32,
    sleepers: AtomicU32,
}

impl Signal {
    /// Has every sleeper check its condition again.
    pub fn notify_all(&self) {
        self.notify(i32::MAX as u32);
    }

    /// Has up to `count` sleepers check their condition again.
    pub fn notify(&self, count: u32) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            self.round.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.round, futex::Flags::PRIVATE, count);
        }
    }

    /// Sleeps until `ready`.
    pub fn sleep(
        &self,
        deadline: &mut Deadline,
        mut ready: impl FnMut() -> bool,
    ) -> Result<(), GaveUp> {
        self.sleepers.fetch_add(1, SeqCst);
        let result = loop {
            let round = self.round.load(SeqCst);
            fence(SeqCst);
            if ready() {
                break Ok(());
            }
            match deadline.check(Instant::now()) {
                Ok(limit) => {
                    let limit = limit.and_then(|limit| futex::Timespec::try_from(limit).ok());
                    let _ = futex::wait(&self.round, futex::Flags::PRIVATE, round, limit.as_ref());
                }
                Err(gave_up) => break Err(gave_up),
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        result
    }

    /// Spins, then sleeps, until `ready`.
    pub fn wait(
        &self,
        deadline: &mut Deadline,
        mut ready: impl FnMut() -> bool,
    ) -> Result<(), GaveUp> {
        if spin(deadline, || if ready() { Step::Done } else { Step::Idle })? {
            return Ok(());
        }
        self.sleep(deadline, ready)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_wake_up_is_lost() {
        let (signal, turn) = (Signal::default(), AtomicU32::new(0));
        let play = |first: u32| {
            for mine in (first..40_000).step_by(2) {
                let deadline = &mut Deadline::after(Some(Duration::from_secs(60)));
                signal.sleep(deadline, || turn.load(Relaxed) == mine).unwrap();
                turn.store(mine + 1, Relaxed);
                signal.notify_all();
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(0));
            play(1);
        });
        assert_eq!(turn.into_inner(), 40_000);
    }

    #[test]
    fn a_wait_ends_at_its_deadline_or_an_interrupt() {
        let wait = |timeout| Signal::default().wait(&mut Deadline::after(timeout), || false);
        assert_eq!(wait(Some(Duration::from_millis(1))), Err(GaveUp::TimedOut));
        assert_eq!(interruptible(|| true, || wait(None)), Err(GaveUp::Interrupted));
    }
}
