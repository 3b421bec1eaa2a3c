//! What a peer can do with its keys if it ignores every check of its own engine.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tensorweir_memory::{Memory, pool, settings};
use tensorweir_verbs::{Request, Rights};

use crate::rdma::registration::register_alone;
use crate::rdma::sender::SendQueue;
use crate::rdma::trip::Remote;
use crate::rdma::wire::Key;
use crate::{Engine, EngineOptions, Handle, Path, RegionOptions};

const LEN: usize = 256;

fn engine(nic: &str) -> Engine {
    let (transports, nics) = (vec![Path::Rdma], Some(vec![nic.to_owned()]));
    Engine::with_options(EngineOptions { transports, nics, ..EngineOptions::default() }).unwrap()
}

/// An engine that has opened a handle, and posts requests of its own making.
struct Peer {
    engine: Engine,
    handle: Handle,
    key: Key,
}

impl Peer {
    fn new(handle: &Handle) -> Self {
        let engine = engine("rxe0");
        engine.connect(handle).unwrap();
        let link = engine.core().unwrap().peers.link_to(engine.core().unwrap(), handle).unwrap();
        let exposed = link.opened.lock()[handle].exposures.0.lock()[&0].remote.clone();
        let Ok(Remote::Direct(keys)) = exposed else { panic!("it is staged") };
        Self { key: keys[0], engine, handle: handle.clone() }
    }

    /// Reads a byte, or writes 9 there. `None` if the owner's NIC refuses.
    fn touch(&self, key: Key, offset: i64, is_write: bool) -> Option<u8> {
        let core = self.engine.core().unwrap();
        let link = core.peers.link_to(core, &self.handle).unwrap();
        let state = link.rdma_client(&self.handle).unwrap().state.lock();
        let rail = &state.rails.as_ref().unwrap()[0];
        let (nic, sender) =
            (rail.port.nic.clone(), Arc::clone(&rail.connection().unwrap().end.sender));
        drop(state);
        let byte = Memory::from(vec![9]);
        let keys = register_alone(&nic, byte.clone(), Rights::LocalWrite, "test").unwrap();
        let request = Request {
            is_write,
            local_address: keys.local[0].address,
            local_key: keys.local[0].key,
            remote_address: key.address.wrapping_add_signed(offset),
            remote_key: key.key,
            len_bytes: 1,
        };
        let (done, is_done) = mpsc::channel();
        sender.errand(1, |queue, ids| queue.post(&[request], ids), move || done.send(()).unwrap());
        match is_done.recv_timeout(Duration::from_secs(60)) {
            Ok(()) => Some(byte.to_vec()[0]),
            Err(_) => {
                assert!(sender.failure().unwrap().is_refusal(), "{:?}", sender.failure());
                None
            }
        }
    }
}

#[test]
#[ignore = "scripts/test runs it on Soft-RoCE"]
fn a_key_reaches_only_its_own_tensor_with_its_rights_until_it_is_closed() {
    for windows in ["on", "off"] {
        settings::configure([("memory_windows", windows)]).unwrap();
        let (owner, three) = (engine("rxe1"), pool::allocate(3 * LEN, "test").unwrap());
        three.fill(1);
        let register = |third: usize| {
            let tensor = crate::Tensor::from(three.slice(third * LEN..(third + 1) * LEN).unwrap());
            owner.register(tensor, RegionOptions::writable("test")).unwrap()
        };
        let (before, region, after) = (register(0), register(1), register(2));
        let neighbours = [before.handle(), after.handle()].map(Peer::new);
        let reader = region.grant(false).unwrap();
        let attempt = |handle, offset, is_write| {
            let peer = Peer::new(handle);
            peer.touch(peer.key, offset, is_write)
        };
        let last = LEN as i64 - 1;
        assert_eq!([0, last].map(|at| attempt(reader.handle(), at, false)), [Some(1); 2]);
        assert_eq!(attempt(reader.handle(), 0, true), None, "it wrote");
        for is_write in [false, true] {
            assert_eq!([-1, last + 1].map(|at| attempt(region.handle(), at, is_write)), [None; 2]);
        }
        if windows == "on" {
            let stolen = neighbours[0].key;
            assert_eq!(Peer::new(reader.handle()).touch(stolen, 0, true), None, "another's key");
        }

        let writer = region.grant(true).unwrap();
        let [granted, first, second] =
            [writer.handle(), region.handle(), region.handle()].map(Peer::new);
        writer.close().unwrap();
        assert_eq!(granted.touch(granted.key, 0, true), None, "after its grant closed");
        assert_eq!(three.to_vec(), [1; 3 * LEN]);
        assert!(first.touch(first.key, 0, true).is_some());
        region.close().unwrap();
        assert_eq!(
            [first.touch(first.key, 0, false), second.touch(second.key, 1, true)],
            [None; 2]
        );
        assert_eq!(three.to_vec()[LEN - 1..][..3], [1, 9, 1]);
    }
}
