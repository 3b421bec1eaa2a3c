//! Two looks at the processes, and the rates between them.

use std::time::Instant;

use crate::monitor::{Seen, Survey};
use crate::{CounterRow, Result};

pub(super) struct Sample {
    pub(super) survey: Survey,
    taken: Instant,
}

impl Sample {
    /// Of these processes, or of all if none is named.
    pub(super) fn take(pids: &[u32]) -> Result<Self> {
        let mut survey = Survey::take()?;
        survey.processes.retain(|seen| pids.is_empty() || pids.contains(&seen.process.pid));
        Ok(Self { survey, taken: Instant::now() })
    }

    pub(super) fn has(&self, pid: u32) -> bool {
        self.survey.processes.iter().any(|seen| seen.process.pid == pid)
    }
}

/// Of one row of counters, for each second.
#[derive(Clone, Copy, Default)]
pub(super) struct Rates {
    pub(super) transfers: f64,
    pub(super) errors: f64,
    pub(super) bytes_read: f64,
    pub(super) bytes_written: f64,
}

pub(super) struct Frame<'a> {
    pub(super) before: &'a Sample,
    pub(super) now: &'a Sample,
}

impl Frame<'_> {
    pub(super) fn seconds(&self) -> f64 {
        (self.now.taken - self.before.taken).as_secs_f64()
    }

    /// The counters of a process that have been used, with their rates. One that is seen for the
    /// first time has none yet.
    pub(super) fn traffic<'s>(&self, seen: &'s Seen) -> Vec<(&'s CounterRow, Rates)> {
        let identity = |it: &Seen| (it.process.pid, it.process.serial);
        let earlier = self.before.survey.processes.iter().find(|it| identity(it) == identity(seen));
        let rates = |row: &CounterRow| {
            let old = earlier?.counters.get(row.role, row.path)?;
            let rate = |new: u64, old| new.saturating_sub(old) as f64 / self.seconds();
            Some(Rates {
                transfers: rate(row.transfers, old.transfers),
                errors: rate(row.errors, old.errors),
                bytes_read: rate(row.bytes_read, old.bytes_read),
                bytes_written: rate(row.bytes_written, old.bytes_written),
            })
        };
        let used = seen.counters.rows.iter().filter(|row| !row.is_unused());
        used.map(|row| (row, rates(row).unwrap_or_default())).collect()
    }
}

pub(super) fn state(seen: &Seen) -> &'static str {
    match (&seen.process.board, seen.process.is_stopped) {
        (None, _) => "other version",
        (_, true) => "stopped",
        _ => "running",
    }
}
