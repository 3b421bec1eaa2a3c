//! [`Usage`]: the ledger as its users see it.

use std::fmt::{self, Display};

use super::Resource;

/// One resource on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageRow {
    /// What is counted.
    pub resource: Resource,
    /// Where; `any` for a resource that nothing has claimed yet.
    pub device: String,
    /// The amount held now.
    pub used: u64,
    /// The most that was ever held.
    pub peak: u64,
    /// The limit in force.
    pub limit: Option<u64>,
    /// Who holds how much, the largest first.
    pub holders: Vec<(String, u64)>,
}

impl UsageRow {
    pub(super) fn new(
        resource: Resource,
        device: String,
        used: u64,
        peak: u64,
        limit: Option<u64>,
    ) -> Self {
        Self { resource, device, used, peak: peak.max(used), limit, holders: Vec::new() }
    }

    pub(super) fn unclaimed(resource: Resource, limit: Option<u64>) -> Self {
        Self::new(resource, "any".into(), 0, 0, limit)
    }

    /// The three largest holders, quoted and escaped, and how many more there are.
    pub fn largest_holders(&self) -> String {
        let describe =
            |(name, held): &(String, u64)| format!("{name:?} {}", self.resource.format(*held));
        let mut holders: Vec<_> = self.holders.iter().take(3).map(describe).collect();
        if self.holders.len() > 3 {
            holders.push(format!("{} more", self.holders.len() - 3));
        }
        holders.join(", ")
    }
}

/// The whole ledger. Prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// At least one row for each resource.
    pub rows: Vec<UsageRow>,
}

impl Usage {
    /// The use of a resource, summed over devices.
    pub fn used(&self, resource: Resource) -> u64 {
        self.rows.iter().filter(|row| row.resource == resource).map(|row| row.used).sum()
    }
}

fn table_line(f: &mut fmt::Formatter<'_>, cells: [&str; 6]) -> fmt::Result {
    let [resource, device, used, peak, limit, holders] = cells;
    let line = format!("{resource:<18} {device:<7} {used:>10} {peak:>10} {limit:>10}  {holders}");
    f.write_str(line.trim_end())
}

impl Display for UsageRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |amount| self.resource.format(amount);
        let (used, peak) = (show(self.used), show(self.peak));
        let limit = self.limit.map_or("-".to_owned(), show);
        let holders = self.largest_holders();
        table_line(f, [self.resource.name(), &self.device, &used, &peak, &limit, &holders])
    }
}

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        table_line(f, ["resource", "device", "used", "peak", "limit", "largest holders"])?;
        self.rows.iter().try_for_each(|row| write!(f, "\n{row}"))
    }
}
