//! The course of a run: storms of episodes and faults, each followed by a calm in which all must work
//! again, fall idle, and hold no more than at the start.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::check::{self, Verdict};
use crate::cluster::{PATIENCE, activity, footprint};
use crate::episodes::{CALM, Episode, STRIPED_BYTES, Weather};
use crate::history::{Counts, Harm, SEATS, SURVIVORS, Who};
use crate::stage::Stage;

const STORM_FAULTS: usize = 250;
/// Episodes start this many at once, so that they meet on the same connections.
const BURST: usize = 4;
const BETWEEN_BURSTS: Duration = Duration::from_millis(70);
const MOST_EPISODES: usize = 16;
/// Longer than timers usually run after the last work.
const TIMER_TIME: Duration = Duration::from_millis(400);
/// Long enough to see a thread that wakes once a second.
const IDLE_TIME: Duration = Duration::from_millis(1100);

struct Director {
    stage: &'static Stage,
    seed: u64,
    episodes: u64,
    /// What each survivor held after the first calm.
    baseline: Vec<Counts>,
}

impl Director {
    fn episode(&mut self, weather: Weather) -> Episode<'static> {
        self.episodes += 1;
        let rng =
            Rng::with_seed((self.seed << 32 | self.episodes).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Episode { stage: self.stage, id: self.episodes, rng, weather }
    }

    fn mend_until(&self, mut is_done: impl FnMut() -> bool) {
        while !is_done() {
            self.stage.cluster().mend();
            sleep(Duration::from_millis(4));
        }
    }

    fn storm(&mut self, weather: Weather, until_faults: usize) {
        let (stage, mut playing) = (self.stage, Vec::<thread::JoinHandle<()>>::new());
        while stage.counted("fault") < until_faults {
            let (burst, start) = ([weather; BURST].map(|it| self.episode(it)), Instant::now());
            playing.extend(burst.map(|episode| thread::spawn(|| episode.play())));
            self.mend_until(|| {
                playing.retain(|it| !it.is_finished());
                playing.len() < MOST_EPISODES && start.elapsed() > BETWEEN_BURSTS
            });
        }
        self.mend_until(|| playing.iter().all(|it| it.is_finished()) && stage.cluster().is_whole());
    }

    /// Connects every worker to every other, and the survivors by every stream.
    fn probe_all(&mut self) {
        for (caller, owner) in
            (0..SEATS.len()).flat_map(|it| (0..SEATS.len()).map(move |to| (it, to)))
        {
            let is_striped =
                caller.max(owner) < SURVIVORS && SEATS[caller].host != SEATS[owner].host;
            self.episode(CALM).probe(caller, owner, if is_striped { STRIPED_BYTES } else { 100 });
        }
    }

    fn calm(&mut self) {
        let stage = self.stage;
        // A connection that a fault has broken may fail once more. Then nothing is excused.
        if !self.baseline.is_empty() {
            self.probe_all();
        }
        stage.cluster().faults.clear();
        self.probe_all();
        self.episode(CALM).team(&[0, 1, 2]);
        (0..SURVIVORS).for_each(|seat| self.episode(CALM).spill(seat));

        let workers: Vec<_> = (0..SEATS.len()).map(|seat| stage.cluster().who(seat)).collect();
        workers.iter().for_each(|&who| drop(self.account(who)));
        // With the others replaced, the survivors are connected only to each other.
        for &who in &workers[SURVIVORS..] {
            stage.cluster().strike(Harm::Kill(who), 0.0, &mut Rng::new());
        }
        self.mend_until(|| stage.cluster().is_whole());
        let survivors = &workers[..SURVIVORS];
        sleep(TIMER_TIME);
        self.eventually(|_| {
            let before: Vec<_> = survivors.iter().map(|&who| activity(who)).collect();
            sleep(IDLE_TIME);
            survivors.iter().zip(before).try_for_each(|(&who, it)| check::idle(&it, &activity(who)))
        });
        // Only keepalive finds a connection whose other end died in a partition.
        self.eventually(|director| {
            for &who in survivors {
                let mut held = footprint(who);
                held.extend(director.account(who));
                match director.baseline.get(who.seat) {
                    Some(baseline) => check::leaks(who, baseline, &held)?,
                    None => director.baseline.push(held),
                }
            }
            Ok(())
        });
    }

    /// Has a worker give back its free memory, and returns its ledger.
    fn account(&mut self, who: Who) -> Counts {
        let accounts = self.episode(CALM).account(who.seat);
        let verdict =
            check::strays(who, &accounts.strays, &mut self.stage.unsettled.lock().unwrap());
        self.stage.enforce(verdict, &[], &[who]);
        assert!(accounts.spilled_bytes > 0 || who.seat >= SURVIVORS, "the cache never spilled");
        accounts.ledger
    }

    fn eventually(&mut self, mut check: impl FnMut(&mut Self) -> Verdict) {
        let start = Instant::now();
        while let Err(violation) = check(self) {
            if start.elapsed() > PATIENCE / 2 {
                self.stage.fail(&violation, &[], &[]);
            }
            sleep(Duration::from_millis(100));
        }
    }
}

pub fn run(seed: u64, faults: usize) {
    let stage = &*Box::leak(Box::new(Stage::new()));
    thread::spawn(|| stage.watch_for_stalls());
    let mut director = Director { stage, seed, episodes: 0, baseline: Vec::new() };
    director.calm();
    let (rng, mut weather) = (&mut Rng::with_seed(seed), [2, 2, 4, 4]);
    while stage.counted("fault") < faults {
        director.storm(weather, faults.min(stage.counted("fault") + STORM_FAULTS));
        director.calm();
        // Some faults hide others: few outlive a silence while many are killed.
        weather = [2, 2, 6, 6].map(|most| rng.u32(..most));
        weather[2] += 2;
    }
    stage.cluster().dismiss();
    println!();
    stage.tally.lock().unwrap().iter().for_each(|(name, count)| println!("{count:>12} {name}"));
    let kinds = ["Kill", "Restart", "Stop", "Partition"].map(|it| format!("fault: {it}"));
    let ways = ["mapped", "ring", "tcp"].map(|it| format!("transfer, {it}: done"));
    for name in kinds.iter().chain(&ways) {
        assert!(stage.counted(name) > 0, "the run had no {name}");
    }
}
