//! The policy's rules, one at a time, on a budget of a hundred blocks.

use tensorweir_residency::Watermarks;
use tensorweir_residency::policy::Access::{Read, Write};
use tensorweir_residency::policy::{
    Access, Action, Answer, Config, Id, Policy, Request, Slot, Turn,
};

const BLOCK: u64 = 4096;

/// Ends loads at once, and leaves stores in flight.
struct Rig {
    policy: Policy,
    storing: Vec<Id>,
    evicted: Vec<Id>,
}

impl Rig {
    fn new(lower: u8, upper: u8) -> Self {
        let watermarks = Watermarks::new(lower, upper).unwrap();
        let config = Config {
            budget_bytes: 100 * BLOCK,
            watermarks,
            lookahead: false,
            depth_bytes: 0,
            keeps_victims: false,
        };
        let mut policy = Policy::new(config);
        (0..200).for_each(|_| _ = policy.add(BLOCK));
        Self { policy, storing: Vec::new(), evicted: Vec::new() }
    }

    fn ask(&mut self, request: &mut Request<'_>) -> Answer {
        let answer = self.policy.reserve(request);
        self.act();
        answer
    }

    fn act(&mut self) {
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Load(id, _) => self.policy.loaded(id, true),
                Action::Store(id) => self.storing.push(id),
                Action::Evict(id, _) => self.evicted.push(id),
                Action::Forget(_) => {}
            }
        }
    }

    fn finish_stores(&mut self) {
        std::mem::take(&mut self.storing).into_iter().for_each(|id| self.policy.stored(id, true));
        self.act();
    }

    fn hold(&mut self, needs: &[(Id, Access)]) {
        let mut request = Request::new(needs, Turn::Unannounced);
        while self.ask(&mut request) != Answer::Granted {
            assert!(!self.storing.is_empty(), "it waits for nothing");
            self.finish_stores();
        }
    }

    fn task(&mut self, ids: impl IntoIterator<Item = Id>, access: Access) {
        let needs = needs(ids, access);
        self.hold(&needs);
        needs.iter().for_each(|&(id, access)| self.policy.release(id, access));
        self.act();
    }

    fn each(&mut self, ids: impl IntoIterator<Item = Id>, access: Access) {
        ids.into_iter().for_each(|id| self.task([id], access));
    }
}

fn needs(ids: impl IntoIterator<Item = Id>, access: Access) -> Vec<(Id, Access)> {
    ids.into_iter().map(|id| (id, access)).collect()
}

#[test]
fn clean_blocks_are_freed_down_to_the_watermark_and_their_slots_go_first() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..103, Read);
    assert_eq!((rig.policy.used_bytes(), rig.policy.counts().peak_bytes), (95 * BLOCK, 95 * BLOCK));
    assert_eq!((rig.evicted, rig.storing), (vec![0, 1, 2], vec![]));
}

#[test]
fn a_freed_block_whose_slot_was_not_reused_is_a_hit() {
    let mut rig = Rig::new(80, 95);
    rig.each((0..100).chain(0..100), Read);
    assert_eq!((rig.policy.counts().hits, rig.policy.used_bytes()), (100, 95 * BLOCK));
}

#[test]
fn the_blocks_of_a_task_are_never_its_victims() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..100, Read);
    rig.task([0, 1, 100, 101], Read);
    assert_eq!(rig.evicted, [2, 3]);
}

#[test]
fn only_the_excess_less_the_bytes_in_flight_is_written_back() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..95, Write);
    assert!(rig.storing.is_empty());
    rig.each([95, 96, 96, 50, 97], Write);
    assert_eq!(rig.storing, [0, 1, 2]);
    rig.finish_stores();
    assert_eq!((rig.storing, rig.policy.used_bytes()), (vec![], 95 * BLOCK));
}

