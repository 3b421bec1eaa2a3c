//! Judges a scope's calls, by working out each rank's results from all the ranks' tokens.

use super::{Timeline, Verdict, compare, path};
use crate::history::{Call, Outcome, Team};
use crate::script::{Batch, Bytes, Shape};

const PROMISE: &str = "an exchange is exact";

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().map(|it| it.to_ne_bytes()).collect::<Vec<_>>().into_flattened()
}

/// A rank's rows and their counts, and whether each rank sent it any.
pub(super) fn dispatched(shape: Shape, batches: &[Batch], rank: usize) -> (Vec<Bytes>, Vec<bool>) {
    let inputs: Vec<_> = batches.iter().map(|it| (it.rows(shape), it.slots(shape))).collect();
    let (mut routed, mut counts, mut has_sent) =
        (Vec::new(), Vec::new(), vec![false; batches.len()]);
    let each = shape.experts / batches.len();
    for expert in rank * each..(rank + 1) * each {
        let before = routed.len();
        for (source, (rows, slots)) in inputs.iter().enumerate() {
            for slot in (0..slots.len()).filter(|&slot| slots[slot].0 == expert as i64) {
                routed
                    .extend_from_slice(&rows[slot / shape.top_k * shape.hidden..][..shape.hidden]);
                has_sent[source] |= source != rank;
            }
        }
        counts.extend((((routed.len() - before) / shape.hidden) as u32).to_ne_bytes());
    }
    (vec![Bytes(bytes(&routed)), Bytes(counts)], has_sent)
}

pub(super) fn combined(shape: Shape, batch: Batch) -> Vec<Bytes> {
    let mut rows = batch.rows(shape);
    for (row, slots) in rows.chunks_mut(shape.hidden).zip(batch.slots(shape).chunks(shape.top_k)) {
        let factor: f32 = slots.iter().map(|&(expert, weight)| (expert + 1) as f32 * weight).sum();
        row.iter_mut().for_each(|value| *value *= factor);
    }
    vec![Bytes(bytes(&rows))]
}

pub fn team(team: &Team, timeline: &Timeline) -> Verdict {
    let mut may_be_out_of_step = false;
    for (call, outcomes) in &team.calls {
        for (rank, outcome) in outcomes.iter().enumerate() {
            let Some(outcome) = outcome else { continue };
            let mut parties = team.ranks.clone();
            parties.swap(0, rank);
            timeline.check_prompt(&parties, outcome, None)?;
            let is_explained = match outcome.failure.as_ref().map(|failure| &*failure.kind) {
                None => check_results(team, call, rank, outcome).map(|()| true)?,
                Some("PeerLost" | "PeerSilent" | "TimedOut") => {
                    timeline.excuses_loss(&parties, outcome)
                }
                Some("Mismatch") => may_be_out_of_step,
                Some(_) => false,
            };
            ensure!(
                is_explained,
                "a scope stays usable: nothing explains the failure of {:.4}",
                outcome.from
            );
        }
        let mut failures = outcomes.iter().flatten().filter_map(|it| it.failure.as_ref());
        may_be_out_of_step = failures.any(|failure| failure.kind != "Mismatch");
    }
    Ok(())
}

fn check_results(team: &Team, call: &Call, rank: usize, outcome: &Outcome) -> Verdict {
    let expected = match call {
        Call::Join => Vec::new(),
        Call::Combine(batches) => combined(team.shape, batches[rank]),
        Call::Dispatch(batches) => {
            let (expected, has_sent) = dispatched(team.shape, batches, rank);
            let paths = team.ranks.iter().zip(has_sent);
            let paths = paths.map(|(&who, has_sent)| has_sent.then(|| path(who, team.ranks[rank])));
            let is_told = outcome.paths.iter().map(Option::as_deref).eq(paths);
            ensure!(is_told, "no silent slow path: rank {rank} tells the wrong paths");
            expected
        }
    };
    ensure!(outcome.bytes.len() == expected.len(), "{PROMISE}: rank {rank} lacks a result");
    let what = format!("{PROMISE}, on rank {rank} at {:.4}", outcome.from);
    outcome.bytes.iter().zip(expected).try_for_each(|(seen, it)| compare(&seen.0, &[it.0], &what))
}
