//! What happened, as plain data for the checker. Times are seconds of a clock that all share.

use std::collections::BTreeMap;
use std::fmt;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::script::{Batch, Bytes, Order, Shape, Share};

pub fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000) as f64 / 1e6
}

pub const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

/// A place that one worker after another takes.
pub struct Seat {
    pub host: usize,
    pub port: u16,
    pub timeout_s: f64,
    pub is_tcp_only: bool,
}

const fn seat(host: usize, port: u16, timeout_s: f64, is_tcp_only: bool) -> Seat {
    Seat { host, port, timeout_s, is_tcp_only }
}

/// Most stops are too short to excuse a failure, and all but a few between those that wait 8 s.
pub const SEATS: [Seat; 8] = [
    seat(0, 7000, 8.0, false),
    seat(0, 7001, 1.0, false),
    seat(1, 7002, 8.0, false),
    seat(0, 7003, 8.0, false),
    seat(0, 7004, 1.0, false),
    seat(0, 7005, 8.0, true),
    seat(1, 7006, 1.0, false),
    seat(1, 7007, 8.0, false),
];

/// The workers in so many of the first seats are never killed or restarted.
pub const SURVIVORS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Who {
    pub seat: usize,
    pub pid: u32,
}

impl Who {
    pub fn seat(self) -> &'static Seat {
        &SEATS[self.seat]
    }
}

pub fn are_apart(parties: &[Who]) -> bool {
    parties.iter().any(|it| it.seat().host != parties[0].seat().host)
}

impl fmt::Debug for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seat {} (pid {})", self.seat, self.pid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Kill(Who),
    /// It closes its engine in the middle of its work, and exits.
    Restart(Who),
    Stop(Who),
    Partition,
    /// The machine was too busy to run a thread.
    Stall,
}

/// It may have held from `from` to `to`. A death may have come at `from`, and had by `to`.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub harm: Harm,
    pub from: f64,
    pub to: f64,
}

impl Fault {
    pub fn concerns(&self, parties: &[Who]) -> bool {
        match self.harm {
            Harm::Kill(who) | Harm::Restart(who) | Harm::Stop(who) => parties.contains(&who),
            Harm::Partition => are_apart(parties),
            Harm::Stall => false,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: String,
    pub may_still_land: bool,
    pub message: String,
}

/// How a call went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub from: f64,
    pub to: f64,
    pub failure: Option<Failure>,
    pub paths: Vec<Option<String>>,
    pub bytes: Vec<Bytes>,
}

/// An owner copied its memory, unless it had dropped it, and then refilled it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Look {
    pub cause: Cause,
    pub at: f64,
    pub seen: Option<Bytes>,
}

impl Look {
    pub fn closes(&self) -> &[Outcome] {
        if let Cause::Closed(tries) = &self.cause { tries } else { &[] }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Cause {
    Asked,
    Notified,
    /// After these tries to close, of which the last succeeded.
    Closed(Vec<Outcome>),
}

/// One caller's transfers, one after another, with tensors that were shared for it alone.
#[derive(Clone, Debug)]
pub struct Deal {
    pub id: u64,
    pub caller: Who,
    pub shares: Vec<(Who, Share)>,
    /// When the owners were told to close.
    pub closing_from: f64,
    pub events: Vec<Event>,
}

/// A number is that of a share. An outcome is missing if the caller died first.
#[derive(Clone, Debug)]
pub enum Event {
    Transfer(Option<Outcome>, Order),
    Notified(usize, u32, Vec<Outcome>),
    Look(usize, Look),
    Arrived(usize, Vec<u32>),
    Released { is_intact: bool },
}

/// The calls of one scope, each with an outcome for each rank that lived to tell.
#[derive(Clone, Debug)]
pub struct Team {
    pub ranks: Vec<Who>,
    pub shape: Shape,
    pub calls: Vec<(Call, Vec<Option<Outcome>>)>,
}

#[derive(Clone, Debug)]
pub enum Call {
    Join,
    Dispatch(Vec<Batch>),
    Combine(Vec<Batch>),
}

/// Amounts by name.
pub type Counts = BTreeMap<String, u64>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Accounts {
    pub ledger: Counts,
    pub spilled_bytes: u64,
    /// The deals and numbers of notifications that came after their deal had finished.
    pub strays: Vec<(u64, u32)>,
}
