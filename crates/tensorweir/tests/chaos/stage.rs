//! [`Stage`]: where episodes find the cluster, and bring their histories to be judged and counted.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;

use crate::check::{self, Timeline, Verdict};
use crate::cluster::Cluster;
use crate::history::{Call, Counts, Deal, Event, Fault, Harm, Outcome, Team, Who, now};
use crate::script::Chores;

pub struct Stage {
    cluster: Mutex<Cluster>,
    stalls: Mutex<Vec<Fault>>,
    /// Notifications that may still arrive.
    pub unsettled: Mutex<HashSet<(Who, u64, u32)>>,
    pub tally: Mutex<Counts>,
}

impl Stage {
    pub fn new() -> Self {
        let (stalls, unsettled, tally) = Default::default();
        Self { cluster: Mutex::new(Cluster::new()), stalls, unsettled, tally }
    }

    pub fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap()
    }

    fn count(&self, name: &str, amount: usize) {
        *self.tally.lock().unwrap().entry(name.to_owned()).or_default() += amount as u64;
    }

    pub fn counted(&self, prefix: &str) -> usize {
        let tally = self.tally.lock().unwrap();
        tally.iter().filter(|it| it.0.starts_with(prefix)).map(|it| *it.1 as usize).sum()
    }

    pub fn strike(&self, harm: Harm, time_s: f64, rng: &mut Rng) -> bool {
        let has_struck = self.cluster().strike(harm, time_s, rng);
        let name = format!("fault: {harm:?}");
        self.count(name.split('(').next().unwrap(), has_struck.into());
        has_struck
    }

    /// Notes when the machine keeps a thread waiting, as it then does those of workers.
    pub fn watch_for_stalls(&self) {
        loop {
            let from = now();
            self.stalls.lock().unwrap().push(Fault { harm: Harm::Stall, from, to: f64::INFINITY });
            sleep(Duration::from_millis(10));
            thread::yield_now();
            let mut stalls = self.stalls.lock().unwrap();
            let stall = Fault { to: now(), ..stalls.pop().unwrap() };
            stalls.extend((stall.to - from > 0.03).then_some(stall));
        }
    }

    fn timeline(&self) -> Timeline {
        let mut faults = self.cluster().faults.clone();
        faults.extend_from_slice(&self.stalls.lock().unwrap());
        Timeline(faults)
    }

    /// Ends the run, with a history and the recent faults of those in it.
    pub fn fail(&self, violation: &str, history: &[&dyn Debug], players: &[Who]) -> ! {
        let mut report = format!("violated at {:.4}: {violation}", now());
        for line in history {
            report += &format!("\n  {:.700}", format!("{line:?}"));
        }
        let mut faults = self.timeline().0;
        faults
            .retain(|it| it.concerns(players) || (it.harm == Harm::Stall && it.to - it.from > 0.2));
        faults.sort_by(|one, other| one.from.total_cmp(&other.from));
        for fault in &faults[faults.len().saturating_sub(25)..] {
            report += &format!("\n  {fault:?}");
        }
        panic!("{report}");
    }

    pub fn enforce(&self, verdict: Verdict, history: &[&dyn Debug], players: &[Who]) {
        verdict.unwrap_or_else(|violation| self.fail(&violation, history, players));
    }

    fn count_outcome(&self, what: &str, outcome: Option<&Outcome>) {
        let how = match outcome.map(|it| &it.failure) {
            None => "its process died",
            Some(None) => "done",
            Some(Some(failure)) => &failure.kind,
        };
        self.count(&format!("{what}: {how}"), 1);
        let compared = outcome.iter().flat_map(|it| &it.bytes).map(|it| it.0.len()).sum();
        self.count("bytes compared", compared);
    }

    pub fn judge_deal(&self, deal: &Deal) {
        let players: Vec<_> = deal.shares.iter().map(|it| it.0).chain([deal.caller]).collect();
        let heading = (deal.id, deal.caller, &deal.shares);
        let mut history: Vec<&dyn Debug> = vec![&heading];
        history.extend(deal.events.iter().map(|it| it as &dyn Debug));
        let timeline = self.timeline();
        let unsettled = check::deal(deal, &timeline);
        let verdict = unsettled.map(|it| self.unsettled.lock().unwrap().extend(it));
        self.enforce(verdict, &history, &players);

        let (owner, share) = deal.shares[0];
        let way = match check::path(deal.caller, owner) {
            _ if deal.shares.len() > 1 => "batch",
            "shm" if share.layout.is_pooled => "mapped",
            "shm" => "ring",
            path => path,
        };
        for event in &deal.events {
            match event {
                Event::Transfer(outcome, _) => {
                    self.count_outcome(&format!("transfer, {way}"), outcome.as_ref());
                    let is_hit = outcome.as_ref().is_some_and(|it| timeline.strikes(&players, it));
                    self.count(&format!("transfer, {way}, met by a fault"), is_hit.into());
                    let failure = outcome.as_ref().and_then(|it| it.failure.as_ref());
                    self.count(
                        "writes that may still land",
                        failure.is_some_and(|it| it.may_still_land).into(),
                    );
                }
                Event::Look(_, look) => {
                    self.count("bytes compared", look.seen.as_ref().map_or(0, |it| it.0.len()));
                    look.closes().iter().for_each(|it| self.count_outcome("close", Some(it)));
                }
                Event::Arrived(_, numbers) => self.count("notifications", numbers.len()),
                _ => {}
            }
        }
    }

    pub fn judge_team(&self, team: &Team) {
        let mut history: Vec<&dyn Debug> = vec![&team.ranks, &team.shape];
        for (call, outcomes) in &team.calls {
            history.push(call);
            history.extend(outcomes.iter().map(|it| it as &dyn Debug));
            let what = if matches!(call, Call::Join) { "scope" } else { "exchange" };
            outcomes.iter().for_each(|outcome| self.count_outcome(what, outcome.as_ref()));
        }
        self.enforce(check::team(team, &self.timeline()), &history, &team.ranks);
    }

    pub fn judge_chores(&self, who: Who, chores: &Chores, outcome: &Outcome) {
        self.count_outcome("cache run", Some(outcome));
        self.enforce(check::chores(chores, outcome), &[outcome, chores], &[who]);
    }
}
