//! RDMA ports: their links, addresses and limits.

use std::net::IpAddr;

use serde_json::json;
use tensorweir_memory::{Bytes, Count, ledger};
use tensorweir_transfer::PortFacts;

use super::report::{Finding, Report};
use crate::Result;
use crate::cli::output::Outcome;

const CHECK: &str = "nic";

/// Returns the names of the ports that should carry traffic.
pub(super) fn check(report: &mut Report, ports: Vec<Result<PortFacts>>) -> Outcome<Vec<String>> {
    if ports.is_empty() {
        report.add(CHECK, Finding::note("the kernel has no InfiniBand or RoCE device"))?;
        return Ok(Vec::new());
    }
    let is_usable = |port: &&PortFacts| port.state.is_active && port.gid.is_some();
    let usable: Vec<_> = ports.iter().flatten().filter(is_usable).collect();
    for port in &ports {
        let finding = match port {
            Ok(port) => judge(port, !usable.is_empty()),
            Err(error) => unusable(!usable.is_empty())(
                error.to_string(),
                "install libibverbs and its providers (rdma-core 32 or later), and make \
                 /dev/infiniband readable and writable here; Docker needs --device /dev/infiniband"
                    .into(),
            ),
        };
        report.add(CHECK, finding)?;
    }
    if usable.iter().any(|port| !port.survives_fork) {
        let seen = "a fork could take pages from under a NIC, so only pool memory is registered";
        let remedy = "use Linux 5.12 and rdma-core 35 or later, or set RDMAV_FORK_SAFE=1";
        report.add(CHECK, Finding::warning(seen, remedy))?;
    }
    let sharing = match ledger::check_sharing() {
        Ok(folder) => Finding::ok(format!("processes count NICs together in {}", folder.display())),
        Err(cause) => Finding::warning(
            format_args!("each process counts only its own use of a NIC: {cause}"),
            "make /dev/shm writable, and remove a tensorweir folder there that is not this user's",
        ),
    };
    report.add("nic budgets", sharing)?;
    Ok(usable.iter().map(|port| port.name.clone()).collect())
}

/// Machines often have ports with no cable, so one matters less while others work.
fn unusable(has_others: bool) -> fn(String, String) -> Finding {
    if has_others { Finding::warning } else { Finding::problem }
}

fn describe(port: &PortFacts) -> String {
    let PortFacts { name, state, limits, .. } = port;
    let link = if state.is_ethernet { "RoCE" } else { "InfiniBand" };
    let mut parts = vec![format!("{name} is {}", if state.is_active { "active" } else { "down" })];
    parts.push(link.to_owned());
    parts.extend(port.rate.clone().filter(|_| state.is_active));
    parts.push(format!("MTU {}", state.mtu_bytes));
    parts.extend((!state.is_ethernet).then(|| format!("LID {}", state.lid)));
    parts.extend(port.gid.map(|(address, index, _)| format!("GID {index} is {address}")));
    parts.extend(port.node.map(|node| format!("NUMA node {node}")));
    let entries = port.translation_entries.map(|it| format!(", {} translation entries", Count(it)));
    format!(
        "{}\n{} queue pairs, {} completion queues, {} regions of up to {}{}, {} memory windows",
        parts.join(", "),
        Count(limits.queue_pairs.into()),
        Count(limits.completion_queues.into()),
        Count(limits.regions.into()),
        Bytes(limits.region_bytes),
        entries.unwrap_or_default(),
        if limits.has_windows { "with" } else { "no" },
    )
}

fn judge(port: &PortFacts, has_others: bool) -> Finding {
    let (PortFacts { state, limits, .. }, seen) = (port, describe(port));
    let is_link_local = |address| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let give_address = "give its network interface an IP address, in this network namespace";
    let finding = match port.gid {
        _ if !state.is_active => {
            let how = match state.is_ethernet {
                true => "bring its interface up (`rdma link` names it)",
                false => "see that a subnet manager runs",
            };
            unusable(has_others)(seen, format!("check its cable, and {how}"))
        }
        None => unusable(has_others)(
            seen + "\nit has no GID that can be used",
            format!("{give_address}, and unset TENSORWEIR_GID_INDEX if that names an empty row"),
        ),
        Some((_, _, true)) => Finding::warning(
            seen + "\nthat GID is for RoCE v1, which no router passes",
            "unset TENSORWEIR_GID_INDEX, or enable RoCE v2 on the NIC",
        ),
        Some((address, ..)) if state.is_ethernet && is_link_local(address) => Finding::warning(
            seen + "\nthat GID is link-local, so no router passes it",
            give_address,
        ),
        Some(_) if state.is_ethernet && state.mtu_bytes < 4096 => Finding::warning(
            seen + "\npackets below 4,096 bytes cost bandwidth",
            "raise the MTU of its interface and of the switches to 4200 or more",
        ),
        Some(_) => Finding::ok(seen),
    };
    finding.with(json!({
        "port": port.name,
        "active": state.is_active,
        "link": if state.is_ethernet { "roce" } else { "infiniband" },
        "rate": port.rate,
        "mtu_bytes": state.mtu_bytes,
        "gid": port.gid.map(|gid| gid.0),
        "gid_index": port.gid.map(|gid| gid.1),
        "numa_node": port.node,
        "queue_pairs": limits.queue_pairs,
        "completion_queues": limits.completion_queues,
        "memory_regions": limits.regions,
        "nic_entries": port.translation_entries,
        "memory_windows": limits.has_windows,
    }))
}
