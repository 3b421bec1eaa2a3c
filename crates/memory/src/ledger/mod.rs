//! The ledger: every scarce thing is counted before it is taken.
//!
//! An account's use is the sum of its live [`Claim`]s, and a claim is granted only if that sum
//! stays within the limit. Each claim carries its holder's name, so that a refusal can say who has
//! the rest. What is on a NIC is counted across the processes that share it.

mod host;
mod mirror;
mod resource;
mod usage;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

pub use host::{HostTotal, check_sharing, host_totals};
use mirror::Mirror;
pub use resource::Resource;
pub use usage::{Usage, UsageRow};

use crate::fork::{Epoch, PerProcess};
use crate::settings::NO_LIMIT;
use crate::status::Row;
use crate::{Error, ErrorKind, Lock, Result, warn_once};

/// Limits a resource on each device, or lifts its limit. What is already held stays held.
pub fn set_limit(resource: Resource, limit: Option<u64>) {
    resource.limit_setting().store(limit.unwrap_or(NO_LIMIT));
}

/// Records what a device, or the system, allows. It is in force while the user has set no limit.
pub fn set_device_limit(resource: Resource, device: &str, limit: Option<u64>) {
    let account = account(resource, device);
    let mut balance = account.lock();
    balance.device_limit = limit;
    balance.show_totals();
}

#[derive(Debug, Default)]
struct Balance {
    used: u64,
    /// The most before the last release; `used` may be more.
    peak: u64,
    /// What each holds, and its row on the board if there was room.
    holders: BTreeMap<Arc<str>, (u64, Option<Row>)>,
    /// What those without a row hold.
    unlisted: u64,
    mirror: Mirror,
    device_limit: Option<u64>,
    /// Present while other processes must see some use.
    record: Option<host::Record>,
}

impl Balance {
    fn credit(&mut self, holder: &Arc<str>, amount: u64) {
        if amount > 0 {
            let entry = self.holders.entry(holder.clone());
            let (held, row) = entry.or_insert_with(|| (0, self.mirror.list(holder)));
            *held += amount;
            match *row {
                Some(row) => self.mirror.show_held(row, *held),
                None => self.unlisted += amount,
            }
        }
        self.show_totals();
    }

    fn debit(&mut self, holder: &str, amount: u64) {
        if let Some((held, row)) = self.holders.get_mut(holder) {
            *held -= amount;
            match *row {
                Some(row) => self.mirror.show_held(row, *held),
                None => self.unlisted -= amount,
            }
            if *held == 0 {
                self.holders.remove(holder);
            }
        }
        self.show_totals();
    }

    fn show_totals(&self) {
        self.mirror.show_totals(self.used, self.peak, self.device_limit, self.unlisted);
    }

    /// Tells the other processes what this one holds, or is about to.
    fn publish(&mut self, used: u64) -> std::io::Result<()> {
        self.record.take_if(|_| used == 0);
        self.record.as_ref().map_or(Ok(()), |record| record.publish(used, &self.largest_first()))
    }

    /// Publishes a claim that is being made, and returns what other processes hold.
    fn announce(&mut self, resource: Resource, device: &str, amount: u64) -> Vec<host::Share> {
        let mut announce = || {
            if self.record.is_none() {
                self.record = Some(host::Record::new(resource, device)?);
            }
            self.publish(self.used.saturating_add(amount))?;
            host::others(resource, device, self.record.as_ref())
        };
        announce().unwrap_or_else(|cause: std::io::Error| {
            warn_once!("what other processes hold of a NIC is not counted: {cause}");
            Vec::new()
        })
    }

    /// The largest holders, here and in other processes, a line for each.
    fn describe(&self, resource: Resource, others: &[host::Share]) -> String {
        let own = self.largest_first().into_iter().map(|(name, held)| (format!("{name:?}"), held));
        let mut holders: Vec<_> = own.collect();
        for host::Share { pid, holders: its, .. } in others {
            holders
                .extend(its.iter().map(|(name, held)| (format!("{name:?} of pid {pid}"), *held)));
        }
        holders.sort_by_key(|&(_, held)| std::cmp::Reverse(held));
        let line =
            |(who, held): &(String, u64)| format!("\n  held by {who}: {}", resource.format(*held));
        holders.iter().take(3).map(line).collect()
    }

