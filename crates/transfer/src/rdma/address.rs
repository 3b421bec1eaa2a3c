//! Choosing addresses that need no tuning: which GID a port uses, and which ports are paired.

use std::net::Ipv6Addr;

use tensorweir_memory::settings::GID_INDEX;
use tensorweir_verbs::{Gid, GidEntry};

use super::nic::NicPort;
use super::wire::{Card, MAX_RAILS, Spot};

const MAX_GIDS_ON_CARD: usize = 8;

/// GIDs of different families cannot reach each other. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    Ipv4,
    Ipv6,
    LinkLocalIpv4,
    LinkLocal,
}

fn family(gid: &Gid) -> Family {
    let address = Ipv6Addr::from(*gid);
    match address.to_ipv4_mapped() {
        Some(address) if address.is_link_local() => Family::LinkLocalIpv4,
        Some(_) => Family::Ipv4,
        None if address.is_unicast_link_local() => Family::LinkLocal,
        None => Family::Ipv6,
    }
}

/// Whether two GIDs look as if no router lies between them: one /24 for IPv4, or one /64.
pub(super) fn share_subnet(one: &Gid, other: &Gid) -> bool {
    let len = if Ipv6Addr::from(*one).to_ipv4_mapped().is_some() { 15 } else { 8 };
    family(one) == family(other) && one[..len] == other[..len]
}

fn ranked(mut entries: Vec<GidEntry>) -> Vec<GidEntry> {
    entries.sort_by_key(|entry| (entry.is_roce_v1, family(&entry.gid)));
    entries
}

/// The best of our GIDs for reaching one of a peer's. With none in common, simply the best.
pub(super) fn choose(own: &[GidEntry], theirs: &[Gid]) -> Option<GidEntry> {
    let rank = |entry: &&GidEntry| {
        let has_family = theirs.iter().any(|gid| family(gid) == family(&entry.gid));
        let has_subnet = theirs.iter().any(|gid| share_subnet(gid, &entry.gid));
        (entry.is_roce_v1, !has_family, family(&entry.gid), !has_subnet)
    };
    own.iter().min_by_key(rank).copied()
}

impl NicPort {
    /// The GIDs that it may use now, the best first.
    pub(super) fn gids(&self) -> Vec<GidEntry> {
        let device = &self.nic.device;
        let Ok(state) = device.port(self.number) else { return Vec::new() };
        let rows = match GID_INDEX.get().ok().and_then(|index| u8::try_from(index).ok()) {
            Some(index) => index..=index,
            None if state.is_ethernet => 0..=state.gids.clamp(1, 256).wrapping_sub(1) as u8,
            None => 0..=0,
        };
        ranked(rows.filter_map(|index| device.gid(self.number, index)).collect())
    }

    pub(super) fn card(&self) -> Card {
        let state = self.nic.device.port(self.number);
        let (is_ethernet, is_active) =
            state.map_or((false, false), |it| (it.is_ethernet, it.is_active));
        let gids = self.gids().iter().take(MAX_GIDS_ON_CARD).map(|entry| entry.gid).collect();
        Card {
            name: self.to_string(),
            is_ethernet,
            is_active,
            place: Spot(self.nic.locality.clone()),
            gids,
        }
    }
}

/// Pairs the chosen ports of two engines, so that every one that has a match is in a pair. A port
/// prefers one that is up as it is, then one of its subnet, then one with fewer pairs, then one of its
/// name, as on machines that are alike.
pub(crate) fn pair_up(
    cards: &[Vec<Card>; 2],
    is_chosen: impl Fn(usize, usize) -> bool,
) -> Vec<[usize; 2]> {
    let mut pairs = Vec::<[usize; 2]>::new();
    let chosen = |side: usize| {
        let is_chosen = &is_chosen;
        cards[side].iter().enumerate().filter(move |(index, _)| is_chosen(side, *index))
    };
    for (side, other) in [(0, 1), (1, 0)] {
        for (index, card) in chosen(side) {
            let count =
                |side: usize, index| pairs.iter().filter(|pair| pair[side] == index).count();
            let rank = |&(candidate, its): &(usize, &Card)| {
                let mut routable = card.gids.iter().filter(|gid| family(gid) != Family::LinkLocal);
                let is_near = routable.any(|gid| its.gids.iter().any(|it| share_subnet(gid, it)));
                (
                    its.is_active != card.is_active,
                    !is_near,
                    count(other, candidate),
                    its.name != card.name,
                )
            };
            let matches = chosen(other).filter(|(_, its)| its.is_ethernet == card.is_ethernet);
            if let (0, Some((found, _))) = (count(side, index), matches.min_by_key(rank)) {
                pairs.push(if side == 0 { [index, found] } else { [found, index] });
            }
        }
    }
    pairs.truncate(MAX_RAILS);
    pairs
}

