//! A frame as JSON.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::frame::{Frame, Rates, state};
use crate::monitor::{NicTotal, Seen};
use crate::{CounterRow, Path, UsageRow};

fn account(row: &UsageRow) -> Value {
    let holder = |(name, held): &(String, u64)| json!({ "name": name, "held": held });
    json!({
        "resource": row.resource.name(),
        "device": row.device,
        "used": row.used,
        "peak": row.peak,
        "limit": row.limit,
        "holders": row.holders.iter().map(holder).collect::<Value>(),
    })
}

fn lane((row, rates): (&CounterRow, Rates)) -> Value {
    json!({
        "role": row.role.name(),
        "path": row.path.map(Path::name),
        "transfers": row.transfers,
        "errors": row.errors,
        "cancelled": row.cancelled,
        "bytes_read": row.bytes_read,
        "bytes_written": row.bytes_written,
        "per_second": {
            "transfers": rates.transfers,
            "errors": rates.errors,
            "bytes_read": rates.bytes_read,
            "bytes_written": rates.bytes_written,
        },
    })
}

fn nic(NicTotal { nic, resource, used, limit, processes }: &NicTotal) -> Value {
    let resource = resource.name();
    json!({ "nic": nic, "resource": resource, "used": used, "limit": limit, "processes": processes })
}

pub(super) fn of(frame: &Frame<'_>) -> Value {
    let process = |seen: &Seen| {
        json!({
            "pid": seen.process.pid,
            "name": seen.process.name,
            "command": seen.process.command,
            "state": state(seen),
            "ledger": seen.usage.rows.iter().map(account).collect::<Value>(),
            "counters": frame.traffic(seen).into_iter().map(lane).collect::<Value>(),
        })
    };
    json!({
        "unix_time": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        "interval_seconds": frame.seconds(),
        "processes": frame.now.survey.processes.iter().map(process).collect::<Value>(),
        "nics": frame.now.survey.nics.iter().map(nic).collect::<Value>(),
    })
}
