//! Honest histories pass, and each is refused by the right promise once it has been doctored.

use super::team::{combined, dispatched};
use super::*;
use crate::history::{Call, Cause, Deal, Event, Failure, Fault, Harm, Look, Team};
use crate::script::{Batch, Bytes, Ending, Layout, Op, Order, Pick, Shape, Share};

const CALLER: Who = Who { seat: 4, pid: 104 };
const OWNER: Who = Who { seat: 3, pid: 103 };
const SHARED: Layout = Layout { is_pooled: true, tensors: 1, len_bytes: 10_000, seed: 10 };
const LOCAL: Layout = Layout { seed: 20, ..SHARED };

// The events of the honest deal.
const NOTES: usize = 0;
const CANCELLED: usize = 1;
const AFTER_CANCEL: usize = 2;
const READ: usize = 3;
const WRITE: usize = 4;
const NOTIFIED: usize = 5;
const CLOSED: usize = 6;
const LATE: usize = 7;
const AT_END: usize = 8;
const ARRIVED: usize = 9;
const RELEASED: usize = 10;

fn call(from: f64, kind: Option<&str>, bytes: Vec<Bytes>) -> Outcome {
    let message = "it (pid 104) failed".to_owned();
    let failure = kind.map(|kind| Failure { kind: kind.into(), may_still_land: false, message });
    Outcome { from, to: from + 0.01, failure, paths: vec![Some("shm".into())], bytes }
}

/// `to`, with a range of the tensor taken from the same place in `from`.
fn with(mut to: Vec<u8>, from: &[u8], range: std::ops::Range<usize>) -> Vec<u8> {
    let range = SHARED.start(0) + range.start..SHARED.start(0) + range.end;
    to[range.clone()].copy_from_slice(&from[range]);
    to
}

struct Case(Deal, Vec<Fault>);

impl Case {
    /// At second `n`, event `n`.
    fn honest() -> Self {
        let transfer = |at: usize, kind, ending, seed, read: Option<Vec<u8>>| {
            let op =
                Op { writes: read.is_none(), local: Layout { seed, ..LOCAL }, pick: Pick::All };
            let order =
                Order { ending, notifies: at == WRITE, drops: false, repeats: 0, ops: vec![op] };
            Event::Transfer(
                Some(call(at as f64, kind, vec![Bytes(read.unwrap_or_default())])),
                order,
            )
        };
        let look = |cause, seen| Event::Look(0, Look { cause, at: 0.0, seen: Some(Bytes(seen)) });
        let read = with(LOCAL.contents(0), &SHARED.contents(1), 0..10_000);
        let events = vec![
            Event::Notified(0, 2, vec![call(0.0, None, vec![]); 2]),
            transfer(CANCELLED, Some("Cancelled"), Ending::CancelAfter(0.0), 21, None),
            look(Cause::Asked, with(SHARED.contents(0), &LOCAL.contents(1), 0..5001)),
            transfer(READ, None, Ending::Wait, 20, Some(read)),
            transfer(WRITE, None, Ending::Wait, 22, None),
            look(Cause::Notified, with(SHARED.contents(1), &LOCAL.contents(2), 0..10_000)),
            look(Cause::Closed(vec![call(6.0, None, vec![])]), SHARED.contents(2)),
            transfer(LATE, Some("Access"), Ending::Wait, 23, None),
            look(Cause::Asked, SHARED.contents(3)),
            Event::Arrived(0, vec![1, 2, 0]),
            Event::Released { is_intact: true },
        ];
        let share = Share { layout: SHARED, is_writable: true, is_granted: true, drops: false };
        let shares = vec![(OWNER, share)];
        Self(Deal { id: 7, caller: CALLER, shares, closing_from: 6.0, events }, Vec::new())
    }

    fn outcome(&mut self, event: usize) -> &mut Outcome {
        match &mut self.0.events[event] {
            Event::Transfer(Some(outcome), _) => outcome,
            Event::Notified(_, _, outcomes) => &mut outcomes[0],
            Event::Look(_, Look { cause: Cause::Closed(tries), .. }) => &mut tries[0],
            _ => unreachable!(),
        }
    }

    fn bytes(&mut self, event: usize) -> &mut Vec<u8> {
        match &mut self.0.events[event] {
            Event::Look(_, Look { seen: Some(seen), .. }) => &mut seen.0,
            Event::Transfer(Some(outcome), _) => &mut outcome.bytes[0].0,
            _ => unreachable!(),
        }
    }

