//! [`Agent`]: an engine with a name, its registrations, and the agents that it knows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tensorweir_memory::fork::ForkGuard;
use tensorweir_memory::{Lock, Memory, warn_once};
use tensorweir_transfer::limits::{self, MAX_SELECTED};
use tensorweir_transfer::{Engine, EngineOptions, Region, RegionOptions, Tensor, random};

use crate::error::forked;
use crate::metadata::{Instance, METADATA, Metadata};
use crate::pairs::Pairs;
use crate::prepared::Runs;
use crate::remote::Remote;
use crate::table::{Entry, Resolver};
use crate::{
    Desc, Descs, Kind, MAX_REGISTRATIONS, Operation, Prepared, Request, Result, Status, Strided,
};

/// Bytes in an agent's name.
pub const MAX_NAME_BYTES: usize = 1024;

/// Agents that one agent knows at a time.
const MAX_REMOTES: usize = 65_536;

/// How long leaving waits for what has been sent to arrive.
pub(crate) const LINGER: Duration = Duration::from_secs(2);

/// Registrations that have left the table, by range and serial, until their regions have closed.
type Closing = BTreeMap<(Kind, Desc, u64), Arc<Entry>>;

struct Inner {
    engine: Engine,
    own: Arc<Remote>,
    remotes: Lock<HashMap<String, Arc<Remote>>>,
    /// Held while the table is changed, so that its own lock need not be while regions are made.
    changing: Lock<Closing>,
    is_closed: AtomicBool,
}

/// Any thread may call it. Clones are the same agent.
#[derive(Clone)]
pub struct Agent(Arc<ForkGuard<Inner>>);

