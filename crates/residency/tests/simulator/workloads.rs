//! What the simulator runs.

/// Blocks, and tasks that each read some and write some.
#[derive(Clone, Default)]
pub struct Workload {
    pub name: String,
    pub sizes: Vec<u64>,
    /// Each block of a task, and whether it is written.
    pub tasks: Vec<Vec<(u32, bool)>>,
    /// Whether tasks are told ahead, or come one at a time.
    pub is_announced: bool,
    /// Whether the cache may look for an order in them.
    pub is_ordered: bool,
}

const MIB: u64 = 1 << 20;

/// A seeded generator.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        (self.0 >> 33) % bound
    }
}

impl Workload {
    pub fn new(name: &str, sizes: Vec<u64>, tasks: Vec<Vec<(u32, bool)>>) -> Self {
        Self { name: name.to_owned(), sizes, tasks, is_announced: true, is_ordered: true }
    }

    pub fn one_at_a_time(self) -> Self {
        Self { name: format!("{}, untold", self.name), is_announced: false, ..self }
    }

    pub fn total_bytes(&self) -> u64 {
        self.sizes.iter().sum()
    }
}

pub fn sweep(writes: bool) -> Workload {
    let tasks = (0..20).flat_map(|_| 0..400).map(|id| vec![(id, writes)]).collect();
    Workload::new(if writes { "in-place sweep" } else { "read sweep" }, vec![MIB; 400], tasks)
}

/// Right-looking, on the lower triangle.
pub fn cholesky() -> Workload {
    const TILES: u32 = 32;
    let tile = |row: u32, column: u32| row * (row + 1) / 2 + column;
    let mut tasks = Vec::new();
    for k in 0..TILES {
        tasks.push(vec![(tile(k, k), true)]);
        tasks.extend((k + 1..TILES).map(|i| vec![(tile(k, k), false), (tile(i, k), true)]));
        for i in k + 1..TILES {
            let update = |j| vec![(tile(i, k), false), (tile(j, k), false), (tile(i, j), true)];
            tasks.extend((k + 1..=i).map(update));
        }
    }
    Workload::new("cholesky", vec![MIB; tile(TILES, 0) as usize], tasks)
}

/// The matrices of Llama 3 8B, one token after another.
pub fn decoding() -> Workload {
    let layers = [32, 8, 8, 32, 112, 112, 112].repeat(32);
    let sizes: Vec<_> =
        [&[1002], &layers[..], &[1002]].concat().iter().map(|it| it * MIB).collect();
    let tasks = (0..40).flat_map(|_| 0..sizes.len() as u32).map(|id| vec![(id, false)]).collect();
    Workload::new("decoding", sizes, tasks).one_at_a_time()
}

/// Forward and backward through layers, a tenth of which are skipped at random.
pub fn training(seed: u64) -> Workload {
    let (mut random, mut tasks) = (Random(seed), Vec::new());
    for _ in 0..20 {
        let layers: Vec<u32> = (0..50).filter(|_| random.below(10) > 0).collect();
        let forward: Vec<_> = layers.iter().flat_map(|layer| 7 * layer..7 * layer + 7).collect();
        tasks.extend(forward.iter().chain(forward.iter().rev()).map(|&id| vec![(id, false)]));
    }
    Workload::new("training with skips", vec![MIB; 350], tasks).one_at_a_time()
}

/// Conversations that return at random, each reading its history and adding to it.
pub fn conversations(seed: u64) -> Workload {
    let (mut random, mut tasks, mut count) = (Random(seed), Vec::new(), 1);
    let mut histories: Vec<Vec<u32>> = Vec::new();
    for _ in 0..2000 {
        let age = random.below(200) as usize;
        let is_new = random.below(3) == 0 || age >= histories.len();
        let mut history =
            if is_new { vec![0] } else { histories.remove(histories.len() - 1 - age) };
        let added = 1 + random.below(12) as u32;
        history.extend(count..count + added);
        count += added;
        tasks.extend(history.iter().map(|&id| vec![(id, false)]));
        histories.push(history);
    }
    Workload::new("conversations", vec![MIB; count as usize], tasks).one_at_a_time()
}