    /// Has a look or a read show some bytes of this noise.
    fn land(&mut self, event: usize, seed: u32) {
        let bytes = self.bytes(event);
        *bytes = with(bytes.clone(), &Layout { seed, ..LOCAL }.contents(0), 9000..9008);
    }

    fn fail(&mut self, event: usize, kind: &str, may_still_land: bool) {
        let failure = call(0.0, Some(kind), vec![]).failure;
        self.outcome(event).failure = failure.map(|it| Failure { may_still_land, ..it });
    }

    fn suffer(&mut self, harm: Harm, from: f64, to: f64) {
        self.1.push(Fault { harm, from, to });
    }

    /// Its first write was given up with its connection, while the owner was stopped.
    fn give_up(&mut self) {
        self.suffer(Harm::Stop(OWNER), 0.0, 2.0);
        self.fail(CANCELLED, "PeerSilent", true);
    }

    fn hold_up_close(&mut self) {
        let held = Outcome { to: 6.0, ..call(5.0, Some("PeerSilent"), vec![]) };
        let Event::Look(_, look) = &mut self.0.events[CLOSED] else { unreachable!() };
        look.cause = Cause::Closed(vec![held, call(6.0, None, vec![])]);
    }
}

fn assert_verdict<T>(verdict: Verdict<T>, promise: &str, case: usize) {
    let violation = verdict.err().unwrap_or_else(|| "kept".into());
    assert!(violation.starts_with(promise), "case {case}: {violation}, and not: {promise}");
}

#[test]
fn a_doctored_deal_is_refused() {
    type Doctor = fn(&mut Case);
    let cases: &[(&str, Doctor)] = &[
        ("kept", |_| ()),
        ("done means visible", |it| it.bytes(READ)[5000] ^= 1),
        ("done means visible", |it| it.bytes(READ)[0] ^= 1),
        ("done means visible", |it| *it.bytes(NOTIFIED).last_mut().unwrap() ^= 1),
        // The notification came before the last bytes, or the read has the owner's later ones.
        ("done means visible", |it| it.land(NOTIFIED, 11)),
        ("done means visible", |it| it.land(READ, 12)),
        ("done means visible", |it| it.suffer(Harm::Kill(OWNER), 2.0, 2.5)),
        ("done means visible", |it| {
            it.suffer(Harm::Stop(OWNER), 3.0, 4.0);
            it.fail(WRITE, "PeerLost", false);
            it.land(NOTIFIED, 11);
        }),
        ("exactly once", |it| it.0.events[ARRIVED] = Event::Arrived(0, vec![1, 2])),
        ("exactly once", |it| it.0.events[ARRIVED] = Event::Arrived(0, vec![1, 2, 0, 0])),
        ("exactly once", |it| it.0.events[ARRIVED] = Event::Arrived(0, vec![1, 2, 3, 0])),
        ("in order", |it| it.0.events[ARRIVED] = Event::Arrived(0, vec![2, 1, 0])),
        // A cancelled write sent what its source held later, or a write landed late.
        ("over means over", |it| it.land(AFTER_CANCEL, 22)),
        ("over means over", |it| it.land(CLOSED, 21)),
        ("over means over", |it| it.land(AT_END, 23)),
        ("over means over", |it| it.outcome(LATE).failure = None),
        ("over means over", |it| it.0.events[RELEASED] = Event::Released { is_intact: false }),
        ("over means over", |it| it.fail(CANCELLED, "Cancelled", true)),
        ("kept", |it| {
            it.give_up();
            it.land(AFTER_CANCEL, 21);
        }),
        ("done means visible", |it| {
            it.give_up();
            it.land(NOTIFIED, 21);
        }),
        ("over means over", Case::hold_up_close),
        ("kept", |it| {
            it.hold_up_close();
            it.suffer(Harm::Stop(CALLER), 4.5, 6.0);
        }),
        ("nothing hangs", |it| it.outcome(READ).to += 3.0),
        ("nothing hangs", |it| it.outcome(CLOSED).from -= 3.0),
        ("nothing hangs", |it| {
            it.suffer(Harm::Stop(OWNER), 3.0, 7.0);
            it.outcome(READ).to += 4.0;
        }),
        ("kept", |it| {
            it.suffer(Harm::Stop(CALLER), 3.0, 7.0);
            it.outcome(READ).to += 4.0;
        }),
        ("the next transfer works", |it| it.fail(READ, "Access", false)),
        ("the next transfer works", |it| it.fail(READ, "TimedOut", false)),
        ("the next transfer works", |it| it.fail(NOTES, "PeerLost", false)),
        ("the next transfer works", |it| {
            it.suffer(Harm::Stop(OWNER), 2.9, 3.0);
            it.suffer(Harm::Kill(Who { seat: 5, pid: 105 }), 2.9, 3.0);
            it.suffer(Harm::Partition, 0.0, 3.0);
            it.fail(READ, "PeerLost", false);
        }),
        ("a handle is the only way in", |it| it.0.shares[0].1.is_writable = false),
        ("no silent slow path", |it| it.outcome(READ).paths = vec![Some("tcp".into())]),
        ("no silent slow path", |it| it.outcome(READ).paths.clear()),
    ];
    for (number, (promise, doctor)) in cases.iter().enumerate() {
        let mut case = Case::honest();
        doctor(&mut case);
        assert_verdict(deal(&case.0, &Timeline(case.1)), promise, number);
    }
}

