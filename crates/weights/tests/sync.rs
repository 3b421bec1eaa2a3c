//! Resharding against an element-by-element reference, and the version protocol.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use proptest::prelude::*;
use tensorweir_memory::device::simulated::{self, Behaviour};
use tensorweir_memory::{ErrorKind, Result};
use tensorweir_transfer::{DType, Engine, Tensor};
use tensorweir_weights::{Placement, Published, Pull, PullOptions, Puller, Shard, Weight};

/// Long enough for a pull that wrongly did not wait to have shown it.
const A_WHILE: Duration = Duration::from_millis(30);

fn filled(shape: &[usize], byte: u8) -> Tensor {
    let tensor = Tensor::empty(shape, DType::U8, "test").unwrap();
    tensor.memory().fill(byte);
    tensor
}

fn pull(engine: &Engine, ranks: &[Published], target: &[Weight]) -> Result<Pull> {
    let puller = Puller::new(ranks.iter().map(|rank| rank.manifest().clone()))?;
    puller.pull(engine, target, PullOptions::default())
}

/// A mesh's dimensions: the tensor's dimension that each divides, if any, its size and split factor.
type Mesh = Vec<(Option<usize>, usize, usize)>;

/// Every rank's part of a tensor whose elements are their own positions.
fn distribute(whole: &[usize], mesh: &Mesh) -> Vec<Weight> {
    fn chunk(of: &[usize], count: usize, index: usize) -> &[usize] {
        of.chunks(of.len().div_ceil(count).max(1)).nth(index).unwrap_or_default()
    }
    let part = |mut rank: usize| {
        let mut held: Vec<Vec<_>> = whole.iter().map(|&len| (0..len).collect()).collect();
        let mut shards = Vec::new();
        for &(dim, count, split_factor) in mesh {
            let index = rank % count;
            rank /= count;
            let Some(dim) = dim.filter(|&dim| dim < whole.len()) else { continue };
            let piece =
                |piece| chunk(chunk(&held[dim], split_factor, piece), count, index).to_vec();
            held[dim] = (0..split_factor).flat_map(piece).collect();
            shards.push(Shard { dim, count, index, split_factor });
        }
        let positions = held.iter().zip(whole).fold(vec![0], |outer, (indices, len)| {
            outer.iter().flat_map(|at| indices.iter().map(move |index| at * len + index)).collect()
        });
        let bytes: Vec<_> =
            positions.iter().flat_map(|&at| (at as u32 + 1).to_ne_bytes()).collect();
        let shape: Vec<_> = held.iter().map(Vec::len).collect();
        let tensor = Tensor::new(bytes.into(), shape, DType::U32).unwrap();
        Weight::new("w", &tensor).placed(Placement::Sharded { whole: whole.to_vec(), shards })
    };
    (0..mesh.iter().map(|it| it.1).product()).map(part).collect()
}

fn check_resharding(engine: &Engine, whole: &[usize], from: &Mesh, to: &Mesh) {
    let publish = |weight| Published::new(engine, &[weight], 3).unwrap();
    let ranks: Vec<_> = distribute(whole, from).into_iter().map(publish).collect();
    for weight in distribute(whole, to) {
        let memory = weight.tensor.memory().clone();
        let expected = memory.to_vec();
        memory.fill(0);
        let pull = pull(engine, &ranks, &[weight]).unwrap();
        assert_eq!((pull.wait().unwrap(), pull.len_bytes()), (3, expected.len() as u64));
        assert!(memory.to_vec() == expected);
    }
}

#[test]
fn any_sharding_fills_any_other() {
    let engine = Engine::new().unwrap();
    let mesh = || prop::collection::vec((prop::option::of(0..3usize), 1..4usize, 1..4usize), 0..3);
    let whole = prop::collection::vec(0..12usize, 0..5);
    proptest!(|(whole in whole, from in mesh(), to in mesh())| {
        check_resharding(&engine, &whole, &from, &to);
    });
}

#[test]
fn millions_of_rows_and_large_replicas_are_divided() {
    let engine = Engine::new().unwrap();
    check_resharding(&engine, &[(1 << 20) + 7, 2], &vec![(Some(1), 2, 1), (None, 2, 1)], &vec![]);
}

#[test]
fn replicas_share_one_large_tensor_evenly() {
    let engine = Engine::new().unwrap();
    let publish = |byte| Published::new(&engine, &[Weight::new("w", &filled(&[4 << 20], byte))], 0);
    let (ranks, target) = ([1, 2].map(|byte| publish(byte).unwrap()), filled(&[4 << 20], 0));
    pull(&engine, &ranks, &[Weight::new("w", &target)]).unwrap().wait().unwrap();
    let bytes = target.memory().to_vec();
    assert_eq!([1, 2].map(|byte| bytes.iter().filter(|&&it| it == byte).count()), [2 << 20; 2]);
}

