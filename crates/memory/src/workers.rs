//! The copy workers: a few threads that take turns among all jobs.
//!
//! A job does a bounded piece of work in each step and never blocks, so no peer can slow another
//! by more than a step. The queue holds at most one entry for each connection and worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::fork::PerProcess;
use crate::settings::COPY_THREADS;
use crate::wait::{self, Deadline, SPIN, Signal, Step};
use crate::{Error, Lock, Result, system};

/// Work that is done in steps.
pub trait Job: Send + Sync {
    /// Does a bounded piece. An idle job is stepped again until it has been idle for [`SPIN`].
    fn step(&self) -> Step;

    /// Called once when a worker lets go of the job, done or idle.
    fn retire(&self) {}
}

struct Turn {
    job: Arc<dyn Job>,
    idle_since: Option<Instant>,
}

#[derive(Default)]
struct Workers {
    queue: Lock<VecDeque<Turn>>,
    queued: AtomicUsize,
    /// Workers with no job that are watching `queued`, and so need no waking.
    watching: AtomicUsize,
    signal: Signal,
    threads: Lock<usize>,
}

fn workers() -> &'static Workers {
    static WORKERS: PerProcess<Workers> = PerProcess::new();
    WORKERS.get_or_init(Workers::default)
}

thread_local! {
    static IS_RUNTIME_THREAD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether [`spawn`] started the calling thread, which then serves others and must not wait long.
pub(crate) fn is_runtime_thread() -> bool {
    IS_RUNTIME_THREAD.get()
}

/// Starts a named thread that runs as long as the process.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(|| {
        IS_RUNTIME_THREAD.set(true);
        body();
    });
    thread.map(drop).map_err(|cause| Error::system("start a thread", cause))
}

/// Starts the workers unless they run already. Must succeed before anything is posted.
pub fn start() -> Result<()> {
    let workers = workers();
    let mut threads = workers.threads.lock();
    while *threads < COPY_THREADS.get()? as usize {
        spawn("tw-copy", || workers.run())?;
        *threads += 1;
    }
    Ok(())
}

/// How many workers one copy should use, leaving a core for the thread that waits for it.
pub fn helpers() -> usize {
    (COPY_THREADS.get().unwrap_or(1) as usize).min(system::cores() - 1).max(1)
}

/// Has a worker step the job. Posting it twice puts two workers on it.
pub fn post(job: Arc<dyn Job>) {
    let workers = workers();
    let queued = workers.push(Turn { job, idle_since: None });
    // Pairs with the fence in `Signal::sleep`: a watcher that we count will still see the job.
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    if queued > workers.watching.load(Relaxed) {
        workers.signal.notify(1);
    }
}

/// Has a worker do one bounded piece of work, which must not block.
pub fn post_once(task: impl FnOnce() + Send + 'static) {
    struct Once<F>(Lock<Option<F>>);

    impl<F: FnOnce() + Send> Job for Once<F> {
        fn step(&self) -> Step {
            self.0.lock().take().into_iter().for_each(|task| task());
            Step::Done
        }
    }

    post(Arc::new(Once(Lock::new(Some(task)))));
}

impl Workers {
    fn push(&self, turn: Turn) -> usize {
        let mut queue = self.queue.lock();
        queue.push_back(turn);
        self.queued.store(queue.len(), Relaxed);
        queue.len()
    }

    fn pop(&self) -> Option<Turn> {
        let mut queue = self.queue.lock();
        let turn = queue.pop_front();
        self.queued.store(queue.len(), Relaxed);
        turn
    }

    fn has_work(&self) -> bool {
        self.queued.load(Relaxed) > 0
    }

    fn run(&self) {
        let never = &mut Deadline::at(None);
        let mut busy_lately = false;
        loop {
            if let Some(turn) = self.pop() {
                busy_lately = self.work_on(turn);
                continue;
            }
            if std::mem::take(&mut busy_lately) {
                self.watching.fetch_add(1, Relaxed);
                let _ = wait::spin(never, || if self.has_work() { Step::Done } else { Step::Idle });
                self.watching.fetch_sub(1, Relaxed);
            }
            let _ = self.signal.sleep(never, || self.has_work());
        }
    }

    /// Steps a job until it ends or another is due. Returns whether it was busy to the last.
    fn work_on(&self, mut turn: Turn) -> bool {
        let mut progressed = false;
        loop {
            match turn.job.step() {
                Step::Done => break,
                Step::Progress => (progressed, turn.idle_since) = (true, None),
                Step::Idle => {
                    progressed = false;
                    let idle = turn.idle_since.get_or_insert_with(Instant::now).elapsed();
                    if idle >= SPIN {
                        break;
                    }
                    wait::relax(idle);
                }
            }
            if self.has_work() {
                // Swapped under one lock, so the queue never looks empty to a worker just woken.
                let mut queue = self.queue.lock();
                queue.push_back(turn);
                turn = queue.pop_front().expect("one was just pushed");
            }
        }
        turn.job.retire();
        progressed
    }
}
