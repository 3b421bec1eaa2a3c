//! A seeded simulation of queue pairs that post, complete late, fail and detach.
//!
//! The simulated NIC keeps its own books. It panics if a queue overflows, and the checks compare what
//! each route was told with what the NIC really did.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::sample::Index;
use tensorweir_memory::Lock;
use tensorweir_verbs::{Completion, Fault};

use crate::rdma::poller::*;

const DEPTH: u64 = 40;
const PAIRS_PER_QUEUE: usize = 3;

struct Silent;

impl Bell for Silent {
    fn ring(&self) {}

    fn wait(&self, _: Option<Duration>) {}
}

#[derive(Default)]
struct Entries {
    entries: Lock<VecDeque<Completion>>,
    is_broken: Lock<bool>,
    polls: AtomicU64,
}

impl CompletionQueue for Entries {
    fn poll(&self, into: &mut [Completion; BATCH]) -> io::Result<usize> {
        self.polls.fetch_add(1, Relaxed);
        if *self.is_broken.lock() {
            return Err(io::Error::other("broken"));
        }
        let mut entries = self.entries.lock();
        let count = entries.len().min(BATCH);
        into.iter_mut().zip(entries.drain(..count)).for_each(|(place, entry)| *place = entry);
        Ok(count)
    }

    fn arm(&self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Told {
    completed: u64,
    cause: Option<Cause>,
    is_drained: bool,
}

impl Route for Lock<Told> {
    fn completed(&self, count: u64) {
        let mut told = self.lock();
        assert!(count > told.completed && told.cause.is_none() && !told.is_drained);
        told.completed = count;
    }

    fn failed(&self, cause: Cause) {
        let mut told = self.lock();
        assert!(told.cause.replace(cause).is_none() && !told.is_drained);
    }

    fn drained(&self) {
        assert!(!std::mem::replace(&mut self.lock().is_drained, true));
    }
}

struct Pair {
    queue: usize,
    port: Port,
    told: Arc<Lock<Told>>,
    /// The requests that the NIC has taken and not ended: their ids, and whether each is signalled.
    taken: VecDeque<(u64, bool)>,
    ended: u64,
    /// How many had succeeded when the NIC last said so.
    signalled: u64,
    first_fault: Option<Cause>,
    is_in_error: bool,
    is_detached: bool,
}

#[derive(Clone, Debug)]
enum Action {
    Attach(Index),
    /// With how many the NIC ends before the post returns, and how many it refuses.
    Post {
        pair: Index,
        count: u64,
        at_once: usize,
        refused: u64,
    },
    Work(Index, usize),
    Fail(Index),
    Detach(Index),
    Destroy(Index),
    Break(Index, bool),
    Turn,
    Wait,
}

fn action() -> impl Strategy<Value = Action> {
    let (pair, rarely) = (any::<Index>, |most| prop_oneof![30 => Just(0), 1 => 1..most]);
    prop_oneof![
        20 => pair().prop_map(Action::Attach),
        100 => (pair(), 1..=DEPTH / 3, prop_oneof![Just(0), 0..20usize], rarely(4u64))
            .prop_map(|(pair, count, at_once, refused)| Action::Post { pair, count, at_once, refused }),
        100 => (pair(), 1..60usize).prop_map(|(pair, count)| Action::Work(pair, count)),
        5 => pair().prop_map(Action::Fail),
        10 => pair().prop_map(Action::Detach),
        30 => pair().prop_map(Action::Destroy),
        1 => (pair(), any::<bool>()).prop_map(|(queue, is_event)| Action::Break(queue, is_event)),
        40 => Just(Action::Turn),
        5 => Just(Action::Wait),
    ]
}

struct World {
    driver: Driver,
    queues: Vec<(Arc<Queue>, Arc<Entries>)>,
    pairs: Vec<Pair>,
    now: Instant,
}

impl Pair {
    /// The NIC ends up to `count` requests, the first of them badly if `fails`.
    fn work(&mut self, entries: &Entries, count: usize, mut fails: bool) {
        for (id, is_signalled) in self.taken.drain(..count.min(self.taken.len())) {
            let failure = std::mem::take(&mut fails).then_some(Fault::UNANSWERED);
            let fault = self.is_in_error.then_some(Fault::FLUSHED).or(failure);
            if let Some(fault) = fault {
                self.first_fault.get_or_insert(Cause::Request(self.ended, fault));
                self.is_in_error = true;
            }
            self.ended += 1;
            if is_signalled || fault.is_some() {
                self.signalled = if fault.is_none() { self.ended } else { self.signalled };
                let mut entries = entries.entries.lock();
                entries.push_back(Completion { id, fault });
                assert!(entries.len() <= DEPTH as usize * PAIRS_PER_QUEUE, "the queue overflowed");
            }
        }
    }

    fn detach(&mut self) {
        (self.is_in_error, self.is_detached) = (true, true);
        self.port.detach();
    }

    fn check(&self, entries: &Entries) {
        let told = self.told.lock();
        assert!(told.completed <= self.signalled, "told of more than has succeeded");
        assert!(self.is_detached || !told.is_drained);
        assert!(self.is_detached || self.taken.len() as u64 + self.port.credits() <= DEPTH);
        match &told.cause {
            Some(Cause::Queue(_)) => {
                assert!(*entries.is_broken.lock(), "another's queue harmed it")
            }
            Some(cause) => assert_eq!(Some(cause), self.first_fault.as_ref(), "not the root cause"),
            None => {}
        }
    }
}

impl World {
    fn new() -> Self {
        let (poller, driver) = Poller::new(Arc::new(Silent));
        let queue = |_| {
            let (entries, room) = (Arc::new(Entries::default()), DEPTH * PAIRS_PER_QUEUE as u64);
            (Queue::new(entries.clone(), &poller, room, usize::MAX), entries)
        };
        Self { driver, queues: (0..3).map(queue).collect(), pairs: Vec::new(), now: Instant::now() }
    }

    fn attach(&mut self, queue: usize) -> bool {
        let told = Arc::new(Lock::default());
        let route: Weak<dyn Route> = Arc::downgrade(&told) as _;
        let Some(port) = self.queues[queue].0.attach(DEPTH, route) else { return false };
        self.pairs.push(Pair {
            queue,
            port,
            told,
            taken: VecDeque::new(),
            ended: 0,
            signalled: 0,
            first_fault: None,
            is_in_error: false,
            is_detached: false,
        });
        true
    }

    fn turn(&mut self) -> bool {
        let now = self.now;
        self.driver.turn(|| now)
    }

    fn act(&mut self, action: Action) {
        let (count, queues) = (self.pairs.len(), &self.queues);
        match action {
            Action::Attach(queue) => _ = self.attach(queue.index(3)),
            Action::Break(queue, is_event) => {
                let (queue, entries) = queue.get(queues);
                *entries.is_broken.lock() = true;
                is_event.then(|| queue.fail("an event".to_owned()));
            }
            Action::Turn => _ = self.turn(),
            Action::Wait => self.now += DRAIN_PATIENCE,
            _ if count == 0 => {}
            Action::Post { pair, count, at_once, refused } => {
                let pair = pair.get_mut(&mut self.pairs);
                if pair.port.credits() < count {
                    return;
                }
                let ids = pair.port.post(count, |ids| ids);
                let taken = 0..count.saturating_sub(refused);
                pair.taken.extend(taken.map(|at| (ids.at(at as usize), at + 1 == count)));
                pair.work(&queues[pair.queue].1, at_once, false);
                (refused > 0).then(|| pair.detach());
            }
            Action::Work(pair, count) => {
                let pair = pair.get_mut(&mut self.pairs);
                pair.work(&queues[pair.queue].1, count, false);
            }
            Action::Fail(pair) => {
                let pair = pair.get_mut(&mut self.pairs);
                pair.work(&queues[pair.queue].1, 1, true);
            }
            Action::Detach(pair) => pair.get_mut(&mut self.pairs).detach(),
            Action::Destroy(pair) if pair.get(&self.pairs).told.lock().is_drained => {
                self.pairs.swap_remove(pair.index(count));
            }
            Action::Destroy(_) => {}
        }
        self.pairs.iter().for_each(|pair| pair.check(&self.queues[pair.queue].1));
    }

    fn settle(&mut self) {
        while self.turn() {}
    }

    fn assert_idle(&mut self) {
        let polls =
            |world: &Self| world.queues.iter().map(|it| it.1.polls.load(Relaxed)).sum::<u64>();
        let before = polls(self);
        assert!(!self.turn());
        assert_eq!(polls(self), before, "a queue with no work was polled");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_and_lease_is_accounted_for(actions in prop::collection::vec(action(), 0..600)) {
        let mut world = World::new();
        actions.into_iter().for_each(|action| world.act(action));

        world.pairs.iter_mut().for_each(|pair| pair.work(&world.queues[pair.queue].1, usize::MAX, false));
        world.settle();
        for pair in &world.pairs {
            let (told, entries) = (pair.told.lock(), &world.queues[pair.queue].1);
            if !(pair.is_detached || *entries.is_broken.lock()) {
                prop_assert_eq!((told.completed, &told.cause), (pair.signalled, &pair.first_fault));
                prop_assert_eq!(pair.port.credits(), DEPTH);
            }
        }

        world.pairs.iter_mut().for_each(Pair::detach);
        world.settle();
        world.now += DRAIN_PATIENCE;
        world.settle();
        prop_assert!(world.pairs.drain(..).all(|pair| pair.told.lock().is_drained));
        world.settle();
        world.assert_idle();
        for queue in 0..3 {
            let is_broken = *world.queues[queue].1.is_broken.lock();
            let leases = (0..10).filter(|_| world.attach(queue)).count();
            prop_assert!(is_broken || leases == PAIRS_PER_QUEUE);
        }
        world.assert_idle();
    }
}

#[test]
fn each_queue_gives_one_batch_in_its_turn() {
    let mut world = World::new();
    for queue in [0, 0, 0, 1] {
        world.attach(queue);
    }
    for pair in &mut world.pairs {
        for _ in 0..DEPTH {
            pair.taken.push_back((pair.port.post(1, |ids| ids.at(0)), true));
        }
        pair.work(&world.queues[pair.queue].1, usize::MAX, false);
    }
    world.turn();
    let completed: Vec<_> = world.pairs.iter().map(|pair| pair.told.lock().completed).collect();
    assert_eq!(completed, [DEPTH, BATCH as u64 - DEPTH, 0, DEPTH]);
}

#[test]
fn a_completion_that_comes_before_its_post_returns_is_routed() {
    let mut world = World::new();
    world.attach(0);
    let (pair, entries, now) = (&mut world.pairs[0], &world.queues[0].1, world.now);
    pair.port.post(1, |_| ());
    pair.port.post(1, |ids| {
        entries.entries.lock().push_back(Completion { id: ids.at(0), fault: None });
        world.driver.turn(|| now);
    });
    assert_eq!((pair.told.lock().completed, pair.port.credits()), (2, DEPTH));
    world.assert_idle();
}
