//! Timing each size, and reporting it.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use clap::value_parser;
use serde::Serialize;
use serde_json::json;
use tensorweir_memory::Count;

use super::{Buffer, Client, Direction, Place};
use crate::cli::output::{self, Outcome, Progress};
use crate::cli::units;
use crate::{Blocks, Bytes, Error, Op, Path, Result, Transfer, limits};

/// Transfers in flight have bytes of their own, and no more than this unless one alone is larger.
const WINDOW_BYTES: u64 = 256 << 20;
/// The most transfers in one measurement, each of whose times may be kept.
const MAX_TRANSFERS: u64 = 10_000_000;

#[derive(clap::Args)]
#[group(id = "sweep")]
pub(super) struct Options {
    /// Sizes such as 4k,1MiB; A..B doubles from A to B. 4k and 4KiB are 4,096, and 4kB is 4,000
    #[arg(short, long, alias = "size", num_args = 1.., default_value = "256..64MiB")]
    sizes: Vec<String>,
    /// Move this many blocks of each size in one transfer, in shuffled order
    #[arg(short, long, value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u64).range(1..=limits::MAX_SELECTED as u64))]
    blocks: u64,
    /// What the client does
    #[arg(short, long, value_delimiter = ',', default_value = "read,write", ignore_case = true)]
    op: Vec<Direction>,
    /// Where the tensors are: pool, plain (as from malloc), cuda or cuda:N
    #[arg(short, long, value_name = "KIND", default_value = "pool")]
    memory: Place,
    /// Where the server's are [default: as --memory]
    #[arg(long, value_name = "KIND")]
    remote_memory: Option<Place>,
    /// Transfers in flight while bandwidth is measured, as far as 256 MiB allows
    #[arg(long, value_name = "COUNT", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u64).range(1..=4096))]
    depth: u64,
    /// How long each measurement runs
    #[arg(short, long, value_name = "TIME", default_value = "100ms")]
    #[arg(value_parser = units::duration)]
    duration: Duration,
    /// How many transfers each measurement makes, instead of --duration
    #[arg(short = 'n', long, value_name = "COUNT", conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_TRANSFERS))]
    iterations: Option<u64>,
}

/// The figures of one direction and size.
#[derive(Serialize)]
struct Row {
    op: Direction,
    size_bytes: u64,
    blocks: u64,
    /// Every path that a transfer took.
    paths: Vec<&'static str>,
    median_us: f64,
    p99_us: f64,
    depth: u64,
    transfers: u64,
    seconds: f64,
    transfers_per_second: f64,
    bytes_per_second: f64,
}

/// What one measurement saw.
#[derive(Default)]
struct Timing {
    transfers: u64,
    elapsed: Duration,
    /// Kept only when transfers run one at a time.
    each_us: Vec<f32>,
    paths: Vec<Path>,
}

pub(super) struct Sweep<'a> {
    options: &'a Options,
    sizes: Vec<u64>,
}

impl<'a> Sweep<'a> {
    pub(super) fn new(options: &'a Options) -> Result<Self> {
        let sizes = units::sizes(&options.sizes.join(" "))?;
        let fits = |size: u64| size.checked_mul(options.blocks).is_some_and(|it| it < 1 << 60);
        match sizes.iter().find(|&&size| !fits(size)) {
            Some(&size) => Err(Error::invalid(format_args!(
                "{} x {} is more than any machine has",
                Count(options.blocks),
                Bytes(size)
            ))),
            None => Ok(Self { options, sizes }),
        }
    }

    fn depth(&self, size: u64) -> u64 {
        let Options { blocks, depth, iterations, .. } = *self.options;
        let room = (WINDOW_BYTES / (size * blocks)).min(limits::MAX_SELECTED as u64 / blocks);
        room.clamp(1, depth.min(iterations.unwrap_or(depth)))
    }

    /// The client's, which is long enough for every size.
    pub(super) fn buffer(&self) -> Result<Buffer> {
        let needs = self.sizes.iter().map(|&size| size * self.options.blocks * self.depth(size));
        Buffer::new(self.options.memory, needs.max().unwrap_or_default() as usize)
    }

    pub(super) fn remote_place(&self) -> Place {
        self.options.remote_memory.unwrap_or(self.options.memory)
    }

    /// One operation for each place in flight. Together they cover the start of the buffers.
    fn ops(&self, client: &Client, direction: Direction, size: u64) -> Result<Vec<Op>> {
        let (blocks, shuffler) = (self.options.blocks, RandomState::new());
        let op = |slot| {
            let mut indices: Vec<_> = (slot * blocks..(slot + 1) * blocks).collect();
            indices.sort_by_cached_key(|index| shuffler.hash_one(index));
            Ok(client.op(direction).select(Blocks::new(size, &indices, &indices)?))
        };
        (0..self.depth(size)).map(op).collect()
    }

