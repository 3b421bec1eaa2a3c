//! Transfers with device memory at either end, on a simulated device whose work runs late.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use tensorweir::{
    Blocks, DType, Device, Engine, EngineOptions, ErrorKind, Event, Handle, Op, Path,
    RegionOptions, Selection, Spans, Stream, Tensor, Tensors, Transfer,
};
use tensorweir_memory::device::simulated::{self, Behaviour};

const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for a transfer that wrongly did not wait to have shown it.
const A_WHILE: Duration = Duration::from_millis(50);
const LEN: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Device,
    Pool,
    Plain,
}

fn noise(len_bytes: usize, seed: u8) -> Vec<u8> {
    let mut bytes = vec![0; len_bytes];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

struct Setup {
    device: Device,
    owner: Engine,
    caller: Engine,
}

fn engine(transports: &[Path]) -> Engine {
    Engine::with_options(EngineOptions { transports: transports.to_vec(), ..Default::default() })
        .unwrap()
}

fn tensor(device: Device, place: Place, bytes: &[u8]) -> Tensor {
    let device = match place {
        Place::Plain => return bytes.to_vec().into(),
        Place::Pool => Device::Cpu,
        Place::Device => device,
    };
    let tensor = Tensor::empty_on(device, [bytes.len()], DType::U8, "test").unwrap();
    let mut stream = device.stream().unwrap();
    stream.upload(tensor.memory(), bytes).unwrap();
    stream.finish().unwrap();
    tensor
}

fn contents(tensor: &Tensor) -> Vec<u8> {
    tensor.memory().device().stream().unwrap().download(tensor.memory()).unwrap()
}

impl Setup {
    fn new(transports: &[Path]) -> Self {
        let device = simulated::new(Behaviour::default());
        Self { device, owner: engine(Path::ALL), caller: engine(transports) }
    }

    fn on_device(&self, bytes: &[u8]) -> Tensor {
        tensor(self.device, Place::Device, bytes)
    }

    /// A kernel that fills a tensor once the sender is dropped, and the event after it.
    fn slow_fill(&self, tensor: &Tensor, byte: u8) -> (mpsc::Sender<()>, Event) {
        let (mut stream, (release, released)): (Stream, _) =
            (self.device.stream().unwrap(), mpsc::channel());
        simulated::run(&stream, std::slice::from_ref(tensor.memory()), move |memories| {
            let _ = released.recv();
            memories[0].fill(byte);
        });
        (release, stream.record().unwrap())
    }
}

/// With `TEST_PATH=rdma`, on a NIC that reaches the device and on one that does not.
fn on_every_path(test: impl Fn(&Setup, Path)) {
    let usual = [Path::CudaIpc, Path::Shm, Path::Tcp].map(|path| (path, false));
    let on_rdma = std::env::var_os("TEST_PATH").is_some_and(|path| path == "rdma");
    for &(path, is_hidden) in
        if on_rdma { &[(Path::Rdma, false), (Path::Rdma, true)] } else { &usual[..] }
    {
        println!("over {path}, with memory that cannot be shared: {is_hidden}");
        let setup = Setup::new(&[path]);
        simulated::change(setup.device, |it| it.refuses_exports = is_hidden);
        test(&setup, path);
    }
}

fn failure(transfer: &Transfer) -> ErrorKind {
    transfer.wait_timeout(PATIENCE).unwrap_err().kind()
}

/// Selections, each with its (remote offset, local offset, length) triples.
fn selections() -> Vec<(Selection, Vec<[u64; 3]>)> {
    let blocks = |size: u64, count: u64| {
        let (remote, local): (Vec<_>, Vec<_>) = (0..count).map(|n| (n * 7 % count, n)).unzip();
        let spans =
            remote.iter().zip(&local).map(|(r, l)| [r * size, l * size + 3, size]).collect();
        (Blocks::new(size, remote, local).unwrap().local_layout(size, 3).into(), spans)
    };
    let spans =
        vec![[1, 2_000_000, 1_100_001], [9, 9, 0], [2_500_000, 5, 17], [1_200_000, 64, 40_000]];
    let column = |index: usize| spans.iter().map(|span| span[index]).collect::<Vec<_>>();
    vec![
        (Selection::Whole, vec![[0, 0, LEN as u64]]),
        blocks(512, 5000),
        blocks(1_100_000, 2),
        (Spans::new(column(0), column(1), column(2)).unwrap().into(), spans),
    ]
}

#[test]
fn bytes_arrive_between_any_two_places() {
    use Place::{Device as Gpu, Plain, Pool};
    type Case = (&'static [Path], &'static [Place], &'static [Place], Path);
    let cases: [Case; 11] = [
        (Path::ALL, &[Gpu, Gpu], &[Gpu, Gpu], Path::CudaIpc),
        (Path::ALL, &[Gpu], &[Pool], Path::CudaIpc),
        (Path::ALL, &[Gpu, Pool], &[Pool, Gpu], Path::CudaIpc),
        (Path::ALL, &[Pool], &[Gpu], Path::Shm),
        (Path::ALL, &[Gpu], &[Plain], Path::Shm),
        (Path::ALL, &[Plain], &[Gpu], Path::Shm),
        (Path::ALL, &[Gpu, Plain, Gpu], &[Plain, Gpu, Gpu], Path::Shm),
        (&[Path::Shm], &[Gpu], &[Gpu], Path::Shm),
        (&[Path::Tcp], &[Gpu, Gpu], &[Gpu, Gpu], Path::Tcp),
        (&[Path::Tcp], &[Gpu], &[Plain], Path::Tcp),
        (&[Path::Tcp], &[Pool], &[Gpu], Path::Tcp),
    ];
    let bytes = [noise(LEN, 1), noise(LEN, 2)];
    for (transports, remote, local, path) in cases {
        let Setup { device, owner, caller } = Setup::new(transports);
        for ((selection, spans), is_read) in
            selections().iter().flat_map(|it| [(it, true), (it, false)])
        {
            let make = |places: &[Place], bytes: &[u8]| -> Vec<_> {
                places.iter().map(|&place| tensor(device, place, bytes)).collect()
            };
            let sides = [make(remote, &bytes[0]), make(local, &bytes[1])];
            let region = owner.register(&sides[0], RegionOptions::writable("test")).unwrap();
            let op = if is_read { Op::read } else { Op::write }(region.handle(), &sides[1]);
            let transfer = caller.submit([op.select(selection.clone())], None).unwrap();
            transfer.wait_timeout(PATIENCE).unwrap();
            let (to, from) = (usize::from(is_read), usize::from(!is_read));
            let mut expected = bytes[to].clone();
            for span in spans {
                let source = &bytes[from][span[from] as usize..][..span[2] as usize];
                expected[span[to] as usize..][..source.len()].copy_from_slice(source);
            }
            let case =
                format!("{remote:?} and {local:?}, reading: {is_read}, {} spans", spans.len());
            assert!(sides[to].iter().all(|tensor| contents(tensor) == expected), "{case}");
            assert!(sides[from].iter().all(|tensor| contents(tensor) == bytes[from]), "{case}");
            assert_eq!(transfer.path(), Some(path), "{case}");
        }
    }
}

#[test]
fn a_region_on_a_device_reads_and_writes_scattered_blocks_on_every_path() {
    on_every_path(|setup, path| {
        let [theirs, ours] =
            [noise(1 << 20, 1), vec![0; 1 << 20]].map(|bytes| setup.on_device(&bytes));
        let remote = setup.owner.register(&theirs, RegionOptions::writable("theirs")).unwrap();
        let local = setup.caller.register(&ours, RegionOptions::read_only("ours")).unwrap();
        let backwards =
            Blocks::new(4096, Vec::from_iter(0..256), Vec::from_iter((0..256).rev())).unwrap();
        for op in [
            Op::read(remote.handle(), &local).select(backwards),
            Op::write(remote.handle(), &local),
        ] {
            let transfer = setup.caller.submit([op], None).unwrap();
            transfer.wait_timeout(PATIENCE).unwrap();
            assert_eq!(transfer.paths(), [path]);
        }
        assert!(contents(&theirs).chunks(4096).eq(noise(1 << 20, 1).rchunks(4096)));
    });
}

#[test]
fn a_whole_scattered_plan_is_one_kernel() {
    let setup = Setup::new(Path::ALL);
    let layers = || (0..16).map(|_| setup.on_device(&[1; 1 << 20])).collect::<Vec<_>>();
    let region = setup.owner.register(layers(), RegionOptions::read_only("test")).unwrap();
    let (remote, local): (Vec<_>, Vec<_>) = (0..8000).map(|n| (2 * n, 16_000 - n)).unzip();
    let read = Op::read(region.handle(), layers()).select(Blocks::new(64, remote, local).unwrap());
    setup.caller.submit([read], None).unwrap().wait().unwrap();
    assert_eq!(simulated::launches(setup.device), 1);
}

#[test]
fn a_write_waits_for_the_kernel_that_computes_its_source_on_every_path() {
    on_every_path(|setup, _| {
        let (target, source) = (setup.on_device(&[0; 4096]), setup.on_device(&[1; 4096]));
        let region = setup.owner.register(&target, RegionOptions::writable("test")).unwrap();
        let (release, computed) = setup.slow_fill(&source, 2);
        let write = Op::write(region.handle(), Tensors::from(&source).after(computed));
        let transfer = setup.caller.submit([write], Some(b"done")).unwrap();
        assert!(setup.owner.notifications(A_WHILE).unwrap().is_empty());
        drop(release);
        assert_eq!(setup.owner.notifications(PATIENCE).unwrap().len(), 1);
        assert_eq!(contents(&target), [2; 4096]);
        transfer.wait().unwrap();
    });
}

#[test]
fn a_transfer_that_waits_for_a_kernel_can_be_cancelled_and_its_engine_closed_on_every_path() {
    on_every_path(|setup, _| {
        let (target, source) = (setup.on_device(&[0; 64]), setup.on_device(&[1; 64]));
        let region = setup.owner.register(&target, RegionOptions::writable("test")).unwrap();
        let (_release, computed) = setup.slow_fill(&source, 2);
        let source = Tensors::from(&source).after(computed);
        let write = || setup.caller.write(region.handle(), source.clone()).unwrap();
        let (first, second) = (write(), write());
        first.cancel();
        setup.caller.close().unwrap();
        assert_eq!([failure(&first), failure(&second)], [ErrorKind::Cancelled; 2]);
        assert_eq!(contents(&target), [0; 64]);
    });
}

#[test]
fn peers_wait_for_the_kernels_before_a_register_or_grant_and_for_no_others_on_every_path() {
    on_every_path(|setup, _| {
        let [early, late, ready, into, other] =
            [0, 0, 9, 1, 1].map(|it| setup.on_device(&[it; 64]));
        let register = |tensors| setup.owner.register(tensors, RegionOptions::read_only("test"));
        let read = |handle, into: &Tensor| setup.caller.read(handle, into).unwrap();
        let ((first, registered), (second, granted)) =
            (setup.slow_fill(&early, 2), setup.slow_fill(&late, 3));
        let early = register(Tensors::from(&early).after(registered)).unwrap();
        let (late, ready) = (register(late.into()).unwrap(), register(ready.into()).unwrap());
        let grant = late.grant_after(false, [granted.clone()]).unwrap();
        let abandoned = late.grant_after(false, [granted]).unwrap();
        for (handle, release, byte) in [(early.handle(), first, 2), (grant.handle(), second, 3)] {
            let (waiting, doomed) = (read(handle, &into), read(abandoned.handle(), &other));
            read(ready.handle(), &other).wait_timeout(PATIENCE).unwrap();
            abandoned.close().unwrap();
            assert_eq!(failure(&doomed), ErrorKind::Access);
            std::thread::sleep(A_WHILE);
            assert!(!waiting.is_done());
            drop(release);
            waiting.wait_timeout(PATIENCE).unwrap();
            assert_eq!(contents(&into), [byte; 64]);
        }
    });
}

#[test]
fn a_kernel_that_outlasts_the_timeout_fails_only_the_transfers_that_wait_for_it() {
    let setup = Setup::new(Path::ALL);
    let options = EngineOptions { timeout: Duration::from_secs(2), ..EngineOptions::default() };
    let (caller, [late, into]) =
        (Engine::with_options(options).unwrap(), [0, 1].map(|it| setup.on_device(&[it; 64])));
    let (release, computed) = setup.slow_fill(&late, 2);
    let region = setup
        .owner
        .register(Tensors::from(late).after(computed), RegionOptions::read_only("test"))
        .unwrap();
    let waiting = caller.read(region.handle(), &into).unwrap();
    caller.notify(region.handle(), b"not held up").unwrap().wait_timeout(PATIENCE).unwrap();
    assert!(waiting.wait().unwrap_err().to_string().contains("GPU work"));
    assert!(caller.lost_peers(A_WHILE).unwrap().is_empty());
    drop(release);
    caller.read(region.handle(), &into).unwrap().wait().unwrap();
    assert_eq!(contents(&into), [2; 64]);
}

/// Ends a stream of transfers in mid-flight, wipes their destination, and sees that it stays so.
fn nothing_lands_after(is_read: bool, end: impl Fn(&Setup, &tensorweir::Region, &[Transfer])) {
    on_every_path(|setup, _| {
        let (source, target) = (setup.on_device(&vec![1; LEN]), setup.on_device(&vec![0; LEN]));
        let (remote, local) = if is_read { (&source, &target) } else { (&target, &source) };
        let region = setup.owner.register(remote, RegionOptions::writable("test")).unwrap();
        let mut wiping = setup.device.stream().unwrap();
        let start = |_| if is_read { Op::read } else { Op::write }(region.handle(), local);
        let start = |n| setup.caller.submit([start(n)], None).unwrap();
        start(0).wait().unwrap();
        simulated::change(setup.device, |it| it.delay = Duration::from_millis(5));
        let transfers: Vec<_> = (0..64).map(start).collect();
        std::thread::sleep(Duration::from_millis(10));
        end(setup, &region, &transfers);
        simulated::change(setup.device, |it| it.delay = Duration::ZERO);
        wiping.fill(target.memory(), 7).and_then(|()| wiping.finish()).unwrap();
        transfers.iter().for_each(|transfer| drop(transfer.wait_timeout(PATIENCE)));
        std::thread::sleep(A_WHILE);
        assert!(contents(&target).iter().all(|&byte| byte == 7));
    });
}

#[test]
fn no_delayed_copy_lands_after_close_on_every_path() {
    nothing_lands_after(false, |_, region, _| region.close().unwrap());
}

#[test]
fn no_delayed_copy_lands_after_cancel_on_every_path() {
    for is_read in [true, false] {
        nothing_lands_after(is_read, |_, _, all| all.iter().rev().for_each(Transfer::cancel));
    }
}

#[test]
fn no_delayed_copy_lands_after_the_callers_engine_has_closed_on_every_path() {
    nothing_lands_after(true, |setup, _, _| setup.caller.close().unwrap());
}

#[test]
fn a_device_that_fails_at_either_end_fails_the_transfer_and_nothing_else_on_every_path() {
    on_every_path(|setup, path| {
        let broken = simulated::new(Behaviour::default());
        let (bad, good) = (tensor(broken, Place::Device, &[1; 64]), setup.on_device(&[2; 64]));
        let register = |tensor| setup.owner.register(tensor, RegionOptions::writable("test"));
        let (of_bad, of_good) = (register(&bad).unwrap(), register(&good).unwrap());
        simulated::change(broken, |it| it.has_failed = true);
        let other = setup.on_device(&[3; 64]);
        // Through a mapping or a NIC, the owner's device takes no part.
        let owners = matches!(path, Path::Shm | Path::Tcp).then_some((of_bad.handle(), &other));
        for (handle, local) in owners.into_iter().chain([(of_good.handle(), &bad)]) {
            assert_eq!(failure(&setup.caller.read(handle, local).unwrap()), ErrorKind::Device);
            assert_eq!(failure(&setup.caller.write(handle, local).unwrap()), ErrorKind::Device);
        }
        setup.caller.read(of_good.handle(), &other).unwrap().wait().unwrap();
        assert_eq!(contents(&other), [2; 64]);
    });
}

#[test]
fn memory_that_cannot_be_shared_is_staged_unless_either_end_forbids_that() {
    let device = simulated::new(Behaviour { refuses_exports: true, ..Behaviour::default() });
    let [remote, local] = [1, 0].map(|byte| tensor(device, Place::Device, &[byte; 64]));
    let only_ipc = &[Path::CudaIpc][..];
    for (owners, callers) in [(only_ipc, Path::ALL), (Path::ALL, only_ipc), (Path::ALL, Path::ALL)]
    {
        let (owner, caller) = (engine(owners), engine(callers));
        let region = owner.register(&remote, RegionOptions::read_only("test")).unwrap();
        let transfer = caller.read(region.handle(), &local).unwrap();
        if owners == callers {
            transfer.wait().unwrap();
            assert_eq!((transfer.path(), contents(&local)), (Some(Path::Shm), vec![1; 64]));
        } else {
            assert_eq!(failure(&transfer), ErrorKind::Access);
        }
    }
}

/// Another run of this program that owns two tensors of one allocation.
struct Owner(Child, Handle);

const AS_OWNER: &str = "DEVICE_TEST_OWNER";

impl Owner {
    /// In the test's own process, starts the owner. In that one, serves and exits.
    fn start(test: &str) -> Self {
        if std::env::var_os(AS_OWNER).is_some() {
            let setup = Setup::new(Path::ALL);
            let whole = setup.on_device(&noise(2 * LEN, 3));
            let halves =
                [0..LEN, LEN..2 * LEN].map(|half| whole.memory().slice(half).unwrap().into());
            let region = setup.owner.register(halves.to_vec(), RegionOptions::writable("test"));
            let region = region.unwrap();
            println!("\n{}", serde_json::to_string(region.handle()).unwrap());
            for _ in std::io::stdin().lines() {
                region.close().unwrap();
            }
            std::process::exit(0);
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).env(AS_OWNER, "1");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let handle = lines.find_map(|line| serde_json::from_str(&line.unwrap()).ok()).unwrap();
        Self(child, handle)
    }

    /// How many times this process maps the owner's allocation.
    fn mappings(&self, inode: &str) -> usize {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().filter(|line| line.split_whitespace().nth(4) == Some(inode)).count()
    }

    fn inode(&self) -> String {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.0.id())).unwrap();
        let line = maps.lines().find(|line| line.contains("tensorweir-simulated")).unwrap();
        line.split_whitespace().nth(4).unwrap().to_owned()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn another_process_is_mapped_once_and_unmapped_when_its_region_closes() {
    let mut owner =
        Owner::start("another_process_is_mapped_once_and_unmapped_when_its_region_closes");
    let (setup, inode) = (Setup::new(Path::ALL), owner.inode());
    let local = setup.on_device(&vec![0; LEN]);
    for half in [0, 1] {
        let transfer = setup.caller.read(&owner.1.get(half).unwrap(), &local).unwrap();
        transfer.wait_timeout(PATIENCE).unwrap();
        assert_eq!(transfer.path(), Some(Path::CudaIpc));
        assert!(contents(&local) == noise(2 * LEN, 3)[half * LEN..][..LEN]);
    }
    assert_eq!(owner.mappings(&inode), 1);
    writeln!(owner.0.stdin.as_mut().unwrap()).unwrap();
    let is_unmapped = |_| {
        std::thread::sleep(Duration::from_millis(1));
        owner.mappings(&inode) == 0
    };
    assert!((0..30_000).any(is_unmapped));
}

#[test]
fn a_killed_exporter_fails_the_transfers_through_its_memory() {
    let owner = Owner::start("a_killed_exporter_fails_the_transfers_through_its_memory");
    let (setup, handle) = (Setup::new(Path::ALL), owner.1.get(0).unwrap());
    let local = setup.on_device(&vec![0; LEN]);
    let view = setup.caller.map(&handle, setup.device).unwrap().unwrap();
    view.check().unwrap();
    simulated::change(setup.device, |it| it.delay = Duration::from_millis(5));
    let transfers: Vec<_> =
        (0..4000).map(|_| setup.caller.read(&handle, &local).unwrap()).collect();
    drop(owner);
    assert_eq!(failure(&transfers[3999]), ErrorKind::PeerLost);
    assert_eq!(view.check().unwrap_err().kind(), ErrorKind::PeerLost);
    transfers.iter().for_each(Transfer::cancel);
}
