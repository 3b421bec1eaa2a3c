//! The public API, between engines of one process, on each way that bytes can travel.

use std::net::TcpListener;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tensorweir::{
    Blocks, DType, Engine, EngineOptions, ErrorKind, Handle, Op, Path, Region, RegionOptions,
    Result, Spans, Tensor, Transfer,
};

/// Long enough that only a hang reaches it.
const PATIENCE: Duration = Duration::from_secs(60);

struct Setup {
    owner: Engine,
    caller: Engine,
    path: Path,
    in_pool: bool,
}

impl Setup {
    fn tensor(&self, bytes: &[u8]) -> Tensor {
        if !self.in_pool {
            return bytes.to_vec().into();
        }
        let tensor = Tensor::empty([bytes.len()], DType::U8, "test").unwrap();
        tensor.memory().write(0, bytes);
        tensor
    }

    fn share(&self, bytes: &[u8]) -> Result<(Tensor, Region)> {
        let tensor = self.tensor(bytes);
        let region = self.owner.register(&tensor, RegionOptions::writable("test"))?;
        Ok((tensor, region))
    }
}

/// Runs a test over a mapping, a ring and TCP.
fn on_every_path(test: impl Fn(&Setup) -> Result<()>) {
    for (path, in_pool) in [(Path::Shm, true), (Path::Shm, false), (Path::Tcp, false)] {
        println!("over {path}, with pool memory: {in_pool}");
        let options = EngineOptions { transports: vec![path], ..EngineOptions::default() };
        let (owner, caller) = (Engine::new().unwrap(), Engine::with_options(options).unwrap());
        test(&Setup { owner, caller, path, in_pool }).unwrap();
    }
}

fn noise(len_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; len_bytes];
    blake3::Hasher::new().update(&len_bytes.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn failure(started: Result<Transfer>) -> ErrorKind {
    started.and_then(|transfer| transfer.wait_timeout(PATIENCE)).unwrap_err().kind()
}

/// Polls a future only when it has been woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, start) = (Arc::new(Unpark(thread::current())).into(), Instant::now());
    let mut future = std::pin::pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park_timeout(PATIENCE);
        assert!(start.elapsed() < PATIENCE, "the future was not woken");
    }
}

#[test]
fn tensors_of_any_size_are_written_and_read_back() {
    on_every_path(|setup| {
        for len in [0, 1, 4096, 300_001, 9 << 20] {
            let (remote, region) = setup.share(&vec![0; len])?;
            let handle = Handle::from_bytes(&region.handle().to_bytes())?;
            let (bytes, copy) = (noise(len), setup.tensor(&vec![0; len]));
            setup.caller.write(&handle, setup.tensor(&bytes))?.wait()?;
            assert!(remote.memory().to_vec() == bytes);
            let read = setup.caller.read(&handle, &copy)?;
            read.wait()?;
            assert!(copy.memory().to_vec() == bytes);
            assert_eq!((read.path(), read.len_bytes()), (Some(setup.path), len as u64));
        }
        Ok(())
    });
}

#[test]
fn a_batch_moves_its_selections_and_notifies_each_owner_once() {
    on_every_path(|setup| {
        let layers = vec![setup.tensor(b"aabbcc"), setup.tensor(b"ddeeff")];
        let cache = setup.owner.register(&layers, RegionOptions::read_only("cache"))?;
        let (log, log_region) = setup.share(b"......")?;
        let (other, far) = (Engine::new()?, setup.tensor(b".."));
        let far_region = other.register(&far, RegionOptions::writable("far"))?;

        let local = vec![setup.tensor(b"...."), setup.tensor(b"....")];
        let spans = Spans::new([4, 0], [0, 2], [2, 1])?;
        let ops = [
            Op::read(cache.handle(), &local).select(Blocks::new(2, [2, 0], [0, 1])?),
            Op::write(log_region.handle(), setup.tensor(b"xyz")).select(spans),
            Op::write(far_region.handle(), setup.tensor(b"hi")),
        ];
        setup.caller.submit(ops, Some(b"step 9"))?.wait()?;

        let found = [&local[0], &local[1], &log, &far].map(|tensor| tensor.memory().to_vec());
        assert_eq!(found, ["ccaa", "ffdd", "z...xy", "hi"].map(str::as_bytes));
        for owner in [&setup.owner, &other] {
            let [note] = &owner.notifications(PATIENCE)?[..] else { panic!("one notification") };
            assert_eq!((note.peer.id(), &note.payload[..]), (setup.caller.id(), &b"step 9"[..]));
        }
        Ok(())
    });
}

#[test]
fn a_grant_has_its_own_rights_and_closes_alone() {
    on_every_path(|setup| {
        let ((remote, region), local) = (setup.share(b"old")?, setup.tensor(b"new"));
        let (reader, writer) = (region.grant(false)?, region.grant(true)?);
        assert_eq!(failure(setup.caller.write(reader.handle(), &local)), ErrorKind::Access);
        setup.caller.connect(writer.handle())?;
        writer.close()?;
        assert_eq!(failure(setup.caller.write(writer.handle(), &local)), ErrorKind::Access);
        setup.caller.read(reader.handle(), &local)?.wait()?;
        assert_eq!([local.memory().to_vec(), remote.memory().to_vec()], [b"old"; 2]);
        region.close()?;
        assert_eq!(failure(setup.caller.read(reader.handle(), &local)), ErrorKind::Access);
        Ok(())
    });
}

