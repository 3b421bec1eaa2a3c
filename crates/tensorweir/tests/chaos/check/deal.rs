//! Judges a deal, by following what each byte of each share may hold.

use std::collections::BTreeSet;

use super::{Timeline, Verdict, compare, path};
use crate::history::{Cause, Deal, Event, Look, Outcome, Who};
use crate::script::{Ending, Layout, Op, Order, Pick};

/// An operation's pieces, each as its offsets in the two allocations and its length.
fn pieces(op: &Op, shared: Layout) -> Vec<(usize, usize, usize)> {
    let in_tensor: Vec<_> = match &op.pick {
        Pick::All => vec![(0, 0, shared.len_bytes as u64)],
        Pick::Blocks { size, stride, offset, remote, local } => {
            remote.iter().zip(local).map(|(r, l)| (r * stride + offset, l * size, *size)).collect()
        }
        Pick::Spans { remote, local, lengths } => {
            (0..lengths.len()).map(|at| (remote[at], local[at], lengths[at])).collect()
        }
    };
    let place = |tensor, &(remote, local, len_bytes): &(u64, u64, u64)| {
        (
            shared.start(tensor) + remote as usize,
            op.local.start(tensor) + local as usize,
            len_bytes as usize,
        )
    };
    (0..shared.tensors)
        .flat_map(|tensor| in_tensor.iter().map(move |it| place(tensor, it)))
        .collect()
}

/// What a share may hold.
struct Model<'a> {
    layout: Layout,
    refills: u32,
    is_closed: bool,
    /// Each byte is as in one of these.
    images: Vec<Vec<u8>>,
    /// Writes that may still land, each with whether a later transfer's success rules that out.
    pending: Vec<(&'a Op, bool)>,
    /// The promise that a wrong byte would break.
    promise: &'static str,
}

impl<'a> Model<'a> {
    fn apply(&self, op: &Op, image: &mut [u8]) {
        let source = op.local.contents(0);
        for (remote, local, len_bytes) in pieces(op, self.layout) {
            image[remote..][..len_bytes].copy_from_slice(&source[local..][..len_bytes]);
        }
    }

    fn doubt(&mut self, op: &Op) {
        let mut image = self.images[0].clone();
        self.apply(op, &mut image);
        self.images.push(image);
    }

    fn doubt_pending(&mut self) {
        self.pending.clone().into_iter().for_each(|(op, _)| self.doubt(op));
    }

    fn write(&mut self, op: &Op) {
        let mut images = std::mem::take(&mut self.images);
        images.iter_mut().for_each(|image| self.apply(op, image));
        (self.images, self.promise) = (images, "done means visible");
        self.doubt_pending();
    }

    fn check_read(&self, op: &Op, seen: &[u8], is_done: bool) -> Verdict {
        let (before, pieces) = (op.local.contents(0), pieces(op, self.layout));
        let read = |image: &Vec<u8>| {
            let mut after = before.clone();
            for &(remote, local, len_bytes) in &pieces {
                // A read that failed may have left anything in its own destination.
                let bytes = if is_done { &image[remote..] } else { &seen[local..] };
                after[local..][..len_bytes].copy_from_slice(&bytes[..len_bytes]);
            }
            after
        };
        compare(
            seen,
            &self.images.iter().map(read).collect::<Vec<_>>(),
            "done means visible, in a read",
        )
    }

    fn look(&mut self, look: &Look) -> Verdict {
        if !look.closes().is_empty() {
            (self.is_closed, self.pending) = (true, Vec::new());
        }
        let Some(seen) = &look.seen else { return Ok(()) };
        compare(&seen.0, &self.images, &format!("{}, at {:.4}", self.promise, look.at))?;
        self.refills += 1;
        (self.images, self.promise) = (vec![self.layout.contents(self.refills)], "over means over");
        self.doubt_pending();
        Ok(())
    }
}

struct Judge<'a> {
    deal: &'a Deal,
    timeline: &'a Timeline,
    /// The caller, and then the owners.
    parties: Vec<Who>,
    models: Vec<Model<'a>>,
    /// For each share, the notifications that were sent, each with whether it must arrive.
    sent: Vec<Vec<(u32, bool)>>,
}

