//! A poller: one thread that serves many completion queues, and routes each completion back to its
//! queue pair, in batches and in order.
//!
//! A queue's `work` counts the requests and chores that the poller has yet to see the end of. Whoever
//! raises it from zero lists the queue, and the poller lets go of it on lowering it to zero. So a
//! queue is listed once, and polled only while it has work. A request is counted before it is posted,
//! so its completion never comes first.
//!
//! To sleep, the poller arms its listed queues, sets `is_asleep`, fences and takes one more turn.
//! Whoever gives it news sets `has_news`, fences and looks at `is_asleep`. So one sees the other.

mod port;
mod queue;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

pub(crate) use port::{Ids, Port};
pub(crate) use queue::Queue;
use queue::Visit;
use tensorweir_verbs::{Completion, Fault};

use super::sync::{AtomicBool, Lock, fence};

/// The most entries that are taken from one queue before the next has its turn.
pub(crate) const BATCH: usize = 64;
/// How long a detaching queue pair's requests may take to be flushed. Some never are: those that were
/// refused, and unsignalled ones that had succeeded.
pub(crate) const DRAIN_PATIENCE: Duration = Duration::from_millis(200);

pub(crate) trait CompletionQueue: Send + Sync {
    fn poll(&self, into: &mut [Completion; BATCH]) -> io::Result<usize>;

    /// Has the next entry that arrives ring the poller's bell.
    fn arm(&self) -> io::Result<()>;
}

/// What a poller sleeps on.
pub(crate) trait Bell: Send + Sync {
    fn ring(&self);

    /// Returns once the bell has rung since the last call, or the time is up.
    fn wait(&self, timeout: Option<Duration>);
}

/// The root cause of a queue pair's failure.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cause {
    /// The request with this number failed.
    Request(u64, Fault),
    /// Its completion queue did.
    Queue(String),
}

/// The way back to a queue pair. The poller calls it with no lock held, and it must not block.
pub(crate) trait Route: Send + Sync {
    /// Its requests have succeeded up to this count.
    fn completed(&self, count: u64);

    /// Called at most once, after which nothing is reported as completed.
    fn failed(&self, cause: Cause);

    /// Called once after a detach, when the queue pair may be destroyed.
    fn drained(&self);
}

pub(crate) struct Poller {
    bell: Arc<dyn Bell>,
    newly_listed: Lock<Vec<Arc<Queue>>>,
    has_news: AtomicBool,
    is_asleep: AtomicBool,
}

impl Poller {
    /// A poller with no queues, and the state of the one thread that must drive it.
    pub(crate) fn new(bell: Arc<dyn Bell>) -> (Arc<Self>, Driver) {
        let (has_news, is_asleep) = (AtomicBool::new(false), AtomicBool::new(false));
        let poller =
            Arc::new(Self { bell, newly_listed: Lock::new(Vec::new()), has_news, is_asleep });
        let entries = [Completion::default(); BATCH];
        (poller.clone(), Driver { poller, listed: Vec::new(), entries })
    }

    fn list(&self, queue: Arc<Queue>) {
        self.newly_listed.lock().push(queue);
        self.wake();
    }

    fn wake(&self) {
        self.has_news.swap(true, Release);
        fence(SeqCst);
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed) {
            self.bell.ring();
        }
    }
}

pub(crate) struct Driver {
    poller: Arc<Poller>,
    listed: Vec<Visit>,
    entries: [Completion; BATCH],
}

impl Driver {
    /// Polls each listed queue once, and says whether anything happened.
    pub(crate) fn turn(&mut self, now: impl Fn() -> Instant) -> bool {
        let has_news = &self.poller.has_news;
        let mut moved = has_news.load(Relaxed) && has_news.swap(false, Acquire);
        if moved {
            self.listed.extend(self.poller.newly_listed.lock().drain(..).map(Visit::new));
        }
        self.listed.retain_mut(|visit| {
            let (its_moved, has_work) = visit.turn(&mut self.entries, &now);
            moved |= its_moved;
            has_work
        });
        moved
    }

    /// Sleeps until there may be something to do.
    pub(crate) fn sleep(&mut self, now: impl Fn() -> Instant) {
        self.listed.iter().for_each(Visit::arm);
        self.poller.is_asleep.swap(true, Relaxed);
        fence(SeqCst);
        if !self.turn(&now) {
            let due = self.listed.iter().filter_map(Visit::due).min();
            self.poller.bell.wait(due.map(|due| due.saturating_duration_since(now())));
        }
        self.poller.is_asleep.swap(false, Relaxed);
    }
}
