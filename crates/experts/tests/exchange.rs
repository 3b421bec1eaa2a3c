//! Ranks as threads, on the host and on a simulated device. Processes are tested from Python.

use std::sync::{Barrier, Mutex};
use std::thread::sleep;
use std::time::Duration;

use tensorweir_experts::{Call, Exchange, Geometry, Routed, Scope, ScopeOptions};
use tensorweir_memory::device::simulated::{self, Behaviour};
use tensorweir_memory::{Device, Error, ErrorKind, Result, Stream};
use tensorweir_transfer::{DType, Path, Tensor};

const EXPERTS: usize = 24;
const TOP_K: usize = 3;
const HIDDEN: usize = 37;
const TCP: &[Path] = &[Path::Tcp];

struct Rank<'a> {
    scope: Scope,
    exchange: Exchange,
    barrier: &'a Barrier,
}

/// Runs one rank for each list of transports.
fn group(transports: &[&[Path]], timeout: Duration, body: impl Fn(Rank<'_>) + Sync) {
    let (barrier, table) =
        (&Barrier::new(transports.len()), &Mutex::new(vec![vec![]; transports.len()]));
    let run = |rank: usize| {
        let all_gather = |own: &[u8]| {
            barrier.wait();
            table.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            Ok(table.lock().unwrap().clone())
        };
        let mut options = ScopeOptions { timeout, ..ScopeOptions::default() };
        options.engine.transports = transports[rank].to_vec();
        let scope = Scope::new(all_gather, options).unwrap();
        let exchange = scope.exchange(Geometry::new(EXPERTS, TOP_K, HIDDEN, DType::F32)).unwrap();
        body(Rank { scope, exchange, barrier });
    };
    std::thread::scope(|threads| {
        for rank in 0..transports.len() {
            // The others may be waiting for a rank that has failed.
            let run = std::panic::AssertUnwindSafe(&run);
            threads.spawn(move || {
                std::panic::catch_unwind(move || run(rank))
                    .unwrap_or_else(|_| std::process::abort());
            });
        }
    });
}

const PATIENT: Duration = Duration::from_secs(60);

fn noise(seed: usize, index: usize) -> usize {
    ((seed * 1_000_003 + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) as usize >> 40
}

/// Small whole numbers, whose sums are exact in any order.
struct Batch {
    x: Vec<f32>,
    ids: Vec<i64>,
    weights: Vec<f32>,
}

impl Batch {
    fn new(seed: usize, tokens: usize, experts: usize) -> Self {
        let slots = || (0..tokens * TOP_K).map(|slot| noise(seed, slot));
        Self {
            x: (0..tokens * HIDDEN).map(|at| (noise(seed + 1, at) % 16) as f32).collect(),
            ids: slots().map(|it| (it % (experts + 1)) as i64 - 1).collect(),
            weights: slots().map(|it| (it / 100 % 4) as f32).collect(),
        }
    }

    /// Each token times the sum of `factor` over its used slots.
    fn scaled(&self, factor: impl Fn(usize) -> f32) -> Vec<f32> {
        let slots =
            |token: usize| (token * TOP_K..(token + 1) * TOP_K).filter(|&it| self.ids[it] >= 0);
        let value = |(at, x): (usize, &f32)| x * slots(at / HIDDEN).map(&factor).sum::<f32>();
        self.x.iter().enumerate().map(value).collect()
    }

    fn upload(&self, stream: &mut Stream) -> [Tensor; 3] {
        let tokens = self.x.len() / HIDDEN;
        let parts = [
            (bytemuck::cast_slice(&self.x), HIDDEN, DType::F32),
            (bytemuck::cast_slice(&self.ids), TOP_K, DType::I64),
            (bytemuck::cast_slice(&self.weights), TOP_K, DType::F32),
        ];
        parts.map(|(bytes, width, dtype): (&[u8], _, _)| {
            let tensor =
                Tensor::empty_on(stream.device(), [tokens, width], dtype, "batch").unwrap();
            stream.upload(tensor.memory(), bytes).unwrap();
            tensor
        })
    }

    /// Dispatch and combine, checked.
    fn forward(&self, exchange: &Exchange) -> Result<()> {
        let stream = &mut Device::Cpu.stream()?;
        let [x, ids, weights] = self.upload(stream);
        let routed = exchange.dispatch(&x, &ids, &weights)?;
        let y = exchange.combine(&routed.tokens, &routed.route)?;
        assert_eq!(values(stream, &y), self.scaled(|slot| self.weights[slot]));
        Ok(())
    }
}

fn values(stream: &mut Stream, tensor: &Tensor) -> Vec<f32> {
    let bytes = stream.download(tensor.memory()).unwrap();
    bytes.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes)).collect()
}

