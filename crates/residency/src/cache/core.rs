//! [`Core`]: what a cache's handles, blocks, leases and background jobs share.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorweir_memory::settings::{self, Watermarks};
use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{Arena, Bytes, Device, Error, ErrorKind, Lock, Result};

use super::home::Home;
use super::state::{Means, Record, State};
use super::{Cache, Options, Stats};
use crate::crews::{FILES, INWARD, OUTWARD};
use crate::files::Spill;
use crate::policy::{Config, Id, Policy};

pub(super) struct Core {
    pub(super) state: Lock<State>,
    pub(super) options: Options,
    /// The GPU that must reach this cache's memory.
    pub(super) above: Option<Device>,
    pub(super) lower: Option<Cache>,
    /// The host's free memory when the cache was made.
    available_bytes: u64,
    put_bytes: AtomicU64,
    changes: AtomicU64,
    signal: Signal,
}

impl Core {
    pub(super) fn new(options: Options, above: Option<Device>) -> Result<Self> {
        settings::check()?;
        let device = options.device;
        let least_bytes = Options::slot_bytes(device, 0);
        let budget_bytes = options.budget_bytes / least_bytes * least_bytes;
        if budget_bytes == 0 || budget_bytes > isize::MAX as u64 / 2 {
            let given = options.budget_bytes;
            return Err(Error::invalid(format_args!(
                "a budget of {given} bytes is out of range; the least is {least_bytes}"
            )));
        }
        if device.is_host() && options.host_budget_bytes.is_some() {
            return Err(Error::invalid(
                "host_budget is for a cache on a GPU; on the cpu, budget is the host's budget",
            ));
        }
        device.check()?;
        let available_bytes = Device::Cpu.free_bytes()?;
        FILES.start()?;
        if !device.is_host() {
            INWARD.start()?;
            OUTWARD.start()?;
        }
        // With no folder named, only a cache that does spill needs one.
        let spill = match device.is_host().then(|| Spill::new(options.spill_dir.as_deref())) {
            Some(Err(error)) if options.spill_dir.is_some() => return Err(error),
            spill => spill,
        };
        let arena = new_arena(&options, above, budget_bytes as usize)?;
        let lower = options.host_budget_bytes.map(|budget_bytes| {
            let host = Options { device: Device::Cpu, host_budget_bytes: None, ..options.clone() };
            Cache::below(Some(device), Options { budget_bytes, ..host })
        });
        let config = Config {
            budget_bytes,
            watermarks: options.watermarks.map_or_else(Watermarks::get, Ok)?,
            lookahead: options.lookahead,
            // A bus is steadier than a disk.
            depth_bytes: budget_bytes / if device.is_host() || lower.is_some() { 32 } else { 64 },
            keeps_victims: lower.is_some() && options.lookahead,
        };
        let means = Means { arena, spill, inward: device.stream()?, outward: device.stream()? };
        Ok(Self {
            state: Lock::new(State::new(Policy::new(config), means)),
            lower: lower.transpose()?,
            options,
            above,
            available_bytes,
            put_bytes: AtomicU64::new(0),
            changes: AtomicU64::new(0),
            signal: Signal::default(),
        })
    }

    pub(super) fn lower(&self) -> &Cache {
        self.lower.as_ref().expect("only a cache with one below has homes there")
    }

    pub(super) fn too_large(&self, what: &str, need_bytes: u64) -> Error {
        let name = if self.above.is_some() { "host_budget" } else { "budget" };
        let (need, budget) = (Bytes(need_bytes), Bytes(self.options.budget_bytes));
        Error::new(
            ErrorKind::Resource,
            format_args!(
                "{what} needs {need} at once, and the cache's {name} is {budget}; the smallest \
                 {name} that would do is {need_bytes} bytes"
            ),
        )
    }

    pub(super) fn add(&self, len_bytes: usize, home: Home) -> Result<Id> {
        let tiers = [Some(self), self.lower.as_ref().map(|it| it.handle.core()).transpose()?];
        for tier in tiers.into_iter().flatten() {
            let slot_bytes = Options::slot_bytes(tier.options.device, len_bytes);
            if slot_bytes > tier.options.budget_bytes {
                return Err(tier.too_large("the block", slot_bytes));
            }
        }
        let mut state = self.state.lock();
        state.check_open()?;
        let id = state.policy.add(Options::slot_bytes(self.options.device, len_bytes));
        let count = state.records.len().max(id as usize + 1);
        state.records.resize_with(count, Record::default);
        state.records[id as usize] = Record { len_bytes, home };
        Ok(id)
    }

    pub(super) fn note_put(&self, len_bytes: usize) {
        self.put_bytes.fetch_add(len_bytes as u64, Relaxed);
    }

    pub(super) fn put_bytes(&self) -> u64 {
        self.put_bytes.load(Relaxed)
    }

    /// The page cache helps only if all the data fits in it, beside our own copy of some.
    pub(super) fn is_direct(&self, state: &State) -> bool {
        let total_bytes = state.policy.total_bytes();
        let is_host = self.options.device.is_host();
        let own_bytes = if is_host { self.options.budget_bytes } else { total_bytes };
        self.options.direct_io.unwrap_or(total_bytes + own_bytes > self.available_bytes)
    }

    pub(super) fn stats(&self) -> Result<Stats> {
        let host = self.lower.as_ref().map(Cache::stats).transpose()?.map(Box::new);
        let state = self.state.lock();
        let (policy, counts) = (&state.policy, state.policy.counts());
        Ok(Stats {
            hits: counts.hits,
            misses: counts.misses,
            prefetches: counts.prefetches,
            bytes_in: state.bytes_in,
            bytes_out: state.bytes_out,
            used_bytes: if state.is_closed { policy.pinned_bytes() } else { policy.used_bytes() },
            peak_bytes: counts.peak_bytes,
            pinned_bytes: policy.pinned_bytes(),
            stalls: counts.stalls,
            stall_time: state.stall_time,
            watermark: policy.watermark(),
            host,
        })
    }

    /// Call after changing the state, with it still locked.
    pub(super) fn wake(&self, state: &State) {
        if state.sleepers > 0 {
            self.changes.fetch_add(1, Relaxed);
            self.signal.notify_all();
        }
    }

    /// Lets go of the lock until something may have changed, or has been done by this thread.
    pub(super) fn sleep<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        deadline: &mut Deadline,
    ) -> (MutexGuard<'a, State>, Result<()>) {
        let seen = self.changes.load(Relaxed);
        // A copy from the page cache needs a core, and this one is free. A disk needs none.
        let helps = !self.is_direct(&state);
        state.sleepers += 1;
        drop(state);
        let waited = deadline.check(std::time::Instant::now()).and_then(|_| {
            if helps && FILES.help() {
                return Ok(());
            }
            self.signal.wait(deadline, || self.changes.load(Relaxed) != seen)
        });
        let mut state = self.state.lock();
        state.sleepers -= 1;
        (state, waited.map_err(|_| Error::interrupted()))
    }
}

/// Memory for a cache's slots, which the GPU `above` it reaches if there is one.
pub(super) fn new_arena(
    options: &Options,
    above: Option<Device>,
    len_bytes: usize,
) -> Result<Arena> {
    match above {
        Some(gpu) => Arena::pinned(gpu, len_bytes, &options.name),
        None => Arena::new(options.device, len_bytes, &options.name),
    }
}
