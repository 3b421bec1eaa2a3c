//! Talking to workers that may stop or die at any time, and writing down what they say.

use std::io::{self, ErrorKind};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::PATIENCE;
use crate::history::{Deal, Event, Look, Outcome, Who, now};
use crate::script::{Bytes, Line, Order, Request, Share};
use crate::stage::Stage;

/// A line to a worker. It has no answer if that has died.
pub struct Player<'a> {
    stage: &'a Stage,
    pub who: Who,
    line: Option<Line>,
}

impl<'a> Player<'a> {
    pub fn new(stage: &'a Stage, seat: usize) -> Self {
        let cluster = stage.cluster();
        Self { stage, who: cluster.who(seat), line: cluster.dial(seat).ok() }
    }

    pub fn tell(&self, message: &impl Serialize) {
        let _ = self.line.as_ref().map(|line| line.send(message));
    }

    pub fn hear<T: DeserializeOwned>(&self) -> Option<T> {
        let start = Instant::now();
        let heard = self.line.as_ref().map_or(Err(io::Error::other("refused")), Line::receive);
        let Err(error) = heard else { return heard.ok() };
        // What comes next may rely on its being dead.
        while self.stage.cluster().who(self.who.seat) == self.who {
            if error.kind() == ErrorKind::WouldBlock || start.elapsed() > PATIENCE {
                self.stage.fail(
                    &format!("nothing hangs: {:?} does not answer", self.who),
                    &[],
                    &[self.who],
                );
            }
            sleep(Duration::from_millis(5));
        }
        None
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Option<T> {
        self.tell(request);
        self.hear()
    }
}

/// A deal under way.
pub struct Table<'a> {
    deal: Deal,
    caller: Player<'a>,
    owners: Vec<Player<'a>>,
    handles: Vec<Bytes>,
    /// For each owner, the notifications that it is said to have queued.
    awaited: Vec<Vec<u32>>,
    has_lost_caller: bool,
}

impl<'a> Table<'a> {
    pub fn new(
        stage: &'a Stage,
        id: u64,
        caller: usize,
        seats: &[usize],
        shares: &[Share],
    ) -> Option<Self> {
        let owners: Vec<_> = seats.iter().map(|&seat| Player::new(stage, seat)).collect();
        let share =
            |(owner, &share): (&Player<'_>, _)| owner.ask(&Request::Share { deal: id, share });
        let handles = owners.iter().zip(shares).map(share).collect::<Option<_>>()?;
        let caller = Player::new(stage, caller);
        let shares = owners.iter().map(|it| it.who).zip(shares.iter().copied()).collect();
        let deal = Deal {
            id,
            caller: caller.who,
            shares,
            closing_from: f64::INFINITY,
            events: Vec::new(),
        };
        let awaited = vec![Vec::new(); seats.len()];
        Some(Self { deal, caller, owners, handles, awaited, has_lost_caller: false })
    }

    pub fn players(&self) -> Vec<Who> {
        self.owners.iter().chain([&self.caller]).map(|it| it.who).collect()
    }

    pub fn close(&mut self) {
        self.deal.closing_from = now();
        self.owners.iter().for_each(|owner| owner.tell(&Request::Close));
    }

    pub fn look(&mut self) {
        self.owners.iter().for_each(|owner| owner.tell(&Request::Look));
        self.hear_looks();
    }

    pub fn hear_looks(&mut self) {
        for (share, owner) in self.owners.iter().enumerate() {
            let looks: Vec<Look> = owner.hear().unwrap_or_default();
            self.deal.events.extend(looks.into_iter().map(|look| Event::Look(share, look)));
        }
    }

    pub fn transfer(&mut self, order: Order, meanwhile: impl FnOnce(&mut Self)) {
        if self.has_lost_caller {
            return meanwhile(self);
        }
        let (deal, handles) = (self.deal.id, self.handles.clone());
        let started = self.caller.ask(&Request::Transfer { deal, handles, order: order.clone() });
        meanwhile(self);
        let outcome: Option<Outcome> = started.and_then(|()| self.caller.hear());
        if order.notifies && outcome.as_ref().is_some_and(|it| it.failure.is_none()) {
            self.awaited.iter_mut().for_each(|awaited| awaited.push(0));
        }
        self.has_lost_caller = outcome.is_none();
        self.deal.events.push(Event::Transfer(outcome, order));
    }

    pub fn notify(&mut self, share: usize, count: u32) {
        let (deal, handle) = (self.deal.id, self.handles[share].clone());
        let outcomes: Vec<Outcome> =
            self.caller.ask(&Request::Notify { deal, handle, count }).unwrap_or_default();
        let sent = outcomes.iter().zip(1..).filter(|(it, _)| it.failure.is_none());
        self.awaited[share].extend(sent.map(|(_, number)| number));
        self.deal.events.push(Event::Notified(share, count, outcomes));
    }

    pub fn finish(mut self) {
        let events = &mut self.deal.events;
        for (share, (owner, awaited)) in self.owners.iter().zip(self.awaited).enumerate() {
            if let Some((looks, arrived)) =
                owner.ask::<(Vec<Look>, _)>(&Request::Finish { awaited })
            {
                events.extend(looks.into_iter().map(|look| Event::Look(share, look)));
                events.push(Event::Arrived(share, arrived));
            }
        }
        events.extend(
            self.caller.ask(&Request::Release).map(|is_intact| Event::Released { is_intact }),
        );
        self.caller.stage.judge_deal(&self.deal);
    }
}