#[test]
fn dropping_a_grant_a_region_or_an_engine_closes_it() {
    on_every_path(|setup| {
        let (owner, local) = (Engine::new()?, setup.tensor(b"."));
        let register = || owner.register(setup.tensor(b"x"), RegionOptions::read_only("x"));
        let (region, kept) = (register()?, register()?.leave_open().handle().clone());
        let grant = region.grant(false)?;
        let (granted, whole) = (grant.handle().clone(), region.handle().clone());
        let read = |handle| setup.caller.read(handle, &local);

        read(&granted)?.wait()?;
        drop(grant);
        assert_eq!(failure(read(&granted)), ErrorKind::Access);
        read(&whole)?.wait()?;
        drop(region);
        assert_eq!(failure(read(&whole)), ErrorKind::Access);
        read(&kept)?.wait()?;
        let id = owner.id();
        drop(owner);
        assert_eq!(setup.caller.lost_peers(PATIENCE)?[0].id(), id);
        assert!(matches!(failure(read(&kept)), ErrorKind::PeerLost | ErrorKind::Access));
        Ok(())
    });
}

#[test]
fn transfers_and_notifications_can_be_awaited() {
    on_every_path(|setup| {
        let bytes = noise(8 << 20);
        let ((_, region), local) = (setup.share(&bytes)?, setup.tensor(&vec![0; bytes.len()]));
        block_on(async {
            setup.caller.read(region.handle(), &local)?.await?;
            assert!(local.memory().to_vec() == bytes);
            let _sent = setup.caller.notify(region.handle(), b"ping")?;
            let ping = setup.owner.notifications_async().await?.remove(0);
            setup.owner.notify(&ping.peer, b"pong")?.await?;
            let pong = setup.caller.notifications_async().await?.remove(0);
            assert_eq!([ping.payload, pong.payload], [b"ping", b"pong"]);
            region.close()?;
            let refused = setup.caller.read(region.handle(), &local)?.await;
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Access);
            Ok(())
        })
    });
}

#[test]
fn channels_keep_notifications_apart_and_in_order() {
    on_every_path(|setup| {
        let (_, region) = setup.share(b"x")?;
        let notify = |n: u8| setup.caller.channel(u64::from(n % 3)).notify(region.handle(), &[n]);
        let sent: Vec<_> = (0..9).map(notify).collect::<Result<_>>()?;
        sent.iter().try_for_each(Transfer::wait)?;
        // A notification is acknowledged just before it is queued; this reply comes after both.
        setup.caller.connect(region.grant(false)?.handle())?;
        let take = |channel| -> Result<Vec<u8>> {
            let notes = setup.owner.channel(channel).notifications(Duration::ZERO)?;
            Ok(notes.into_iter().flat_map(|note| note.payload).collect())
        };
        assert_eq!([take(2)?, take(1)?], [[2, 5, 8], [1, 4, 7]]);
        assert!(take(1)?.is_empty() && take(3)?.is_empty());
        assert_eq!(setup.owner.notifications(Duration::ZERO)?.len(), 3);
        Ok(())
    });
}

#[test]
fn no_byte_lands_in_a_local_region_after_its_close() {
    on_every_path(|setup| {
        let (_, remote) = setup.share(&vec![1; 32 << 20])?;
        let tensor = setup.tensor(&vec![0; 32 << 20]);
        let local = setup.caller.register(&tensor, RegionOptions::read_only("local"))?;
        setup.caller.connect(remote.handle())?;
        let read = setup.caller.read(remote.handle(), &local)?;
        local.close()?;
        assert!(read.is_done());
        assert!(read.wait().is_err() || !tensor.memory().to_vec().contains(&0));
        tensor.memory().fill(2);
        // This goes behind whatever the stopped read had asked for.
        setup.caller.read(remote.handle(), setup.tensor(&vec![0; 32 << 20]))?.wait()?;
        assert!(!tensor.memory().to_vec().contains(&1));
        assert_eq!(failure(setup.caller.read(remote.handle(), &local)), ErrorKind::Access);
        Ok(())
    });
}

#[test]
fn closing_a_local_region_stops_a_transfer_whose_peer_never_answers() -> Result<()> {
    // A loopback address that no other test uses, so that its port stays free.
    let (host, transports) = (Some("127.0.0.77".to_owned()), vec![Path::Tcp]);
    let owner = Engine::with_options(EngineOptions { host, transports, ..Default::default() })?;
    let remote = owner.register(Tensor::from(vec![0; 8]), RegionOptions::read_only("remote"))?;
    let address = owner.addresses()[0];
    drop(owner);
    let _silent = TcpListener::bind(address).unwrap();

    let engine = Engine::new()?;
    let local = engine.register(Tensor::from(vec![0; 8]), RegionOptions::read_only("local"))?;
    let read = engine.read(remote.handle(), &local)?;
    assert!(!read.is_done());
    local.close()?;
    assert!(read.is_done());
    assert_eq!(read.wait().unwrap_err().to_string(), "region \"local\" is closed");
    Ok(())
}
