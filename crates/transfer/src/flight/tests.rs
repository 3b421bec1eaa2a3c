//! Flights over a seeded transport that completes late, reorders and fails.

use std::sync::Weak;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::Duration;

use tensorweir_memory::Memory;

use super::*;
use crate::limits::MAX_IN_FLIGHT;
use crate::{Engine, Op, RegionOptions, Tensor, Tensors, Transfer};

const LEG_BYTES: usize = 2000;

struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn take<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(self.below(items.len())))
    }
}

/// What the transports of one flight did, kept apart from the flight's own counts.
#[derive(Default)]
struct Witness {
    /// The local side of each leg.
    memories: Vec<Weak<[Memory]>>,
    /// Chunks and notices that a transport has and has not finished.
    unfinished: AtomicUsize,
    pulled: AtomicUsize,
    moved_bytes: AtomicUsize,
    errors: Lock<Vec<String>>,
    /// At each firing: what was unfinished, and how many legs' memory was still held.
    firings: Lock<Vec<(usize, usize)>>,
}

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        let held = self.memories.iter().filter(|memory| memory.strong_count() > 0).count();
        self.firings.lock().push((self.unfinished.load(SeqCst), held));
    }
}

struct Queues {
    rng: Rng,
    legs: Vec<Leg>,
    chunks: Vec<Chunk>,
    notices: Vec<Notice>,
}

/// Each `help` pulls a chunk of any size, or finishes any chunk or notice that it has.
struct Fake {
    witness: Arc<Witness>,
    queues: Lock<Queues>,
    /// Of 1,000 finishes, how many fail.
    failures: usize,
    /// Finishes nothing until it is aborted.
    stalled: AtomicBool,
    aborts: AtomicUsize,
    attendants: AtomicUsize,
    notified: AtomicUsize,
}

impl Fake {
    fn finish(&self, fails: bool, moved_bytes: usize, finish: impl FnOnce(Result<()>)) {
        let mut result = Ok(());
        if fails {
            let mut errors = self.witness.errors.lock();
            let error = Error::new(ErrorKind::PeerLost, format_args!("failure {}", errors.len()));
            errors.push(error.to_string());
            result = Err(error);
        } else {
            self.witness.moved_bytes.fetch_add(moved_bytes, SeqCst);
        }
        self.witness.unfinished.fetch_sub(1, SeqCst);
        finish(result);
    }
}

impl Transport for Fake {
    fn abort(&self, _: &Flight) {
        self.aborts.fetch_add(1, SeqCst);
        self.stalled.store(false, SeqCst);
    }

    fn help(&self) -> bool {
        let mut guard = self.queues.lock();
        let Queues { rng, legs, chunks, notices } = &mut *guard;
        let (stalled, fails) = (self.stalled.load(SeqCst), rng.below(1000) < self.failures);
        if stalled && !chunks.is_empty() {
            return false;
        }
        if (chunks.is_empty() || rng.below(3) > 0)
            && let Some(leg) = rng.take(legs)
        {
            if let Some(chunk) = leg.pull(1 + rng.below(400)) {
                self.witness.unfinished.fetch_add(1, SeqCst);
                self.witness.pulled.fetch_add(1, SeqCst);
                legs.extend((!chunk.is_last).then_some(leg));
                chunks.push(chunk);
            }
        } else if let Some(chunk) = rng.take(chunks) {
            drop(guard);
            self.finish(fails, chunk.window.len_bytes, |result| chunk.finish(result));
        } else if let Some(notice) = rng.take(notices) {
            drop(guard);
            self.finish(fails, 0, |result| notice.hold.finish(result));
        } else {
            return false;
        }
        true
    }

    fn attend(&self) {
        self.attendants.fetch_add(1, SeqCst);
    }

    fn leave(&self) {
        self.attendants.fetch_sub(1, SeqCst);
    }
}

impl Recipient for Fake {
    fn notify(&self, notice: Notice) {
        assert_eq!((notice.note.channel, &notice.note.payload[..]), (7, &b"done"[..]));
        assert_eq!(self.witness.moved_bytes.load(SeqCst) as u64, notice.hold.flight.len_bytes);
        assert!(notice.hold.flight.completion.error().is_none());
        self.notified.fetch_add(1, SeqCst);
        self.witness.unfinished.fetch_add(1, SeqCst);
        self.queues.lock().notices.push(notice);
    }
}

fn plan(legs: usize) -> Plan {
    // The tensors are kept, or a local one could get their addresses and so overlap them.
    static REMOTE: OnceLock<(Handle, Tensors)> = OnceLock::new();
    let tensors =
        || Tensors::from([700, 0, LEG_BYTES - 700].map(|len| Tensor::from(vec![0; len])).to_vec());
    let (handle, _) = REMOTE.get_or_init(|| {
        let (engine, kept) = (Engine::new().unwrap(), tensors());
        let region = engine.register(kept.clone(), RegionOptions::read_only("fake")).unwrap();
        (region.handle().clone(), kept)
    });
    Plan::new((0..legs).map(|_| Op::read(handle, tensors()))).unwrap()
}

