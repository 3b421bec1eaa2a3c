//! A frame as tables, the most telling first, since a screen may cut the rest.

use tensorweir_memory::Count;

use super::frame::{Frame, Rates, state};
use crate::cli::output::{counted, table};
use crate::monitor::{NicTotal, Seen};
use crate::{Bytes, CounterRow, Resource, UsageRow};

const MAX_COMMAND_CHARS: usize = 120;

/// How much of a limit is used. A limit of nothing is not full until something is held.
fn fullness(used: u64, limit: Option<u64>) -> Option<f64> {
    limit.map(|limit| used as f64 / limit.max(1) as f64)
}

fn percent(used: u64, limit: Option<u64>) -> String {
    fullness(used, limit).map_or("-".into(), |part| format!("{:.0}%", (part * 100.0).floor()))
}

fn bound(resource: Resource, limit: Option<u64>) -> String {
    limit.map_or("-".into(), |limit| resource.format(limit))
}

fn bytes(amount: f64) -> String {
    Bytes(amount as u64).to_string()
}

/// Another process's figures may be anything.
fn total(figures: impl Iterator<Item = u64>) -> u64 {
    figures.fold(0, u64::saturating_add)
}

fn summary(frame: &Frame<'_>, seen: &Seen) -> [String; 8] {
    let traffic = frame.traffic(seen);
    let full = seen.usage.rows.iter().filter_map(|row| Some((fullness(row.used, row.limit)?, row)));
    let fullest = full.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, row)| row);
    let describe =
        |row: &UsageRow| format!("{} {}", percent(row.used, row.limit), row.resource.name());
    let used = |resource| {
        let rows = seen.usage.rows.iter().filter(|row| row.resource == resource);
        Bytes(total(rows.map(|row| row.used))).to_string()
    };
    [
        seen.process.pid.to_string(),
        state(seen).to_owned(),
        used(Resource::PoolBytes),
        used(Resource::DeviceBytes),
        bytes(traffic.iter().map(|(_, it)| it.bytes_read + it.bytes_written).sum()),
        Count(total(traffic.iter().map(|(row, _)| row.errors))).to_string(),
        fullest.map_or("-".into(), describe),
        seen.process.command.chars().take(MAX_COMMAND_CHARS).collect(),
    ]
}

fn nic(&NicTotal { ref nic, resource, used, limit, processes }: &NicTotal) -> [String; 6] {
    let (name, held) = (resource.name().to_owned(), resource.format(used));
    [nic.clone(), name, held, bound(resource, limit), percent(used, limit), processes.to_string()]
}

fn lane(pid: u32, (row, rates): (&CounterRow, Rates)) -> [String; 10] {
    [
        pid.to_string(),
        row.role.name().to_owned(),
        row.path_name().to_owned(),
        bytes(rates.bytes_read),
        bytes(rates.bytes_written),
        Count(rates.transfers.round() as u64).to_string(),
        Count(row.errors).to_string(),
        Bytes(row.bytes_read).to_string(),
        Bytes(row.bytes_written).to_string(),
        Count(row.transfers).to_string(),
    ]
}

fn account(pid: u32, row: &UsageRow) -> [String; 8] {
    let UsageRow { resource, used, peak, limit, .. } = *row;
    [
        pid.to_string(),
        resource.name().to_owned(),
        row.device.clone(),
        resource.format(used),
        resource.format(peak),
        bound(resource, limit),
        percent(used, limit),
        row.largest_holders(),
    ]
}

pub(super) fn of(frame: &Frame<'_>) -> Vec<String> {
    let (processes, nics) = (&frame.now.survey.processes, &frame.now.survey.nics);
    let lanes = processes.iter().flat_map(|seen| {
        frame.traffic(seen).into_iter().map(|traffic| lane(seen.process.pid, traffic))
    });
    let accounts = processes.iter().flat_map(|seen| {
        let limited = |row: &UsageRow| row.limit.is_some() && !row.resource.is_on_nic();
        let telling = seen.usage.rows.iter().filter(move |row| row.peak > 0 || limited(row));
        telling.map(|row| account(seen.process.pid, row))
    });
    let tables = [
        table(
            [">pid", "state", ">pool", ">GPU", ">moved/s", ">errors", "fullest", "command"],
            processes.iter().map(|seen| summary(frame, seen)),
        ),
        table(["NIC", "resource", ">used", ">limit", ">full", ">processes"], nics.iter().map(nic)),
        table(
            [
                ">pid",
                "role",
                "path",
                ">read/s",
                ">written/s",
                ">transfers/s",
                ">errors",
                ">read",
                ">written",
                ">transfers",
            ],
            lanes,
        ),
        table(
            [">pid", "resource", "device", ">used", ">peak", ">limit", ">full", "largest holders"],
            accounts,
        ),
    ];
    let title = format!(
        "{} of this user; rates over {:.1} s",
        counted(processes.len(), "Tensorweir process", "es"),
        frame.seconds()
    );
    let filled = tables.into_iter().filter(|lines| lines.len() > 1);
    [title].into_iter().chain(filled.flat_map(|it| [String::new()].into_iter().chain(it))).collect()
}
