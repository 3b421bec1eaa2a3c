//! The policy against a plain dictionary, under an executor whose copies are late and may fail, and
//! whose tasks end late, as kernels do. Memory is one cell for each page, and freed cells are
//! poisoned.

use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::sample::Index;
use tensorweir_residency::Watermarks;
use tensorweir_residency::policy::{
    Access, Action, Answer, Config, Id, Policy, Request, Slot, Turn,
};

const PAGE: u64 = 1024;
const PAGES: u64 = 24;
const POISON: u32 = u32::MAX;

#[derive(Clone, Debug)]
enum Step {
    Add(u64),
    Remove(Index),
    Tell(Vec<(Index, bool)>),
    Prefetch(Vec<Index>),
    Start,
    End(Index),
    Complete(Index, bool),
    Abandon,
    Flush,
}

fn step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    prop_oneof![
        2 => prop_oneof![1..4u64, 1..PAGES].prop_map(Step::Add),
        1 => index().prop_map(Step::Remove),
        8 => prop::collection::vec((index(), any::<bool>()), 0..4).prop_map(Step::Tell),
        1 => prop::collection::vec(index(), 1..3).prop_map(Step::Prefetch),
        8 => Just(Step::Start),
        6 => index().prop_map(Step::End),
        4 => (index(), prop::bool::weighted(0.85)).prop_map(|(it, ok)| Step::Complete(it, ok)),
        1 => prop_oneof![Just(Step::Abandon), Just(Step::Flush)],
    ]
}

type Needs = Vec<(Id, Access)>;

struct World {
    policy: Policy,
    live: Vec<Id>,
    pages: HashMap<Id, u64>,
    truth: HashMap<Id, u32>,
    saved: HashMap<Id, u32>,
    cells: Vec<(Option<Id>, u32)>,
    /// Each with the value that a store found when it began.
    copies: Vec<(Id, Option<u32>)>,
    told: VecDeque<(Needs, Turn)>,
    running: Vec<Needs>,
    clock: u32,
}

fn cells_of(slot: Slot, pages: u64) -> Vec<usize> {
    let ranges = match slot {
        Slot::At(start) => Vec::from_iter(Some(start..start + pages * PAGE)),
        Slot::Apart(ranges) => ranges,
    };
    ranges.into_iter().flat_map(|it| (it.start / PAGE) as usize..(it.end / PAGE) as usize).collect()
}

impl World {
    fn cells(&self, id: Id) -> Vec<usize> {
        cells_of(self.policy.slot(id), self.pages[&id])
    }

    fn read(&self, id: Id) -> u32 {
        let cells = self.cells(id);
        assert_eq!(cells.len() as u64, self.pages[&id]);
        assert!(cells.iter().all(|&at| self.cells[at] == (Some(id), self.cells[cells[0]].1)));
        self.cells[cells[0]].1
    }

    fn write(&mut self, id: Id, value: u32) {
        self.cells(id).into_iter().for_each(|at| self.cells[at] = (Some(id), value));
    }

