//! The Rust caller of `benchmarks/everything.py`, which gives it a job and then orders, a line each.

use std::io::stdin;
use std::thread;

use rustix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use tensorweir::{
    Blocks, DType, Engine, EngineOptions, Handle, Memory, Op, Path, Selection, Spans, Tensor,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
struct Job {
    handle: Vec<u8>,
    remote: Vec<u64>,
    local: Vec<u64>,
    lengths: Vec<u64>,
    setting: String,
    form: String,
    buffer_bytes: usize,
    threads: usize,
    repeats: usize,
}

impl Job {
    /// One thread's read, and the pieces that it fills.
    fn prepare(&self) -> Result<(Op, Vec<Memory>)> {
        let buffer = match self.setting.as_str() {
            "pool" => Tensor::zeros([self.buffer_bytes], DType::U8, "buffer")?,
            _ => Tensor::from(vec![1; self.buffer_bytes]),
        };
        let piece = |(&at, &len)| buffer.memory().slice(at as usize..(at + len) as usize);
        let pieces: Option<Vec<_>> = self.local.iter().zip(&self.lengths).map(piece).collect();
        let (pieces, size) = (pieces.ok_or("a piece is outside the buffer")?, self.lengths[0]);
        let indices = |offsets: &[u64]| offsets.iter().map(|at| at / size).collect::<Vec<_>>();
        let (tensors, selection): (Vec<_>, Selection) = match self.form.as_str() {
            "tensors" => (pieces.iter().cloned().map(Tensor::from).collect(), Selection::Whole),
            "spans" => (vec![buffer], Spans::new(&self.remote, &self.local, &self.lengths)?.into()),
            _ => (
                vec![buffer],
                Blocks::new(size, indices(&self.remote), indices(&self.local))?.into(),
            ),
        };
        Ok((Op::read(&Handle::from_bytes(&self.handle)?, tensors).select(selection), pieces))
    }
}

/// Python's `time.monotonic`.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

fn digest(pieces: &[Memory]) -> u32 {
    let (mut hasher, mut part) = (crc32fast::Hasher::new(), vec![0; 1 << 20]);
    for piece in pieces {
        for at in (0..piece.len_bytes()).step_by(part.len()) {
            let len = part.len().min(piece.len_bytes() - at);
            piece.read(at, &mut part[..len]);
            hasher.update(&part[..len]);
        }
    }
    hasher.finalize()
}

fn main() -> Result<()> {
    if !std::env::args().any(|argument| argument == "--serve") {
        println!("benchmarks/everything.py runs this.");
        return Ok(());
    }
    let mut lines = stdin().lines();
    let job: Job = serde_json::from_str(&lines.next().ok_or("there is no job")??)?;
    let mut options = EngineOptions::default();
    options.transports.retain(|&path| job.setting != "tcp" || path == Path::Tcp);
    let engine = Engine::with_options(options)?;
    let reads = (0..job.threads).map(|_| job.prepare()).collect::<Result<Vec<_>>>()?;
    let repeat = |op: &Op| {
        let read = |_| engine.submit([op.clone()], None)?.wait();
        (0..job.repeats).try_for_each(read).expect("the owner is alive");
    };
    println!("null");
    for line in lines {
        if line? == "digests" {
            println!("{:?}", reads.iter().map(|(_, pieces)| digest(pieces)).collect::<Vec<_>>());
            continue;
        }
        let start = now();
        thread::scope(|scope| {
            for (op, _) in &reads[1..] {
                scope.spawn(|| repeat(op));
            }
            repeat(&reads[0].0);
        });
        println!("[{start}, {}]", now());
    }
    Ok(())
}
