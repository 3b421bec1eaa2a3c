//! Threads for the driver's slow calls, which neither a poller nor the reactor may wait for.
//!
//! Each does its tasks in order. A link gives them at most its window of asks, and one task for each
//! leg in flight.

use std::collections::VecDeque;

use tensorweir_memory::fork::PerProcess;
use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{Lock, Result, workers};

#[derive(Default)]
pub(super) struct Tasks {
    queue: Lock<VecDeque<Box<dyn FnOnce() + Send>>>,
    signal: Signal,
    is_running: Lock<bool>,
}

/// Makes, connects and destroys queue pairs, each of which takes about a millisecond.
pub(super) fn control() -> &'static Tasks {
    static TASKS: PerProcess<Tasks> = PerProcess::new();
    TASKS.get_or_init(Tasks::default)
}

/// Registers memory, which can take seconds.
pub(super) fn registering() -> &'static Tasks {
    static TASKS: PerProcess<Tasks> = PerProcess::new();
    TASKS.get_or_init(Tasks::default)
}

/// Must succeed before either is given a task.
pub(super) fn start() -> Result<()> {
    control().start("tw-rdma")?;
    registering().start("tw-register")
}

impl Tasks {
    fn start(&'static self, name: &str) -> Result<()> {
        let mut is_running = self.is_running.lock();
        if !*is_running {
            workers::spawn(name, || {
                loop {
                    let mut next = None;
                    let _ = self.signal.sleep(&mut Deadline::at(None), || {
                        next = self.queue.lock().pop_front();
                        next.is_some()
                    });
                    next.into_iter().for_each(|task| task());
                }
            })?;
            *is_running = true;
        }
        Ok(())
    }

    pub(super) fn run(&self, task: impl FnOnce() + Send + 'static) {
        self.queue.lock().push_back(Box::new(task));
        self.signal.notify(1);
    }
}
