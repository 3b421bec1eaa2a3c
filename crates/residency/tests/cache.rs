//! Whole caches: on real files, and on a simulated GPU whose streams are late.

use std::sync::mpsc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tensorweir_memory::device::simulated::{self, Behaviour};
use tensorweir_memory::{Device, ErrorKind, Memory, Stream, ledger};
use tensorweir_residency::{Block, Cache, Checkpoint, Options, Task};

const KIB: usize = 1 << 10;
const BUDGET: usize = 512 * KIB;

#[derive(Clone, Copy, Debug)]
enum Tiers {
    Buffered,
    Direct,
    GpuOverHost,
    GpuOverFiles,
}

const ALL: [Tiers; 4] = [Tiers::Buffered, Tiers::Direct, Tiers::GpuOverHost, Tiers::GpuOverFiles];

fn options(tiers: Tiers) -> Options {
    let mut options = Options::new(BUDGET as u64);
    (options.poisons, options.direct_io) = (true, Some(!matches!(tiers, Tiers::Buffered)));
    if matches!(tiers, Tiers::GpuOverHost | Tiers::GpuOverFiles) {
        options.device = simulated::new(Behaviour::default());
    }
    options.host_budget_bytes = matches!(tiers, Tiers::GpuOverFiles).then_some(BUDGET as u64);
    options
}

/// Runs a function as a kernel: at once on the host, and late on a device.
fn launch(stream: &Stream, memories: &[Memory], kernel: impl FnOnce(&[Memory]) + Send + 'static) {
    if stream.device().is_host() {
        kernel(memories)
    } else {
        simulated::run(stream, memories, kernel)
    }
}

fn pattern(len_bytes: usize, seed: usize) -> Vec<u8> {
    (0..len_bytes).map(|at| ((at + seed) % 251) as u8).collect()
}

fn put(cache: &Cache, len_bytes: usize, seed: usize) -> Block {
    cache.put(&Memory::from(pattern(len_bytes, seed)), None).unwrap()
}

/// Makes the target a rotation of itself, mixed with a little of the source.
fn mix(source: &[u8], target: &mut [u8]) {
    target.rotate_left(usize::from(!target.is_empty()));
    let ends = source.first().into_iter().chain(source.last()).chain(source.get(source.len() / 2));
    target.iter_mut().zip(ends).for_each(|(to, from)| *to = to.wrapping_add(*from));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn blocks_hold_what_a_dictionary_would(
        tiers in prop::sample::select(&ALL[..]),
        sizes in prop::collection::vec(prop_oneof![0..300usize, 60 * KIB..BUDGET / 2, Just(128 * KIB)], 1..14),
        runs in prop::collection::vec(prop::collection::vec(any::<(Index, Index)>(), 1..12), 1..6),
    ) {
        let cache = Cache::new(options(tiers)).unwrap();
        let streams = [(); 2].map(|()| cache.device().stream().unwrap());
        let mut truth: Vec<_> = sizes.iter().zip(0..).map(|(&len, seed)| pattern(len, seed)).collect();
        let mut blocks: Vec<_> = sizes.iter().zip(0..).map(|(&len, seed)| put(&cache, len, seed)).collect();
        for (number, run) in runs.iter().chain(&runs).enumerate() {
            let pairs = run.iter().map(|(from, to)| (from.index(sizes.len()), to.index(sizes.len())));
            let tasks = pairs.clone().map(|(from, to)| Task::new(()).read(&blocks[from]).write(&blocks[to]));
            let stream = &streams[number % 2];
            cache.run(tasks, Some(stream), |(), lease| {
                launch(stream, lease, |memories| {
                    let mut target = memories[1].to_vec();
                    mix(&memories[0].to_vec(), &mut target);
                    memories[1].write(0, &target);
                });
            }).unwrap();
            pairs.for_each(|(from, to)| mix(&truth[from].clone(), &mut truth[to]));
            let renewed = run[0].0.index(sizes.len());
            prop_assert!(cache.to_vec(&blocks[renewed]).unwrap() == truth[renewed]);
            blocks[renewed] = cache.zeros(sizes[renewed]).unwrap();
            truth[renewed].fill(0);
        }
        for (block, expected) in blocks.iter().zip(&truth) {
            prop_assert!(cache.to_vec(block).unwrap() == *expected);
        }
        prop_assert!(cache.stats().unwrap().peak_bytes <= BUDGET as u64);
    }
}

