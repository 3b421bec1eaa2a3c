//! One look at every process of this user, and at what they hold of each NIC together.

use std::collections::BTreeMap;

use tensorweir_memory::status::{self, Process};
use tensorweir_memory::{ledger, warn_once};

use crate::{Counters, Resource, Result, Usage};

/// A process and its figures. One of another version has none.
pub(crate) struct Seen {
    pub(crate) process: Process,
    pub(crate) usage: Usage,
    pub(crate) counters: Counters,
}

/// One resource of one NIC, over all processes.
pub(crate) struct NicTotal {
    pub(crate) nic: String,
    pub(crate) resource: Resource,
    pub(crate) used: u64,
    /// The lowest that any process keeps to.
    pub(crate) limit: Option<u64>,
    pub(crate) processes: usize,
}

pub(crate) struct Survey {
    pub(crate) processes: Vec<Seen>,
    pub(crate) nics: Vec<NicTotal>,
}

impl Survey {
    pub(crate) fn take() -> Result<Self> {
        let see = |process: Process| {
            let board = process.board.as_ref();
            let usage = board.map_or(Usage { rows: Vec::new() }, Usage::on);
            Seen { usage, counters: board.map(Counters::on).unwrap_or_default(), process }
        };
        let processes: Vec<_> = status::processes()?.into_iter().map(see).collect();
        Ok(Self { nics: nic_totals(&processes), processes })
    }
}

/// A container may hide its processes from us, or its `/dev/shm`. So both are asked, and the larger
/// sum is the nearer to the truth.
fn nic_totals(processes: &[Seen]) -> Vec<NicTotal> {
    fn total<'a>(
        totals: &'a mut BTreeMap<(String, Resource), NicTotal>,
        nic: &str,
        resource: Resource,
    ) -> &'a mut NicTotal {
        let none = NicTotal { nic: nic.to_owned(), resource, used: 0, limit: None, processes: 0 };
        totals.entry((nic.to_owned(), resource)).or_insert(none)
    }
    let mut totals = BTreeMap::new();
    let rows = processes.iter().flat_map(|seen| &seen.usage.rows);
    for row in rows.filter(|row| row.resource.is_on_nic() && row.device != "any") {
        let total = total(&mut totals, &row.device, row.resource);
        total.used = total.used.saturating_add(row.used);
        total.limit = total.limit.into_iter().chain(row.limit).min();
        total.processes += usize::from(row.used > 0);
    }
    let recorded = ledger::host_totals().inspect_err(|cause| {
        warn_once!("the totals of NICs leave out processes that are not listed: {cause}");
    });
    for ((resource, nic), recorded) in recorded.into_iter().flatten().filter(|it| it.1.used > 0) {
        let total = total(&mut totals, &nic, resource);
        total.used = total.used.max(recorded.used);
        total.processes = total.processes.max(recorded.processes);
    }
    totals.into_values().collect()
}
