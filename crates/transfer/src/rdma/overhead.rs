//! What the `overhead` benchmark drives: the real plan, sender and poller, over queues in memory that
//! complete each request as it is posted.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tensorweir_memory::{Lock, Result};
use tensorweir_verbs::{Completion, Request};

use super::poller::{BATCH, Bell, CompletionQueue, Driver, Ids, Poller, Queue, Route};
use super::pollers::drive;
use super::registration::Keys;
use super::sender::{DEPTH, SendQueue, Sender, Work};
use super::trip::{Local, Remote, Way};
use super::wire::Key;
use crate::flight::{Flight, Load};
use crate::plan::{MAX_CHUNK_BYTES, Plan};
use crate::protocol::Opened;
use crate::protocol::wire::Token;
use crate::{Op, Transfer};

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Bell for Doorbell {
    fn ring(&self) {
        *self.0.lock().expect("nothing panics") = true;
        self.1.notify_one();
    }

    fn wait(&self, _: Option<Duration>) {
        let has_rung = self.1.wait_while(self.0.lock().expect("nothing panics"), |it| !*it);
        *has_rung.expect("nothing panics") = false;
    }
}

struct Entries {
    entries_and_is_armed: Lock<(VecDeque<Completion>, bool)>,
    bell: Arc<Doorbell>,
}

impl CompletionQueue for Entries {
    fn poll(&self, into: &mut [Completion; BATCH]) -> io::Result<usize> {
        let entries = &mut self.entries_and_is_armed.lock().0;
        let count = entries.len().min(BATCH);
        into.iter_mut().zip(entries.drain(..count)).for_each(|(place, entry)| *place = entry);
        Ok(count)
    }

    fn arm(&self) -> io::Result<()> {
        self.entries_and_is_armed.lock().1 = true;
        Ok(())
    }
}

impl SendQueue for Arc<Entries> {
    /// Writes as many bytes for each request as a work request of libibverbs has.
    fn post(&self, requests: &[Request], ids: Ids) -> io::Result<()> {
        for (position, request) in requests.iter().enumerate() {
            std::hint::black_box((ids.at(position), *request, [0u64; 13]));
        }
        let (entries, is_armed) = &mut *self.entries_and_is_armed.lock();
        entries.push_back(Completion { id: ids.at(requests.len() - 1), fault: None });
        std::mem::take(is_armed).then(|| self.bell.ring());
        Ok(())
    }

    fn force_error(&self) {}
}

/// Who polls.
#[derive(Clone, Copy, Debug)]
pub enum Polling {
    /// The thread that waits, so that its time is all the work there is.
    Inline,
    /// This many pollers, among which the queues are dealt.
    Threads(usize),
    /// A thread for each queue, which never sleeps.
    SpinningForEachQueue,
}

/// Queue pairs in memory, with their queues and pollers.
pub struct Rig {
    senders: Vec<Arc<Sender<Arc<Entries>>>>,
    inline: Option<Driver>,
    threads: Vec<(JoinHandle<()>, Arc<Doorbell>)>,
    is_over: Arc<AtomicBool>,
    load: Arc<Load>,
}

impl Rig {
    /// Attaches `pairs` queue pairs, `pairs_per_queue` to a queue.
    pub fn new(pairs: usize, pairs_per_queue: usize, polling: Polling) -> Self {
        let (queues, is_over) = (pairs.div_ceil(pairs_per_queue), Arc::new(AtomicBool::new(false)));
        let count = match polling {
            Polling::Inline => 1,
            Polling::Threads(count) => count,
            Polling::SpinningForEachQueue => queues,
        };
        let (mut pollers, mut threads, mut inline) = (Vec::new(), Vec::new(), None);
        for _ in 0..count {
            let (bell, is_over) = (Arc::new(Doorbell::default()), is_over.clone());
            let (poller, mut driver) = Poller::new(bell.clone());
            pollers.push((poller, bell.clone()));
            if let Polling::Inline = polling {
                inline = Some(driver);
                continue;
            }
            let run = move || match polling {
                Polling::Threads(_) => drive(&mut driver, || is_over.load(Relaxed)),
                _ => {
                    while !is_over.load(Relaxed) {
                        driver.turn(Instant::now);
                    }
                }
            };
            threads.push((std::thread::spawn(run), bell));
        }
        let queue = |(poller, bell): &(Arc<Poller>, Arc<Doorbell>)| {
            let entries =
                Arc::new(Entries { entries_and_is_armed: Lock::default(), bell: bell.clone() });
            (Queue::new(entries.clone(), poller, u64::MAX, pairs_per_queue), entries)
        };
        let queues: Vec<_> = pollers.iter().cycle().take(queues).map(queue).collect();
        let sender = |(queue, entries): &(Arc<Queue>, Arc<Entries>)| {
            let sender = Sender::new(|| unreachable!("memory does not fail"));
            let route: Weak<dyn Route> = Arc::downgrade(&sender) as _;
            sender.start(entries.clone(), queue.attach(DEPTH.into(), route).expect("it has room"));
            sender
        };
        let senders = queues.iter().cycle().take(pairs).map(sender).collect();
        Self { senders, inline, threads, is_over, load: Arc::default() }
    }

    /// Plans an operation and gives it to one queue pair.
    pub fn start(&self, pair: usize, op: Op) -> Result<Transfer> {
        let starting = Flight::new(Plan::new([op])?, None, &self.load)?;
        let flight = starting.flight.clone();
        let leg = flight.legs().next().expect("it has one");
        let tensors = leg.segment().expect("none of it was pulled").local.memories.len();
        let keys: Vec<_> = (0..tensors as u32).map(|key| Key { address: 0, key }).collect();
        self.senders[pair].submit(Work::Way(Arc::new(Way {
            leg,
            opened: Arc::new(Opened::new(Token { slot: 0, generation: 1 })),
            remote: Remote::Direct(keys[..].into()),
            local: Local::Direct(Arc::new(Keys { local: keys, regions: Vec::new() })),
            scratch: Key::default(),
            message_bytes: MAX_CHUNK_BYTES,
        })));
        starting.finish(Ok(()));
        Ok(Transfer::new(flight))
    }

    /// Waits for transfers that it started.
    pub fn wait(&mut self, transfers: &[Transfer]) -> Result<()> {
        while self.inline.as_mut().is_some_and(|driver| driver.turn(Instant::now)) {}
        transfers.iter().try_for_each(Transfer::wait)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        for (thread, bell) in self.threads.drain(..) {
            bell.ring();
            thread.join().expect("nothing panics");
        }
    }
}
