//! What a process shows of itself to `tensorweir top`.
//!
//! Each process keeps its ledger and its counters on a [`Board`]: a memfd that it updates with plain
//! stores. A reader finds that among the process's descriptors in `/proc`, and maps it. So the process
//! takes no part in being read and may be stopped, the board goes when the process does, and the kernel
//! lets in only those who could debug it.

mod board;
mod survey;

pub use board::{Board, COUNTERS};
pub(crate) use board::{MAX_ACCOUNTS, Row, update_limits};
pub use survey::{Process, processes};
