//! The thread that sees device work through when nobody waits for it.
//!
//! It polls, since a driver calls nothing back once a device has failed, and a callback would hold
//! up its stream. It polls ever more slowly while nothing ends, and not at all with nothing to watch.
//! Its list has one entry for each piece of work in flight, which the callers bound.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::fork::PerProcess;
use crate::wait::{self, Deadline, Signal, Step};
use crate::{Lock, Result, workers};

/// How long a wait for a device spins. No copy of ours is longer, and the shortest sleep would be a
/// large part of one.
pub const BUSY_WAIT: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(1);

/// How long to sleep after polling in vain for `idle`, if at all.
pub(super) fn pause(idle: Duration) -> Option<Duration> {
    (idle >= BUSY_WAIT).then(|| (idle / 64).min(MAX_PAUSE))
}

type Job = Box<dyn FnMut() -> Step + Send>;

#[derive(Default)]
struct Watcher {
    new: Lock<Vec<Job>>,
    has_new: AtomicBool,
    signal: Signal,
    is_running: Lock<bool>,
}

fn watcher() -> &'static Watcher {
    static WATCHER: PerProcess<Watcher> = PerProcess::new();
    WATCHER.get_or_init(Watcher::default)
}

/// Starts the threads that a device needs. Must succeed before it is given any work.
pub(super) fn start() -> Result<()> {
    let mut is_running = watcher().is_running.lock();
    if !*is_running {
        crate::reaper::start()?;
        workers::spawn("tw-device", || watcher().run())?;
        *is_running = true;
    }
    Ok(())
}

/// Has the watcher call `step`, which must not block, until it is done.
pub fn watch(step: impl FnMut() -> Step + Send + 'static) {
    let watcher = watcher();
    watcher.new.lock().push(Box::new(step));
    watcher.has_new.store(true, Relaxed);
    watcher.signal.notify(1);
}

impl Watcher {
    fn run(&self) {
        let (mut jobs, mut since) = (Vec::new(), Instant::now());
        let has_new = || self.has_new.load(Relaxed);
        loop {
            let mut moved = has_new() && self.has_new.swap(false, Relaxed);
            if moved {
                jobs.append(&mut self.new.lock());
            }
            jobs.retain_mut(|job| {
                let step = job();
                moved |= step != Step::Idle;
                step != Step::Done
            });
            let now = Instant::now();
            if moved {
                since = now;
            }
            if jobs.is_empty() {
                let _ = self.signal.wait(&mut Deadline::at(None), has_new);
            } else if let Some(pause) = pause(now - since) {
                let _ = self.signal.sleep(&mut Deadline::at(Some(now + pause)), has_new);
            } else {
                wait::relax(now - since);
            }
        }
    }
}