#[test]
fn no_slot_is_reused_under_a_slow_kernel_on_a_stream_that_shares_it() {
    for tiers in [Tiers::GpuOverHost, Tiers::GpuOverFiles] {
        let cache = Cache::new(options(tiers)).unwrap();
        let [main, side] = [(); 2].map(|()| cache.device().stream().unwrap());
        let blocks: Vec<_> = (0..12).map(|seed| put(&cache, 128 * KIB, seed)).collect();
        cache.flush().unwrap();
        let (sender, seen) = mpsc::channel();
        let lease = cache.acquire(&blocks[..1], &[], Some(&main)).unwrap();
        lease.share(&side).unwrap();
        launch(&side, &lease, move |memories| {
            std::thread::sleep(Duration::from_millis(100));
            sender.send(memories[0].to_vec()).unwrap();
        });
        drop(lease);
        cache
            .run(blocks[1..].iter().map(|it| Task::new(()).read(it)), Some(&main), |(), _| ())
            .unwrap();
        assert!(seen.recv().unwrap() == pattern(128 * KIB, 0));
    }
}

#[test]
fn a_task_on_another_stream_waits_for_one_whose_memory_was_kept() {
    let cache = Cache::new(options(Tiers::GpuOverHost)).unwrap();
    let [first, mut second] = [(); 2].map(|()| cache.device().stream().unwrap());
    let blocks = [put(&cache, KIB, 0)];
    let lease = cache.acquire(&[], &blocks, Some(&first)).unwrap();
    launch(&first, &lease, |memories| {
        std::thread::sleep(Duration::from_millis(100));
        memories[0].fill(7);
    });
    let _kept = lease[0].clone();
    drop(lease);
    let lease = cache.acquire(&blocks, &[], Some(&second)).unwrap();
    assert!(second.download(&lease[0]).unwrap() == [7; KIB]);
}

#[test]
fn threads_whose_tasks_do_not_fit_together_take_turns() {
    for tiers in ALL {
        let cache = Cache::new(options(tiers)).unwrap();
        let work = |seed: usize| {
            let blocks: Vec<_> = (0..4).map(|_| cache.zeros(150 * KIB + seed).unwrap()).collect();
            let stream = cache.device().stream().unwrap();
            let tasks =
                (0..20).map(|at| Task::new(()).write(&blocks[at % 4]).write(&blocks[(at + 1) % 4]));
            let add =
                |memories: &[Memory]| memories.iter().for_each(|it| it.fill(it.to_vec()[99] + 1));
            cache.run(tasks, Some(&stream), |(), lease| launch(&stream, lease, add)).unwrap();
            assert!(
                blocks.iter().all(|it| cache.to_vec(it).unwrap().iter().all(|&byte| byte == 10))
            );
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || work(seed))));
    }
}

#[test]
fn memory_that_is_kept_pins_its_own_block_and_fragments_nothing() {
    for tiers in ALL {
        let cache = Cache::new(options(tiers)).unwrap();
        let blocks: Vec<_> = (0..8).map(|seed| put(&cache, 64 * KIB, seed)).collect();
        let mut kept: Vec<_> =
            cache.acquire(&[], &blocks, None).unwrap().iter().cloned().zip(0..).collect();
        kept.sort_by_key(|(memory, _)| memory.as_ptr());
        let kept: Vec<_> = kept.into_iter().step_by(2).collect();
        let large = put(&cache, BUDGET / 2, 9);
        let refusal =
            cache.acquire(&[cache.zeros(BUDGET / 2 + 1).unwrap()], &[], None).unwrap_err();
        assert!(
            refusal.to_string().contains("256 KiB of the budget of 512 KiB is pinned"),
            "{refusal}"
        );
        let mut stream = cache.device().stream().unwrap();
        stream.fill(&kept[0].0, 7).and_then(|()| stream.finish()).unwrap();
        let changed = kept[0].1;
        drop(kept);
        drop(put(&cache, BUDGET, 0));
        assert!(cache.to_vec(&large).unwrap() == pattern(BUDGET / 2, 9));
        for (block, seed) in blocks.iter().zip(0..) {
            let expected =
                if seed == changed { vec![7; 64 * KIB] } else { pattern(64 * KIB, seed) };
            assert!(cache.to_vec(block).unwrap() == expected);
        }
    }
}