/// Returns the notifications that may still arrive.
pub fn deal(deal: &Deal, timeline: &Timeline) -> Verdict<Vec<(Who, u64, u32)>> {
    let model = |layout: Layout| {
        let images = vec![layout.contents(0)];
        Model {
            layout,
            refills: 0,
            is_closed: false,
            images,
            pending: Vec::new(),
            promise: "a handle is the only way in",
        }
    };
    let mut judge = Judge {
        deal,
        timeline,
        parties: [deal.caller].into_iter().chain(deal.shares.iter().map(|it| it.0)).collect(),
        models: deal.shares.iter().map(|(_, share)| model(share.layout)).collect(),
        sent: vec![Vec::new(); deal.shares.len()],
    };
    let mut unsettled = Vec::new();
    for event in &deal.events {
        match event {
            Event::Transfer(outcome, order) => judge.transfer(order, outcome.as_ref())?,
            Event::Notified(share, count, outcomes) => judge.notified(*share, *count, outcomes)?,
            Event::Look(share, look) => {
                look.closes().iter().try_for_each(|close| judge.close(*share, close))?;
                judge.models[*share].look(look)?;
            }
            Event::Arrived(share, numbers) => {
                let missing = judge.arrived(*share, numbers)?.into_iter();
                unsettled.extend(missing.map(|number| (deal.shares[*share].0, deal.id, number)));
            }
            Event::Released { is_intact } => {
                ensure!(*is_intact, "over means over: the caller's memory was touched");
            }
        }
    }
    Ok(unsettled)
}

