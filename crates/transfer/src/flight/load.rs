//! [`Load`]: the bound on what an engine has in flight.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{Count, Error, ErrorKind, Result};

use crate::limits::MAX_IN_FLIGHT;

/// An engine's count of operations that are not over.
#[derive(Default)]
pub(crate) struct Load {
    pub(super) operations: AtomicUsize,
    signal: Signal,
}

impl Load {
    pub(super) fn add(&self, count: usize) -> Result<()> {
        let fits = |now: usize| Some(now + count).filter(|&then| then <= MAX_IN_FLIGHT);
        self.operations.fetch_update(AcqRel, Relaxed, fits).map(drop).map_err(|_| {
            Error::new(
                ErrorKind::Resource,
                format_args!(
                    "this engine is at its limit of {} operations in flight; wait for some",
                    Count(MAX_IN_FLIGHT as u64)
                ),
            )
        })
    }

    pub(super) fn remove(&self, count: usize) {
        if self.operations.fetch_sub(count, AcqRel) == count {
            self.signal.notify_all();
        }
    }

    pub(crate) fn wait_until_idle(&self) {
        let _ = self.signal.wait(&mut Deadline::at(None), || self.operations.load(Acquire) == 0);
    }
}
