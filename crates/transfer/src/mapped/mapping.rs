//! [`Mapping`]: an owner's tensors, as this process reaches them.
//!
//! Pool memory is mapped when its handle is opened. Device memory is mapped, and pool memory pinned,
//! only when a device of ours first needs it. That is slow, so it can be asked for without waiting.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use tensorweir_memory::device::Ticket;
use tensorweir_memory::{Device, Lock, Memory, Result, warn_once};

use super::verdict;
use crate::link::{Gate, Link};
use crate::{Handle, access, staging};

/// Whether a device can work on some memory.
pub(crate) enum Reach<T> {
    Now(T),
    /// Perhaps, after slow calls that the caller did not allow.
    Later,
    Never,
}

/// Whether a device reaches all of these memories, after pinning them if `may_wait`.
pub(crate) fn reach(device: Device, memories: &[Memory], may_wait: bool) -> Reach<()> {
    match (device.is_warm(), may_wait) {
        (false, false) => return Reach::Later,
        (false, true) if device.warm_up().is_err() => return Reach::Never,
        _ => {}
    }
    for memory in memories.iter().filter(|memory| !device.reaches(memory)) {
        if !may_wait && memory.is_mapped() {
            return Reach::Later;
        }
        if !may_wait || !device.prepare(memory) {
            return Reach::Never;
        }
    }
    Reach::Now(())
}

/// An allocation on an owner's device, with its mapping for each device of ours that has asked.
pub(crate) struct Foreign {
    ticket: Ticket,
    imports: Lock<Vec<(Device, Memory)>>,
}

impl Foreign {
    pub(crate) fn new(ticket: Ticket) -> Self {
        Self { ticket, imports: Lock::default() }
    }

    fn import(&self, device: Device, gate: &Gate, may_wait: bool) -> Reach<Memory> {
        let imports = if may_wait { Some(self.imports.lock()) } else { self.imports.try_lock() };
        let Some(mut imports) = imports else { return Reach::Later };
        if let Some((_, memory)) = imports.iter().find(|(known, _)| *known == device) {
            return Reach::Now(memory.clone());
        }
        if !may_wait {
            return Reach::Later;
        }
        match gate.is_open().then(|| self.ticket.import(device)) {
            Some(Ok(memory)) => {
                imports.push((device, memory.clone()));
                return Reach::Now(memory);
            }
            Some(Err(cause)) if gate.is_open() && !gate.is_owner_gone() => warn_once!(
                "a peer's GPU memory is staged through the host, not mapped by cuda-ipc: {cause}"
            ),
            _ => {}
        }
        Reach::Never
    }
}

/// Where one of an owner's tensors is.
pub(crate) enum Lodging {
    Host(Memory),
    Device(Arc<Foreign>, std::ops::Range<usize>),
}

pub(crate) struct Mapping {
    pub(crate) gate: Gate,
    /// Present if all the tensors are host memory.
    pub(crate) on_host: Option<Arc<[Memory]>>,
    lodgings: Vec<Lodging>,
    owners_device: OnceLock<Device>,
    /// The tensors for each device that has asked, or when it could not reach them.
    reached: Lock<HashMap<Device, Reached>>,
}

type Reached = Result<Arc<[Memory]>, Instant>;

/// A limit may be raised, and a driver may refuse only for a while.
const RETRY_AFTER: Duration = Duration::from_secs(5);

impl Mapping {
    pub(crate) fn new(gate: Gate, lodgings: Vec<Lodging>) -> Self {
        let on_host = |lodging: &Lodging| match lodging {
            Lodging::Host(memory) => Some(memory.clone()),
            Lodging::Device(..) => None,
        };
        let on_host = lodgings.iter().map(on_host).collect();
        Self { gate, on_host, lodgings, owners_device: OnceLock::new(), reached: Lock::default() }
    }

    /// The device that the owner's tensors are on, if this process uses it too.
    pub(crate) fn owners_device(&self, handle: &Handle) -> Option<Device> {
        if let Some(&device) = self.owners_device.get() {
            return Some(device);
        }
        let device = match access::is_from_here(handle) {
            true => staging::device_of(&access::memories_here(handle)?),
            false => self.lodgings.iter().find_map(|lodging| match lodging {
                Lodging::Device(foreign, _) => Some(foreign.ticket.device_in_use()),
                Lodging::Host(_) => None,
            })?,
        }?;
        Some(*self.owners_device.get_or_init(|| device))
    }

    /// The tensors, as `device` reaches them.
    pub(crate) fn for_device(
        &self,
        handle: &Handle,
        device: Device,
        may_wait: bool,
    ) -> Reach<Arc<[Memory]>> {
        if device.is_host() {
            return self.on_host.clone().map_or(Reach::Never, Reach::Now);
        }
        // A driver does not map a process's memory into that process. It is not kept either, since
        // that would keep the owner's tensors alive.
        if access::is_from_here(handle) {
            let memories = access::memories_here(handle);
            return memories.map_or(Reach::Never, |memories| reached(device, memories, may_wait));
        }
        match self.reached.lock().get(&device) {
            Some(Ok(memories)) => return Reach::Now(memories.clone()),
            Some(Err(refused)) if refused.elapsed() < RETRY_AFTER => return Reach::Never,
            _ => {}
        }
        let found = self.find(device, may_wait);
        match &found {
            Reach::Now(memories) => drop(self.reached.lock().insert(device, Ok(memories.clone()))),
            Reach::Never => drop(self.reached.lock().insert(device, Err(Instant::now()))),
            Reach::Later => {}
        }
        found
    }

    fn find(&self, device: Device, may_wait: bool) -> Reach<Arc<[Memory]>> {
        let mut memories = Vec::with_capacity(self.lodgings.len());
        for lodging in &self.lodgings {
            let memory = match lodging {
                Lodging::Host(memory) => Some(memory.clone()),
                Lodging::Device(foreign, range) => {
                    match foreign.import(device, &self.gate, may_wait) {
                        Reach::Now(whole) => whole.slice(range.clone()),
                        Reach::Later => return Reach::Later,
                        Reach::Never => None,
                    }
                }
            };
            let Some(memory) = memory else { return Reach::Never };
            memories.push(memory);
        }
        reached(device, memories.into(), may_wait)
    }
}

fn reached(device: Device, memories: Arc<[Memory]>, may_wait: bool) -> Reach<Arc<[Memory]>> {
    match reach(device, &memories, may_wait) {
        Reach::Now(()) => Reach::Now(memories),
        Reach::Later => Reach::Later,
        Reach::Never => {
            if let Some(other) = staging::device_of(&memories).filter(|&other| other != device) {
                warn_once!(
                    "memory on {other} is staged through the host, since {device} cannot reach it"
                );
            }
            Reach::Never
        }
    }
}

/// An owner's tensors in this process, to read from. A forked child does not have them.
pub struct View {
    pub(crate) memories: Arc<[Memory]>,
    pub(crate) gate: Gate,
    pub(crate) link: Weak<Link>,
    pub(crate) handle: Handle,
}

impl View {
    /// The tensors. They stay readable whatever becomes of their owner.
    pub fn memories(&self) -> &[Memory] {
        &self.memories
    }

    /// Fails unless the owner lives and the handle is open, so that what was read so far is good.
    pub fn check(&self) -> Result<()> {
        verdict(&self.link, &self.gate, &self.handle, self.gate.read(|| ()))
    }
}