impl Agent {
    /// An agent with an engine of its own.
    pub fn new(name: &str, options: EngineOptions) -> Result<Self> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let message = format_args!("an agent's name has from 1 to {MAX_NAME_BYTES} bytes");
            return Err(Status::InvalidParam.error(message));
        }
        let engine = Engine::with_options(options)?;
        let door = engine.register(Tensor::from(Vec::new()), RegionOptions::read_only(name))?;
        let own = Remote::new(name.to_owned(), random(), door.leave_open().handle().clone());
        let (remotes, changing, is_closed) = Default::default();
        Ok(Self(Arc::new(ForkGuard::new(Inner { engine, own, remotes, changing, is_closed }))))
    }

    fn inner(&self) -> Result<&Inner> {
        self.0.get().ok_or_else(forked)
    }

    /// Its engine.
    pub fn engine(&self) -> Result<&Engine> {
        Ok(&self.inner()?.engine)
    }

    pub(crate) fn identity(&self) -> Result<(String, Instance)> {
        self.inner().map(|inner| (inner.own.name.clone(), inner.own.instance))
    }

    /// The agent of this name, which may be this one.
    fn find(&self, name: &str) -> Result<Arc<Remote>> {
        let Inner { own, remotes, .. } = self.inner()?;
        if name == own.name {
            return Ok(own.clone());
        }
        remotes.lock().get(name).cloned().ok_or_else(|| {
            Status::NotFound.error(format_args!("the metadata of agent {name:?} is not loaded"))
        })
    }

    /// Opens each memory to peers under its descriptor: all of them, or none. A range that is
    /// registered again is only counted.
    pub fn register(&self, kind: Kind, ranges: &[(Desc, Memory)]) -> Result<()> {
        let Inner { engine, own, changing, .. } = self.inner()?;
        if ranges.is_empty() {
            return Err(Status::Backend.error("the list to register has no descriptors"));
        }
        let _changing = changing.lock();
        let (mut count, mut serial) = (own.table().entries().len(), own.table().clock);
        let mut open = |&(desc, ref memory): &(Desc, Memory)| -> Result<_> {
            if let Some(known) = own.table().get(kind, desc) {
                return Ok(known.clone());
            }
            (count, serial) = (count + 1, serial + 1);
            limits::check(count, MAX_REGISTRATIONS, "registered ranges")?;
            let (writable, name) = (memory.is_writable(), kind.show(desc).to_string());
            let region =
                engine.register(Tensor::from(memory.clone()), RegionOptions { writable, name })?;
            let handle = region.handle().clone();
            Ok(Arc::new(Entry { kind, desc, serial, handle, region: Some(region) }))
        };
        let entries = ranges.iter().map(&mut open).collect::<Result<Vec<_>>>()?;
        let mut table = own.table_mut();
        entries.iter().for_each(|entry| table.insert(entry.clone()));
        table.clock = serial;
        Ok(())
    }

    /// Undoes one registration of each range. Once this has succeeded for a range's last, nothing
    /// touches it. Ranges that are not registered are an error, after the rest have been done.
    ///
    /// It also fails while a peer is stopped in the middle of a write, and can then be repeated.
    pub fn deregister(&self, kind: Kind, descs: &[Desc]) -> Result<()> {
        let Inner { own, changing, .. } = self.inner()?;
        let mut closing = changing.lock();
        let (mut table, mut result) = (own.table_mut(), Ok(()));
        let mut ended = Closing::new();
        for &desc in descs {
            // An earlier call may have failed, or still be waiting, for a writer to leave.
            let earlier = closing.range((kind, desc, 0)..=(kind, desc, u64::MAX));
            let earlier: Vec<_> = earlier.map(|(_, entry)| entry.clone()).collect();
            let removed = table.remove(kind, desc);
            if removed.is_none() && earlier.is_empty() {
                result = result.and_then(|()| Err(not_registered(kind, desc)));
            }
            let entries = earlier.into_iter().chain(removed.flatten());
            ended.extend(entries.map(|entry| ((kind, desc, entry.serial), entry)));
        }
        table.clock += 1;
        closing.extend(ended.clone());
        // Closing may wait, and run the program's signal handlers meanwhile.
        drop((table, closing));
        for (key, entry) in ended {
            match entry.region.as_ref().map_or(Ok(()), Region::close) {
                Ok(()) => drop(changing.lock().remove(&key)),
                Err(error) => result = Err(Status::Backend.error(error)),
            }
        }
        result
    }

    /// What peers need to reach all its registrations, or just these. Without `connects`, only a
    /// peer that knows the agent already can load it.
    pub fn metadata(&self, only: Option<&Descs>, connects: bool) -> Result<Vec<u8>> {
        let own = &self.inner()?.own;
        let table = own.table();
        let ranges = match only {
            None => table.entries().map(|entry| Metadata::range(entry)).collect(),
            Some(Descs { kind, rows, .. }) => {
                let find =
                    |&desc| table.get(*kind, desc).ok_or_else(|| not_registered(*kind, desc));
                rows.iter().map(|desc| Ok(Metadata::range(find(desc)?))).collect::<Result<_>>()?
            }
        };
        let connects = connects || only.is_none_or(|only| only.rows.is_empty());
        Ok(METADATA.seal(&Metadata {
            name: own.name.clone(),
            instance: own.instance,
            door: connects.then(|| own.door.to_bytes().into()),
            clock: table.clock,
            live: table.entries().map(|entry| entry.serial).collect(),
            ranges,
        }))
    }

    /// Loads an agent's metadata, on top of what is known of it, and returns its name. It connects
    /// to nothing.
    pub fn add_remote(&self, bytes: &[u8], expected_name: Option<&str>) -> Result<String> {
        let Inner { own, remotes, .. } = self.inner()?;
        let metadata = Metadata::from_bytes(bytes)?;
        let (door, entries) = (metadata.door()?, metadata.entries()?);
        let Metadata { name, instance, clock, live, .. } = metadata;
        let refuse = |status: Status, cause| {
            Err(status.error(format_args!("cannot load the metadata of agent {name:?}: {cause}")))
        };
        if name == own.name {
            return refuse(Status::InvalidParam, "that is this agent's own name");
        }
        if expected_name.is_some_and(|expected| expected != name) {
            return refuse(Status::Mismatch, "another agent's was asked for");
        }
        let mut remotes = remotes.lock();
        let remote = match (remotes.get(&name), door) {
            (Some(known), _) if known.instance == instance => known.clone(),
            (Some(known), _) if !known.was_lost.load(Relaxed) => {
                return refuse(Status::NotAllowed, "another agent has that name; remove it first");
            }
            (_, None) => {
                return refuse(Status::NotFound, "it has no connection info, and none is loaded");
            }
            (None, _) if remotes.len() == MAX_REMOTES => {
                return refuse(Status::Backend, "too many agents are loaded; remove some");
            }
            (_, Some(door)) => Remote::new(name.clone(), instance, door),
        };
        // A new agent must not be seen before its registrations are.
        remote.table_mut().merge(clock, live, entries);
        let replaced = remotes.insert(name.clone(), remote);
        replaced.filter(|old| old.instance != instance).inspect(|old| old.mark_dropped());
        Ok(name)
    }

    /// Forgets an agent, if it is known, and disconnects from it.
    pub fn remove_remote(&self, name: &str) -> Result<()> {
        self.remove_instance(name, None)
    }

    pub(crate) fn remove_instance(&self, name: &str, instance: Option<Instance>) -> Result<()> {
        let Inner { engine, remotes, .. } = self.inner()?;
        let is_meant = |known: &Arc<Remote>| instance.is_none_or(|it| it == known.instance);
        let Some(remote) = remotes.lock().get(name).cloned().filter(is_meant) else {
            return Ok(());
        };
        remote.flush(Instant::now() + LINGER);
        // Under the lock, so that no transfer of a later loading is on the connection.
        let mut remotes = remotes.lock();
        if remotes.get(name).is_some_and(|known| Arc::ptr_eq(known, &remote)) {
            remotes.remove(name);
            remote.mark_dropped();
            engine.disconnect(&remote.door);
        }
        Ok(())
    }

    /// Whether an agent is loaded, with registrations that hold all of these descriptors.
    pub fn knows(&self, name: &str, kind: Kind, descs: &[Desc]) -> bool {
        self.find(name).is_ok_and(|remote| {
            let table = remote.table();
            let mut resolver = Resolver::new(&table, name, kind);
            descs.iter().all(|&desc| resolver.resolve(0, desc).is_ok())
        })
    }

    /// Connects to an agent, so that the first transfer need not.
    pub fn connect(&self, name: &str) -> Result<()> {
        let remote = self.find(name)?;
        remote.observe(self.engine()?.connect(&remote.door).map(drop))
    }

    fn prepare_with(
        &self,
        name: Option<&str>,
        kind: Kind,
        gather: impl FnOnce(&mut Resolver<'_>) -> Result<Runs>,
    ) -> Result<Prepared> {
        let owner = name.map_or_else(|| Ok(self.inner()?.own.clone()), |name| self.find(name))?;
        let table = owner.table();
        let mut resolver = Resolver::new(&table, &owner.name, kind);
        let runs = gather(&mut resolver)?;
        Prepared::new(owner.clone(), name.is_none(), resolver.places, runs)
    }

    /// Resolves a list as the remote side at the named agent, or else as the local side.
    pub fn prepare(&self, name: Option<&str>, kind: Kind, descs: &[Desc]) -> Result<Prepared> {
        self.prepare_with(name, kind, |resolver| Runs::of_descs(resolver, descs))
    }

    /// The same for strided rows.
    pub fn prepare_strided(
        &self,
        name: Option<&str>,
        kind: Kind,
        rows: &[Strided],
    ) -> Result<Prepared> {
        self.prepare_with(name, kind, |resolver| Runs::of_strided(resolver, rows))
    }

    /// A request for some descriptors of two prepared lists. `joins` has telemetry count
    /// neighbours as one.
    pub fn select(
        &self,
        operation: Operation,
        (local, own): (&Prepared, &[u64]),
        (remote, theirs): (&Prepared, &[u64]),
        message: &[u8],
        joins: bool,
    ) -> Result<Request> {
        if !local.is_local || remote.is_local || !Arc::ptr_eq(&local.owner, &self.inner()?.own) {
            return Err(Status::InvalidParam.error(
                "the local list must be prepared by this agent as NIXL_INIT_AGENT, and the remote \
                 one with an agent's name",
            ));
        }
        remote.owner.check_loaded()?;
        check_counts("indices", own.len(), theirs.len(), Status::InvalidParam)?;
        let legs = local.pair(own, remote, theirs)?.into_legs(&local.places, &remote.places)?;
        let descs = (!joins).then_some(own.len());
        Ok(Request::new(self, remote.owner.clone(), operation, legs, descs, message))
    }

    /// A request for two whole lists, of which the second is at the named agent.
    pub fn describe(
        &self,
        operation: Operation,
        local: &Descs,
        (remote, name): (&Descs, &str),
        message: &[u8],
    ) -> Result<Request> {
        let (own, target) = (&self.inner()?.own, self.find(name)?);
        check_counts("descriptors", local.rows.len(), remote.rows.len(), Status::NotFound)?;
        // A second lock on the same table could wait behind a writer that waits for the first.
        let (own_table, other) =
            (own.table(), (!Arc::ptr_eq(own, &target)).then(|| target.table()));
        let mut here = Resolver::new(&own_table, &own.name, local.kind);
        let mut there = Resolver::new(other.as_ref().unwrap_or(&own_table), name, remote.kind);
        let pairs = Pairs::of_lists((&mut here, &local.rows), (&mut there, &remote.rows))?;
        let legs = pairs.into_legs(&here.places, &there.places)?;
        Ok(Request::new(self, target.clone(), operation, legs, Some(local.rows.len()), message))
    }

    /// A message as it travels: the length of this agent's name, the name, and the message.
    pub(crate) fn sign(&self, message: &[u8]) -> Vec<u8> {
        let name = self.0.get().map_or("", |inner| &inner.own.name);
        [&(name.len() as u16).to_le_bytes(), name.as_bytes(), message].concat()
    }

    /// Sends a notification alone, without waiting for it. Fails if it, or an earlier one to that
    /// agent, is known not to have arrived.
    pub fn notify(&self, name: &str, message: &[u8]) -> Result<()> {
        self.find(name)?.notify(self.engine()?, &self.sign(message))
    }

    /// Calls `take` with the sender's name and the message of each notification that has arrived.
    pub fn notifications(&self, mut take: impl FnMut(&str, &[u8])) -> Result<()> {
        let Inner { engine, is_closed, .. } = self.inner()?;
        // Threads that poll may outlive the closing at a program's exit.
        let notes = engine.notifications(Duration::ZERO);
        for note in notes.or_else(|error| is_closed.load(Relaxed).then(Vec::new).ok_or(error))? {
            let signed = note.payload.split_first_chunk().and_then(|(len, rest)| {
                let (name, message) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
                Some((str::from_utf8(name).ok()?, message))
            });
            match signed {
                Some((name, message)) => take(name, message),
                None => warn_once!("{} sent a notification with no agent's name", note.peer),
            }
        }
        Ok(())
    }

    /// Lets its notifications arrive, then ends its transfers and revokes its registrations.
    pub fn close(&self) -> Result<()> {
        let Some(Inner { engine, remotes, is_closed, .. }) = self.0.get() else { return Ok(()) };
        let (known, deadline) = (remotes.lock().clone(), Instant::now() + LINGER);
        known.values().for_each(|remote| remote.flush(deadline));
        is_closed.store(true, Relaxed);
        Ok(engine.close()?)
    }
}

fn not_registered(kind: Kind, desc: Desc) -> crate::Error {
    Status::NotFound.error(format_args!("no registration is exactly {}", kind.show(desc)))
}

fn check_counts(what: &str, local: usize, remote: usize, if_empty: Status) -> Result<()> {
    if local != remote || local == 0 {
        let status = if local == remote { if_empty } else { Status::InvalidParam };
        return Err(status.error(format_args!(
            "both sides need as many {what}, and at least one, but the local side has {local} and \
             the remote side {remote}"
        )));
    }
    Ok(limits::check(local, MAX_SELECTED, format_args!("{what} in one transfer"))?)
}
