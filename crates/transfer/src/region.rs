//! [`Region`] and [`Grant`]: tensors that an owner has opened to its peers.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::wait::Deadline;
use tensorweir_memory::{Device, Error, ErrorKind, Event, Lock, Memory, Result, warn};

use crate::access::{Access, Registry};
use crate::engine::forked;
use crate::flight::Flight;
use crate::handle::Layout;
use crate::rdma::Registrations;
use crate::tensor::Source;
use crate::{Handle, Path, Tensors};

/// How to register tensors.
#[derive(Clone, Debug)]
pub struct RegionOptions {
    /// Whether peers may write. By default they may only read.
    pub writable: bool,
    /// What errors call the region.
    pub name: String,
}

impl RegionOptions {
    /// Peers may read.
    pub fn read_only(name: impl Into<String>) -> Self {
        Self { writable: false, name: name.into() }
    }

    /// Peers may read and write.
    pub fn writable(name: impl Into<String>) -> Self {
        Self { writable: true, name: name.into() }
    }
}

#[derive(Default)]
struct State {
    /// `None` once closed.
    tensors: Option<Tensors>,
    /// Every grant that is open, or that a stopped peer kept from closing.
    grants: HashMap<u64, Arc<Access>>,
    /// Transfers of this process that have the region as their local side.
    users: Vec<Weak<Flight>>,
}

/// A region, as its engine and its grants share it.
pub(crate) struct Registration {
    id: u64,
    options: RegionOptions,
    pub(crate) layout: Arc<Layout>,
    devices: Vec<Device>,
    pub(crate) on_nics: Arc<Registrations>,
    registry: Arc<Registry>,
    state: Lock<State>,
}

impl Registration {
    fn closed(&self) -> Error {
        Error::closed(format_args!("region {:?}", self.options.name))
    }

    /// Has `close` stop this flight.
    pub(crate) fn add_user(&self, flight: &Arc<Flight>) -> Result<()> {
        let mut state = self.state.lock();
        state.tensors.as_ref().ok_or_else(|| self.closed())?;
        if state.users.len() == state.users.capacity() {
            state.users.retain(|user| user.strong_count() > 0);
            let live = state.users.len();
            state.users.reserve(live);
        }
        state.users.push(Arc::downgrade(flight));
        Ok(())
    }

    fn grant(&self, writable: bool, mut after: Vec<Event>) -> Result<Arc<Access>> {
        if writable && !self.options.writable {
            return Err(Error::new(
                ErrorKind::Access,
                format_args!(
                    "region {:?} is read-only, so it cannot grant writes; register it as writable",
                    self.options.name
                ),
            ));
        }
        let mut state = self.state.lock();
        let tensors = state.tensors.as_ref().ok_or_else(|| self.closed())?;
        after.extend_from_slice(&tensors.after);
        let access = self.registry.grant(
            tensors.memories.clone(),
            self.layout.clone(),
            writable,
            after,
            &self.on_nics,
        );
        state.grants.insert(access.id(), access.clone());
        Ok(access)
    }

    fn revoke(&self, grants: &[Arc<Access>]) -> Result<()> {
        self.registry.revoke(grants, &self.options.name, &self.devices)?;
        let mut state = self.state.lock();
        grants.iter().for_each(|grant| drop(state.grants.remove(&grant.id())));
        Ok(())
    }

    pub(crate) fn close(&self) -> Result<()> {
        let mut state = self.state.lock();
        let _tensors = state.tensors.take();
        let grants: Vec<_> = state.grants.values().cloned().collect();
        let users: Vec<_> = state.users.iter().filter_map(Weak::upgrade).collect();
        drop(state);
        users.iter().for_each(|user| user.stop(&self.closed()));
        let revoked = self.revoke(&grants);
        for user in users {
            let _ = user.wait(&mut Deadline::at(None));
        }
        self.on_nics.close();
        revoked.map(|()| self.registry.forget_region(self.id))
    }
}

/// The memories, with those on a device made ready for peers to map where that is possible. A peer
/// that would have mapped one of the others is told, and warns.
fn exported(memories: &[Memory]) -> Arc<[Memory]> {
    let export = |memory: &Memory| {
        let is_on_device = !memory.device().is_host() && memory.len_bytes() > 0;
        is_on_device.then(|| memory.exported().ok()).flatten().unwrap_or_else(|| memory.clone())
    };
    memories.iter().map(export).collect()
}

