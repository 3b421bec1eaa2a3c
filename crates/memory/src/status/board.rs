//! The layout of a board, in words.
//!
//! ```text
//! header: layout, pid, rows taken of each table, the user's limit on each resource
//! shards: COUNTERS words each; a counter is the sum over the shards
//! rows:   a table of accounts and a table of holders; each row is a sequence, a key, figures and a name
//! ```
//!
//! Only the pages that are used take memory. A row has one writer at a time, who makes its sequence odd
//! while changing its name. A reader trusts no length, and waits for nothing.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use rustix::fs::Mode;

use crate::fork::PerProcess;
use crate::ledger::Resource;
use crate::{Lock, Memory, SharedFile, map_shared, warn_once};

/// The memfd's name.
pub(super) const LABEL: &str = "tensorweir-status";

/// Its upper half is raised whenever a word changes its meaning, a counter's included.
const LAYOUT: u64 = 1 << 32 | Resource::ALL.len() as u64;

const LAYOUT_AT: usize = 0;
const PID_AT: usize = 1;
const ACCOUNTS_TAKEN_AT: usize = 2;
const HOLDERS_TAKEN_AT: usize = 3;
const LIMITS_AT: usize = 4;
const SHARDS_AT: usize = 64;
const ROWS_AT: usize = SHARDS_AT + SHARDS * COUNTERS;
const LEN_BYTES: usize = (ROWS_AT + (MAX_ACCOUNTS + MAX_HOLDERS) * ROW_WORDS) * WORD_BYTES;

/// How many counters a board has. The layers above give them their meanings.
pub const COUNTERS: usize = 64;
/// Threads take these in turn, so that they seldom write to one cache line.
const SHARDS: usize = 16;
pub(crate) const MAX_ACCOUNTS: usize = 256;
const MAX_HOLDERS: usize = 4096;

const WORD_BYTES: usize = size_of::<u64>();
const ROW_WORDS: usize = 32;
const SEQUENCE: usize = 0;
const KEY: usize = 1;
const FIGURES: usize = 2;
const NAME_LEN: usize = 6;
const NAME: usize = 7;
const MAX_NAME_BYTES: usize = (ROW_WORDS - NAME) * WORD_BYTES;
/// A row that is still being renamed after this many looks is left out: its writer may be stopped.
const READ_ATTEMPTS: usize = 64;

/// The numbers of a row.
type Figures = [u64; NAME_LEN - FIGURES];

/// A row's place: accounts come first, and holders from [`MAX_ACCOUNTS`] on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row(pub(crate) usize);

/// A process's figures, this one's or another's.
#[derive(Debug)]
pub struct Board {
    words: Memory,
    _file: Option<SharedFile>,
}

fn own() -> &'static OnceLock<Board> {
    static OWN: PerProcess<OnceLock<Board>> = PerProcess::new();
    OWN.get_or_init(OnceLock::new)
}

/// Shows the limits that are now in force, if this process has a board.
pub(crate) fn update_limits() {
    static TURN: PerProcess<Lock<()>> = PerProcess::new();
    let _turn = TURN.get_or_init(Lock::default).lock();
    let Some(board) = Board::if_made() else { return };
    for &resource in Resource::ALL {
        let limit = resource.limit().ok().flatten();
        board.word(LIMITS_AT + resource as usize).store(limit.map_or(0, |it| it + 1), Relaxed);
    }
}