#[test]
fn tensors_stream_from_any_offset_of_a_checkpoint_that_is_never_written() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let contents: Vec<_> = (0..8).map(|seed| pattern(100 * KIB + 2 * seed + 1, seed)).collect();
    let views = contents.iter().map(|it| TensorView::new(Dtype::U8, vec![it.len()], it).unwrap());
    let bytes =
        safetensors::serialize((0..).map(|at: u8| at.to_string()).zip(views), None).unwrap();
    let path = folder.path().join("model.safetensors");
    std::fs::write(&path, &bytes).unwrap();
    let checkpoint = Checkpoint::open([folder.path()]).unwrap();
    for tiers in ALL {
        let cache = Cache::new(options(tiers)).unwrap();
        let blocks: Vec<_> =
            checkpoint.tensors().map(|it| cache.stream(vec![it.whole()]).unwrap()).collect();
        let mut stream = cache.device().stream().unwrap();
        assert!(cache.to_vec(&blocks[7]).unwrap() == contents[7]);
        stream.fill(&cache.acquire(&[], &blocks[..1], Some(&stream)).unwrap()[0], 1).unwrap();
        stream.finish().unwrap();
        for at in (1..8).cycle().take(21) {
            let lease = cache.acquire(&blocks[at..=at], &[], Some(&stream)).unwrap();
            assert!(stream.download(&lease[0]).unwrap() == contents[at]);
        }
        assert!(cache.to_vec(&blocks[0]).unwrap().iter().all(|&byte| byte == 1));
    }
    assert!(std::fs::read(&path).unwrap() == bytes);
}

#[test]
fn a_gpu_over_a_short_host_budget_reads_from_files_only_what_fits_in_neither() {
    let mut options = options(Tiers::GpuOverFiles);
    options.device = simulated::new(Behaviour { delay: Duration::ZERO, ..Behaviour::default() });
    let cache = Cache::new(options).unwrap();
    let blocks: Vec<_> = (0..80).map(|seed| put(&cache, BUDGET / 50, seed)).collect();
    let sweep = |passes: usize| {
        let tasks = blocks.iter().cycle().take(80 * passes).map(|it| Task::new(()).read(it));
        cache.run(tasks, None, |(), _| ()).and_then(|_| cache.stats()).unwrap()
    };
    cache.flush().unwrap();
    let (before, after) = (sweep(6), sweep(6));
    let from_files = after.host.unwrap().bytes_in - before.host.unwrap().bytes_in;
    assert!(
        from_files * 5 < after.bytes_in - before.bytes_in,
        "{from_files} bytes came from files"
    );
}

#[test]
fn a_failed_or_full_gpu_is_a_typed_error() {
    let mut small = options(Tiers::GpuOverHost);
    simulated::change(small.device, |it| it.capacity_bytes = BUDGET);
    let cache = Cache::new(small.clone()).unwrap();
    small.budget_bytes = 256;
    assert_eq!(Cache::new(small).unwrap_err().kind(), ErrorKind::Resource);

    let blocks: Vec<_> = (0..8).map(|seed| put(&cache, 128 * KIB, seed)).collect();
    simulated::change(cache.device(), |it| it.has_failed = true);
    let tasks = blocks.iter().map(|it| Task::new(()).write(it));
    assert_eq!(cache.run(tasks, None, |(), _| ()).unwrap_err().kind(), ErrorKind::Device);
    cache.close().unwrap();
}

#[test]
fn closing_waits_for_write_backs_and_gives_everything_back() {
    for tiers in ALL {
        let mut options = options(tiers);
        options.name = format!("closing {tiers:?}");
        if options.device != Device::Cpu {
            simulated::change(options.device, |it| it.delay = Duration::from_millis(5));
        }
        let cache = Cache::new(options.clone()).unwrap();
        let holds = || {
            ledger::usage()
                .unwrap()
                .rows
                .iter()
                .flat_map(|row| &row.holders)
                .any(|it| it.0 == options.name)
        };
        let blocks: Vec<_> = (0..8).map(|seed| put(&cache, 64 * KIB, seed)).collect();
        assert!(holds());
        cache.close().unwrap();
        assert_eq!(cache.stats().unwrap().bytes_out, 64 * KIB as u64);
        assert!(!holds(), "{tiers:?}");
        assert_eq!(cache.acquire(&blocks, &[], None).unwrap_err().kind(), ErrorKind::Access);
    }
}
