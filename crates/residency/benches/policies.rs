//! Reactive LRU, PaRSEC's policy, ours and Belady's optimum, in a seeded simulator.
//!
//! `cargo bench -p tensorweir-residency --bench policies [-- TRACE...]`
//!
//! A trace is a `.jsonl` file of Mooncake's (kvcache-ai/Mooncake), whose `hash_ids` name KV blocks,
//! or a `.csv` route trace of BigMoeOnEdge's (Helldez/BigMoeOnEdge), which names experts.

#[path = "../tests/simulator/mod.rs"]
mod simulator;

use std::collections::HashMap;
use std::error::Error;

use simulator::{Link, Outcome, Workload, ours, rivals, workloads};

fn read_trace(path: &str) -> Result<Workload, Box<dyn Error>> {
    let text = std::fs::read_to_string(path)?;
    let lines = || text.trim_start_matches('\u{feff}').lines().filter(|it| !it.trim().is_empty());
    // Each use as the name of its block, and its size if the row gives it.
    let mut uses = Vec::<((u64, u64), u64)>::new();
    if path.ends_with(".csv") {
        let mut rows =
            lines().filter(|it| !it.starts_with('#')).map(|it| it.split(',').collect::<Vec<_>>());
        let header = rows.next().unwrap_or_default();
        for row in rows {
            let field = |name| -> Result<u64, Box<dyn Error>> {
                let column = header.iter().position(|it| *it == name);
                Ok(column
                    .and_then(|at| row.get(at))
                    .ok_or(format!("a row has no {name}"))?
                    .parse()?)
            };
            uses.push(((field("layer")?, field("expert")?), field("expert_bytes")?));
        }
    } else {
        for line in lines() {
            let request: serde_json::Value = serde_json::from_str(line)?;
            let ids: Vec<u64> = serde_json::from_value(request["hash_ids"].clone())?;
            uses.extend(ids.into_iter().map(|id| ((0, id), 1 << 20)));
        }
    }
    let (mut ids, mut sizes, mut tasks) = (HashMap::new(), HashMap::new(), Vec::new());
    for &(name, size) in &uses {
        let next = ids.len() as u32;
        tasks.push(vec![(*ids.entry(name).or_insert(next), false)]);
        sizes.entry(name.0).and_modify(|it: &mut u64| *it = size.max(*it)).or_insert(size);
    }
    let mut by_id = vec![0; ids.len()];
    ids.iter().for_each(|(name, &id)| by_id[id as usize] = sizes[&name.0].max(1));
    let name = path.rsplit('/').next().unwrap_or(path);
    Ok(Workload::new(name, by_id, tasks).one_at_a_time())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut all = vec![workloads::sweep(false), workloads::sweep(true), workloads::cholesky()];
    all.extend([workloads::sweep(false).one_at_a_time(), workloads::decoding()]);
    all.extend([workloads::training(1), workloads::conversations(1)]);
    for path in std::env::args().skip(1).filter(|it| !it.starts_with("--")) {
        let trace = read_trace(&path).map_err(|cause| format!("cannot read {path:?}: {cause}"))?;
        let name = format!("{}, as `offload` asks for experts", trace.name);
        let experts =
            path.ends_with(".csv").then(|| Workload { name, is_ordered: false, ..trace.clone() });
        all.extend([Some(trace), experts].into_iter().flatten());
    }
    println!("Loads and stores are multiples of the optimum's loads in the whole budget.");
    println!(
        "Stalls are multiples of the time computing, which equals that of the optimum's moves."
    );
    println!("\"Target\" is our loads over the optimum's in 95% of the budget.");
    for workload in all {
        let columns =
            ["optimum", "LRU", "LRU, our code", "PaRSEC", "ours"].map(|it| format!("{it:>20}"));
        println!("\n{}\n     {}  target", workload.name, columns.concat());
        println!("     {}", "      in   out stall".repeat(5));
        for percent in [25, 50, 75, 90] {
            let budget = workload.total_bytes() * percent / 100;
            let link = Link::balanced(&workload, budget);
            let outcomes = [
                rivals::optimum(&workload, budget, link),
                rivals::lru(&workload, budget, link),
                ours(&workload, budget, link, true),
                rivals::parsec(&workload, budget, link),
                ours(&workload, budget, link, false),
            ];
            let unit = outcomes[0].bytes_in as f64;
            let cell = |it: Outcome| {
                let [into, out] = [it.bytes_in, it.bytes_out].map(|bytes| bytes as f64 / unit);
                format!("{into:8.4}{out:6.2}{:6.2}", it.stall_time / it.compute_time)
            };
            let under_mark = rivals::optimum(&workload, budget * 95 / 100, link).bytes_in as f64;
            let ratio = outcomes[4].bytes_in as f64 / under_mark;
            println!("{percent:4}%{}{ratio:8.3}", outcomes.map(cell).concat());
        }
    }
    Ok(())
}
