//! [`Remote`]: an agent as the target of transfers. Every agent is one to itself.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use tensorweir_memory::{Lock, warn};
use tensorweir_transfer::{Engine, Handle, Transfer};

use crate::metadata::Instance;
use crate::table::Table;
use crate::{Error, Result, Status};

/// A sender waits while this much of its notifications to one agent has not arrived.
const MAX_UNSETTLED_BYTES: usize = 64 << 20;
/// What a notification counts for at least.
const NOTICE_BYTES: usize = 1024;

/// Notifications that were sent alone, the oldest first, each with what it counts for.
#[derive(Default)]
struct Outbox {
    notices: VecDeque<(Arc<Transfer>, usize)>,
    len_bytes: usize,
}

pub(crate) struct Remote {
    pub(crate) name: String,
    pub(crate) instance: Instance,
    pub(crate) door: Handle,
    table: RwLock<Table>,
    outbox: Lock<Outbox>,
    /// Set when it is removed. Loading its metadata again makes a new `Remote`.
    is_dropped: AtomicBool,
    /// Set from when its connection fails until it answers again, so that a successor may take its name.
    pub(crate) was_lost: AtomicBool,
}

impl Remote {
    pub(crate) fn new(name: String, instance: Instance, door: Handle) -> Arc<Self> {
        let (table, outbox, is_dropped, was_lost) = Default::default();
        Arc::new(Self { name, instance, door, table, outbox, is_dropped, was_lost })
    }

    pub(crate) fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn table_mut(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mark_dropped(&self) {
        self.is_dropped.store(true, Relaxed);
    }

    pub(crate) fn check_loaded(&self) -> Result<()> {
        if !self.is_dropped.load(Relaxed) {
            return Ok(());
        }
        Err(Status::NotFound.error(format_args!(
            "agent {:?} was removed; load its metadata and prepare its lists again",
            self.name
        )))
    }

    /// Names this agent in a failure.
    pub(crate) fn blame(&self, error: tensorweir_memory::Error) -> Error {
        let error = Error::from(error);
        let is_lost = error.status == Status::RemoteDisconnect;
        self.was_lost.fetch_or(is_lost, Relaxed);
        let is_hidden = is_lost && error.to_string().contains("loopback only");
        let remedy = if is_hidden { "; for an agent, set TENSORWEIR_HOST" } else { "" };
        error.status.error(format_args!("agent {:?}: {error}{remedy}", self.name))
    }

    /// Takes note of how an exchange with it ended.
    pub(crate) fn observe(&self, outcome: tensorweir_memory::Result<()>) -> Result<()> {
        outcome.map(|()| self.was_lost.store(false, Relaxed)).map_err(|error| self.blame(error))
    }

    /// Sends a notification without waiting. Fails if it or an earlier one is known to have failed.
    pub(crate) fn notify(&self, engine: &Engine, payload: &[u8]) -> Result<()> {
        let sent = Arc::new(engine.notify(&self.door, payload)?);
        let weight = payload.len().max(NOTICE_BYTES);
        let mut outbox = self.outbox.lock();
        outbox.notices.push_back((sent, weight));
        outbox.len_bytes += weight;
        let mut result = Ok(());
        while let Some((oldest, weight)) = outbox.notices.front().cloned() {
            if !oldest.is_done() {
                if outbox.len_bytes <= MAX_UNSETTLED_BYTES {
                    break;
                }
                drop(outbox);
                let _ = oldest.wait();
                outbox = self.outbox.lock();
                continue;
            }
            outbox.notices.pop_front();
            outbox.len_bytes -= weight;
            result = result.and(self.observe(oldest.wait()));
        }
        result.map_err(|error| {
            error.status.error(format_args!("a notification was not delivered: {error}"))
        })
    }

    /// Gives notifications until `deadline` to arrive, before their connection is closed.
    pub(crate) fn flush(&self, deadline: Instant) {
        let notices = std::mem::take(&mut *self.outbox.lock()).notices;
        let left =
            || deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let failures = notices.iter().filter_map(|(notice, _)| notice.wait_timeout(left()).err());
        if let Some((count, error)) = (1..).zip(failures).last() {
            warn(format_args!(
                "{count} notifications may not have reached {:?}: {error}",
                self.name
            ));
        }
    }
}
