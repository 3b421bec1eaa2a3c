//! A simulator of one thread that runs tasks, and one link that moves blocks in either direction.
//!
//! Time is counted in bytes of the link. Tasks compute for a time in proportion to their blocks.

pub mod rivals;
pub mod workloads;

use std::collections::VecDeque;

use tensorweir_residency::Watermarks;
use tensorweir_residency::policy::{Access, Action, Answer, Config, Policy, Request, Turn};
pub use workloads::Workload;

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub stall_time: f64,
    pub compute_time: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Link {
    now: f64,
    idle_at: f64,
    compute_per_byte: f64,
    outcome: Outcome,
}

impl Link {
    /// One on which computing takes as long as the optimum's moves, which is the hardest to overlap.
    pub fn balanced(workload: &Workload, capacity_bytes: u64) -> Self {
        let best = rivals::optimum(
            workload,
            capacity_bytes,
            Self { compute_per_byte: 1.0, ..Self::default() },
        );
        Self {
            compute_per_byte: (best.bytes_in + best.bytes_out) as f64 / best.compute_time,
            ..Self::default()
        }
    }

    fn send(&mut self, len_bytes: u64) -> f64 {
        self.idle_at = self.idle_at.max(self.now) + len_bytes as f64;
        self.idle_at
    }

    fn load(&mut self, len_bytes: u64) -> f64 {
        self.outcome.bytes_in += len_bytes;
        self.send(len_bytes)
    }

    fn store(&mut self, len_bytes: u64) -> f64 {
        self.outcome.bytes_out += len_bytes;
        self.send(len_bytes)
    }

    fn wait_until(&mut self, time: f64) {
        self.outcome.stall_time += (time - self.now).max(0.0);
        self.now = self.now.max(time);
    }

    fn compute(&mut self, workload: &Workload, task: &[(u32, bool)]) {
        let len_bytes: u64 =
            distinct(task).iter().map(|&(id, _)| workload.sizes[id as usize]).sum();
        self.now += len_bytes as f64 * self.compute_per_byte;
        self.outcome.compute_time += len_bytes as f64 * self.compute_per_byte;
    }
}

fn distinct(task: &[(u32, bool)]) -> Vec<(u32, bool)> {
    let is_last = |at: usize| task[at + 1..].iter().all(|it| it.0 != task[at].0);
    (0..task.len()).filter(|&at| is_last(at)).map(|at| task[at]).collect()
}

struct Run<'a> {
    policy: Policy,
    link: Link,
    sizes: &'a [u64],
    /// When each transfer ends, its block, and whether it is a store.
    in_flight: VecDeque<(f64, u32, bool)>,
}

impl Run<'_> {
    fn act(&mut self) {
        while let Some(action) = self.policy.next_action() {
            self.in_flight.extend(match action {
                Action::Load(id, _) => Some((self.link.load(self.sizes[id as usize]), id, false)),
                Action::Store(id) => Some((self.link.store(self.sizes[id as usize]), id, true)),
                Action::Evict(..) | Action::Forget(_) => None,
            });
        }
    }

    /// Ends the first transfer, and starts at that moment what the policy then asks for.
    fn complete(&mut self) {
        let (time, id, is_store) = self.in_flight.pop_front().expect("something is in flight");
        self.link.wait_until(time);
        if is_store {
            self.policy.stored(id, true)
        } else {
            self.policy.loaded(id, true)
        }
        let now = std::mem::replace(&mut self.link.now, time);
        self.act();
        self.link.now = now;
    }
}

/// Our policy, driven as a cache drives it.
pub fn ours(workload: &Workload, budget_bytes: u64, link: Link, is_plain_lru: bool) -> Outcome {
    let bounds = if is_plain_lru { Watermarks::new(100, 100) } else { Watermarks::new(80, 95) };
    let (watermarks, lookahead) = (bounds.unwrap(), !is_plain_lru);
    let policy = Policy::new(Config {
        budget_bytes,
        watermarks,
        lookahead,
        depth_bytes: budget_bytes / 32,
        keeps_victims: false,
    });
    let mut run = Run { policy, link, sizes: &workload.sizes, in_flight: VecDeque::new() };
    for &size in run.sizes {
        run.policy.add(size);
    }
    let access = |writes| if writes { Access::Write } else { Access::Read };
    let needs = |task: &Vec<_>| task.iter().map(|&(id, writes)| (id, access(writes))).collect();
    let (mut untold, mut told) = (workload.tasks.iter().map(needs), VecDeque::<(Vec<_>, _)>::new());
    for task in &workload.tasks {
        for needs in untold.by_ref() {
            let needs: Vec<_> = needs;
            let turn =
                if workload.is_ordered { run.policy.announce(&needs) } else { Turn::Unordered };
            told.push_back((needs, turn));
            if !(workload.is_announced && run.policy.wants_tasks(told.len())) {
                break;
            }
        }
        let (needs, turn) = told.pop_front().expect("one was just told");
        let mut request = Request::new(&needs, turn);
        while run.policy.reserve(&mut request) != Answer::Granted {
            run.act();
            run.complete();
        }
        run.act();
        while needs.iter().any(|&(id, _)| run.policy.is_loading(id)) {
            run.complete();
        }
        run.link.compute(workload, task);
        while run.in_flight.front().is_some_and(|first| first.0 <= run.link.now) {
            run.complete();
        }
        needs.iter().for_each(|&(id, access)| run.policy.release(id, access));
        run.act();
    }
    run.link.outcome
}