/// Steps of growing size, each on a new stream, with no wait of the test's own until the end.
fn trains_on(device: Device, rank: &Rank<'_>, path: Option<Path>) {
    let (exchange, mut steps) = (&rank.exchange, Vec::new());
    for (step, tokens) in [40, 0, 3, 3000, 40, 40].into_iter().enumerate() {
        let stream = &mut device.stream().unwrap();
        let batch = Batch::new(10 * step + rank.scope.rank(), tokens, EXPERTS);
        let [x, ids, weights] = batch.upload(stream);
        let routed = exchange.on(stream).dispatch(&x, &ids, &weights).unwrap();
        let (rows, route) = (&routed.tokens, &routed.route);
        if let (3000, Some(path)) = (tokens, path) {
            assert_eq!(route.paths().iter().flatten().collect::<Vec<_>>(), [&path; 2]);
        }
        let y = exchange.on(stream).combine(rows, route).unwrap().rows;
        let back = exchange.on(stream).combine_backward(&x, route, Some(rows)).unwrap();
        let home = exchange.on(stream).dispatch_backward(&back.rows, back.weights.as_ref(), route);
        steps.push((stream.clone(), batch, y, home.unwrap()));
    }
    for (mut stream, batch, y, home) in steps {
        let expected = batch.scaled(|slot| batch.weights[slot]);
        assert!(values(&mut stream, &y) == expected && values(&mut stream, &home.rows) == expected);
        let square =
            |token: usize| batch.x[token * HIDDEN..][..HIDDEN].iter().map(|it| it * it).sum();
        let dot = |(slot, &id): (usize, &i64)| if id < 0 { 0.0 } else { square(slot / TOP_K) };
        let dots: Vec<f32> = batch.ids.iter().enumerate().map(dot).collect();
        assert!(values(&mut stream, &home.slots.unwrap()) == dots);
    }
}

#[test]
fn groups_of_any_size_and_mix_of_paths_train_on_the_host() {
    let mixed = [Path::ALL, TCP, Path::ALL, Path::ALL, TCP, Path::ALL, Path::ALL, Path::ALL];
    for transports in [&[Path::ALL][..], &[Path::ALL; 2], &[TCP; 4], &mixed] {
        group(transports, PATIENT, |rank| trains_on(Device::Cpu, &rank, None));
    }
}

#[test]
fn a_device_that_runs_late_gives_the_same_results_on_every_path() {
    let delay = Duration::from_millis(1);
    for (transports, path) in [
        (Path::ALL, Path::CudaIpc),
        (&[Path::Shm], Path::Shm),
        (TCP, Path::Tcp),
        (&[Path::CudaIpc, Path::Tcp], Path::CudaIpc),
    ] {
        let device = simulated::new(Behaviour { delay, ..Behaviour::default() });
        group(&[transports; 3], PATIENT, |rank| trains_on(device, &rank, Some(path)));
    }
    let device = simulated::new(Behaviour::default());
    group(&[Path::ALL], PATIENT, |rank| trains_on(device, &rank, None));
}

#[test]
#[ignore = "scripts/test runs it on Soft-RoCE"]
fn groups_train_on_soft_roce() {
    const RDMA: &[Path] = &[Path::Rdma];
    group(&[RDMA; 3], PATIENT, |rank| trains_on(Device::Cpu, &rank, Some(Path::Rdma)));
    let near = &[Path::Shm, Path::Rdma, Path::Tcp];
    let (shm, rdma, tcp) = (Some(Path::Shm), Some(Path::Rdma), Some(Path::Tcp));
    let paths = [
        [None, shm, rdma, tcp],
        [shm, None, rdma, tcp],
        [rdma, rdma, None, tcp],
        [tcp, tcp, tcp, None],
    ];
    group(
        &[near, near, &[Path::Rdma, Path::Tcp], TCP],
        PATIENT,
        |Rank { scope, exchange, .. }| {
            // About 650 KB go to each rank, and as many come back.
            let batch = Batch::new(scope.rank(), 8000, EXPERTS);
            let [x, ids, weights] = batch.upload(&mut Device::Cpu.stream().unwrap());
            let routed = exchange.dispatch(&x, &ids, &weights).unwrap();
            assert_eq!(routed.route.paths(), paths[scope.rank()]);
            batch.forward(&exchange).unwrap();
        },
    );
}

