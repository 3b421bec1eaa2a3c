//! Host memory that a device can reach.
//!
//! A slab, ours or a peer's, is pinned whole when a device first needs any of it, and stays pinned
//! until it is unmapped. Unpinning stalls the device, so staging buffers are kept for reuse.

#![allow(unsafe_code)]

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use super::Device;
use super::backend::Held;
use crate::fork::{ForkGuard, PerProcess};
use crate::ledger::{self, Claim, Resource};
use crate::mapping::Mapping;
use crate::{Bytes, Lock, Memory, Result, pool, reaper, warn_once};

const MIN_STAGING_BYTES: usize = 4 << 10;
/// The most staging memory that is kept while nothing uses it.
const MAX_SPARE_BYTES: usize = 64 << 20;

/// A mapping's pin for each kind of device; `None` where the driver has refused.
#[derive(Default)]
pub(crate) struct Pins(Vec<(Discriminant<Device>, Option<Locked>)>);

type Locked = (Held, Claim);

impl Pins {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, pin)| pin.is_none())
    }
}

/// Claims locked bytes, and gives them back unless `take` succeeds.
fn locked(holder: &str, len: usize, take: impl FnOnce() -> Result<Held>) -> Result<Locked> {
    ledger::claim(Resource::LockedBytes, "cpu", holder, len as u64)?.cover(take())
}

impl Device {
    /// Whether this device's kernels can reach the memory as it is.
    pub fn reaches(self, memory: &Memory) -> bool {
        memory.len_bytes() == 0 || self.backend().is_ok_and(|it| it.reach(memory).is_some())
    }

    /// Pins the memory if it is in a slab that is not pinned yet, which takes about 25 ms for each
    /// GiB of the slab. Returns whether the device [`reaches`](Self::reaches) it.
    pub fn prepare(self, memory: &Memory) -> bool {
        if self.reaches(memory) {
            return true;
        }
        match memory.slab() {
            Some((slab, _)) => self.pin(slab.mapping(), "pinned pool"),
            None => memory.owner().into_iter().for_each(|it| self.pin(it, "peers' pinned pools")),
        }
        self.reaches(memory)
    }

    fn pin(self, mapping: &Mapping, holder: &str) {
        let (address, len_bytes) = (mapping.address(), mapping.len_bytes());
        let mut pins = mapping.pins.lock();
        if pins.0.iter().any(|(kind, _)| *kind == discriminant(&self)) {
            return;
        }
        let mut was_asked = false;
        let pin = locked(holder, len_bytes, || {
            was_asked = true;
            // SAFETY: a mapping drops its pins before it unmaps.
            unsafe { self.backend()?.pin(address, len_bytes) }
        });
        if let Err(cause) = &pin {
            warn_once!(
                "{} of pool memory cannot be pinned for {self}, so the driver's own host memory is \
                 used in its place or to stage it: {cause}",
                Bytes(len_bytes as u64)
            );
        }
        // A limit may be raised later, but the driver would only refuse again.
        pins.0.extend(was_asked.then(|| (discriminant(&self), pin.ok())));
    }

    /// Host memory that this device reaches at full speed, with unspecified contents. It is pool
    /// memory unless the driver refuses to pin that.
    pub fn allocate_pinned(self, len_bytes: usize, holder: &str) -> Result<Memory> {
        let backend = self.backend()?;
        let memory = pool::allocate(len_bytes, holder)?;
        if self.prepare(&memory) {
            return Ok(memory);
        }
        pool::discard(memory);
        let owner = locked(holder, len_bytes, || backend.allocate_host(len_bytes))?;
        let address = owner.0.address as _;
        // SAFETY: the driver keeps this much there until the owner is dropped.
        Ok(unsafe {
            Memory::from_raw(address, len_bytes, true, Arc::new(reaper::Slow::new(owner)))
        })
    }

    /// Pinned memory for a short while, which is much cheaper to get again.
    pub fn staging(self, len_bytes: usize) -> Result<Memory> {
        if self.is_host() || len_bytes > MAX_SPARE_BYTES / 4 {
            return self.allocate_pinned(len_bytes, "staging");
        }
        let class = (discriminant(&self), len_bytes.max(MIN_STAGING_BYTES).next_power_of_two());
        let spare = spares().lock().take(class);
        let memory = spare.map_or_else(|| self.allocate_pinned(class.1, "staging"), Ok)?;
        let address = memory.as_ptr();
        let owner = Arc::new(ForkGuard::new(Lent(class, memory)));
        // SAFETY: the owner holds at least this much, and lends it again only when it is dropped.
        Ok(unsafe { Memory::from_raw(address, len_bytes, true, owner) })
    }
}

/// A kind of device, and a length.
type Class = (Discriminant<Device>, usize);

#[derive(Default)]
struct Spares {
    by_class: std::collections::HashMap<Class, Vec<Memory>>,
    len_bytes: usize,
}

impl Spares {
    fn take(&mut self, class: Class) -> Option<Memory> {
        let memory = self.by_class.get_mut(&class)?.pop()?;
        self.len_bytes -= class.1;
        Some(memory)
    }
}

fn spares() -> &'static Lock<Spares> {
    static SPARES: PerProcess<Lock<Spares>> = PerProcess::new();
    SPARES.get_or_init(Lock::default)
}

/// Gives the staging memory that nothing uses back to the pool.
pub(crate) fn trim_staging() {
    let _spares = std::mem::take(&mut *spares().lock());
}

struct Lent(Class, Memory);

impl Drop for Lent {
    fn drop(&mut self) {
        let (Self(class, memory), mut spares) = (&*self, spares().lock());
        if spares.len_bytes + class.1 <= MAX_SPARE_BYTES {
            spares.len_bytes += class.1;
            spares.by_class.entry(*class).or_default().push(memory.clone());
        }
    }
}