impl Board {
    /// This process's board. From the first call on, the process is listed.
    #[inline]
    pub fn own() -> &'static Self {
        Self::if_made().unwrap_or_else(|| {
            let board = own().get_or_init(Self::new);
            update_limits();
            board
        })
    }

    /// This process's board, unless it has used nothing yet.
    #[inline]
    pub fn if_made() -> Option<&'static Self> {
        own().get()
    }

    fn new() -> Self {
        let shared = || -> io::Result<Self> {
            let file = SharedFile::new(LABEL, LEN_BYTES)?;
            rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
            Ok(Self { words: map_shared(file.as_fd())?, _file: Some(file) })
        };
        let board = shared().unwrap_or_else(|cause| {
            warn_once!("`tensorweir top` will not list this process: {cause}");
            Self { words: vec![0; LEN_BYTES].into(), _file: None }
        });
        board.word(PID_AT).store(std::process::id().into(), Relaxed);
        board.word(LAYOUT_AT).store(LAYOUT, Release);
        board
    }

    /// Maps another's board, and says which pid it has in its own namespace. The board is `None` if
    /// its layout is not ours.
    pub(super) fn open(file: &File) -> Option<(u64, Option<Self>)> {
        let board = Self { words: map_shared(file.as_fd()).ok()?, _file: None };
        let len_bytes = board.words.len_bytes();
        let layout = (len_bytes > PID_AT * WORD_BYTES + 7).then(|| board.word(LAYOUT_AT))?;
        let is_ours = layout.load(Acquire) == LAYOUT && len_bytes == LEN_BYTES;
        (layout.load(Relaxed) != 0)
            .then(|| board.word(PID_AT).load(Relaxed))
            .map(|pid| (pid, is_ours.then_some(board)))
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        self.words.word(index * WORD_BYTES)
    }

    /// Adds to one of the [`COUNTERS`], with no lock.
    #[inline]
    pub fn count(&self, counter: usize, amount: u64) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
        }
        let shard = SHARD.with(|shard| *shard);
        self.word(SHARDS_AT + shard * COUNTERS + counter).fetch_add(amount, Relaxed);
    }

    /// What has been added to a counter.
    pub fn counted(&self, counter: usize) -> u64 {
        let parts = (0..SHARDS).map(|shard| self.word(SHARDS_AT + shard * COUNTERS + counter));
        parts.fold(0, |sum, part| sum.wrapping_add(part.load(Relaxed)))
    }

    /// The limit that the process's user has set.
    pub(crate) fn limit(&self, resource: Resource) -> Option<u64> {
        self.word(LIMITS_AT + resource as usize).load(Relaxed).checked_sub(1)
    }

    fn take(&self, taken_at: usize, most: usize) -> Option<usize> {
        let next = |taken: u64| (taken < most as u64).then_some(taken + 1);
        self.word(taken_at).fetch_update(Relaxed, Relaxed, next).ok().map(|row| row as usize)
    }

    /// A row for good, while there are any.
    pub(crate) fn take_account(&self) -> Option<Row> {
        self.take(ACCOUNTS_TAKEN_AT, MAX_ACCOUNTS).map(Row)
    }

    /// The same for a holder.
    pub(crate) fn take_holder(&self) -> Option<Row> {
        self.take(HOLDERS_TAKEN_AT, MAX_HOLDERS).map(|row| Row(MAX_ACCOUNTS + row))
    }

    /// The rows that have been taken, accounts first.
    pub(crate) fn rows(&self) -> impl Iterator<Item = Row> {
        let taken = |at, most: usize| most.min(self.word(at).load(Relaxed) as usize);
        let holders = MAX_ACCOUNTS..MAX_ACCOUNTS + taken(HOLDERS_TAKEN_AT, MAX_HOLDERS);
        (0..taken(ACCOUNTS_TAKEN_AT, MAX_ACCOUNTS)).chain(holders).map(Row)
    }

    #[inline]
    fn cell(&self, row: Row, column: usize) -> &AtomicU64 {
        self.word(ROWS_AT + row.0 * ROW_WORDS + column)
    }

    /// Says what a row stands for. A long name is cut.
    pub(crate) fn label(&self, row: Row, key: usize, name: &str) {
        let name = &name.as_bytes()[..name.len().min(MAX_NAME_BYTES)];
        let sequence = self.cell(row, SEQUENCE);
        let before = sequence.load(Relaxed);
        sequence.store(before + 1, Relaxed);
        fence(Release);
        self.cell(row, KEY).store(key as u64, Relaxed);
        self.cell(row, NAME_LEN).store(name.len() as u64, Relaxed);
        for (index, bytes) in name.chunks(WORD_BYTES).enumerate() {
            let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            self.cell(row, NAME + index).store(word, Relaxed);
        }
        sequence.store(before + 2, Release);
    }

    /// Sets a row's first figures.
    #[inline]
    pub(crate) fn set(&self, row: Row, figures: &[u64]) {
        for (column, &figure) in (FIGURES..NAME_LEN).zip(figures) {
            self.cell(row, column).store(figure, Relaxed);
        }
    }

    /// A row's key, name and figures, unless it has no label yet.
    pub(crate) fn get(&self, row: Row) -> Option<(usize, String, Figures)> {
        let load = |column| self.cell(row, column).load(Relaxed);
        (0..READ_ATTEMPTS).find_map(|_| {
            let before = self.cell(row, SEQUENCE).load(Acquire);
            let words: [u64; ROW_WORDS] = std::array::from_fn(load);
            fence(Acquire);
            (before != 0 && before.is_multiple_of(2) && load(SEQUENCE) == before).then(|| {
                let bytes = words[NAME..].iter().flat_map(|word| word.to_le_bytes());
                let name: Vec<_> = bytes.take(words[NAME_LEN] as usize).collect();
                let figures = std::array::from_fn(|index| words[FIGURES + index]);
                (words[KEY] as usize, String::from_utf8_lossy(&name).into_owned(), figures)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_reader_never_sees_half_of_two_names() {
        let (board, is_over) = (Board::new(), AtomicBool::new(false));
        let (row, names) = (board.take_holder().unwrap(), ["a".repeat(150), "b".repeat(9)]);
        board.label(row, 0, &names[0]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for key in (0..2).cycle().take_while(|_| !is_over.load(Relaxed)) {
                    board.label(row, key, &names[key]);
                    std::thread::yield_now();
                }
            });
            let mut seen = std::iter::repeat_with(|| board.get(row)).flatten().take(50_000);
            let torn = seen.find(|(key, name, _)| *name != names[*key]);
            is_over.store(true, Relaxed);
            assert_eq!(torn, None);
        });
    }

    #[test]
    fn a_writer_that_stopped_in_a_row_costs_only_that_row() {
        let board = Board::new();
        let rows = [(); 2].map(|()| board.take_account().unwrap());
        rows.iter().for_each(|&row| board.label(row, 0, "cpu"));
        board.cell(rows[0], SEQUENCE).fetch_add(1, Relaxed);
        assert_eq!(board.rows().filter_map(|row| board.get(row)).count(), 1);
    }

    #[test]
    fn more_threads_than_shards_lose_no_count() {
        let board = Board::new();
        std::thread::scope(|scope| {
            for _ in 0..2 * SHARDS {
                scope.spawn(|| (0..1000).for_each(|_| board.count(COUNTERS - 1, 3)));
            }
        });
        assert_eq!([0, COUNTERS - 1].map(|it| board.counted(it)), [0, 6000 * SHARDS as u64]);
    }
}
