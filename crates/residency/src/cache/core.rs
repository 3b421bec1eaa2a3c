//! What a cache's handles, blocks, leases and background jobs share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard};
use std::thread::ThreadId;
use std::time::Duration;

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::settings::{self, Watermarks};
use tensorweir_memory::wait::{Deadline, Signal};
use tensorweir_memory::{
    Arena, Bytes, Device, Error, ErrorKind, Event, Lock, Memory, Result, Stream,
};

use super::home::Home;
use super::{Cache, Options, Stats};
use crate::crews::{FILES, INWARD, OUTWARD};
use crate::files::Spill;
use crate::policy::{Config, Id, Policy, Slot};

#[derive(Default)]
pub(super) struct Record {
    pub(super) len_bytes: usize,
    pub(super) home: Home,
}

/// What closing gives back.
pub(super) struct Means {
    pub(super) arena: Arena,
    /// On the host.
    pub(super) spill: Option<Result<Spill>>,
    /// Every write into a newly given slot is on this stream, after the slot's last users.
    pub(super) inward: Stream,
    pub(super) outward: Stream,
}

/// A thread with leases.
pub(super) struct Runner {
    pub(super) thread: ThreadId,
    pub(super) leases: usize,
    /// It waits for pins itself, so nobody may wait for its own.
    pub(super) is_stuck: bool,
}

pub(super) struct State {
    pub(super) policy: Policy,
    pub(super) records: Vec<Record>,
    pub(super) means: Option<Means>,
    /// The slots that are outside the arena.
    pub(super) apart: HashMap<Id, Memory>,
    /// For each stream that has used a block's slot, the end of its last work there.
    pub(super) events: HashMap<Id, Vec<(usize, Event)>>,
    /// Why a block's last load failed.
    pub(super) failed_loads: HashMap<Id, Error>,
    /// How many stores have failed, and why the last did.
    pub(super) failed_stores: (u64, Option<Error>),
    pub(super) runners: Vec<Runner>,
    /// Whether a caller is announcing tasks. Others are served out of order meanwhile.
    pub(super) has_leader: bool,
    pub(super) is_closed: bool,
    sleepers: usize,
    pub(super) bytes_in: u64,
    pub(super) bytes_out: u64,
    pub(super) stall_time: Duration,
}

impl State {
    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(Error::closed("the cache")) } else { Ok(()) }
    }

    pub(super) fn means(&self) -> &Means {
        self.means.as_ref().expect("closing waits for transfers, and refuses new ones")
    }

    /// The bytes of a block that has a slot.
    pub(super) fn memory(&self, id: Id) -> Memory {
        let len_bytes = self.records[id as usize].len_bytes;
        let (whole, start) = match self.policy.slot(id) {
            Slot::At(offset) => (self.means().arena.memory(), offset as usize),
            Slot::Apart(_) => (&self.apart[&id], 0),
        };
        whole.slice(start..start + len_bytes).expect("a slot is inside its memory")
    }

    pub(super) fn note_event(&mut self, id: Id, stream: usize, event: Event) {
        let events = self.events.entry(id).or_default();
        events.retain(|(its, event)| *its != stream && !matches!(event.poll(), Some(Ok(()))));
        events.push((stream, event));
    }

    pub(super) fn events_of(&self, id: Id) -> impl Iterator<Item = &Event> {
        self.events.get(&id).into_iter().flatten().map(|(_, event)| event)
    }

    /// The error of a store that has failed since so many had.
    pub(super) fn check_stores(&self, failed_before: u64) -> Result<()> {
        match &self.failed_stores {
            (count, Some(error)) if *count > failed_before => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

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
        let (device, name) = (options.device, &options.name);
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
        let arena = match above {
            Some(gpu) => Arena::pinned(gpu, budget_bytes as usize, name)?,
            None => Arena::new(device, budget_bytes as usize, name)?,
        };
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
        let state = State {
            policy: Policy::new(config),
            records: Vec::new(),
            means: Some(Means {
                arena,
                spill,
                inward: device.stream()?,
                outward: device.stream()?,
            }),
            apart: HashMap::new(),
            events: HashMap::new(),
            failed_loads: HashMap::new(),
            failed_stores: (0, None),
            runners: Vec::new(),
            has_leader: false,
            is_closed: false,
            sleepers: 0,
            bytes_in: 0,
            bytes_out: 0,
            stall_time: Duration::ZERO,
        };
        Ok(Self {
            state: Lock::new(state),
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
