//! Bytes, transfers and errors for each path.
//!
//! They live on the process's board, where `tensorweir top` reads them. Counting is one atomic addition
//! to a word that few other threads write.

use std::fmt::{self, Display};

use tensorweir_memory::status::{Board, COUNTERS};
use tensorweir_memory::{Bytes, Count};

use crate::Path;

/// Which end of a transfer a process was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It started the transfer.
    Caller,
    /// It served a peer. An owner takes no part in a copy through a mapping, or in RDMA to registered
    /// memory, so it does not count those.
    Owner,
}

impl Role {
    /// `caller` or `owner`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Owner => "owner",
        }
    }
}

/// What is counted for a role and a path.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    Transfers,
    Errors,
    Cancelled,
    BytesRead,
    BytesWritten,
}

const TALLIES: usize = Tally::BytesWritten as usize + 1;
/// Each path, and none.
const LANES: usize = Path::ALL.len() + 1;
const _: () = assert!(2 * LANES * TALLIES <= COUNTERS);

impl Tally {
    pub(crate) fn bytes(is_write: bool) -> Self {
        if is_write { Self::BytesWritten } else { Self::BytesRead }
    }

    fn index(self, role: Role, path: Option<Path>) -> usize {
        let lane = path.map_or(0, |path| path as usize + 1);
        (role as usize * LANES + lane) * TALLIES + self as usize
    }

    #[inline]
    pub(crate) fn add(self, role: Role, path: impl Into<Option<Path>>, amount: u64) {
        Board::own().count(self.index(role, path.into()), amount);
    }
}

/// Counts a request for bytes that an owner has served.
pub(crate) fn count_served(path: Path, is_write: bool, len_bytes: usize) {
    if len_bytes > 0 {
        Tally::Transfers.add(Role::Owner, path, 1);
        Tally::bytes(is_write).add(Role::Owner, path, len_bytes as u64);
    }
}

/// What a process has done in one role on one path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CounterRow {
    /// Which end it was.
    pub role: Role,
    /// `None` for what failed before it had a path.
    pub path: Option<Path>,
    /// Transfers that moved bytes and succeeded. An owner counts requests, of which a large transfer
    /// makes several.
    pub transfers: u64,
    /// Transfers, connections and notifications that failed or timed out; for an owner, its refusals.
    pub errors: u64,
    /// Those that were cancelled, which are not errors.
    pub cancelled: u64,
    /// What has gone from owner to caller. It grows while a transfer runs.
    pub bytes_read: u64,
    /// What has gone from caller to owner.
    pub bytes_written: u64,
}

/// A process's counters, over all its engines and since it began. Prints as a table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// One for each role and path, used or not.
    pub rows: Vec<CounterRow>,
}

/// What this process has moved so far.
pub fn counters() -> Counters {
    Counters::from_counts(|index| Board::if_made().map_or(0, |board| board.counted(index)))
}

impl Counters {
    /// The counters that a board shows.
    #[doc(hidden)]
    pub fn on(board: &Board) -> Self {
        Self::from_counts(|index| board.counted(index))
    }

    fn from_counts(counted: impl Fn(usize) -> u64) -> Self {
        let row = |(role, path)| {
            let get = |tally: Tally| counted(tally.index(role, path));
            CounterRow {
                role,
                path,
                transfers: get(Tally::Transfers),
                errors: get(Tally::Errors),
                cancelled: get(Tally::Cancelled),
                bytes_read: get(Tally::BytesRead),
                bytes_written: get(Tally::BytesWritten),
            }
        };
        let lanes = |role| Path::ALL.iter().map(move |&path| (role, Some(path)));
        let all = lanes(Role::Caller).chain([(Role::Caller, None)]).chain(lanes(Role::Owner));
        Self { rows: all.map(row).collect() }
    }

    /// The row of a role and a path.
    pub fn get(&self, role: Role, path: impl Into<Option<Path>>) -> Option<&CounterRow> {
        let wanted = (role, path.into());
        self.rows.iter().find(|row| (row.role, row.path) == wanted)
    }
}

impl CounterRow {
    /// Its path's name, or `none`.
    pub fn path_name(&self) -> &'static str {
        self.path.map_or("none", Path::name)
    }

    /// Whether nothing has been counted in it.
    pub fn is_unused(&self) -> bool {
        self.transfers | self.errors | self.cancelled | self.bytes_read | self.bytes_written == 0
    }
}

fn table_line(f: &mut fmt::Formatter<'_>, names: [&str; 2], figures: [String; 5]) -> fmt::Result {
    write!(f, "{:<7} {:<9}", names[0], names[1])?;
    figures.iter().try_for_each(|figure| write!(f, " {figure:>13}"))
}

impl Display for CounterRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [transfers, errors, cancelled] =
            [self.transfers, self.errors, self.cancelled].map(|it| Count(it).to_string());
        let [read, written] = [self.bytes_read, self.bytes_written].map(|it| Bytes(it).to_string());
        let names = [self.role.name(), self.path_name()];
        table_line(f, names, [transfers, errors, cancelled, read, written])
    }
}

impl Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headings = ["transfers", "errors", "cancelled", "read", "written"];
        table_line(f, ["role", "path"], headings.map(String::from))?;
        self.rows.iter().try_for_each(|row| write!(f, "\n{row}"))
    }
}
