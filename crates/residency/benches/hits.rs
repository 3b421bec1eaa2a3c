//! What a hit costs, among few blocks and among many.
//!
//! `cargo bench -p tensorweir-residency --bench hits`

use std::hint::black_box;
use std::time::Instant;

use tensorweir_memory::Result;
use tensorweir_residency::{Block, Cache, Options, Task};

const BLOCK_BYTES: usize = 256;
const HITS: usize = 1_000_000;

fn median_ns(mut pass: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = |_| {
        let start = Instant::now();
        pass().map(|()| start.elapsed().as_nanos() as f64 / HITS as f64)
    };
    let mut times = (0..3).map(&mut time).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}

fn main() -> Result<()> {
    println!(
        "nanoseconds for each hit; the target is 1,000\n   blocks  budget    order  acquire      run"
    );
    for (count, is_full) in [(1_000, false), (1_000, true), (1_000_000, false), (1_000_000, true)] {
        let cache =
            Cache::new(Options::new((count * BLOCK_BYTES * if is_full { 1 } else { 2 }) as u64))?;
        let blocks =
            (0..count).map(|_| cache.zeros(BLOCK_BYTES)).collect::<Result<Vec<Block>>>()?;
        cache.run(blocks.iter().map(|block| Task::new(()).read(block)), None, |(), _| ())?;
        for is_random in [false, true] {
            let mut random = 1u64;
            let mut choose = |at: usize| {
                random = random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                (if is_random { (random >> 33) as usize } else { at }) % count
            };
            let acquire = median_ns(|| {
                (0..HITS).try_for_each(|at| {
                    let block = std::slice::from_ref(&blocks[choose(at)]);
                    cache.acquire(block, &[], None).map(|lease| drop(black_box(lease)))
                })
            })?;
            let run = median_ns(|| {
                let tasks = (0..HITS).map(|at| Task::new(()).read(&blocks[choose(at)]));
                cache.run(tasks, None, |(), lease| _ = black_box(lease)).map(drop)
            })?;
            let (budget, order) =
                (if is_full { "full" } else { "half" }, if is_random { "random" } else { "sweep" });
            println!("{count:9}{budget:>8}{order:>9}{acquire:9.0}{run:9.0}");
        }
        assert_eq!(cache.stats()?.misses, count as u64, "only the first uses may miss");
    }
    Ok(())
}