    fn largest_first(&self) -> Vec<(String, u64)> {
        largest_first(self.holders.iter().map(|(name, &(held, _))| (name.to_string(), held)))
    }
}

fn largest_first(holders: impl Iterator<Item = (String, u64)>) -> Vec<(String, u64)> {
    let mut holders: Vec<_> = holders.collect();
    holders.sort_by_key(|&(_, held)| std::cmp::Reverse(held));
    holders
}

type Account = Arc<Lock<Balance>>;

fn accounts() -> &'static Lock<BTreeMap<(Resource, String), Account>> {
    static ACCOUNTS: PerProcess<Lock<BTreeMap<(Resource, String), Account>>> = PerProcess::new();
    ACCOUNTS.get_or_init(Lock::default)
}

fn account(resource: Resource, device: &str) -> Account {
    let open = || Balance { mirror: Mirror::new(resource, device), ..Balance::default() };
    let mut accounts = accounts().lock();
    accounts
        .entry((resource, device.to_owned()))
        .or_insert_with(|| Lock::new(open()).into())
        .clone()
}

/// How much of a resource is held on a device and by whom, for the error of a driver that gave no
/// figures.
pub fn explain(resource: Resource, device: &str) -> String {
    let (account, name) = (account(resource, device), resource.name());
    let balance = account.lock();
    let others = host::others(resource, device, balance.record.as_ref()).unwrap_or_default();
    let used =
        resource.format(others.iter().fold(balance.used, |sum, it| sum.saturating_add(it.used)));
    let limit = resource.limit().ok().flatten().or(balance.device_limit);
    let limit = limit
        .map_or("no known limit".to_owned(), |it| format!("a limit of {}", resource.format(it)));
    format!(
        "{name} on {device}: {used} in use, with {limit}{}",
        balance.describe(resource, &others)
    )
}

/// An amount of a resource, given back on drop.
#[derive(Debug)]
#[must_use]
pub struct Claim {
    account: Account,
    holder: Arc<str>,
    amount: u64,
    epoch: Epoch,
}

/// Takes `amount` of a resource on a device, or says who has it.
pub fn claim(resource: Resource, device: &str, holder: &str, amount: u64) -> Result<Claim> {
    let (limit, account) = (resource.limit()?, account(resource, device));
    let mut balance = account.lock();
    let limit = limit.or(balance.device_limit);
    let others =
        if resource.is_on_nic() { balance.announce(resource, device, amount) } else { Vec::new() };
    let used = others.iter().fold(balance.used, |sum, share| sum.saturating_add(share.used));
    let free = limit.unwrap_or(u64::MAX).saturating_sub(used);
    if amount > free {
        let (name, show) = (resource.name(), |amount| resource.format(amount));
        let mut message = format!(
            "cannot take {} of {name} on {device} for {holder:?}: {} of the limit of {} is free",
            show(amount),
            show(free),
            show(limit.unwrap_or(u64::MAX)),
        );
        message += &balance.describe(resource, &others);
        let used = balance.used;
        let _ = balance.publish(used);
        let (remedy, variable) = (resource.remedy(), resource.limit_setting().variable());
        let _ = write!(
            message,
            "\n  {remedy}, or raise the limit with set_limit({name:?}, ...) or {variable}"
        );
        return Err(Error::new(ErrorKind::Resource, message));
    }
    let holder = Arc::from(holder);
    balance.used += amount;
    balance.credit(&holder, amount);
    let used = balance.used;
    let _ = balance.publish(used);
    drop(balance);
    Ok(Claim { account, holder, amount, epoch: Epoch::current() })
}

impl Claim {
    /// Hands part of this claim to another holder. The account's use does not change.
    pub fn split(&mut self, holder: &Arc<str>, amount: u64) -> Claim {
        let amount = amount.min(self.amount);
        let mut balance = self.account.lock();
        balance.debit(&self.holder, amount);
        balance.credit(holder, amount);
        self.amount -= amount;
        Claim { account: self.account.clone(), holder: holder.clone(), amount, epoch: self.epoch }
    }

