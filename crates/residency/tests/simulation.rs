//! How much the policy moves and stalls, beside the optimum and LRU.

mod simulator;

use simulator::{Link, Outcome, Workload, ours, rivals, workloads};

/// Calls `check` with the budget, the link and our outcome, at each share of the data.
fn at_each_size(workload: &Workload, check: impl Fn(u64, Link, Outcome) -> bool) {
    for percent in [25, 50, 75, 90] {
        let budget = workload.total_bytes() * percent / 100;
        let link = Link::balanced(workload, budget);
        let outcome = ours(workload, budget, link, false);
        assert!(check(budget, link, outcome), "{} at {percent}%: {outcome:?}", workload.name);
    }
}

#[test]
fn sweeps_and_cholesky_load_little_more_than_the_optimum_under_the_watermark() {
    let [read, written] = [false, true].map(workloads::sweep);
    for workload in
        [read.clone().one_at_a_time(), read, written, workloads::cholesky(), workloads::decoding()]
    {
        at_each_size(&workload, |budget, link, outcome| {
            let best = rivals::optimum(&workload, budget * 95 / 100, link);
            outcome.bytes_in * 10 <= best.bytes_in * 11
        });
    }
}

#[test]
fn moves_are_spread_over_a_sweep_so_that_they_overlap_its_tasks() {
    for workload in [workloads::sweep(false), workloads::sweep(true), workloads::decoding()] {
        // With no overlap it would be 1. The first pass is part of it, and cannot overlap.
        at_each_size(&workload, |_, _, outcome| outcome.stall_time < 0.4 * outcome.compute_time);
    }
}

#[test]
fn an_order_that_does_not_repeat_does_no_worse_than_lru() {
    for workload in
        (1..3).flat_map(|seed| [workloads::conversations(seed), workloads::training(seed)])
    {
        at_each_size(&workload, |budget, link, outcome| {
            outcome.bytes_in <= rivals::lru(&workload, budget, link).bytes_in
        });
    }
}

#[test]
fn without_lookahead_or_watermarks_it_is_reactive_lru() {
    for workload in [workloads::sweep(true), workloads::cholesky(), workloads::conversations(3)] {
        at_each_size(&workload, |budget, link, _| {
            let (plain, lru) =
                (ours(&workload, budget, link, true), rivals::lru(&workload, budget, link));
            (plain.bytes_in, plain.bytes_out) == (lru.bytes_in, lru.bytes_out)
        });
    }
}

#[test]
fn it_stalls_less_than_proactive_eviction_alone() {
    for workload in [workloads::sweep(true), workloads::cholesky()] {
        at_each_size(&workload, |budget, link, outcome| {
            2.0 * outcome.stall_time < rivals::parsec(&workload, budget, link).stall_time
        });
    }
}