fn no_memory(_: &[usize], _: &DType) -> Result<Tensor> {
    Err(Error::new(ErrorKind::Resource, "no memory"))
}

#[test]
fn a_result_that_does_not_fit_on_one_rank_leaves_none_out_of_step() {
    group(&[Path::ALL, TCP], PATIENT, |Rank { scope, exchange, .. }| {
        let (stream, batch) = (&mut Device::Cpu.stream().unwrap(), Batch::new(0, 9, EXPERTS));
        let [x, ids, weights] = batch.upload(stream);
        let Routed { tokens, route } = exchange.dispatch(&x, &ids, &weights).unwrap();
        let mut fail = |is_short, body: &dyn Fn(Call<'_>) -> Option<Error>| {
            let (call, allocate) = (exchange.on(stream), &mut no_memory);
            body(if is_short { call.allocate_with(allocate) } else { call }).map(|it| it.kind())
        };
        let (is_short, full) = (scope.rank() == 1, Some(ErrorKind::Resource));
        assert_eq!(fail(is_short, &|it| it.combine(&tokens, &route).err()), full);
        assert_eq!(fail(is_short, &|it| it.combine_backward(&x, &route, None).err()), full);
        assert_eq!(fail(is_short, &|it| it.dispatch_backward(&tokens, None, &route).err()), full);

        // A dispatch learns its size too late to tell the others before the next call.
        let dispatch = &|it: Call<'_>| it.dispatch(&x, &ids, &weights).err();
        assert_eq!(fail(is_short, dispatch), full.filter(|_| is_short));
        assert_eq!(fail(false, dispatch), Some(ErrorKind::Mismatch));
        assert_eq!(fail(true, dispatch), full);
        batch.forward(&exchange).unwrap();
    });
}

