//! A fuzz target: a peer's metadata, loaded twice over, and its list of descriptors.

use serde_bytes::ByteBuf;
use tensorweir_transfer::Tensor;
use tensorweir_transfer::fuzz::{Target, encode, handle_of, resealed};

use crate::metadata::{self, Metadata};
use crate::prepared::Runs;
use crate::remote::Remote;
use crate::table::Resolver;
use crate::{Descs, Form, Kind, Prepared};

/// Whatever is accepted, a descriptor is only found within a handle's bytes.
pub const METADATA: Target = Target { run, seeds };

/// Two loadings of one agent, and a list.
type Input = ([Metadata; 2], ByteBuf);

/// The metadata as it arrives, with right checksums on its handles.
fn sealed(mut metadata: Metadata) -> Vec<u8> {
    let handles = metadata.ranges.iter_mut().map(|range| &mut range.3).chain(&mut metadata.door);
    handles.for_each(|bytes| *bytes = resealed(bytes).into());
    metadata::METADATA.seal(&metadata)
}

fn run(input: &[u8]) -> Option<()> {
    _ = Metadata::from_bytes(&resealed(input));
    let (loadings, list): Input = postcard::from_bytes(input).ok()?;
    let remote = Remote::new("peer".into(), [0; 16], handle_of(Tensor::from(Vec::new())));
    for loading in loadings {
        let metadata = Metadata::from_bytes(&sealed(loading)).ok()?;
        let (_, entries) = (metadata.door().ok()?, metadata.entries().ok()?);
        remote.table_mut().merge(metadata.clock, metadata.live, entries);
    }

    let mut list = Descs::from_bytes(&resealed(&list)).ok()?;
    assert_eq!(Descs::from_bytes(&list.to_bytes()).ok().as_ref(), Some(&list));
    let (table, count) = (remote.table(), list.rows.len());
    let mut resolver = Resolver::new(&table, &remote.name, list.kind);
    for &desc in &list.rows {
        let (place, offset) = resolver.resolve(0, desc).ok()?;
        assert!(offset + desc[1] <= resolver.places[place as usize].handle.len_bytes());
    }
    let runs = Runs::of_descs(&mut resolver, &list.rows).expect("each was found");
    let prepared = Prepared::new(remote.clone(), false, resolver.places, runs).ok()?;
    let all: Vec<_> = (0..count as u64).collect();
    let pairs = prepared.pair(&all, &prepared, &all).ok()?;
    pairs.into_legs(&prepared.places, &prepared.places).ok()?;

    let last_tag = list.tag(count - 1).to_vec();
    (1..count).for_each(|_| list.remove(0));
    assert_eq!(list.tag(0), last_tag);
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let handle = |len_bytes| ByteBuf::from(handle_of(Tensor::from(vec![0; len_bytes])).to_bytes());
    let loading = |clock: u64, address, door| Metadata {
        name: "peer".into(),
        instance: [0; 16],
        door,
        clock,
        live: (1..=clock).collect(),
        ranges: vec![(Kind::Dram, [address, 64, 0], clock, handle(64))],
    };
    let rows = vec![[0, 8, 0], [16, 8, 0], [32, 8, 0], [60, 30, 0], [5, 0, 0]];
    let mut list = Descs::new(Kind::Dram, Form::Registration, rows);
    list.set_tag(1, b"tag");
    let input: Input =
        ([loading(1, 0, Some(handle(0))), loading(2, 40, None)], list.to_bytes().into());
    vec![encode(&input)]
}

#[test]
fn the_seeds_are_accepted() {
    METADATA.check_seeds();
}
