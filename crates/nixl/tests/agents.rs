//! Agents on a simulated GPU, and what they make of bytes that no agent wrote.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use tensorweir_memory::{Device, Memory};
use tensorweir_nixl::{Agent, Desc, Descs, Form, Kind, Operation, Request, Result, Status};
use tensorweir_transfer::{EngineOptions, Path};

fn agent(name: &str) -> Agent {
    Agent::new(name, EngineOptions::default()).unwrap()
}

fn register(agent: &Agent, kind: Kind, memory: &Memory) -> Descs {
    let desc: Desc = [memory.as_ptr() as u64, memory.len_bytes() as u64, 0];
    agent.register(kind, &[(desc, memory.clone())]).unwrap();
    Descs::new(kind, Form::Transfer, vec![desc])
}

fn finish(request: &Request) -> Result<()> {
    let (start, mut is_done) = (Instant::now(), request.post(b"")?);
    while !is_done {
        assert!(start.elapsed() < Duration::from_secs(30), "the transfer never ended");
        is_done = request.poll(|work| work())?;
    }
    Ok(())
}

/// The bytes with one changed, and the checksum made right again.
fn forge(bytes: &[u8], at: prop::sample::Index, value: u8) -> Vec<u8> {
    let mut body = bytes[..bytes.len() - 8].to_vec();
    *at.get_mut(&mut body) = value;
    tensorweir_transfer::checksum::append(body)
}

#[test]
fn bytes_go_to_a_device_and_back_until_it_is_deregistered() {
    let (owner, caller, bytes) = (agent("owner"), agent("caller"), (0..=255).collect::<Vec<u8>>());
    let on_device = || Device::Simulated(0).allocate(bytes.len(), "test").unwrap();
    let (remote, local) =
        (register(&owner, Kind::Vram, &on_device()), register(&caller, Kind::Vram, &on_device()));
    let result = Memory::from(vec![0; bytes.len()]);
    let source = register(&caller, Kind::Dram, &bytes.clone().into());
    let target = register(&caller, Kind::Dram, &result);
    caller.add_remote(&owner.metadata(None, true).unwrap(), None).unwrap();
    let describe = |operation, own, theirs| caller.describe(operation, own, theirs, b"").unwrap();

    finish(&describe(Operation::Write, &source, (&remote, "owner"))).unwrap();
    let between_devices = describe(Operation::Read, &local, (&remote, "owner"));
    finish(&between_devices).unwrap();
    finish(&describe(Operation::Read, &target, (&local, "caller"))).unwrap();
    assert_eq!((result.to_vec(), between_devices.path()), (bytes, Some(Path::CudaIpc)));

    owner.deregister(Kind::Vram, &remote.rows).unwrap();
    assert_eq!(finish(&between_devices).unwrap_err().status, Status::NotFound);
}

#[test]
fn forged_metadata_is_refused_or_harmless() {
    let (owner, caller) = (agent("owner"), agent("caller"));
    let descs = register(&owner, Kind::Dram, &vec![0; 64].into());
    let metadata = owner.metadata(None, true).unwrap();
    for len in 0..metadata.len() {
        assert_eq!(caller.add_remote(&metadata[..len], None).unwrap_err().status, Status::Mismatch);
    }
    proptest!(ProptestConfig::with_cases(2000), |(at: prop::sample::Index, value: u8)| {
        if let Ok(name) = caller.add_remote(&forge(&metadata, at, value), None) {
            let prepared = caller.prepare(Some(&name), Kind::Dram, &descs.rows);
            prop_assert_eq!(prepared.is_ok(), caller.knows(&name, Kind::Dram, &descs.rows));
            caller.remove_remote(&name).unwrap();
        }
    });
    caller.add_remote(&metadata, None).unwrap();
    assert!(caller.knows("owner", Kind::Dram, &descs.rows));
}

proptest! {
    #[test]
    fn tags_follow_their_descriptors_and_survive_forgery(
        edits in prop::collection::vec(any::<(prop::sample::Index, Option<Vec<u8>>)>(), 0..8),
        (at, value) in any::<(prop::sample::Index, u8)>(),
    ) {
        let mut list = Descs::new(Kind::Dram, Form::Registration, vec![[1, 2, 3]; 9]);
        let mut model = vec![Vec::new(); 9];
        for (index, tag) in edits {
            let index = index.index(model.len());
            match tag {
                Some(tag) => (list.set_tag(index, &tag), model[index] = tag),
                None => (list.remove(index), drop(model.remove(index))),
            };
        }
        prop_assert!(model.iter().enumerate().all(|(index, tag)| list.tag(index) == tag));
        prop_assert_eq!(&Descs::from_bytes(&list.to_bytes()).unwrap(), &list);
        if let Ok(mut forged) = Descs::from_bytes(&forge(&list.to_bytes(), at, value)) {
            while !forged.rows.is_empty() {
                forged.remove(0);
            }
        }
    }
}
