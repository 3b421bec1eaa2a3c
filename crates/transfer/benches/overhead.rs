//! Tensorweir's own cost for each RDMA request, on queues in memory: `cargo bench --bench overhead`.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tensorweir_transfer::overhead::{Polling, Rig};
use tensorweir_transfer::{Blocks, Engine, Handle, Op, RegionOptions, Tensor, Tensors};

const BLOCK: usize = 4096;
const REQUESTS: usize = 102_400;
const TARGET_NS: f64 = 50.0;

/// Scattered blocks of some tensors, which are never touched and so never committed.
struct Work {
    handle: Handle,
    local: Tensors,
    indices: [Vec<u64>; 2],
    transfers: usize,
}

impl Work {
    fn new(engine: &Engine, transfers: usize, tensors: usize) -> Self {
        let blocks = REQUESTS / transfers / tensors;
        let make =
            || (0..tensors).map(|_| Tensor::from(vec![0; 2 * blocks * BLOCK])).collect::<Vec<_>>();
        let region =
            engine.register(make(), RegionOptions::writable("bench")).unwrap().leave_open();
        let scatter = |step: usize| (0..blocks).map(|n| (2 * (n * step % blocks)) as u64).collect();
        Self {
            handle: region.handle().clone(),
            local: make().into(),
            indices: [scatter(7919), scatter(3571)],
            transfers,
        }
    }

    /// From the lists of indices to the end of the last transfer, over the first `busy` queue pairs.
    fn run(&self, rig: &mut Rig, busy: usize) {
        let start = |transfer| {
            let blocks = Blocks::new(BLOCK as u64, &self.indices[0], &self.indices[1]).unwrap();
            rig.start(transfer % busy, Op::write(&self.handle, self.local.clone()).select(blocks))
                .unwrap()
        };
        let transfers: Vec<_> = (0..self.transfers).map(start).collect();
        rig.wait(&transfers).unwrap();
    }
}

/// The time that passed, and the processor time of all threads.
fn measure(run: impl FnOnce()) -> [f64; 2] {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let (start, used_before) = (Instant::now(), used());
    run();
    [start.elapsed(), used() - used_before].map(|time| time.as_secs_f64())
}

fn median_ns(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2] * 1e9 / REQUESTS as f64
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn main() {
    let engine = Engine::new().unwrap();
    println!("To plan, post, poll and route one request of 4 KiB, all on one thread:");
    let shapes = [
        ("1 x 102,400 blocks", 1, 1),
        ("160 x 640 blocks", 1, 160),
        ("256 transfers of 400", 256, 1),
    ];
    for (name, transfers, tensors) in shapes {
        let work = Work::new(&engine, transfers, tensors);
        let mut rigs =
            [1, 4096].map(|pairs| (Rig::new(pairs, 64, Polling::Inline), pairs, Vec::new()));
        for _ in 0..101 {
            for (rig, pairs, times) in &mut rigs {
                times.push(measure(|| work.run(rig, *pairs))[0]);
            }
        }
        let [one, many] = rigs.map(|(.., times)| median_ns(times));
        println!(
            "  {name:<22} {one:5.1} ns (under {TARGET_NS}: {}), with 4,096 queue pairs {many:5.1} ns ({:+.0}%, within 20%: {})",
            verdict(one < TARGET_NS),
            (many / one - 1.0) * 100.0,
            verdict(many < 1.2 * one),
        );
    }

    println!(
        "256 transfers on 256 queue pairs, as on 4 NICs; ns for each request, and cores while idle:"
    );
    let work = Work::new(&engine, 256, 1);
    let policies = [
        ("per_process", 64, Polling::Threads(1)),
        ("2 pollers", 64, Polling::Threads(2)),
        ("per_nic", 64, Polling::Threads(4)),
        ("per_nic, a queue for each pair", 1, Polling::Threads(4)),
        ("a spinning thread for each of 4 queues", 64, Polling::SpinningForEachQueue),
        ("a spinning thread for each of 16 queues", 16, Polling::SpinningForEachQueue),
    ];
    let mut results = policies.map(|_| [Vec::new(), Vec::new(), Vec::new()]);
    for _ in 0..5 {
        for ((_, pairs_per_queue, polling), [passed, used, idle]) in
            policies.iter().zip(&mut results)
        {
            let mut rig = Rig::new(256, *pairs_per_queue, *polling);
            for _ in 0..7 {
                let [time, processor] = measure(|| work.run(&mut rig, 256));
                passed.push(time);
                used.push(processor);
            }
            let [time, processor] = measure(|| std::thread::sleep(Duration::from_millis(50)));
            idle.push(processor / time);
        }
    }
    for ((name, ..), [passed, used, idle]) in policies.iter().zip(results) {
        let (passed, used, idle) =
            (median_ns(passed), median_ns(used), idle.iter().sum::<f64>() / 5.0);
        println!("  {name:<40} {passed:7.1} passed {used:7.1} of processor time {idle:5.2} idle");
    }
}