impl<'a> Judge<'a> {
    fn looks(&self) -> impl Iterator<Item = &'a Look> {
        self.deal
            .events
            .iter()
            .filter_map(|it| if let Event::Look(_, look) = it { Some(look) } else { None })
    }

    fn transfer(&mut self, order: &'a Order, outcome: Option<&Outcome>) -> Verdict {
        let shares = &self.deal.shares;
        let is_forbidden =
            order.ops.iter().zip(shares).any(|(op, it)| op.writes && !it.1.is_writable);
        outcome.map_or(Ok(()), |outcome| self.check_ending(order, outcome, is_forbidden))?;
        let failure = outcome.and_then(|it| it.failure.as_ref());
        let has_succeeded = outcome.is_some() && failure.is_none();
        if order.notifies {
            self.sent.iter_mut().for_each(|sent| sent.push((0, has_succeeded)));
        }
        // A notification vouches for the bytes as a success does.
        let is_done = has_succeeded
            || (order.notifies && self.looks().any(|it| matches!(it.cause, Cause::Notified)));
        ensure!(
            !(is_done && is_forbidden),
            "a handle is the only way in: a read-only one was written"
        );
        let is_given_up =
            shares.len() == 1 && failure.is_some_and(|it| it.kind.starts_with("Peer"));
        for (share, (op, model)) in order.ops.iter().zip(&mut self.models).enumerate() {
            if is_done {
                model.pending.retain(|&(_, is_given_up)| !is_given_up);
            }
            match outcome {
                Some(outcome) if !op.writes => {
                    model.check_read(op, &outcome.bytes[share].0, is_done)?
                }
                _ if !op.writes || !shares[share].1.is_writable => {}
                _ if is_done => model.write(op),
                _ if model.is_closed => {}
                _ => {
                    model.promise = "over means over";
                    model.doubt(op);
                    let is_open = outcome.is_none() || failure.is_some_and(|it| it.may_still_land);
                    model.pending.extend(is_open.then_some((op, is_given_up)));
                }
            }
        }
        Ok(())
    }

    fn check_ending(&self, order: &Order, call: &Outcome, is_forbidden: bool) -> Verdict {
        let (Self { timeline, parties, .. }, at) = (self, call.from);
        let limit_s = match order.ending {
            Ending::Wait => None,
            Ending::CancelAfter(time_s) | Ending::TimeOutAfter(time_s) => Some(time_s),
        };
        timeline.check_prompt(parties, call, limit_s)?;
        let told: BTreeSet<_> = call.paths.iter().flatten().map(String::as_str).collect();
        let paths: BTreeSet<_> = parties[1..].iter().map(|&it| path(parties[0], it)).collect();
        let is_told = if call.failure.is_none() { told == paths } else { told.is_subset(&paths) };
        ensure!(is_told, "no silent slow path: the transfer of {at:.4} should tell {paths:?}");

        let Some(failure) = &call.failure else {
            let is_closed = self
                .looks()
                .flat_map(Look::closes)
                .any(|close| close.failure.is_none() && close.to < at);
            ensure!(!is_closed, "over means over: the transfer of {at:.4} passed a closed handle");
            let is_dead = parties.iter().any(|&who| timeline.is_dead(who, at));
            ensure!(!is_dead, "done means visible: the transfer of {at:.4} reached the dead");
            return Ok(());
        };
        let is_explained = match (&*failure.kind, order.ending) {
            ("Cancelled", Ending::CancelAfter(_)) | ("TimedOut", Ending::TimeOutAfter(_)) => true,
            ("Access", _) if is_forbidden || self.deal.closing_from < call.to => true,
            _ => self.is_explained(parties, call),
        };
        ensure!(is_explained, "the next transfer works: nothing explains the failure of {at:.4}");
        ensure!(
            !failure.may_still_land || timeline.excuses_doubt(parties, call),
            "over means over: the write of {at:.4} may still land, though its target could answer"
        );
        Ok(())
    }

    /// Whether the faults explain why a call of the first party failed.
    fn is_explained(&self, parties: &[Who], call: &Outcome) -> bool {
        match call.failure.as_ref().map(|failure| &*failure.kind) {
            None => true,
            Some("PeerLost" | "PeerSilent") => self.timeline.excuses_loss(parties, call),
            Some("Cancelled") => self.timeline.may_be_dead(&parties[..1], call.to),
            Some("Access") => self.timeline.may_be_dead(parties, call.to),
            Some(_) => false,
        }
    }

    fn notified(&mut self, share: usize, count: u32, outcomes: &[Outcome]) -> Verdict {
        let parties = [self.deal.caller, self.deal.shares[share].0];
        for call in outcomes {
            self.timeline.check_prompt(&parties, call, None)?;
            ensure!(
                self.is_explained(&parties, call),
                "the next transfer works: a notification failed"
            );
        }
        let is_done =
            |number| outcomes.get(number as usize - 1).is_some_and(|it| it.failure.is_none());
        self.sent[share].extend((1..=count).map(|number| (number, is_done(number))));
        Ok(())
    }

    /// Only a writer that is stopped on the owner's host may hold it up, and is then named.
    fn close(&self, share: usize, call: &Outcome) -> Verdict {
        let (owner, caller) = (self.deal.shares[share].0, self.deal.caller);
        let is_mapped = path(owner, caller) == "shm" && self.deal.shares[share].1.layout.is_pooled;
        let parties = if is_mapped { &[owner, caller][..] } else { &[owner] };
        self.timeline.check_prompt(parties, call, Some(if is_mapped { 1.5 } else { 0.0 }))?;
        let Some(failure) = &call.failure else { return Ok(()) };
        ensure!(
            is_mapped
                && self.timeline.stood_still(parties, call.from..call.to) > 0.5
                && failure.kind == "PeerSilent"
                && failure.message.contains(&format!("(pid {})", caller.pid)),
            "over means over: a close failed, but not by naming a stopped writer"
        );
        Ok(())
    }

    /// Returns those that have not arrived, and need not.
    fn arrived(&self, share: usize, numbers: &[u32]) -> Verdict<Vec<u32>> {
        let sent = &self.sent[share];
        for number in numbers {
            ensure!(sent.iter().any(|it| it.0 == *number), "exactly once: {number} was never sent");
        }
        let mut missing = Vec::new();
        for &(number, must_arrive) in sent {
            let times = numbers.iter().filter(|&&it| it == number).count();
            ensure!(
                times == 1 || (times == 0 && !must_arrive),
                "exactly once: {number} came {times} times"
            );
            missing.extend((times == 0).then_some(number));
        }
        ensure!(numbers.iter().filter(|&&it| it > 0).is_sorted(), "in order: {numbers:?} came");
        Ok(missing)
    }
}
