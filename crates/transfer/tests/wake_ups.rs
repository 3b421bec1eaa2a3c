//! The poller's wake-ups, in every interleaving that loom finds. A lost one is a deadlock.

#[expect(unused_imports, reason = "the models use part of it")]
#[path = "../src/rdma/poller/mod.rs"]
mod poller;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, fence};

    pub struct Lock<T>(loom::sync::Mutex<T>);

    impl<T> Lock<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use loom::sync::{Condvar, Mutex};
use poller::{BATCH, Bell, Cause, CompletionQueue, Poller, Port, Queue, Route};
use tensorweir_verbs::Completion;

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Bell for Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self, _: Option<Duration>) {
        let mut has_rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.1.wait(has_rung).unwrap();
        }
    }
}

/// Like a real queue, it rings once for each arming, and only for an entry that comes after it.
struct Entries {
    entries_and_is_armed: Mutex<(Vec<Completion>, bool)>,
    bell: Arc<Doorbell>,
}

impl Entries {
    fn complete(&self, id: u64) {
        let mut state = self.entries_and_is_armed.lock().unwrap();
        state.0.push(Completion { id, fault: None });
        if std::mem::take(&mut state.1) {
            drop(state);
            self.bell.ring();
        }
    }
}

impl CompletionQueue for Entries {
    fn poll(&self, into: &mut [Completion; BATCH]) -> io::Result<usize> {
        let entries = std::mem::take(&mut self.entries_and_is_armed.lock().unwrap().0);
        into[..entries.len()].copy_from_slice(&entries);
        Ok(entries.len())
    }

    fn arm(&self) -> io::Result<()> {
        self.entries_and_is_armed.lock().unwrap().1 = true;
        Ok(())
    }
}

/// Only the poller's thread touches it.
#[derive(Default)]
struct Told {
    completed: AtomicU64,
    is_drained: AtomicBool,
}

impl Route for Told {
    fn completed(&self, count: u64) {
        self.completed.store(count, Relaxed);
    }

    fn failed(&self, cause: Cause) {
        panic!("{cause:?}");
    }

    fn drained(&self) {
        self.is_drained.store(true, Relaxed);
    }
}

/// Runs each user on a thread with a port of one shared queue, while the poller never spins.
fn model(users: &'static [fn(&mut Port, &Entries)], is_over: fn(&Told) -> bool) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4 - users.len());
    builder.check(move || {
        let bell = Arc::new(Doorbell::default());
        let (poller, mut driver) = Poller::new(bell.clone());
        let entries = Arc::new(Entries { entries_and_is_armed: Mutex::default(), bell });
        let (queue, now) = (Queue::new(entries.clone(), &poller, 8, 2), Instant::now());
        let told: Vec<_> = users.iter().map(|_| Arc::new(Told::default())).collect();
        let start = |(user, told): (&'static fn(&mut Port, &Entries), &Arc<Told>)| {
            let route: Weak<dyn Route> = Arc::downgrade(told) as _;
            let (mut port, entries) = (queue.attach(4, route).unwrap(), entries.clone());
            loom::thread::spawn(move || {
                user(&mut port, &entries);
                port
            })
        };
        let threads: Vec<_> = users.iter().zip(&told).map(start).collect();
        while !told.iter().all(|told| is_over(told)) {
            driver.sleep(|| now);
        }
        let ports: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        drop(ports);
        while driver.turn(|| now) {}
    });
}

fn complete_at_once(port: &mut Port, entries: &Entries) {
    port.post(1, |ids| entries.complete(ids.at(0)));
}

fn complete_later(port: &mut Port, entries: &Entries) {
    entries.complete(port.post(1, |ids| ids.at(0)));
}

#[test]
fn a_post_wakes_a_poller_that_has_just_let_go_of_its_queue() {
    let twice = |port: &mut Port, entries: &Entries| {
        complete_at_once(port, entries);
        complete_later(port, entries);
    };
    model(vec![twice as fn(&mut Port, &Entries)].leak(), |told| told.completed.load(Relaxed) == 2);
}

#[test]
fn two_pairs_that_post_at_once_are_both_served() {
    model(&[complete_at_once, complete_later], |told| told.completed.load(Relaxed) == 1);
}

#[test]
fn a_detach_wakes_a_poller_whether_or_not_its_queue_is_listed() {
    fn detach(port: &mut Port, entries: &Entries) {
        complete_later(port, entries);
        port.detach();
    }
    model(&[detach], |told| told.is_drained.load(Relaxed));
    model(&[detach, |port, _| port.detach()], |told| told.is_drained.load(Relaxed));
}
