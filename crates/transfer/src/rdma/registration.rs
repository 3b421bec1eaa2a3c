//! Registering memory on a NIC, within its budgets.
//!
//! A registration claims translation entries, a region and locked bytes before the driver is called.
//! None is found by address: a slab's hangs on the slab, and serves pool tensors that are in no region.
//! A region's tensors each get their own, since Soft-RoCE holds a window only to the bounds of the
//! registration under it. Only the registering thread makes them, so none is made twice.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::{Bytes, Error, ErrorKind, Lock, Memory, Result, Slab};
use tensorweir_verbs::{MemoryRegion, Rights, Source};

use super::locking::{LOCKED_ON, update_lock_limit};
use super::nic::Nic;
use super::wire::Key;

/// How long a refusal stands before the registration is tried again.
pub(super) const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Some tensors, as one NIC reaches them.
pub(super) struct Keys {
    /// With the keys for this process's requests.
    pub(super) local: Vec<Key>,
    /// `None` for an empty tensor.
    pub(super) regions: Vec<Option<Arc<MemoryRegion>>>,
}

impl Keys {
    fn new(memories: &[Memory], regions: Vec<Option<Arc<MemoryRegion>>>) -> Arc<Self> {
        let key = |(memory, region): (&Memory, &Option<Arc<MemoryRegion>>)| Key {
            address: memory.as_ptr() as u64,
            key: region.as_ref().map_or(0, |it| it.local_key()),
        };
        Arc::new(Self { local: memories.iter().zip(&regions).map(key).collect(), regions })
    }
}

