//! This machine's NICs as an engine would use them, for `tensorweir doctor`.

use std::net::{IpAddr, Ipv6Addr};

use tensorweir_memory::{Error, ErrorKind, Result};
use tensorweir_verbs::{Limits, PortState};

use super::nic::{self, NicPort};

/// One port of a NIC.
#[derive(Clone, Debug)]
pub struct PortFacts {
    /// What [`EngineOptions::nics`](crate::EngineOptions::nics) calls it.
    pub name: String,
    /// Its link.
    pub state: PortState,
    /// Its speed as the kernel words it.
    pub rate: Option<String>,
    /// The best of its GIDs, with its row and whether it is for RoCE v1.
    pub gid: Option<(IpAddr, u8, bool)>,
    /// Its NIC's.
    pub limits: Limits,
    /// The size of its NIC's page table, where that is known.
    pub translation_entries: Option<u64>,
    /// Its NUMA node.
    pub node: Option<u64>,
    /// Whether memory that is not from the pool can be registered.
    pub survives_fork: bool,
}

fn describe(port: &NicPort) -> Result<PortFacts> {
    let device = &port.nic.device;
    let state = device.port(port.number);
    let rate = std::fs::read_to_string(device.sysfs().join(format!("ports/{}/rate", port.number)));
    let best = port.gids().first().copied();
    Ok(PortFacts {
        name: port.to_string(),
        state: state.map_err(|cause| Error::system(format_args!("query {port}"), cause))?,
        rate: rate.ok().map(|rate| rate.trim().to_owned()),
        gid: best.map(|it| (Ipv6Addr::from(it.gid).to_canonical(), it.index, it.is_roce_v1)),
        limits: *device.limits(),
        translation_entries: nic::translation_entries(device.limits()),
        node: port.nic.locality.node,
        survives_fork: device.survives_fork(),
    })
}

/// Every port, and an error for each NIC that the kernel has and that cannot be used.
pub fn survey_ports() -> Vec<Result<PortFacts>> {
    let names = match nic::names() {
        Ok(names) => names,
        Err(error) => return vec![Err(error)],
    };
    let mut found = Vec::new();
    for name in &names {
        match nic::open(name, &names) {
            Ok(ports) => found.extend(ports.iter().map(describe)),
            Err(error) => found.push(Err(error)),
        }
    }
    for entry in std::fs::read_dir(nic::SYSFS).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if !names.contains(&name) {
            let message = format_args!(
                "the kernel has {name}, but libibverbs does not offer it as InfiniBand or RoCE"
            );
            found.push(Err(Error::new(ErrorKind::System, message)));
        }
    }
    found
}