    fn act(&mut self) {
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Evict(id, slot) => {
                    assert!(self.copies.iter().all(|it| it.0 != id), "evicted in flight");
                    assert!(self.running.iter().flatten().all(|it| it.0 != id), "evicted in use");
                    assert!(!self.live.contains(&id) || self.saved[&id] == self.truth[&id], "lost");
                    cells_of(slot, self.pages[&id])
                        .into_iter()
                        .for_each(|at| self.cells[at] = (None, POISON));
                }
                Action::Load(id, _) => {
                    assert!(self.cells(id).iter().all(|&at| self.cells[at].0.is_none()), "overlap");
                    self.write(id, POISON);
                    self.copies.push((id, None));
                }
                Action::Store(id) => self.copies.push((id, Some(self.read(id)))),
                Action::Forget(id) => assert!(self.pages.remove(&id).is_some()),
            }
        }
    }

    fn complete(&mut self, at: usize, succeeds: bool) {
        let (id, found) = self.copies.swap_remove(at);
        if let Some(found) = found {
            let is_whole = succeeds && found == self.read(id);
            self.saved.insert(id, if is_whole { found } else { POISON });
            self.policy.stored(id, succeeds);
        } else {
            self.write(id, if succeeds { self.saved[&id] } else { POISON });
            self.policy.loaded(id, succeeds);
        }
        self.act();
    }

    fn bytes(&self, needs: impl Iterator<Item = (Id, Access)>) -> u64 {
        needs.map(|(id, _)| (id, self.pages[&id] * PAGE)).collect::<HashMap<_, _>>().values().sum()
    }

    fn start(&mut self) {
        let Some((needs, turn)) = self.told.pop_front() else { return };
        let mut request = Request::new(&needs, turn);
        let with_pins = self.bytes(needs.iter().chain(self.running.iter().flatten()).copied());
        for attempt in 0.. {
            assert!(attempt < 200, "it makes no progress");
            let answer = self.policy.reserve(&mut request);
            self.act();
            assert_eq!(matches!(answer, Answer::Granted | Answer::Wait), with_pins <= PAGES * PAGE);
            match answer {
                Answer::Granted => break,
                Answer::Wait if self.copies.is_empty() => {}
                Answer::Wait => self.complete(attempt % self.copies.len(), true),
                Answer::Pinned(_) | Answer::TooLarge(_) => {
                    self.policy.withdraw(&mut request);
                    return self.abandon();
                }
            }
        }
        let is_awaited =
            |copy: &(Id, Option<u32>)| copy.1.is_none() && needs.iter().any(|it| it.0 == copy.0);
        while let Some(at) = self.copies.iter().position(is_awaited) {
            self.clock += 1;
            self.complete(at, !self.clock.is_multiple_of(17));
        }
        if needs.iter().all(|&(id, _)| self.policy.is_present(id)) {
            self.work(&needs);
            self.running.push(needs);
        } else {
            needs.iter().for_each(|&(id, access)| self.policy.cancel(id, access));
        }
    }

    fn work(&mut self, needs: &Needs) {
        for &(id, access) in needs {
            assert_eq!(self.read(id), self.truth[&id]);
            if access == Access::Write {
                self.clock += 1;
                self.write(id, self.clock);
                self.truth.insert(id, self.clock);
            }
        }
    }

    fn end(&mut self, at: usize) {
        let needs = self.running.swap_remove(at);
        self.work(&needs);
        needs.into_iter().for_each(|(id, access)| self.policy.release(id, access));
    }

    fn abandon(&mut self) {
        self.told.clear();
        self.policy.abandon();
    }

    fn tell(&mut self, needs: Needs) {
        let turn = self.policy.announce(&needs);
        self.told.push_back((needs, turn));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Add(pages) => {
                let id = self.policy.add(pages * PAGE);
                assert!(self.pages.insert(id, pages).is_none(), "an id was given twice");
                self.live.push(id);
                self.truth.insert(id, 0);
                self.saved.insert(id, 0);
            }
            Step::Remove(which) if !self.live.is_empty() => {
                let id = *which.get(&self.live);
                if self.told.iter().flat_map(|it| &it.0).all(|it| it.0 != id) {
                    self.live.retain(|&it| it != id);
                    self.policy.remove(id);
                }
            }
            Step::Tell(blocks) if !self.live.is_empty() => {
                let access = |writes| if writes { Access::Write } else { Access::Read };
                self.tell(
                    blocks
                        .iter()
                        .map(|(it, writes)| (*it.get(&self.live), access(*writes)))
                        .collect(),
                );
            }
            Step::Prefetch(blocks) if !self.live.is_empty() => {
                self.policy
                    .prefetch(&blocks.iter().map(|it| *it.get(&self.live)).collect::<Vec<_>>());
            }
            Step::Start => self.start(),
            Step::End(which) if !self.running.is_empty() => {
                self.end(which.index(self.running.len()))
            }
            Step::Complete(which, succeeds) if !self.copies.is_empty() => {
                self.complete(which.index(self.copies.len()), succeeds);
            }
            Step::Abandon => self.abandon(),
            Step::Flush => _ = self.policy.flush(&mut 0),
            _ => {}
        }
        self.act();
        assert_eq!(self.policy.in_flight(), self.copies.len());
        assert_eq!(self.policy.pinned_bytes(), self.bytes(self.running.iter().flatten().copied()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn every_task_sees_what_was_last_written_and_gets_room_if_there_is_any(
        steps in prop::collection::vec(step(), 0..120),
        repeats in 1..5usize,
        bounds in prop::sample::select(&[(80, 95), (100, 100), (10, 60)][..]),
        lookahead in prop::bool::weighted(0.8),
        keeps_victims: bool,
    ) {
        let watermarks = Watermarks::new(bounds.0, bounds.1).unwrap();
        let mut world = World {
            policy: Policy::new(Config { budget_bytes: PAGES * PAGE, watermarks, lookahead, depth_bytes: 2 * PAGE, keeps_victims }),
            live: Vec::new(),
            pages: HashMap::new(),
            truth: HashMap::new(),
            saved: HashMap::new(),
            cells: vec![(None, POISON); PAGES as usize],
            copies: Vec::new(),
            told: VecDeque::new(),
            running: Vec::new(),
            clock: 0,
        };
        // Later rounds keep the blocks, so that the order repeats and is guessed.
        let is_task = |step: &&Step| !matches!(step, Step::Add(_) | Step::Remove(_));
        let again = (1..repeats).flat_map(|_| steps.iter().filter(is_task));
        steps.iter().chain(again).for_each(|step| world.take(step.clone()));

        world.abandon();
        while let Some(id) = world.live.last().copied() {
            while !world.running.is_empty() {
                world.end(0);
                world.act();
            }
            world.tell(vec![(id, Access::Read)]);
            world.take(Step::Start);
            world.live.pop();
            world.policy.remove(id);
            world.act();
        }
        (0..world.running.len()).for_each(|_| world.end(0));
        world.act();
        while !world.copies.is_empty() {
            world.complete(0, true);
        }
        prop_assert_eq!((world.policy.used_bytes(), world.policy.total_bytes()), (0, 0));
    }
}
