//! Threads for work that blocks, which the copy workers must never do.
//!
//! A crew's jobs may wait for those of [`Crew::files`], whose own wait for no other, so none can
//! deadlock. A queue holds only parts of transfers in flight, which each cache's policy bounds.

use std::collections::VecDeque;

use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{Lock, Result, workers};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Crew {
    queue: Lock<VecDeque<Job>>,
    signal: Signal,
    threads: Lock<usize>,
}

fn crews() -> &'static [Crew; 3] {
    static CREWS: PerProcess<[Crew; 3]> = PerProcess::new();
    CREWS.get_or_init(Default::default)
}

impl Crew {
    /// Reads and writes files.
    pub(crate) fn files() -> &'static Self {
        &crews()[0]
    }

    /// Brings blocks to a device.
    pub(crate) fn inward() -> &'static Self {
        &crews()[1]
    }

    /// Takes blocks from a device. They wait for kernels, so they must not hold up loads.
    pub(crate) fn outward() -> &'static Self {
        &crews()[2]
    }

    /// Starts threads until there are so many. Must succeed before anything is posted.
    pub(crate) fn start(&'static self, name: &str, count: usize) -> Result<()> {
        let mut threads = self.threads.lock();
        while *threads < count {
            workers::spawn(name, || {
                loop {
                    let has_work = || !self.queue.lock().is_empty();
                    let _ = self.signal.sleep(&mut Deadline::at(None), has_work);
                    while self.help() {}
                }
            })?;
            *threads += 1;
        }
        Ok(())
    }

    pub(crate) fn post(&self, job: impl FnOnce() + Send + 'static) {
        self.queue.lock().push_back(Box::new(job));
        self.signal.notify(1);
    }

    /// Does one job on the calling thread, if any is waiting.
    pub(crate) fn help(&self) -> bool {
        let job = self.queue.lock().pop_front();
        job.map(|job| job()).is_some()
    }
}