#[test]
fn all_ranks_give_the_weights_gradient_or_none() {
    group(&[Path::ALL; 2], PATIENT, |Rank { scope, exchange, .. }| {
        let stream = &mut Device::Cpu.stream().unwrap();
        let [x, ids, weights] = Batch::new(0, 9, EXPERTS).upload(stream);
        let Routed { tokens, route } = exchange.dispatch(&x, &ids, &weights).unwrap();
        let back = exchange.on(stream).combine_backward(&x, &route, Some(&tokens)).unwrap();
        let given = back.weights.filter(|_| scope.rank() == 0);
        let home = exchange.on(stream).dispatch_backward(&back.rows, given.as_ref(), &route);
        assert_eq!(home.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn ranks_on_the_host_and_on_a_device_work_together() {
    let devices = [Device::Cpu, simulated::new(Behaviour::default()), Device::Cpu];
    group(&[Path::ALL, Path::ALL, TCP], PATIENT, |it| {
        trains_on(devices[it.scope.rank()], &it, None)
    });
}

#[test]
fn a_device_that_fails_on_one_rank_is_named_on_all() {
    group(&[Path::ALL; 2], PATIENT, |Rank { scope, exchange, .. }| {
        let device = simulated::new(Behaviour::default());
        let stream = &mut device.stream().unwrap();
        let [x, ids, weights] = Batch::new(0, 9, EXPERTS).upload(stream);
        stream.finish().unwrap();
        simulated::change(device, |its| its.has_failed = scope.rank() == 1);
        let error = exchange.on(stream).dispatch(&x, &ids, &weights).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("rank 1"), "{error}");
        Batch::new(1, 9, EXPERTS).forward(&exchange).unwrap();
    });
}

#[test]
fn a_rank_that_neither_sends_nor_receives_keeps_in_step_through_jitter() {
    group(&[Path::ALL, TCP, Path::ALL, Path::ALL], PATIENT, |Rank { scope, exchange, .. }| {
        for step in 0..3000 {
            let seed = 8 * step + 2 * scope.rank();
            if noise(seed, 1).is_multiple_of(16) {
                sleep(Duration::from_micros(noise(seed, 2) as u64 % 500));
            }
            let tokens = if scope.rank() == 3 { 0 } else { noise(seed, 3) % 6 };
            Batch::new(seed, tokens, EXPERTS / 4 * 3).forward(&exchange).unwrap();
        }
    });
}

#[test]
fn a_rank_that_gave_up_gets_back_in_step_with_no_wrong_rows() {
    for transports in [Path::ALL, TCP] {
        group(&[transports; 2], Duration::from_secs(2), |Rank { scope, exchange, barrier }| {
            let forward = |seed| Batch::new(seed + scope.rank(), 2000, EXPERTS).forward(&exchange);
            if scope.rank() == 0 {
                let error = forward(0).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                assert!(error.to_string().contains("rank 1"), "{error}");
            }
            barrier.wait();
            // The late rank's dispatch meets the one that was given up, and its combine the next.
            assert_eq!(forward(10).unwrap_err().kind(), ErrorKind::Mismatch);
            forward(20).unwrap();
        });
    }
}

#[test]
fn rows_that_their_rank_has_freed_are_never_used() {
    for (transports, closes_scope) in
        [(Path::ALL, false), (Path::ALL, true), (TCP, false), (TCP, true)]
    {
        group(&[transports; 2], Duration::from_secs(1), |Rank { scope, exchange, barrier }| {
            let batch = Batch::new(0, 2000, EXPERTS);
            batch.forward(&exchange).unwrap();
            let [x, ids, weights] = batch.upload(&mut Device::Cpu.stream().unwrap());
            let failure = || exchange.dispatch(&x, &ids, &weights).unwrap_err();
            if scope.rank() == 0 {
                assert_eq!(failure().kind(), ErrorKind::TimedOut);
                if closes_scope { scope.close() } else { exchange.close() }
            }
            barrier.wait();
            if scope.rank() == 1 {
                let error = failure();
                assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
                assert!(error.to_string().contains("rank 0"), "{error}");
            }
            barrier.wait();
        });
    }
}

#[test]
fn a_rank_may_close_while_the_others_still_read_its_last_rows() {
    group(&[Path::ALL, Path::ALL, TCP], PATIENT, |Rank { scope, exchange, .. }| {
        for step in 0..100 {
            let copy = scope.copy().unwrap();
            let exchange = copy.exchange(exchange.geometry().clone()).unwrap();
            let tokens = if scope.rank() == step % 3 { 1500 } else { 1 };
            for seed in 0..1 + step % 2 {
                Batch::new(seed + step, tokens, EXPERTS).forward(&exchange).unwrap();
            }
        }
    });
}

#[test]
fn a_rank_that_waited_long_to_meet_the_others_still_tells_their_paths() {
    group(&[TCP; 3], PATIENT, |Rank { scope, exchange, .. }| {
        let exchange = scope.copy().unwrap().exchange(exchange.geometry().clone()).unwrap();
        // Rank 2 has said hello, and answers the others' only in its first call.
        sleep(Duration::from_millis(if scope.rank() == 2 { 400 } else { 0 }));
        let [x, ids, weights] =
            Batch::new(0, 9, EXPERTS).upload(&mut Device::Cpu.stream().unwrap());
        let routed = exchange.dispatch(&x, &ids, &weights).unwrap();
        assert_eq!(routed.route.paths().iter().flatten().collect::<Vec<_>>(), [&Path::Tcp; 2]);
    });
}

#[test]
fn closing_a_scope_ends_another_threads_call() {
    group(&[Path::ALL; 2], PATIENT, |Rank { scope, exchange, barrier }| {
        if scope.rank() == 0 {
            std::thread::scope(|threads| {
                let waiting = threads.spawn(|| Batch::new(0, 1, EXPERTS).forward(&exchange));
                sleep(Duration::from_millis(100));
                scope.close();
                assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::Access);
            });
        }
        barrier.wait();
    });
}

#[test]
fn a_rank_that_leaves_before_its_hello_is_missed_though_its_engine_lives_on() {
    let (slots, barrier) = (Mutex::new(vec![Vec::new(); 2]), Barrier::new(2));
    let join = |rank: usize| {
        let mut rounds = 0;
        let all_gather = |own: &[u8]| {
            slots.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = slots.lock().unwrap().clone();
            barrier.wait();
            rounds += 1;
            if (rank, rounds) == (0, 2) { Err(Error::invalid("rank 0 gives up")) } else { Ok(all) }
        };
        let options = ScopeOptions { timeout: Duration::from_secs(30), ..ScopeOptions::default() };
        Scope::new(all_gather, options).err().unwrap()
    };
    let error = std::thread::scope(|threads| {
        threads.spawn(|| join(0));
        join(1)
    });
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
}
