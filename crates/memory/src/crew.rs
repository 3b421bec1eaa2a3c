//! [`Crew`]: threads for work that blocks, which no worker, poller or reactor may do.
//!
//! Tasks start in the order given, so a crew of one thread also ends them in that order. Its queue
//! has no bound of its own: each crew's users say what bounds it.

use std::collections::VecDeque;

use crate::fork::PerProcess;
use crate::wait::{Deadline, Signal};
use crate::{Lock, Result, workers};

/// Some named threads with one queue of tasks. A forked child has neither.
pub struct Crew {
    name: &'static str,
    threads: usize,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    queue: Lock<VecDeque<Box<dyn FnOnce() + Send>>>,
    signal: Signal,
    running: Lock<usize>,
}

impl Crew {
    /// A crew that has not started.
    pub const fn new(name: &'static str, threads: usize) -> Self {
        Self { name, threads, state: PerProcess::new() }
    }

    fn state(&self) -> &'static State {
        self.state.get_or_init(State::default)
    }

    /// Starts its threads unless they run already. Must succeed before anything is posted.
    pub fn start(&'static self) -> Result<()> {
        let mut running = self.state().running.lock();
        while *running < self.threads {
            workers::spawn(self.name, || self.run())?;
            *running += 1;
        }
        Ok(())
    }

    /// Has one of its threads do a task.
    pub fn post(&self, task: impl FnOnce() + Send + 'static) {
        let state = self.state();
        state.queue.lock().push_back(Box::new(task));
        state.signal.notify(1);
    }

    /// Does one task on the calling thread, if any is waiting.
    pub fn help(&self) -> bool {
        let task = self.state().queue.lock().pop_front();
        task.map(|task| task()).is_some()
    }

    fn run(&self) {
        let State { queue, signal, .. } = self.state();
        loop {
            let _ = signal.sleep(&mut Deadline::at(None), || !queue.lock().is_empty());
            while self.help() {}
        }
    }
}