/// Two ranks with half of a tensor each, and a worker that wants all of it.
struct Job {
    engine: Engine,
    halves: [Tensor; 2],
    ranks: [Published; 2],
    target: Tensor,
}

impl Job {
    fn new(half_bytes: usize) -> Self {
        let (engine, halves) = (Engine::new().unwrap(), [0, 0].map(|it| filled(&[half_bytes], it)));
        let ranks = [0, 1].map(|rank| {
            let weight = Weight::new("w", &halves[rank]).placed(Placement::at([rank * half_bytes]));
            Published::new(&engine, &[weight], 0).unwrap()
        });
        Self { engine, halves, ranks, target: filled(&[2 * half_bytes], 255) }
    }

    fn step(&self, rank: usize, version: u64, byte: u8) {
        let update = self.ranks[rank].update(version).unwrap();
        self.halves[rank].memory().fill(byte);
        update.finish();
    }

    fn pull(&self) -> Pull {
        pull(&self.engine, &self.ranks, &[Weight::new("w", &self.target)]).unwrap()
    }

    fn has(&self, byte: u8) -> bool {
        self.target.memory().to_vec().iter().all(|&it| it == byte)
    }
}

#[test]
fn pulls_that_race_with_updates_yield_whole_versions() {
    let (job, is_over) = (Job::new(1 << 20), AtomicBool::new(false));
    let versions: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            for version in (1..).take_while(|_| !is_over.load(Relaxed)) {
                (0..2).for_each(|rank| job.step(rank, version, version as u8));
                std::thread::sleep(Duration::from_micros(version % 20 * 100));
            }
        });
        let pulls = (0..200).map(|_| job.pull().wait().map(|it| (it, job.has(it as u8)))).collect();
        is_over.store(true, Relaxed);
        pulls
    });
    let versions: Vec<_> = versions.into_iter().map(Result::unwrap).collect();
    assert!(versions.iter().all(|&(_, is_whole)| is_whole));
    assert!(versions[0].0 < versions[199].0);
}

#[test]
fn ranks_agree_only_on_the_same_use_of_a_number() {
    for (earlier, version) in [(&[][..], 0), (&[1, 2][..], 0)] {
        let job = Job::new(8);
        earlier.iter().chain([&version]).for_each(|&it| job.step(0, it, 9));
        let pull = job.pull();
        std::thread::sleep(A_WHILE);
        assert!(!pull.is_done() && job.has(255));
        pull.cancel();
        earlier.iter().chain([&version]).for_each(|&it| job.step(1, it, 9));
        assert!(job.pull().wait().unwrap() == version && job.has(9));
    }
}

#[test]
fn an_update_that_is_dropped_fails_pulls_until_another_finishes() {
    let job = Job::new(8);
    drop(job.ranks[1].update(1).unwrap());
    let error = job.pull().wait().unwrap_err();
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("trainer 1 failed"));
    (0..2).for_each(|rank| job.step(rank, 2, 2));
    assert!(job.pull().wait().unwrap() == 2 && job.has(2));
}

#[test]
fn both_sides_wait_for_their_devices_work() {
    let (engine, device) = (Engine::new().unwrap(), simulated::new(Behaviour::default()));
    let late_fill = |tensor: &Tensor, byte| {
        let (mut stream, (release, released)) = (device.stream().unwrap(), mpsc::channel::<()>());
        simulated::run(&stream, std::slice::from_ref(tensor.memory()), move |memories| {
            let _ = released.recv();
            memories[0].fill(byte);
        });
        (release, stream.record().unwrap())
    };
    let [source, target] =
        [(); 2].map(|()| Tensor::empty_on(device, [64], DType::U8, "test").unwrap());
    let published = Published::new(&engine, &[Weight::new("w", &source)], 0).unwrap();
    let puller = Puller::new([published.manifest().clone()]).unwrap();
    for (version, trainer_is_last) in [(1, true), (2, false)] {
        let update = published.update(version).unwrap();
        let (trainer, stepped) = late_fill(&source, version as u8);
        update.finish_after([stepped]);
        let (worker, used) = late_fill(&target, 0);
        let options = PullOptions { after: vec![used], ..PullOptions::default() };
        let pull = puller.pull(&engine, &[Weight::new("w", &target)], options).unwrap();
        let (first, last) = if trainer_is_last { (worker, trainer) } else { (trainer, worker) };
        drop(first);
        std::thread::sleep(A_WHILE);
        assert!(!pull.is_done());
        drop(last);
        assert_eq!(pull.wait().unwrap(), version);
        assert_eq!(
            device.stream().unwrap().download(target.memory()).unwrap(),
            [version as u8; 64]
        );
    }
}
