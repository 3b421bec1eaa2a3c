//! Pieces of work that a seed decides, each played by some workers and written down. Most aim a fault
//! at one of their own calls; all are hit by those of the others.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::history::{Accounts, Call, Harm, Outcome, SEATS, SURVIVORS, Team, Who, are_apart};
use crate::players::{Player, Table};
use crate::script::{Batch, Bytes, Chores, Ending, Layout, Op, Order, Pick, Request, Shape, Share};
use crate::stage::Stage;

/// Enough for every TCP stream, and for more than a connection's window.
pub const STRIPED_BYTES: usize = 9 << 20;

/// How likely a kill, a restart, a stop and a partition are.
pub type Weather = [u32; 4];
pub const CALM: Weather = [0; 4];

pub struct Episode<'a> {
    pub stage: &'a Stage,
    pub id: u64,
    pub rng: Rng,
    pub weather: Weather,
}

impl<'a> Episode<'a> {
    pub fn play(mut self) {
        let kind = self.rng.u8(..10);
        // Mostly workers that are running, since the others would only wait.
        let mut seats: Vec<_> = (0..SEATS.len()).collect();
        self.rng.shuffle(&mut seats);
        if self.one_in(2) {
            let host = SEATS[seats[0]].host;
            seats.sort_by_key(|&seat| SEATS[seat].host != host || SEATS[seat].is_tcp_only);
        }
        if !self.one_in(8) {
            let cluster = self.stage.cluster();
            seats.sort_by_key(|&seat| !cluster.is_running(seat));
        }
        if kind == 0 {
            return self.spill(seats[0]);
        }
        let count = self.rng.usize(2..5);
        if kind < 3 {
            // One rank that can die is enough to end most scopes early.
            if self.rng.bool() {
                seats[1..].sort_by_key(|&seat| seat >= SURVIVORS);
            }
            return self.team(&seats[..count]);
        }
        if kind == 3 {
            return self.ambush(seats[0], seats[1]);
        }
        if kind == 4 && SEATS[seats[0]].timeout_s < SEATS[seats[1]].timeout_s {
            return self.give_up(seats[0], seats[1]);
        }
        let owners = &seats[usize::from(!self.one_in(20))..][..1 + usize::from(self.one_in(4))];
        self.deal(seats[0], owners);
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    /// From 1 to `most`, with each power of two as likely as any other.
    fn size(&mut self, most: usize) -> usize {
        (most as f64).powf(self.rng.f64()).round() as usize
    }

    /// Lets a call that has just begun get under way.
    fn aim(&mut self) {
        sleep(Duration::from_micros(self.size(1500) as u64));
    }

    fn strike(&mut self, players: &[Who]) {
        self.aim();
        let time_s = match self.rng.u8(..100) {
            0 => 3.5 + self.rng.f64(),
            1..5 => 0.6 + self.rng.f64(),
            _ => 0.1 * self.rng.f64(),
        };
        // A fault that cannot be had now makes way for another.
        for _ in 0..self.weather.iter().sum::<u32>().min(3) {
            let victim = players[self.rng.usize(..players.len())];
            let harms =
                [Harm::Kill(victim), Harm::Restart(victim), Harm::Stop(victim), Harm::Partition];
            let lots =
                harms.iter().zip(self.weather).flat_map(|(&it, weight)| vec![it; weight as usize]);
            let harm = self.rng.choice(lots.collect::<Vec<_>>()).unwrap();
            if (are_apart(players) || harm != Harm::Partition)
                && self.stage.strike(harm, time_s, &mut self.rng)
            {
                return;
            }
        }
    }

    fn layout(&mut self, tensors: usize, len_bytes: usize) -> Layout {
        Layout { is_pooled: self.rng.bool(), tensors, len_bytes, seed: self.rng.u32(..) }
    }

    fn share(&mut self, total_bytes: usize) -> Share {
        let tensors = self.size(6);
        Share {
            layout: self.layout(tensors, total_bytes.div_ceil(tensors)),
            is_writable: !self.one_in(12),
            is_granted: self.rng.bool(),
            drops: self.one_in(12),
        }
    }

    fn op(&mut self, Layout { tensors, len_bytes, .. }: Layout) -> Op {
        let (count, mut local_bytes) = (self.size(len_bytes.min(3000)), len_bytes as u64);
        let stride = (len_bytes / count) as u64;
        let mut places: Vec<_> = (0..count as u64).collect();
        self.rng.shuffle(&mut places);
        places.truncate(self.rng.usize(count.div_ceil(2)..=count));
        let pick = match self.rng.u8(..4) {
            0 => {
                let size = if self.rng.bool() { stride } else { self.rng.u64(1..=stride) };
                let mut local: Vec<_> = (0..places.len() as u64).collect();
                self.rng.shuffle(&mut local);
                let offset = self.rng.u64(..=stride - size);
                Pick::Blocks { size, stride, offset, remote: places, local }
            }
            1 => {
                let lengths: Vec<_> = places.iter().map(|_| self.rng.u64(1..=stride)).collect();
                let remote = places.iter().map(|place| place * stride).collect();
                local_bytes = 0;
                let pack = |length: &u64| (local_bytes, local_bytes += length).0;
                Pick::Spans { remote, local: lengths.iter().map(pack).collect(), lengths }
            }
            _ => Pick::All,
        };
        Op { writes: self.rng.bool(), local: self.layout(tensors, local_bytes as usize), pick }
    }

    fn order(&mut self, shares: &[Share], notifies: bool) -> Order {
        let time_s = self.size(2000) as f64 / 1e6;
        let ending = match self.rng.u8(..6) {
            0 => Ending::CancelAfter(time_s),
            1 => Ending::TimeOutAfter(time_s),
            _ => Ending::Wait,
        };
        let ops = shares.iter().map(|share| self.op(share.layout)).collect();
        Order { ending, notifies, drops: self.one_in(4), repeats: 0, ops }
    }

    /// Some transfers, a close that may meet the last of them, and a transfer that is too late.
    fn deal(&mut self, caller: usize, owners: &[usize]) {
        let total_bytes = match self.rng.u8(..40) {
            0 => STRIPED_BYTES,
            1..12 => self.size(256 << 10),
            _ => (256 << 10) * self.size(12) + self.size(9999),
        };
        let shares: Vec<_> = owners.iter().map(|_| self.share(total_bytes)).collect();
        let Some(mut table) = Table::new(self.stage, self.id, caller, owners, &shares) else {
            return;
        };
        let (count, mut is_closed) = (self.rng.usize(1..4), false);
        let (struck, burst) = (self.rng.usize(..count), self.rng.usize(..3 * count));
        for step in 0..count {
            if step == burst {
                table.notify(self.rng.usize(..owners.len()), self.size(30) as u32);
            }
            let is_last = step + 1 == count;
            let notifies = is_last && !self.one_in(3);
            let (order, players) = (self.order(&shares, notifies), table.players());
            is_closed = is_last && self.one_in(3);
            table.transfer(order, |table| {
                if step == struck {
                    self.strike(&players);
                }
                if is_closed {
                    table.close();
                }
            });
            if !is_last && self.rng.bool() {
                table.look();
            }
        }
        if !is_closed {
            table.close();
        }
        table.hear_looks();
        // Its answer also comes after all that the others may have left on the way.
        table.transfer(Order { ending: Ending::Wait, ..self.order(&shares, false) }, |_| ());
        table.finish();
    }

    /// What chance rarely brings about: an owner closes while its caller is stopped inside a copy.
    fn ambush(&mut self, caller: usize, owner: usize) {
        let len_bytes = self.rng.usize(100_000..260_000);
        let Some(mut table) = self.table(caller, owner, len_bytes, true) else { return };
        let (writes, time_s) = (self.rng.bool(), if self.one_in(6) { 2.2 } else { 0.05 });
        table.transfer(self.plain(!writes, len_bytes), |_| ());
        table.transfer(Order { repeats: 500, ..self.plain(writes, len_bytes) }, |table| {
            self.aim();
            self.stage.strike(Harm::Stop(table.players()[1]), time_s, &mut self.rng);
            table.close();
        });
        table.hear_looks();
        table.finish();
    }

    /// The same: a caller gives up a write in a silence that ends just then, and writes again.
    fn give_up(&mut self, caller: usize, owner: usize) {
        let len_bytes = self.size(2 << 20);
        let Some(mut table) = self.table(caller, owner, len_bytes, false) else { return };
        table.transfer(self.plain(false, len_bytes), |_| ());
        let (players, timeout_s) = (table.players(), SEATS[caller].timeout_s);
        let (harm, share) = if are_apart(&players) {
            (Harm::Partition, 0.8)
        } else {
            (Harm::Stop(players[0]), 1.3)
        };
        self.stage.strike(harm, share * timeout_s, &mut self.rng);
        (0..2).for_each(|_| table.transfer(self.plain(true, len_bytes), |_| ()));
        sleep(Duration::from_secs_f64(0.6 * timeout_s));
        table.close();
        table.hear_looks();
        table.finish();
    }

    fn table(
        &mut self,
        caller: usize,
        owner: usize,
        len_bytes: usize,
        is_pooled: bool,
    ) -> Option<Table<'a>> {
        let layout = Layout { is_pooled, ..self.layout(1, len_bytes) };
        let share = Share { layout, is_writable: true, is_granted: self.rng.bool(), drops: false };
        Table::new(self.stage, self.id, caller, &[owner], &[share])
    }

