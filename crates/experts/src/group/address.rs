//! Choosing the address on which ranks of other hosts can reach this one. No packet is sent.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};

use if_addrs::{IfAddr, Interface};
use serde::{Deserialize, Serialize};

const MAX_ADDRESSES: usize = 32;

/// A host's addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Addresses {
    /// The one that it will listen on, if it knows without hearing from the others.
    chosen: Option<IpAddr>,
    all: Vec<IpAddr>,
}

fn interfaces() -> Vec<Interface> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    all.sort_by_key(|interface| interface.ip().is_ipv6());
    all
}

/// The address that packets for `target` would come from.
fn source_for(target: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((target, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|source| !source.is_loopback())
}

fn is_neighbour(interface: &Interface, other: IpAddr) -> bool {
    match (&interface.addr, other) {
        (IfAddr::V4(own), IpAddr::V4(other)) => own.ip & own.netmask == other & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(other)) => own.ip & own.netmask == other & own.netmask,
        _ => false,
    }
}

impl Addresses {
    /// `interface` starts the name of one to prefer, and `landmark` is a host that all ranks reach.
    pub(super) fn own(interface: Option<&str>, landmark: Option<&str>) -> Self {
        let all = interfaces();
        let named = all.iter().find(|it| interface.is_some_and(|name| it.name.starts_with(name)));
        let towards = || (landmark?, 0).to_socket_addrs().ok()?.find_map(|it| source_for(it.ip()));
        let chosen = named.map(Interface::ip).or_else(towards);
        Self { chosen, all: all.iter().map(Interface::ip).take(MAX_ADDRESSES).collect() }
    }

    /// Where to listen, given the addresses of the other hosts.
    pub(super) fn choose(&self, others: &[&Self]) -> Option<IpAddr> {
        // A container bridge has the same address on every host.
        let foreign = |address: &&IpAddr| !self.all.contains(address);
        let listed = || others.iter().flat_map(|other| &other.all).filter(foreign);
        let own = interfaces();
        let neighbours = listed().filter(|&&it| own.iter().any(|own| is_neighbour(own, it)));
        let chosen = others.iter().flat_map(|other| &other.chosen).filter(foreign);
        let mut targets = chosen.chain(neighbours).chain(listed());
        self.chosen.or_else(|| targets.find_map(|&target| source_for(target)))
    }
}
