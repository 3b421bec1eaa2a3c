//! Threads for drivers' slow calls, which no poller, worker or reactor may wait for.
//!
//! Each starts on first use and does its tasks in order. A link gives them at most its window of asks,
//! and one task for each leg in flight.

use std::collections::VecDeque;

use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{Lock, Result, workers};

#[derive(Clone, Copy)]
pub(crate) enum Thread {
    /// Makes and destroys queue pairs, each of which takes about a millisecond.
    Control,
    /// Connects them, for which the kernel looks for the next hop for up to a second.
    Routing,
    /// Registers, pins and maps memory, which can take seconds.
    Registering,
}

#[derive(Default)]
struct Tasks {
    queue: Lock<VecDeque<Box<dyn FnOnce() + Send>>>,
    signal: Signal,
    is_running: Lock<bool>,
}

impl Thread {
    fn tasks(self) -> &'static Tasks {
        static ALL: PerProcess<[Tasks; 3]> = PerProcess::new();
        &ALL.get_or_init(Default::default)[self as usize]
    }

    /// Must succeed before it is given a task.
    pub(crate) fn start(self) -> Result<()> {
        let tasks = self.tasks();
        let mut is_running = tasks.is_running.lock();
        if !*is_running {
            workers::spawn(["tw-rdma", "tw-route", "tw-register"][self as usize], || {
                loop {
                    let mut next = None;
                    let _ = tasks.signal.sleep(&mut Deadline::at(None), || {
                        next = tasks.queue.lock().pop_front();
                        next.is_some()
                    });
                    next.into_iter().for_each(|task| task());
                }
            })?;
            *is_running = true;
        }
        Ok(())
    }

    pub(crate) fn run(self, task: impl FnOnce() + Send + 'static) {
        self.tasks().queue.lock().push_back(Box::new(task));
        self.tasks().signal.notify(1);
    }
}