    fn plain(&mut self, writes: bool, len_bytes: usize) -> Order {
        let ops = vec![Op { writes, local: self.layout(1, len_bytes), pick: Pick::All }];
        Order { ending: Ending::Wait, notifies: false, drops: false, repeats: 0, ops }
    }

    /// A deal of one plain read.
    pub fn probe(mut self, caller: usize, owner: usize, len_bytes: usize) {
        let mut table = self.table(caller, owner, len_bytes, owner.is_multiple_of(2)).unwrap();
        table.transfer(Order { notifies: true, ..self.plain(false, len_bytes) }, |_| ());
        table.finish();
    }

    /// A scope, whose ranks make each call together and go on for as long as it is usable.
    pub fn team(&mut self, seats: &[usize]) {
        let players: Vec<_> = seats.iter().map(|&seat| Player::new(self.stage, seat)).collect();
        let (experts, top_k, hidden) =
            (seats.len() * self.size(3), self.size(3), self.rng.usize(1..400));
        let ranks = players.iter().map(|it| it.who).collect();
        let mut team = Team { ranks, shape: Shape { experts, top_k, hidden }, calls: Vec::new() };
        let (count, struck) = (6, self.rng.usize(..6));
        players.iter().for_each(|player| player.tell(&Request::Join(team.shape)));
        team.calls.push((Call::Join, self.gather(&players, struck == 0)));
        for step in 1..count {
            let (last, outcomes) = team.calls.last().unwrap();
            let failures = || outcomes.iter().flatten().filter_map(|it| it.failure.as_ref());
            if outcomes.iter().any(Option::is_none)
                || failures().any(|it| step == 1 || it.kind.starts_with("Peer"))
            {
                break;
            }
            let batch = |_| Batch { tokens: self.size(1000) - 1, seed: self.rng.u32(..) };
            let call = match last {
                Call::Dispatch(batches) if failures().count() == 0 => {
                    Call::Combine(batches.clone())
                }
                _ => Call::Dispatch(seats.iter().map(batch).collect()),
            };
            for (rank, player) in players.iter().enumerate() {
                player.tell(&match &call {
                    Call::Dispatch(batches) => Request::Dispatch(batches[rank]),
                    _ => Request::Combine,
                });
            }
            let started: Vec<Option<()>> = players.iter().map(Player::hear).collect();
            if step == struck {
                self.strike(&team.ranks);
            }
            let outcomes =
                players.iter().zip(started).map(|(player, it)| it.and_then(|()| player.hear()));
            team.calls.push((call, outcomes.collect()));
        }
        self.stage.judge_team(&team);
    }

