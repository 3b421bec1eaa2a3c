//! [`Handle`]: how blocks, leases and background jobs reach their cache and change it.

use std::sync::Arc;

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::wait::Deadline;
use tensorweir_memory::{Error, Result};

use super::Cache;
use super::core::Core;
use super::state::State;

/// A reference to a [`Core`], which a forked child leaves alone.
#[derive(Clone)]
pub(super) struct Handle(Arc<ForkGuard<Core>>);

impl Handle {
    pub(super) fn new(core: Core) -> Self {
        Self(Arc::new(ForkGuard::new(core)))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn core(&self) -> Result<&Core> {
        self.0.get().ok_or_else(|| Error::forked("the cache"))
    }

    /// Changes the state, does what the policy then asks for, and wakes those who wait.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> Result<R> {
        let core = self.core()?;
        let mut state = core.state.lock();
        let result = change(&mut state);
        self.act(core, &mut state);
        core.wake(&state);
        Ok(result)
    }

    pub(super) fn flush(&self) -> Result<()> {
        let (core, mut next, mut deadline) = (self.core()?, 0, Deadline::after(None));
        let mut state = core.state.lock();
        let failed_before = state.failed_stores.0;
        loop {
            state.check_open()?;
            state.check_stores(failed_before)?;
            if !state.policy.flush(&mut next) {
                return Ok(());
            }
            // A transfer may end within this call, and wake nobody.
            self.act(core, &mut state);
            if state.policy.in_flight() > 0 {
                let waited;
                (state, waited) = core.sleep(state, &mut deadline);
                waited?;
            }
        }
    }

    pub(super) fn close(&self) -> Result<()> {
        let Ok(core) = self.core() else { return Ok(()) };
        let (mut state, mut deadline) = (core.state.lock(), Deadline::after(None));
        if !std::mem::replace(&mut state.is_closed, true) {
            state.policy.stop();
            core.wake(&state);
        }
        while state.policy.in_flight() > 0 {
            let waited;
            (state, waited) = core.sleep(state, &mut deadline);
            waited?;
        }
        let Some(means) = state.means.take() else { return Ok(()) };
        let (unpinned, is_lent) = (state.policy.unpinned_ranges(), state.policy.pinned_bytes() > 0);
        let events: Vec<_> = state.events.drain().flat_map(|(_, events)| events).collect();
        let rest = (std::mem::take(&mut state.records), std::mem::take(&mut state.apart));
        drop(state);
        if is_lent {
            unpinned.into_iter().for_each(|it| means.arena.discard(it.start as _..it.end as _));
        }
        // A failed device has nothing more to report, and freeing its memory waits in any case.
        let _ = events.iter().try_for_each(|(_, event)| event.wait_until(&mut deadline).map(drop));
        drop((rest, means));
        core.lower.as_ref().map_or(Ok(()), Cache::close)
    }
}