/// What is registered: a tensor alone, or a whole slab.
enum Pages<'a> {
    Of(&'a Memory),
    Slab(&'a Slab),
}

fn register(
    nic: &Nic,
    pages: Pages<'_>,
    rights: Rights,
    holder: &str,
) -> Result<Arc<MemoryRegion>> {
    let (start, len, backing, memory) = match pages {
        Pages::Of(it) => (it.as_ptr() as usize, it.len_bytes(), it.page_bytes(), Some(it)),
        Pages::Slab(it) => (it.address(), it.len_bytes(), it.page_bytes(), None),
    };
    let (addresses, limits) = (start as u64..(start + len) as u64, nic.device.limits());
    let spanned = |page: u64| addresses.end.div_ceil(page) - addresses.start / page;
    // A NIC uses one page size for a whole registration: the largest that it has and that fits.
    let base = rustix::param::page_size() as u64;
    let page =
        (limits.page_sizes & (2 * backing as u64 - 1)).checked_ilog2().map_or(base, |it| 1 << it);
    let is_on_host = memory.is_none_or(|memory| memory.device().is_host());
    let action = format!("register {} on {} pages", Bytes(len as u64), Bytes(page));
    update_lock_limit();
    let mut claims = Vec::new();
    for (resource, device, amount) in [
        (Resource::NicEntries, &nic.name[..], spanned(page)),
        (Resource::MemoryRegions, &nic.name, 1),
        (Resource::LockedBytes, LOCKED_ON, if is_on_host { spanned(base) * base } else { 0 }),
    ] {
        match ledger::claim(resource, device, holder, amount) {
            Ok(claim) => claims.push(claim),
            Err(cause) => {
                claims.into_iter().for_each(Claim::withdraw);
                let memlock =
                    if device == LOCKED_ON { "; by default it is `ulimit -l`" } else { "" };
                return Err(Error::new(
                    cause.kind(),
                    format_args!("cannot {action}: {cause}{memlock}"),
                ));
            }
        }
    }
    let owner = Arc::new((memory.cloned(), claims));
    let attempt = |source| {
        // SAFETY: the owner holds a tensor, whose bytes any peer or device may touch while it lives.
        // A slab's pages belong to its file, and are never anything else while the NIC pins them.
        unsafe {
            MemoryRegion::register(
                &nic.device,
                addresses.clone(),
                source,
                rights,
                Box::new(owner.clone()),
            )
        }
    };
    // A GPU's pages come through a dma-buf, or else through a kernel module such as nvidia-peermem.
    let dma_buf = memory.map_or(Ok(None), Memory::open_to_nic)?;
    let mut through_dma_buf = "the GPU's driver makes none".to_owned();
    let direct = dma_buf.as_ref().and_then(|it| {
        let made = attempt(Source::DmaBuf(it.file.as_fd(), it.offset));
        made.map_err(|cause| through_dma_buf = cause.to_string()).ok()
    });
    direct.map_or_else(|| attempt(Source::Addresses), Ok).map_err(|cause| {
        Arc::into_inner(owner).into_iter().flat_map(|(_, claims)| claims).for_each(Claim::withdraw);
        match is_on_host {
            true => nic.explain(&action, Resource::NicEntries, &cause),
            false => Error::new(
                ErrorKind::Device,
                format_args!(
                    "{} cannot reach GPU memory by dma-buf ({through_dma_buf}) or by \
                     nvidia-peermem ({cause})",
                    nic.name
                ),
            ),
        }
    })
}

/// Registers exactly this memory, for as long as the result lives.
pub(super) fn register_alone(
    nic: &Nic,
    memory: Memory,
    rights: Rights,
    holder: &str,
) -> Result<Arc<Keys>> {
    let region = register(nic, Pages::Of(&memory), rights, holder)?;
    Ok(Keys::new(&[memory], vec![Some(region)]))
}

fn of_slab(nic: &Nic, memory: &Memory) -> Option<Arc<MemoryRegion>> {
    memory.slab()?.0.tag().attached(nic.key)
}

/// The keys of pool tensors whose slabs are registered already.
pub(super) fn known_in_pool(nic: &Nic, memories: &[Memory]) -> Option<Arc<Keys>> {
    let region =
        |it: &Memory| if it.len_bytes() == 0 { Some(None) } else { of_slab(nic, it).map(Some) };
    Some(Keys::new(memories, memories.iter().map(region).collect::<Option<_>>()?))
}

/// A registration for each tensor that has bytes.
fn for_each(
    memories: &[Memory],
    mut region: impl FnMut(usize, &Memory) -> Result<Arc<MemoryRegion>>,
) -> Result<Arc<Keys>> {
    let each =
        |(index, it): (usize, &Memory)| (it.len_bytes() > 0).then(|| region(index, it)).transpose();
    Ok(Keys::new(memories, memories.iter().enumerate().map(each).collect::<Result<_>>()?))
}

/// Registers the slabs of pool tensors. If one does not fit, no new one stays registered.
pub(super) fn register_in_pool(nic: &Nic, memories: &[Memory]) -> Result<Arc<Keys>> {
    let mut made = HashMap::new();
    let keys = for_each(memories, |_, memory| {
        let (slab, _) = memory.slab().ok_or_else(|| Error::invalid("it is not pool memory"))?;
        let known = made.get(&slab.tag().id()).map(|(_, region)| Arc::clone(region));
        let make = || register(nic, Pages::Slab(&slab), Rights::LocalWrite, "pool");
        let region = known.or_else(|| slab.tag().attached(nic.key)).map_or_else(make, Ok)?;
        made.insert(slab.tag().id(), (slab, region.clone()));
        Ok(region)
    })?;
    made.into_values().for_each(|(slab, region)| slab.tag().attach(nic.key, Box::new(region)));
    Ok(keys)
}

#[derive(Default)]
struct Made {
    /// By NIC and tensor, for handles to parts of a list to share.
    alone: HashMap<(u64, usize), Arc<MemoryRegion>>,
    /// By NIC and tensors.
    keys: HashMap<(u64, Range<usize>), Outcome>,
}

/// A refusal comes with its time.
type Outcome = Result<Arc<Keys>, (Instant, Error)>;

/// The registrations of a list of tensors, until it is closed.
pub(crate) struct Registrations {
    holder: Arc<str>,
    /// Present if the registrations themselves have remote rights.
    remote: Option<Rights>,

    /// Set when a NIC would not bind windows on them.
    pub(super) shun_windows: AtomicBool,
    made: Lock<Option<Made>>,
}

impl Registrations {
    fn new(holder: Arc<str>, remote: Option<Rights>) -> Self {
        Self { holder, remote, shun_windows: false.into(), made: Lock::new(Some(Made::default())) }
    }

    /// For this process's requests, and to open windows on.
    pub(crate) fn local(holder: &str) -> Self {
        Self::new(holder.into(), None)
    }

    /// For peers, where a NIC has no windows.
    pub(crate) fn remote(&self, writable: bool) -> Self {
        let rights = if writable { Rights::RemoteWrite } else { Rights::RemoteRead };
        Self::new(self.holder.clone(), Some(rights))
    }

    pub(super) fn holder(&self) -> &str {
        &self.holder
    }

    /// Lets go of them. Those that a request or a window still needs end with it.
    pub(crate) fn close(&self) {
        // Under the lock, so that a second caller too returns only when they are gone.
        *self.made.lock() = None;
    }

    /// The keys of `count` tensors from `first` on, or why there are none, if that is known.
    pub(super) fn known(&self, nic: &Nic, first: usize, count: usize) -> Option<Result<Arc<Keys>>> {
        match self.made.lock().as_ref()?.keys.get(&(nic.key, first..first + count))? {
            Ok(keys) => Some(Ok(keys.clone())),
            Err((since, cause)) => (since.elapsed() < RETRY_AFTER).then(|| Err(cause.clone())),
        }
    }

    /// Makes them if need be. It never holds keys that a peer has, which would keep them from ending.
    pub(super) fn prepare(&self, nic: &Nic, first: usize, memories: &[Memory]) {
        let key = (nic.key, first..first + memories.len());
        if self.made.lock().as_ref().is_some_and(|made| !matches!(made.keys.get(&key), Some(Ok(_))))
        {
            let _ = self.register(nic, first, memories);
        }
    }

    /// The keys of `memories`, which are the tensors from `first` on. Slow.
    pub(super) fn register(
        &self,
        nic: &Nic,
        first: usize,
        memories: &[Memory],
    ) -> Result<Arc<Keys>> {
        if let Some(known) = self.known(nic, first, memories.len()) {
            return known;
        }
        let mut new = Vec::new();
        let keys = for_each(memories, |index, memory| {
            let key = (nic.key, first + index);
            if memory.device().is_host() && !nic.device.survives_fork() && memory.slab().is_none() {
                return Err(Error::new(
                    ErrorKind::System,
                    "on this kernel a fork would take registered pages from under the NIC; allocate \
                     with tensorweir.empty(), or set RDMAV_FORK_SAFE=1",
                ));
            }
            let known = self.made.lock().as_ref().and_then(|made| made.alone.get(&key).cloned());
            let local = if memory.is_writable() { Rights::LocalWrite } else { Rights::LocalRead };
            let make =
                || register(nic, Pages::Of(memory), self.remote.unwrap_or(local), &self.holder);
            known.map_or_else(make, Ok).inspect(|region| new.push((key, region.clone())))
        });
        if let Some(made) = &mut *self.made.lock() {
            made.alone.extend(new.drain(..).filter(|_| keys.is_ok() && self.remote.is_none()));
            let outcome = keys.clone().map_err(|cause| (Instant::now(), cause));
            made.keys.insert((nic.key, first..first + memories.len()), outcome);
        }
        keys
    }
}
