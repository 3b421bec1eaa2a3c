//! Judges histories by the promises in `docs/faults.md`. It knows nothing of Tensorweir's code, and a
//! violation starts with the promise that was broken.

/// Returns a violation unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($violation:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($violation)*));
        }
    };
}

mod deal;
mod team;
mod tests;
mod timeline;

use std::collections::HashSet;

pub use deal::deal;
pub use team::team;
pub use timeline::Timeline;

use crate::history::{Counts, Outcome, Who};
use crate::script::{Chores, noise};

pub type Verdict<T = ()> = Result<T, String>;

/// The path between two workers.
pub fn path(one: Who, other: Who) -> &'static str {
    let (one, other) = (one.seat(), other.seat());
    if one.host != other.host || one.is_tcp_only || other.is_tcp_only { "tcp" } else { "shm" }
}

/// Demands that each byte be what one of the images has there.
fn compare(seen: &[u8], images: &[Vec<u8>], what: &str) -> Verdict {
    const PAGE_BYTES: usize = 4096;
    let len_bytes = images[0].len();
    ensure!(seen.len() == len_bytes, "{what}: it has {} bytes, not {len_bytes}", seen.len());
    let pages = (0..len_bytes).step_by(PAGE_BYTES).map(|at| at..len_bytes.min(at + PAGE_BYTES));
    let mixed = pages.filter(|it| images.iter().all(|image| image[it.clone()] != seen[it.clone()]));
    let mut wrong = mixed.flatten().filter(|&at| images.iter().all(|image| image[at] != seen[at]));
    match wrong.next() {
        Some(first) => {
            Err(format!("{what}: byte {first} is wrong, and {} after it", wrong.count()))
        }
        None => Ok(()),
    }
}

/// No fault excuses a cache, which needs no peer.
pub fn chores(Chores { blocks, copies }: &Chores, outcome: &Outcome) -> Verdict {
    ensure!(outcome.bytes.len() == blocks.len(), "a cache keeps its blocks: the run failed");
    let mut blocks: Vec<_> =
        blocks.iter().map(|&(seed, len_bytes)| noise(seed, len_bytes)).collect();
    for &([(from, from_at), (to, to_at)], len_bytes) in copies {
        let bytes = blocks[from][from_at..][..len_bytes].to_vec();
        blocks[to][to_at..][..len_bytes].copy_from_slice(&bytes);
    }
    let mut pairs = outcome.bytes.iter().zip(blocks);
    pairs.try_for_each(|(seen, block)| compare(&seen.0, &[block], "a cache keeps its blocks"))
}

/// Notifications that came after their deals, which each of the `unsettled` may do once.
pub fn strays(who: Who, came: &[(u64, u32)], unsettled: &mut HashSet<(Who, u64, u32)>) -> Verdict {
    for &(deal, number) in came {
        ensure!(
            unsettled.remove(&(who, deal, number)),
            "exactly once: {number} of deal {deal} came again"
        );
    }
    Ok(())
}

/// Compares two readings of each thread's activity.
pub fn idle(before: &Counts, after: &Counts) -> Verdict {
    ensure!(!after.is_empty(), "idle is free: no thread could be watched");
    let woken: Vec<_> = after.keys().filter(|&it| before.get(it) != after.get(it)).collect();
    ensure!(woken.is_empty(), "idle is free: {woken:?} ran");
    Ok(())
}

pub fn leaks(who: Who, baseline: &Counts, held: &Counts) -> Verdict {
    let has_grown = |(name, amount)| amount > baseline.get::<String>(name).unwrap_or(&0);
    ensure!(
        !held.iter().any(has_grown),
        "nothing leaks: {who:?} held {baseline:?}, and now {held:?}"
    );
    Ok(())
}