#[test]
fn a_doctored_exchange_is_refused() {
    let shape = Shape { experts: 4, top_k: 2, hidden: 3 };
    let batches = vec![Batch { tokens: 20, seed: 1 }, Batch { tokens: 9, seed: 2 }];
    let dispatch = |rank| {
        let paths = [0, 1].map(|from| (from != rank).then(|| "shm".to_owned())).into();
        Some(Outcome { paths, ..call(1.0, None, dispatched(shape, &batches, rank).0) })
    };
    let combine = |&batch| Some(call(2.0, None, combined(shape, batch)));
    let calls = vec![
        (Call::Dispatch(batches.clone()), vec![dispatch(0), dispatch(1)]),
        (Call::Combine(batches.clone()), batches.iter().map(combine).collect()),
    ];
    type Doctor = fn(&mut Outcome);
    let cases: &[(&str, usize, Doctor)] = &[
        ("kept", 0, |_| ()),
        ("an exchange is exact", 0, |it| it.bytes[0].0.rotate_left(12)),
        ("an exchange is exact", 0, |it| it.bytes[1].0[0] += 1),
        ("an exchange is exact", 1, |it| it.bytes[0].0[50] ^= 1),
        ("an exchange is exact", 1, |it| it.bytes[0].0.truncate(12)),
        ("no silent slow path", 0, |it| it.paths[0] = None),
        ("nothing hangs", 1, |it| it.to += 3.0),
        ("a scope stays usable", 1, |it| *it = call(2.0, Some("PeerLost"), vec![])),
        ("a scope stays usable", 1, |it| *it = call(2.0, Some("Mismatch"), vec![])),
    ];
    for (number, &(promise, step, doctor)) in cases.iter().enumerate() {
        let mut history = Team { ranks: vec![CALLER, OWNER], shape, calls: calls.clone() };
        doctor(history.calls[step].1[1].as_mut().unwrap());
        assert_verdict(team(&history, &Timeline(Vec::new())), promise, number);
    }
}

#[test]
fn a_lost_write_a_second_notification_a_wake_up_and_a_leak_are_refused() {
    let tasks = Chores { blocks: vec![(1, 9), (2, 5)], copies: vec![([(0, 6), (1, 2)], 3)] };
    let run = |second| chores(&tasks, &call(0.0, None, vec![Bytes(noise(1, 9)), Bytes(second)]));
    let unsettled = &mut HashSet::from([(OWNER, 7, 0)]);
    let counts = |amount| Counts::from([("it".to_owned(), amount)]);
    let cases = [
        ("kept", run([&noise(2, 2)[..], &noise(1, 9)[6..]].concat())),
        ("a cache keeps its blocks", run(noise(2, 5))),
        ("kept", strays(OWNER, &[(7, 0)], unsettled)),
        ("exactly once", strays(OWNER, &[(7, 0)], unsettled)),
        ("kept", idle(&counts(5), &counts(5))),
        ("idle is free", idle(&counts(5), &counts(6))),
        ("kept", leaks(OWNER, &counts(5), &counts(5))),
        ("nothing leaks", leaks(OWNER, &counts(5), &counts(6))),
    ];
    for (number, (promise, verdict)) in cases.into_iter().enumerate() {
        assert_verdict(verdict, promise, number);
    }
}