/// Registered tensors. It holds their memory until it is closed or dropped.
#[must_use = "dropping a region closes it"]
pub struct Region {
    registration: ForkGuard<Arc<Registration>>,
    handle: Handle,
    close_on_drop: bool,
}

impl Region {
    pub(crate) fn new(
        registry: &Arc<Registry>,
        tensors: Tensors,
        options: RegionOptions,
    ) -> Result<Self> {
        tensors.check_open()?;
        if let Some(tensor) = tensors.memories.iter().position(|memory| !memory.is_writable())
            && options.writable
        {
            return Err(Error::invalid(format_args!(
                "tensor {tensor} is read-only, so it cannot be registered as writable"
            )));
        }
        let (id, writable) = (registry.next_id(), options.writable);
        let layout = Arc::new(Layout::of(&tensors)?);
        let mut devices = Vec::new();
        for device in tensors.memories.iter().map(Memory::device).filter(|it| !it.is_host()) {
            devices.extend((!devices.contains(&device)).then_some(device));
        }
        devices.iter().try_for_each(|device| device.warm_up())?;
        let is_shared = !devices.is_empty() && registry.paths.contains(&Path::CudaIpc);
        let memories =
            if is_shared { exported(&tensors.memories) } else { tensors.memories.clone() };
        let tensors = Some(Tensors { source: Source::Caller, memories, ..tensors });
        let state = Lock::new(State { tensors, ..State::default() });
        let registration = Arc::new(Registration {
            id,
            on_nics: Arc::new(Registrations::local(&options.name)),
            options,
            layout,
            devices,
            registry: registry.clone(),
            state,
        });
        registry.add_region(id, registration.clone())?;
        let handle = registration.grant(writable, Vec::new())?.handle().clone();
        Ok(Self { registration: ForkGuard::new(registration), handle, close_on_drop: true })
    }

    /// What peers need to reach it.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// A further handle, which can be closed alone. Cheap enough to make for each request.
    pub fn grant(&self, writable: bool) -> Result<Grant> {
        self.grant_after(writable, [])
    }

    /// The same, through which peers touch nothing until these events have passed.
    pub fn grant_after(
        &self,
        writable: bool,
        events: impl IntoIterator<Item = Event>,
    ) -> Result<Grant> {
        let registration = self.registration.get().ok_or_else(forked)?;
        let access = registration.grant(writable, events.into_iter().collect())?;
        let handle = access.handle().clone();
        Ok(Grant {
            of: ForkGuard::new((registration.clone(), access)),
            handle,
            close_on_drop: true,
        })
    }

    /// Keeps it open when dropped, until its engine closes.
    pub fn leave_open(mut self) -> Self {
        self.close_on_drop = false;
        self
    }

    /// Closes it and its grants, and ends every transfer through them. When this succeeds, no write
    /// lands any more, and no read succeeds with later bytes.
    ///
    /// It fails, naming the peer, only if a process on this host is stopped in the middle of a
    /// write. The memory is then held until that process goes on or dies.
    pub fn close(&self) -> Result<()> {
        self.registration.get().map_or(Ok(()), |registration| registration.close())
    }
}

impl From<&Region> for Tensors {
    fn from(region: &Region) -> Self {
        let refused = |error| Self { source: Source::Refused(error), ..Self::default() };
        let Some(registration) = region.registration.get() else { return refused(forked()) };
        match registration.state.lock().tensors.clone() {
            Some(tensors) => Self { source: Source::Region(registration.clone()), ..tensors },
            None => refused(registration.closed()),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.close_on_drop {
            self.close().unwrap_or_else(warn);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.registration.get().map_or("", |region| &region.options.name);
        write!(f, "Region({name:?}, {:?})", self.handle)
    }
}

/// One more handle to a region, with rights and a lifetime of its own.
#[must_use = "dropping a grant closes it"]
pub struct Grant {
    of: ForkGuard<(Arc<Registration>, Arc<Access>)>,
    handle: Handle,
    close_on_drop: bool,
}

impl Grant {
    /// What peers need to use it.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Keeps it open when dropped, until its region closes.
    pub fn leave_open(mut self) -> Self {
        self.close_on_drop = false;
        self
    }

    /// Ends the transfers through this grant and no others, with the promise of [`Region::close`].
    pub fn close(&self) -> Result<()> {
        self.of.get().map_or(Ok(()), |(region, access)| region.revoke(std::slice::from_ref(access)))
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.close_on_drop {
            self.close().unwrap_or_else(warn);
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant({:?})", self.handle)
    }
}