/// A flight with a notification, whose every leg is shared by two transports.
struct Trial {
    flight: Arc<Flight>,
    witness: Arc<Witness>,
    fakes: [Arc<Fake>; 2],
    load: Arc<Load>,
}

impl Trial {
    fn start(seed: u64, failures: usize) -> Self {
        let (plan, load) = (plan(1 + seed as usize % 3), Arc::default());
        let memories = plan.segments.iter().map(|s| Arc::downgrade(&s.local.memories)).collect();
        let witness = Arc::new(Witness { memories, ..Witness::default() });
        let note = Note { channel: 7, payload: b"done".to_vec() };
        let starting = Flight::new(plan, Some(note), &load).unwrap();
        let flight = starting.flight.clone();
        flight.completion.wake_when_fired(&Waker::from(witness.clone()));
        let fakes = [0, 1].map(|lane| {
            let (rng, legs) = (Rng(2 * seed + lane), flight.legs().collect());
            Arc::new(Fake {
                witness: witness.clone(),
                queues: Lock::new(Queues { rng, legs, chunks: vec![], notices: vec![] }),
                failures,
                stalled: false.into(),
                aborts: 0.into(),
                attendants: 0.into(),
                notified: 0.into(),
            })
        });
        // Twice, as when two legs have one owner.
        for fake in fakes.iter().chain(&fakes) {
            flight.enlist(fake);
            flight.add_recipient(fake, None);
        }
        starting.finish(Ok(()));
        Self { flight, witness, fakes, load }
    }

    /// Drives the transports until neither has work, checking that a stop ends all pulling.
    fn run(&self, mut before_step: impl FnMut(usize)) {
        for step in 0.. {
            before_step(step);
            let (stopped, pulled) =
                (self.flight.stopped().is_some(), self.witness.pulled.load(SeqCst));
            let moved = self.fakes[step % 2].help() || self.fakes[1 - step % 2].help();
            assert!(!stopped || self.witness.pulled.load(SeqCst) == pulled, "pulled after a stop");
            if !moved {
                break;
            }
        }
    }

    /// Asserts what holds however a flight ended, and returns how it did.
    fn verdict(&self) -> Result<()> {
        let outcome = self.flight.outcome().expect("the flight is over");
        assert_eq!(*self.witness.firings.lock(), [(0, 0)], "one firing, with nothing in use");
        assert_eq!(self.load.operations.load(SeqCst), 0);
        let is_whole =
            self.witness.moved_bytes.load(SeqCst) == self.witness.memories.len() * LEG_BYTES;
        assert_eq!(outcome.is_ok(), is_whole && self.witness.errors.lock().is_empty());
        for fake in &self.fakes {
            assert_eq!(fake.notified.load(SeqCst), usize::from(is_whole));
            assert_eq!(fake.attendants.load(SeqCst), 0);
            assert!(fake.aborts.load(SeqCst) <= 1);
            assert_eq!(Arc::strong_count(fake), 1, "the flight has let go of its transports");
        }
        outcome
    }