    /// Keeps all of `ops` in flight, each again as soon as it has ended, until `is_enough`.
    fn time(client: &Client, ops: &[Op], is_enough: impl Fn(&Timing) -> bool) -> Result<Timing> {
        let (mut timing, mut flying) = (Timing::default(), VecDeque::<Transfer>::new());
        let (mut turns, start) = (ops.iter().cycle(), Instant::now());
        loop {
            while flying.len() < ops.len()
                && (timing.transfers < ops.len() as u64 || !is_enough(&timing))
            {
                flying.push_back(client.engine().submit(turns.next().cloned(), None)?);
                timing.transfers += 1;
            }
            let Some(oldest) = flying.pop_front() else { return Ok(timing) };
            oldest.wait().inspect_err(|_| flying.iter().for_each(Transfer::cancel))?;
            let before = std::mem::replace(&mut timing.elapsed, start.elapsed());
            if ops.len() == 1 {
                timing.each_us.push((timing.elapsed - before).as_secs_f32() * 1e6);
            }
            timing.paths.extend(oldest.path().filter(|path| !timing.paths.contains(path)));
        }
    }

    fn measure(&self, client: &Client, direction: Direction, size: u64) -> Result<Row> {
        let Options { blocks, duration, iterations, .. } = *self.options;
        let (ops, len_bytes) = (self.ops(client, direction, size)?, size * blocks);
        let is_enough = |so_far: &Timing| {
            so_far.transfers >= iterations.unwrap_or(MAX_TRANSFERS)
                || (iterations.is_none() && so_far.elapsed >= duration)
        };
        let checked = |ops: &[Op]| {
            let covered = len_bytes as usize * ops.len();
            client.checked(direction, covered, || Self::time(client, ops, is_enough))
        };
        // Mapping, registering and connecting are not what is measured.
        Self::time(client, &ops, |_| true)?;
        let mut alone = checked(&ops[..1])?;
        alone.each_us.sort_unstable_by(f32::total_cmp);
        let together = (ops.len() > 1).then(|| checked(&ops)).transpose()?;
        let Timing { transfers, elapsed, paths, .. } = together.as_ref().unwrap_or(&alone);

        let percentile = |part: usize| {
            let nanoseconds = alone.each_us[alone.each_us.len() * part / 100] * 1e3;
            f64::from(nanoseconds.round()) / 1e3
        };
        let was_taken = |path: &&Path| paths.contains(path) || alone.paths.contains(path);
        let transfers_per_second = *transfers as f64 / elapsed.as_secs_f64();
        Ok(Row {
            op: direction,
            size_bytes: size,
            blocks,
            paths: Path::ALL.iter().filter(was_taken).map(|path| path.name()).collect(),
            median_us: percentile(50),
            p99_us: percentile(99),
            depth: ops.len() as u64,
            transfers: *transfers,
            seconds: elapsed.as_secs_f64(),
            transfers_per_second,
            bytes_per_second: transfers_per_second * len_bytes as f64,
        })
    }

    pub(super) fn run(&self, client: &Client, json: bool) -> Outcome {
        let (own, its, server) = (self.options.memory, self.remote_place(), client.server());
        let say = |text: &str| if json { Ok(()) } else { output::line(text) };
        let each = match self.options.blocks {
            1 => String::new(),
            blocks => format!("; {} blocks in each transfer", Count(blocks)),
        };
        say(&format!("{own} memory here, and {its} memory of {server}{each}\n"))?;
        let headings =
            ["op", "size", "median us", "p99 us", "depth", "transfers/s", "GB/s", "path"];
        say(&line(headings.map(String::from)))?;

        let progress = Progress::new(self.options.op.len() * self.sizes.len());
        let mut rows = Vec::new();
        for &direction in &self.options.op {
            for &size in &self.sizes {
                let doing = format!("{} of {}", direction.name(), Bytes(size));
                let row = progress.step(doing.clone(), || self.measure(client, direction, size));
                let row = row.map_err(|it| Error::new(it.kind(), format!("{doing}: {it}")))?;
                say(&line(row.cells()))?;
                rows.push(row);
            }
        }
        drop(progress);
        if !json {
            return output::line("\nThe bytes of every measurement were checked.");
        }
        output::json(&json!({
            "memory": own.to_string(),
            "remote_memory": its.to_string(),
            "server_pid": server.pid(),
            "results": rows,
        }))
    }
}

/// Rows are printed as they are measured, so the widths are fixed.
fn line([op, size, median, p99, depth, rate, speed, path]: [String; 8]) -> String {
    format!("{op:<5} {size:>10} {median:>11} {p99:>11} {depth:>6} {rate:>12} {speed:>8}  {path}")
}

impl Row {
    fn cells(&self) -> [String; 8] {
        let rate = self.transfers_per_second;
        [
            self.op.name().to_owned(),
            Bytes(self.size_bytes).to_string(),
            format!("{:.2}", self.median_us),
            format!("{:.2}", self.p99_us),
            self.depth.to_string(),
            if rate < 100.0 { format!("{rate:.1}") } else { Count(rate as u64).to_string() },
            format!("{:.3}", self.bytes_per_second / 1e9),
            self.paths.join("+"),
        ]
    }
}
