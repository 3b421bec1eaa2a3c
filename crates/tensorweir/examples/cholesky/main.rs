//! Factors a matrix that is larger than its budget of memory, and checks the result.
//!
//! `cargo run --release --example cholesky [-- TILES_A_SIDE [BUDGET]]`

mod tile;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use tensorweir::residency::{Block, Cache, Options, Task};
use tensorweir::{Bytes, parse_size};
use tile::{SIDE, TILE_BYTES, Tile};

const MAX_TILES: usize = 1024;

/// Symmetric and positive definite.
fn element(row: usize, column: usize) -> f64 {
    1.0 / (1 + row.abs_diff(column)) as f64 + if row == column { 1.0 } else { 0.0 }
}

/// The lower triangle of the matrix.
fn make(cache: &Cache, count: usize) -> tensorweir::Result<Vec<Vec<Block>>> {
    let row = |i| (0..=i).map(|_| cache.zeros(TILE_BYTES)).collect();
    let tiles: Vec<Vec<_>> = (0..count).map(row).collect::<Result<_, _>>()?;
    let places = (0..count).flat_map(|i| (0..=i).map(move |j| (i, j)));
    cache.run(
        places.map(|(i, j)| Task::new((i, j)).write(&tiles[i][j])),
        None,
        |(i, j), lease| {
            let row = |y| std::array::from_fn(|x| element(i * SIDE + y, j * SIDE + x));
            tile::write(&lease[0], &(0..SIDE).map(row).collect());
        },
    )?;
    Ok(tiles)
}

/// Each task reads some tiles and changes one. The cache sees them coming, and moves tiles to suit.
fn factor(cache: &Cache, tiles: &[Vec<Block>]) -> tensorweir::Result<()> {
    type Kernel = fn(&[Tile], &mut Tile);
    let task = |kernel: Kernel| Task::new(kernel);
    let count = tiles.len();
    let tasks = (0..count).flat_map(|k| {
        let diagonal = task(|_, a| tile::factor(a)).write(&tiles[k][k]);
        let column = (k + 1..count).map(move |i| {
            task(|read, b| tile::solve(&read[0], b)).read(&tiles[k][k]).write(&tiles[i][k])
        });
        let rest = (k + 1..count).flat_map(move |i| (k + 1..=i).map(move |j| (i, j)));
        let updates = rest.map(move |(i, j)| {
            let update = task(|read, c| tile::update(&read[0], &read[1], c));
            update.read(&tiles[i][k]).read(&tiles[j][k]).write(&tiles[i][j])
        });
        std::iter::once(diagonal).chain(column).chain(updates)
    });
    let ran = cache.run(tasks, None, |kernel, lease| {
        let mut read: Vec<_> = lease.iter().map(tile::read).collect();
        let mut written = read.pop().expect("each task writes a tile");
        kernel(&read, &mut written);
        tile::write(&lease[read.len()], &written);
    });
    ran.map(drop)
}

/// The largest error in the last row of L Lᵀ, which depends on every tile.
fn residual(cache: &Cache, tiles: &[Vec<Block>]) -> tensorweir::Result<f64> {
    let (last, mut row) = (&tiles[tiles.len() - 1], vec![0.0; tiles.len() * SIDE]);
    let tasks = tiles.iter().enumerate().flat_map(|(i, own)| {
        own.iter().zip(last).map(move |(own, last)| Task::new(i).read(own).read(last))
    });
    cache.run(tasks, None, |i, lease| {
        let (own, last) = (tile::read(&lease[0]), tile::read(&lease[1]));
        (0..SIDE).for_each(|y| row[i * SIDE + y] += tile::dot(&own[y], &last[SIDE - 1]));
    })?;
    let errors = row.iter().enumerate().map(|(at, sum)| (sum - element(row.len() - 1, at)).abs());
    Ok(errors.max_by(f64::total_cmp).unwrap_or(0.0))
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let count = arguments.next().map_or(Some(16), |it| it.trim().parse().ok());
    let count = count.filter(|it| (1..=MAX_TILES).contains(it));
    let count = count.ok_or(format!("the tiles on a side must number from 1 to {MAX_TILES}"))?;
    let total_bytes = (count * (count + 1) / 2 * TILE_BYTES) as u64;
    let usual_bytes = (total_bytes / 4).max(3 * TILE_BYTES as u64);
    let budget_bytes = arguments.next().map_or(Ok(usual_bytes), |it| parse_size(&it))?;

    let cache = Cache::new(Options::new(budget_bytes))?;
    let tiles = make(&cache, count)?;
    let start = Instant::now();
    factor(&cache, &tiles)?;
    let (took, stats, side) = (start.elapsed(), cache.stats()?, count * SIDE);
    println!("factored {side} x {side} ({}) within {}", Bytes(total_bytes), Bytes(budget_bytes));
    println!("took {took:.2?}, and waited {:.2?} for tiles", stats.stall_time);
    println!("{} in, {} out", Bytes(stats.bytes_in), Bytes(stats.bytes_out));

    let error = residual(&cache, &tiles)?;
    println!("largest error {error:.1e}");
    if error < 1e-10 { Ok(()) } else { Err("the result is wrong".into()) }
}

fn main() -> ExitCode {
    run()
        .map_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn the_factor_is_right_in_a_budget_of_three_tiles() -> tensorweir::Result<()> {
    let cache = Cache::new(Options::new(3 * TILE_BYTES as u64))?;
    let tiles = make(&cache, 4)?;
    factor(&cache, &tiles)?;
    assert!(residual(&cache, &tiles)? < 1e-10);
    Ok(())
}