    /// Is the ranks' `all_gather`, and returns how their scopes were made.
    fn gather(&mut self, players: &[Player<'_>], strikes: bool) -> Vec<Option<Outcome>> {
        let ranks: Vec<_> = players.iter().map(|it| it.who).collect();
        let hear = |player: &Player<'_>| player.hear::<Result<Bytes, Outcome>>();
        for _ in 0..2 + usize::from(are_apart(&ranks)) {
            let parts: Vec<_> = players.iter().map(|it| hear(it).map(Result::unwrap)).collect();
            let all: Vec<_> = parts.into_iter().collect::<Option<_>>().unwrap_or_default();
            players.iter().for_each(|player| player.tell(&all));
            if all.is_empty() {
                players.iter().for_each(|player| drop(hear(player)));
                return vec![None; players.len()];
            }
        }
        if strikes {
            self.strike(&ranks);
        }
        players.iter().map(|player| hear(player).map(Result::unwrap_err)).collect()
    }

    /// Tasks on more blocks than the worker's cache has room for.
    pub fn spill(&mut self, seat: usize) {
        let blocks: Vec<_> =
            (0..16).map(|_| (self.rng.u32(..), self.rng.usize(1..150_000))).collect();
        let copy = |_| {
            let from = self.rng.usize(..16);
            let to = (from + self.rng.usize(1..16)) % 16;
            let len_bytes = self.size(blocks[from].1.min(blocks[to].1));
            ([from, to].map(|it| (it, self.rng.usize(..=blocks[it].1 - len_bytes))), len_bytes)
        };
        let (copies, player) = ((0..30).map(copy).collect(), Player::new(self.stage, seat));
        let chores = Chores { blocks, copies };
        player.tell(&Request::Spill(chores.clone()));
        self.strike(&[player.who]);
        if let Some(outcome) = player.hear() {
            self.stage.judge_chores(player.who, &chores, &outcome);
        }
    }

    pub fn account(&self, seat: usize) -> Accounts {
        Player::new(self.stage, seat).ask(&Request::Account).unwrap()
    }
}
