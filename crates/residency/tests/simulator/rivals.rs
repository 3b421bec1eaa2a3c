//! Other policies, written with none of our code. They count bytes, so nothing fragments for them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Link, Outcome, Workload, distinct};

/// Moves on demand, and evicts the block with the greatest key. `key` is asked after each use.
fn on_demand(
    workload: &Workload,
    capacity_bytes: u64,
    mut link: Link,
    mut key: impl FnMut(u32) -> usize,
) -> Outcome {
    let (mut ranked, mut keys) = (BTreeSet::new(), BTreeMap::new());
    let (mut dirty, mut used) = (BTreeSet::new(), 0);
    let size = |id: u32| workload.sizes[id as usize];
    for task in workload.tasks.iter().map(|task| distinct(task)) {
        let is_absent =
            |&&(id, _): &&(u32, bool)| !keys.remove(&id).is_some_and(|it| ranked.remove(&(it, id)));
        let absent: Vec<_> = task.iter().filter(is_absent).collect();
        for &(id, _) in absent {
            used += size(id);
            while used > capacity_bytes {
                let (_, victim) = ranked.pop_last().expect("the task fits");
                used -= size(victim);
                if dirty.remove(&victim) {
                    link.store(size(victim));
                }
            }
            link.load(size(id));
        }
        link.wait_until(link.idle_at);
        for &(id, writes) in &task {
            keys.insert(id, key(id));
            ranked.insert((keys[&id], id));
            dirty.extend(writes.then_some(id));
        }
        link.compute(workload, &task);
    }
    link.outcome
}

/// Belady's rule: with blocks of one size, no policy loads less.
pub fn optimum(workload: &Workload, capacity_bytes: u64, link: Link) -> Outcome {
    let mut uses = vec![VecDeque::new(); workload.sizes.len()];
    for (at, task) in workload.tasks.iter().enumerate() {
        distinct(task).iter().for_each(|&(id, _)| uses[id as usize].push_back(at));
    }
    on_demand(workload, capacity_bytes, link, |id| {
        uses[id as usize].pop_front();
        uses[id as usize].front().copied().unwrap_or(usize::MAX)
    })
}

pub fn lru(workload: &Workload, capacity_bytes: u64, link: Link) -> Outcome {
    let mut clock = usize::MAX;
    on_demand(workload, capacity_bytes, link, |_| {
        clock -= 1;
        clock
    })
}

/// A model of PaRSEC's proactive eviction (ICLDisco/parsec, pull request 773): a clean and a dirty
/// list by recency, a watermark that only falls, and cleaned blocks that return as the most recent.
pub fn parsec(workload: &Workload, capacity_bytes: u64, mut link: Link) -> Outcome {
    let size = |id: u32| workload.sizes[id as usize];
    // Resident blocks by their last use, the clean and the dirty.
    let mut lists = [BTreeMap::<u64, u32>::new(), BTreeMap::new()];
    let mut stamps = BTreeMap::new();
    let mut writing = VecDeque::<(f64, u32)>::new();
    let (mut used, mut percent, mut clock) = (0, 95, 0);
    for task in workload.tasks.iter().map(|task| distinct(task)) {
        let (mut need, mut dirtiness, mut has_stalled) = (0, Vec::new(), false);
        for &(id, writes) in &task {
            let stamp = stamps.remove(&id);
            let is_in =
                |list: &mut BTreeMap<_, _>| stamp.is_some_and(|it| list.remove(&it).is_some());
            let [_, was_dirty] = lists.each_mut().map(is_in);
            let was_writing =
                writing.iter().position(|it| it.1 == id).and_then(|at| writing.remove(at));
            need += if stamp.is_none() { size(id) } else { 0 };
            dirtiness.push(writes || was_dirty || was_writing.is_some());
        }
        loop {
            while let Some(&(_, id)) = writing.front().filter(|it| it.0 <= link.now) {
                clock += 1;
                writing.pop_front();
                lists[0].insert(clock, id);
                stamps.insert(id, clock);
            }
            let level = (capacity_bytes * percent / 100).min(capacity_bytes - need);
            while used > level
                && let Some((_, id)) = lists[0].pop_first()
            {
                stamps.remove(&id);
                used -= size(id);
            }
            let is_stuck = used + need > capacity_bytes;
            if is_stuck && writing.is_empty() && !std::mem::replace(&mut has_stalled, true) {
                percent = (percent - 5).max(80);
            }
            let mut in_flight: u64 = writing.iter().map(|it| size(it.1)).sum();
            while used > level + in_flight
                && let Some((_, id)) = lists[1].pop_first()
            {
                in_flight += size(id);
                writing.push_back((link.store(size(id)), id));
            }
            if !is_stuck {
                break;
            }
            link.wait_until(writing[0].0);
        }
        if need > 0 {
            used += need;
            let arrival = link.load(need);
            link.wait_until(arrival);
        }
        link.compute(workload, &task);
        for (&(id, _), is_dirty) in task.iter().zip(dirtiness) {
            clock += 1;
            lists[usize::from(is_dirty)].insert(clock, id);
            stamps.insert(id, clock);
        }
    }
    link.outcome
}