/// How far each port of two engines is from that end's memory: 0 for the nearest, 1 for the rest of
/// its NUMA node, and 2 for the others.
pub(crate) fn distances(cards: &[Vec<Card>; 2], places: [&Spot; 2]) -> [Vec<u8>; 2] {
    [0, 1].map(|side| {
        let nearness: Vec<_> =
            cards[side].iter().map(|card| places[side].0.nearness(&card.place.0)).collect();
        let best = nearness.iter().copied().max().unwrap_or_default();
        nearness.into_iter().map(|its| u8::from(its != best) + u8::from(its.0 != best.0)).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(address: &str) -> Gid {
        match address.parse().unwrap() {
            std::net::IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            std::net::IpAddr::V6(address) => address.octets(),
        }
    }

    #[test]
    fn a_routable_gid_that_the_peer_can_answer_is_chosen() {
        let table = [
            "fe80::1",
            "fe80::1",
            "169.254.0.1",
            "2001:db8::1",
            "10.0.0.1",
            "10.0.0.1",
            "10.0.1.1",
        ];
        let entry = |(index, address)| GidEntry {
            index: index as u8,
            gid: gid(address),
            is_roce_v1: [0, 4].contains(&index),
        };
        let own = ranked(table.into_iter().enumerate().map(entry).collect());
        for (theirs, index) in [
            (&["fe80::2", "2001:db8:1::2", "10.9.9.9"][..], 5),
            (&["10.0.1.2"], 6),
            (&["fe80::2", "2001:db8:1::2"], 3),
            (&["fe80::2"], 1),
            (&[], 5),
        ] {
            let theirs: Vec<_> = theirs.iter().map(|address| gid(address)).collect();
            assert_eq!(choose(&own, &theirs).unwrap().index, index, "{theirs:?}");
        }
    }

    #[test]
    fn ports_are_paired_by_link_layer_then_subnet_then_evenly() {
        let cards = |ports: &[&str]| -> Vec<Card> {
            let card = |port: &&str| {
                let (name, address) = port.split_once(' ').unwrap();
                let (is_ethernet, is_active, place) =
                    (name != "ib", name != "down", Spot::default());
                Card {
                    name: name.to_owned(),
                    is_ethernet,
                    is_active,
                    place,
                    gids: vec![gid(address)],
                }
            };
            ports.iter().map(card).collect()
        };
        let pairs = |own, theirs| pair_up(&[cards(own), cards(theirs)], |_, _| true);
        let two = &["a 10.0.0.1", "b 10.0.1.1"][..];
        assert_eq!(pairs(two, &["a 10.0.1.2", "b 10.0.0.2"]), [[0, 1], [1, 0]]);
        assert_eq!(pairs(two, &["b 10.1.0.2", "a 10.1.1.2"]), [[0, 1], [1, 0]]);
        assert_eq!(pairs(two, &["c 10.1.0.2", "ib fe80::1"]), [[0, 0], [1, 0]]);
        assert_eq!(pairs(&two[..1], &["c 10.0.0.2", "d 10.0.0.3"]), [[0, 0], [0, 1]]);
        assert_eq!(
            pairs(&["down 10.0.0.1", "b 10.0.0.2"], &["a 10.0.0.3", "down 10.0.0.4"]),
            [[0, 1], [1, 0]]
        );
        assert!(pairs(two, &["ib fe80::1"]).is_empty());
    }

    #[test]
    fn the_nearest_ports_share_a_switch_with_a_gpu_or_a_node_with_host_memory() {
        let spot = |node, bus: &str| {
            Spot(tensorweir_memory::Locality {
                node: Some(node),
                bus: (!bus.is_empty()).then(|| bus.to_owned()),
            })
        };
        let card = |(node, bus)| Card {
            name: String::new(),
            is_ethernet: true,
            is_active: true,
            place: spot(node, bus),
            gids: Vec::new(),
        };
        let machine = [
            (0, "/a/switch0/nic"),
            (0, "/a/switch1/nic"),
            (1, "/b/switch2/nic"),
            (1, "/b/switch3/nic"),
        ]
        .map(card)
        .to_vec();
        let cards = [machine.clone(), machine];
        let far = distances(&cards, [&spot(0, "/a/switch1/gpu"), &spot(1, "")]);
        assert_eq!(far, [[1, 0, 2, 2], [2, 2, 0, 0]]);
        assert_eq!(pair_up(&cards, |side, port| far[side][port] == 0), [[1, 2], [1, 3]]);
    }
}