    fn stall(&self) {
        for fake in &self.fakes {
            fake.stalled.store(true, SeqCst);
            fake.help();
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}

#[test]
fn late_and_reordered_chunks_all_arrive_before_one_notification_for_each_peer() {
    for seed in 0..500 {
        let trial = Trial::start(seed, 0);
        trial.run(drop);
        trial.verdict().unwrap();
    }
}

#[test]
fn a_failure_stops_the_pulling_and_the_first_error_is_kept() {
    let (mut several, mut of_notices) = (0, 0);
    for seed in 0..1000 {
        let trial = Trial::start(seed, 80);
        trial.run(drop);
        let error = trial.verdict().err().map(|error| error.to_string());
        assert_eq!(error.as_ref(), trial.witness.errors.lock().first(), "seed {seed}");
        assert!(trial.fakes.iter().all(|fake| fake.aborts.load(SeqCst) == error.iter().count()));
        several += usize::from(trial.witness.errors.lock().len() > 1);
        of_notices += usize::from(error.is_some() && trial.fakes[0].notified.load(SeqCst) == 1);
    }
    assert!(several > 0 && of_notices > 0, "the seeds reach both cases");
}

#[test]
fn a_stop_at_any_moment_fails_the_flight_unless_all_was_pulled() {
    let mut ends = [0; 2];
    for seed in 0..1000 {
        let (trial, mut was_pulled) = (Trial::start(seed, 0), true);
        trial.run(|step| {
            if step == seed as usize % 70 {
                was_pulled = trial.flight.legs().all(|leg| leg.segment().is_none());
                trial.flight.stop(&cancelled());
            }
        });
        let expected = if was_pulled { Ok(()) } else { Err(ErrorKind::Cancelled) };
        assert_eq!(trial.verdict().map_err(|error| error.kind()), expected, "seed {seed}");
        ends[usize::from(was_pulled)] += 1;
    }
    assert!(ends.iter().all(|&count| count > 0), "the seeds reach both ends");
}

#[test]
fn threads_that_help_fail_and_stop_at_once_end_a_flight_once() {
    for seed in 0..600 {
        let trial = Trial::start(seed, [0, 30][seed as usize % 2]);
        let start = std::sync::Barrier::new(4);
        std::thread::scope(|scope| {
            for fake in &trial.fakes {
                scope.spawn(|| {
                    start.wait();
                    while !trial.flight.completion.has_fired() {
                        fake.help();
                        std::thread::yield_now();
                    }
                });
            }
            scope.spawn(|| {
                start.wait();
                (0..seed % 16).for_each(|_| std::thread::yield_now());
                if seed % 5 == 0 {
                    trial.flight.stop(&cancelled());
                }
            });
            start.wait();
            trial.flight.wait(&mut Deadline::after(Some(Duration::from_secs(60)))).unwrap();
            assert_eq!(trial.witness.unfinished.load(SeqCst), 0);
            trial.load.wait_until_idle();
        });
        if let Err(error) = trial.verdict() {
            let is_theirs = trial.witness.errors.lock().contains(&error.to_string());
            assert!(is_theirs || error.kind() == ErrorKind::Cancelled, "{error}");
        }
    }
}

#[test]
fn a_waiter_does_the_work_itself() {
    let trial = Trial::start(2, 0);
    Transfer::new(trial.flight.clone()).wait().unwrap();
    trial.verdict().unwrap();
}

#[test]
fn a_timeout_or_a_cancel_returns_only_when_every_chunk_is_quiet() {
    for kind in [ErrorKind::TimedOut, ErrorKind::Cancelled] {
        let trial = Trial::start(2, 0);
        let transfer = Transfer::new(trial.flight.clone());
        trial.stall();
        assert_eq!(trial.witness.unfinished.load(SeqCst), 2);
        match kind {
            ErrorKind::Cancelled => transfer.cancel(),
            _ => drop(transfer.wait_timeout(Duration::from_millis(5))),
        }
        assert_eq!(trial.verdict().unwrap_err().kind(), kind);
        assert_eq!(transfer.wait().unwrap_err().kind(), kind);
        assert_eq!(trial.witness.pulled.load(SeqCst), 2);
    }
}

#[test]
fn an_unconfirmed_write_is_reported_even_behind_an_earlier_error() {
    for unconfirmed in [false, true] {
        let trial = Trial::start(0, 0);
        let chunk = trial.flight.legs().next().unwrap().pull(10).unwrap();
        trial.flight.stop(&cancelled());
        assert!(trial.flight.outcome().is_none(), "a chunk is still out");
        let silent = Error::new(ErrorKind::PeerSilent, "silent");
        chunk.finish(Err(if unconfirmed { silent.unconfirmed() } else { silent }));
        let error = trial.verdict().unwrap_err();
        assert_eq!((error.kind(), error.may_still_land()), (ErrorKind::Cancelled, unconfirmed));
    }
}

#[test]
fn a_dropped_chunk_fails_its_flight_rather_than_hang_it() {
    let trial = Trial::start(1, 0);
    drop(trial.flight.legs().next().unwrap().pull(10));
    assert_eq!(trial.verdict().unwrap_err().kind(), ErrorKind::System);
}

#[test]
fn a_flight_beyond_the_limit_is_refused_and_not_counted() {
    let load = Arc::<Load>::default();
    load.add(MAX_IN_FLIGHT - 2).unwrap();
    assert_eq!(Flight::new(plan(3), None, &load).err().unwrap().kind(), ErrorKind::Resource);
    Flight::new(plan(2), None, &load).unwrap().finish(Err(cancelled()));
    assert_eq!(load.operations.load(SeqCst), MAX_IN_FLIGHT - 2);
}

#[test]
fn flights_take_turns_however_many_legs_they_have() {
    let (mut turns, load) = (Turns::default(), Arc::default());
    let mut join = |name: char, legs| {
        let starting = Flight::new(plan(legs), None, &load).unwrap();
        let flight = starting.flight.clone();
        flight.legs().for_each(|leg| turns.join(leg.clone(), format!("{name}{}", leg.index)));
        starting.finish(Ok(()));
        flight
    };
    let [long, stopped, short] = [join('a', 3), join('x', 2), join('b', 1)];
    stopped.stop(&cancelled());
    assert!(turns.pull(LEG_BYTES, |_| false).is_none());
    let mut order = Vec::new();
    while let Some((chunk, name)) = turns.pull(LEG_BYTES / 2, |_| true) {
        chunk.finish(Ok(()));
        order.push(name);
    }
    assert_eq!(order.join(" "), "a0 b0 a0 b0 a0 b0 a1 a1 a1 a2 a2 a2");
    assert!(turns.is_empty() && [long, short].iter().all(|it| it.outcome().unwrap().is_ok()));
}
