//! Which failures and delays the faults explain.

use std::ops::Range;

use super::Verdict;
use crate::history::{Fault, Harm, Outcome, Who};

/// How long anything may take beyond the time for which a party, or the machine, stood still.
const SLACK_S: f64 = 2.0;
/// How long a cancelled write waits for its target to answer.
const CONFIRMATION_S: f64 = 0.5;

/// The faults since the last calm.
pub struct Timeline(pub Vec<Fault>);

fn overlap(fault: &Fault, time: &Range<f64>) -> f64 {
    (fault.to.min(time.end) - fault.from.max(time.start)).max(0.0)
}

impl Timeline {
    fn death(&self, who: Who) -> Option<&Fault> {
        self.0.iter().find(|it| [Harm::Kill(who), Harm::Restart(who)].contains(&it.harm))
    }

    pub fn may_be_dead(&self, parties: &[Who], at: f64) -> bool {
        parties.iter().any(|&who| self.death(who).is_some_and(|death| death.from < at))
    }

    pub fn is_dead(&self, who: Who, at: f64) -> bool {
        self.death(who).is_some_and(|death| death.to < at)
    }

    /// Whether a fault of a party began during the call.
    pub fn strikes(&self, parties: &[Who], call: &Outcome) -> bool {
        let mut faults = self.0.iter().filter(|fault| fault.concerns(parties));
        faults.any(|fault| (call.from..call.to).contains(&fault.from))
    }

    /// For how much of the time a party, or the machine, may have stood still.
    pub fn stood_still(&self, parties: &[Who], time: Range<f64>) -> f64 {
        let stills = self.0.iter().filter(|fault| match fault.harm {
            Harm::Stop(who) => parties.contains(&who),
            harm => harm == Harm::Stall,
        });
        stills.map(|fault| overlap(fault, &time)).sum()
    }

    /// TCP backs off, and an idle connection learns late that it is broken. So a partition counts
    /// until the next calm.
    fn were_parted(&self, parties: &[Who], at: f64) -> bool {
        self.0.iter().any(|it| it.harm == Harm::Partition && it.concerns(parties) && it.from < at)
    }

    /// Whether a party may have seemed silent for this long to another, or have died.
    fn may_be_silent(&self, parties: &[Who], call: &Outcome, time_s: f64) -> bool {
        self.may_be_dead(parties, call.to)
            || self.were_parted(parties, call.to)
            || self.stood_still(parties, call.from - 2.0 * time_s..call.to) >= time_s / 2.0
    }

    /// Whether the parties may have lost each other.
    pub fn excuses_loss(&self, parties: &[Who], call: &Outcome) -> bool {
        let timeouts = parties.iter().map(|it| it.seat().timeout_s);
        self.may_be_silent(parties, call, timeouts.fold(f64::INFINITY, f64::min))
    }

    pub fn excuses_doubt(&self, parties: &[Who], call: &Outcome) -> bool {
        self.may_be_silent(parties, call, CONFIRMATION_S) || self.excuses_loss(parties, call)
    }

    /// Demands that a call of the first party ended in time. `limit_s` is its own limit, if any.
    pub fn check_prompt(&self, parties: &[Who], call: &Outcome, limit_s: Option<f64>) -> Verdict {
        let (time, timeout_s) = (call.from..call.to, parties[0].seat().timeout_s);
        let (took_s, own_s) = (call.to - call.from, self.stood_still(&parties[..1], time.clone()));
        let idle_s = took_s - self.stood_still(parties, time.clone());
        ensure!(
            idle_s < SLACK_S || self.were_parted(parties, call.to),
            "nothing hangs: a call took {idle_s:.1} s while its parties were running or dead"
        );
        let faults = self.0.iter().filter(|fault| fault.concerns(parties));
        let silences = faults.filter(|it| matches!(it.harm, Harm::Stop(_) | Harm::Partition));
        let silences = silences.map(|fault| overlap(fault, &time));
        let silence_s = silences.fold(0.0, f64::max) - own_s;
        ensure!(
            silence_s < timeout_s + SLACK_S,
            "nothing hangs: a call bore {silence_s:.1} s of silence, with a timeout of {timeout_s} s"
        );
        ensure!(
            limit_s.is_none_or(|limit_s| took_s - own_s < limit_s + CONFIRMATION_S + SLACK_S),
            "nothing hangs: a call took {took_s:.1} s in spite of its limit"
        );
        Ok(())
    }
}
