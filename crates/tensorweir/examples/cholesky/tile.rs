//! The arithmetic on square tiles, which are stored by rows.

use tensorweir::Memory;

/// A tile's side.
pub const SIDE: usize = 256;
pub const TILE_BYTES: usize = SIDE * SIDE * size_of::<f64>();

pub type Tile = Vec<[f64; SIDE]>;

/// Copying a tile costs far less than multiplying it, and needs no `unsafe`.
pub fn read(memory: &Memory) -> Tile {
    let mut bytes = [[0; 8]; SIDE];
    let row = |index| {
        memory.read(index * SIDE * 8, bytes.as_flattened_mut());
        bytes.map(f64::from_ne_bytes)
    };
    (0..SIDE).map(row).collect()
}

pub fn write(memory: &Memory, tile: &Tile) {
    for (index, row) in tile.iter().enumerate() {
        memory.write(index * SIDE * 8, row.map(f64::to_ne_bytes).as_flattened());
    }
}

/// Several sums side by side, so that it is vectorised.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// Replaces `a` with the lower triangle L for which L Lᵀ = a.
pub fn factor(a: &mut Tile) {
    for i in 0..SIDE {
        for j in 0..=i {
            let rest = a[i][j] - dot(&a[i][..j], &a[j][..j]);
            a[i][j] = if i == j { rest.sqrt() } else { rest / a[j][j] };
        }
        a[i][i + 1..].fill(0.0);
    }
}

/// Replaces `b` with the X for which X lᵀ = b.
pub fn solve(l: &Tile, b: &mut Tile) {
    for row in b {
        for j in 0..SIDE {
            row[j] = (row[j] - dot(&row[..j], &l[j][..j])) / l[j][j];
        }
    }
}

/// c -= a bᵀ
pub fn update(a: &Tile, b: &Tile, c: &mut Tile) {
    for (a, c) in a.iter().zip(c) {
        c.iter_mut().zip(b).for_each(|(c, b)| *c -= dot(a, b));
    }
}