#[test]
fn a_cleaned_block_keeps_its_rank() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..5, Write);
    rig.each(5..100, Read);
    rig.finish_stores();
    rig.each(100..106, Read);
    assert_eq!(rig.evicted, [0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_block_that_is_written_during_its_write_back_stays_dirty() {
    let mut rig = Rig::new(80, 95);
    rig.task([0], Write);
    rig.each(1..96, Read);
    assert_eq!(rig.storing, [0]);
    rig.task([0], Write);
    rig.finish_stores();
    rig.each(100..196, Read);
    assert_eq!(rig.storing, [0]);
    assert!(!rig.evicted.contains(&0));
}

#[test]
fn waiting_for_a_write_back_in_flight_is_no_true_stall() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..100, Write);
    let needs = needs([100], Write);
    assert_eq!(rig.ask(&mut Request::new(&needs, Turn::Unannounced)), Answer::Wait);
    assert_eq!((rig.storing.len(), rig.policy.watermark(), rig.policy.counts().stalls), (5, 95, 0));
}

#[test]
fn the_watermark_falls_once_for_each_true_stall_and_recovers_after_calm() {
    let mut rig = Rig::new(80, 95);
    for (round, expected) in [90, 85, 80, 80].into_iter().enumerate() {
        for id in 0..100 {
            rig.task([id], Write);
            rig.finish_stores();
        }
        let needs = needs(100..130, Write);
        let mut request = Request::new(&needs, Turn::Unannounced);
        (0..5).for_each(|_| assert_eq!(rig.ask(&mut request), Answer::Wait));
        rig.policy.withdraw(&mut request);
        rig.finish_stores();
        assert_eq!(
            (rig.policy.watermark(), rig.policy.counts().stalls),
            (expected, round as u64 + 1)
        );
    }
    rig.each([99; 300], Read);
    assert_eq!(rig.policy.watermark(), 85);
    rig.each([99; 3000], Read);
    assert_eq!(rig.policy.watermark(), 95);
}

#[test]
fn with_both_watermarks_at_100_nothing_moves_before_it_must() {
    let mut rig = Rig::new(100, 100);
    rig.each(0..100, Write);
    assert_eq!((rig.storing.len(), rig.policy.used_bytes()), (0, 100 * BLOCK));
    rig.task([100], Write);
    assert_eq!((rig.evicted, rig.storing), (vec![0], vec![]));
}

#[test]
fn a_task_reserves_all_of_its_blocks_or_none() {
    let mut rig = Rig::new(80, 95);
    rig.hold(&needs(0..90, Read));
    for (count, answer) in [(11, Answer::Pinned(11 * BLOCK)), (101, Answer::TooLarge(101 * BLOCK))]
    {
        let needs = needs(90..90 + count, Read);
        assert_eq!(rig.ask(&mut Request::new(&needs, Turn::Unannounced)), answer);
        assert_eq!((rig.policy.pinned_bytes(), rig.policy.used_bytes()), (90 * BLOCK, 90 * BLOCK));
    }
}

#[test]
fn a_block_that_is_named_twice_is_one_block() {
    let mut rig = Rig::new(80, 95);
    rig.hold(&[needs(0..100, Read), needs(0..100, Write)].concat());
    assert_eq!((rig.policy.pinned_bytes(), rig.policy.counts().misses), (100 * BLOCK, 100));
}

#[test]
fn a_task_whose_own_block_is_in_the_way_gets_slots_in_the_arena() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..100, Write);
    let large = rig.policy.add(99 * BLOCK);
    rig.hold(&needs([50, large], Read));
    assert!(matches!(rig.policy.slot(large), Slot::At(_)));
}

#[test]
fn a_task_that_fits_between_scattered_pins_gets_a_slot_apart() {
    let mut rig = Rig::new(80, 95);
    rig.each(0..100, Write);
    rig.hold(&needs((0..100).step_by(2), Read));
    let large = rig.policy.add(50 * BLOCK);
    rig.hold(&needs([large], Read));
    assert!(matches!(rig.policy.slot(large), Slot::Apart(ranges) if ranges.len() == 50));
}