    /// Takes back what [`split`](Self::split) handed out.
    pub fn merge(&mut self, mut part: Claim) {
        assert!(Arc::ptr_eq(&self.account, &part.account), "claims on different accounts");
        let amount = std::mem::take(&mut part.amount);
        let mut balance = self.account.lock();
        balance.debit(&part.holder, amount);
        balance.credit(&self.holder, amount);
        self.amount += amount;
    }

    /// Gives back a claim on something that could not be had after all, and leaves the peak alone.
    pub fn withdraw(mut self) {
        self.release(false);
    }

    /// Goes with what was made under it, or is withdrawn if that could not be made.
    pub fn cover<T, E>(self, made: Result<T, E>) -> Result<(T, Self), E> {
        match made {
            Ok(made) => Ok((made, self)),
            Err(cause) => {
                self.withdraw();
                Err(cause)
            }
        }
    }

    fn release(&mut self, was_held: bool) {
        let amount = std::mem::take(&mut self.amount);
        if amount > 0 && self.epoch.is_current() {
            let mut balance = self.account.lock();
            if was_held {
                balance.peak = balance.peak.max(balance.used);
            }
            balance.used -= amount;
            balance.debit(&self.holder, amount);
            let used = balance.used;
            let _ = balance.publish(used);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release(true);
    }
}

/// What this process holds now.
pub fn usage() -> Result<Usage> {
    let accounts = accounts().lock();
    let mut rows = Vec::new();
    for &resource in Resource::ALL {
        let limit = resource.limit()?;
        let row = |device: &str, balance: &Balance| {
            let limit = limit.or(balance.device_limit);
            let totals = UsageRow::new(resource, device.into(), balance.used, balance.peak, limit);
            UsageRow { holders: balance.largest_first(), ..totals }
        };
        let before = rows.len();
        let own = accounts.iter().filter(|((counted, _), _)| *counted == resource);
        rows.extend(own.map(|((_, device), account)| row(device, &account.lock())));
        if rows.len() == before {
            rows.push(UsageRow::unclaimed(resource, limit));
        }
    }
    Ok(Usage { rows })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Named after this process, since other runs on this host count too.
    fn nic(number: u32) -> String {
        format!("nic{number}_{}", std::process::id())
    }

    fn row(device: &str) -> UsageRow {
        usage().unwrap().rows.into_iter().find(|row| row.device == device).unwrap()
    }

    #[test]
    fn a_refusal_names_the_limit_the_request_the_holder_and_the_remedy() {
        set_limit(Resource::NicEntries, Some(1_048_576));
        let held = claim(Resource::NicEntries, &nic(0), "kv_cache", 1_007_616).unwrap();
        let refusal = claim(Resource::NicEntries, &nic(0), "staging", 65_536).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Resource);
        for part in ["nic_entries", "65,536", "40,960", "1,048,576", "\"kv_cache\"", "huge pages"] {
            assert!(refusal.to_string().contains(part), "{part} in {refusal}");
        }
        let _other_device = claim(Resource::NicEntries, &nic(1), "staging", 65_536).unwrap();
        drop(held);
        assert_eq!((row(&nic(0)).used, row(&nic(0)).peak), (0, 1_007_616));
    }

    #[test]
    fn splitting_a_claim_changes_its_holders_and_not_its_use() {
        let mut whole = claim(Resource::QueuePairs, &nic(2), "spare", 10).unwrap();
        let part = whole.split(&"busy".into(), 7);
        assert_eq!(row(&nic(2)).holders, [("busy".to_owned(), 7), ("spare".to_owned(), 3)]);
        whole.merge(part);
        assert_eq!((row(&nic(2)).used, row(&nic(2)).holders), (10, vec![("spare".to_owned(), 10)]));
    }

    #[test]
    fn a_holder_cannot_write_to_the_terminal() {
        let _held = claim(Resource::MemoryRegions, &nic(3), "\x1b[2J\nevil", 1).unwrap();
        assert!(!row(&nic(3)).to_string().contains(['\x1b', '\n']));
    }
}
