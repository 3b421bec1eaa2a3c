//! The NICs of this process, each opened once: their limits, their ports and their events.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use rustix::event::epoll::EventFlags;
use tensorweir_memory::fork::{Descriptor, PerProcess};
use tensorweir_memory::ledger::{self, Resource};
use tensorweir_memory::{Crew, Error, ErrorKind, Locality, Lock, Result, warn_once};
use tensorweir_verbs::{self as verbs, Event, Limits};

use super::locking::LOCKED_ON;
use super::pair::Pair;
use super::poller::Queue;
use super::registration::Keys;
use super::sender::Sender;
use super::wire::MAX_RAILS;
use crate::crews::{CONTROL, REGISTERING, ROUTING};
use crate::reactor::{self, Reactor, Source};

/// Where the kernel lists its RDMA devices.
pub(super) const SYSFS: &str = "/sys/class/infiniband";

/// What is told of a NIC's events.
#[derive(Clone)]
pub(super) enum Watcher {
    /// With its port.
    Pair(u8, Weak<Sender<Pair>>),
    Queue(Weak<Queue>),
}

/// While a forked child has this open, the parent's queue pairs and registrations outlive it.
struct Commands(Arc<verbs::Device>);

impl AsFd for Commands {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.command_fd()
    }
}

/// It stays open as long as the process.
pub(super) struct Nic {
    pub(super) name: String,
    pub(super) key: u64,
    pub(super) device: Arc<verbs::Device>,
    pub(super) locality: Locality,
    /// A few bytes to read into, while any rail needs them.
    pub(super) scratch: Lock<Weak<Keys>>,
    reactor: Arc<Reactor>,
    /// Later engines open the device anew.
    has_failed: AtomicBool,
    _closed_in_children: Descriptor<Commands>,
    watchers: Lock<HashMap<u64, Watcher>>,
}

/// The size of a device's page table, where it can be told. AMD Pensando's ionic reports as its longest
/// region half of what the table holds in base pages.
pub(super) fn translation_entries(limits: &Limits) -> Option<u64> {
    const PENSANDO: u32 = 0x1dd8;
    (limits.vendor == PENSANDO).then(|| limits.region_bytes / rustix::param::page_size() as u64 * 2)
}

impl Nic {
    fn get(name: &str) -> Result<Arc<Self>> {
        static OPEN: PerProcess<Lock<Vec<Arc<Nic>>>> = PerProcess::new();
        let mut open = OPEN.get_or_init(Lock::default).lock();
        if let Some(nic) = open.iter().find(|nic| nic.name == name && !nic.has_failed.load(Relaxed))
        {
            return Ok(nic.clone());
        }
        let failed = |cause| Error::system(format_args!("open NIC {name}"), cause);
        let device = verbs::Device::open(name).map_err(failed)?;
        let limits = device.limits();
        for (resource, limit) in [
            (Resource::NicEntries, translation_entries(limits)),
            (Resource::MemoryRegions, Some(limits.regions.into())),
            (Resource::QueuePairs, Some(limits.queue_pairs.into())),
            (Resource::CompletionQueues, Some(limits.completion_queues.into())),
        ] {
            ledger::set_device_limit(resource, name, limit);
        }
        let nic = Arc::new(Self {
            name: name.to_owned(),
            key: reactor::next_key(),
            locality: Locality::of_device(&device.sysfs().join("device")),
            has_failed: false.into(),
            _closed_in_children: Descriptor::open(|| Ok(Commands(device.clone())))
                .map_err(failed)?,
            device,
            scratch: Lock::default(),
            reactor: Reactor::get()?,
            watchers: Lock::default(),
        });
        nic.reactor.add(nic.key, nic.device.as_fd(), nic.clone()).map_err(failed)?;
        nic.reactor.arm(nic.key, nic.device.as_fd(), EventFlags::IN);
        open.push(nic.clone());
        Ok(nic)
    }

    pub(super) fn watch(&self, id: u64, watcher: Watcher) {
        let mut watchers = self.watchers.lock();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|_, watcher| match watcher {
                Watcher::Pair(_, sender) => sender.strong_count() > 0,
                Watcher::Queue(queue) => queue.strong_count() > 0,
            });
            let live = watchers.len();
            watchers.reserve(live);
        }
        watchers.insert(id, watcher);
    }

    /// A driver's refusal, which says no more than EINVAL or ENOMEM, with the ledger's figures.
    pub(super) fn explain(&self, action: &str, resource: Resource, cause: &io::Error) -> Error {
        let bare = format!("cannot {action} on {}: {cause}", self.name);
        if !matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::OutOfMemory) {
            return Error::new(ErrorKind::System, bare);
        }
        let (own, name) = (ledger::explain(resource, &self.name), resource.name());
        let locked = ledger::explain(Resource::LockedBytes, LOCKED_ON);
        Error::new(
            ErrorKind::Resource,
            format_args!(
                "{bare}, which often means that the NIC or `ulimit -l` has run out\n{own}\n{locked}\n\
                 if the NIC holds no more than this, say so with set_limit({name:?}, ...)"
            ),
        )
    }

    fn handle(&self, event: &Event) {
        self.has_failed.fetch_or(*event == Event::DeviceFailed, Relaxed);
        let watchers = self.watchers.lock();
        let concerns = |(id, watcher): &(&u64, &Watcher)| match (event, watcher) {
            (Event::PairFailed(its, _) | Event::QueueFailed(its), _) => its == *id,
            (Event::PortDown(its), Watcher::Pair(port, _)) => its == port,
            _ => *event == Event::DeviceFailed,
        };
        let concerned: Vec<_> =
            watchers.iter().filter(concerns).map(|(_, it)| it.clone()).collect();
        drop(watchers);
        let cause = match event {
            Event::PairFailed(_, cause) => cause,
            Event::PortDown(_) => "its port went down",
            _ => "the NIC reported a fatal error",
        };
        for watcher in concerned {
            match watcher {
                Watcher::Pair(_, sender) => sender.upgrade().iter().for_each(|it| it.fail(cause)),
                Watcher::Queue(queue) => {
                    queue.upgrade().iter().for_each(|it| it.fail(cause.into()))
                }
            }
        }
    }
}

impl Source for Nic {
    fn on_ready(&self) {
        for _ in 0..64 {
            match self.device.next_event() {
                Ok(Some(Event::Other)) => {}
                Ok(Some(event)) => self.handle(&event),
                Ok(None) => break,
                // It has been removed, and stays readable for ever.
                Err(_) => return self.handle(&Event::DeviceFailed),
            }
        }
        self.reactor.arm(self.key, self.device.as_fd(), EventFlags::IN);
    }

    fn on_tick(&self) -> bool {
        false
    }
}

/// One port of a NIC.
#[derive(Clone)]
pub(super) struct NicPort {
    pub(super) nic: Arc<Nic>,
    pub(super) number: u8,
}

impl std::fmt::Display for NicPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.nic.device.limits().ports {
            1 => f.write_str(&self.nic.name),
            _ => write!(f, "{}:{}", self.nic.name, self.number),
        }
    }
}

/// The ports that an engine may use.
pub(crate) struct Nics {
    /// Whether there may be any. That is known without loading a library.
    pub(crate) may_exist: bool,
    ports: OnceLock<Vec<NicPort>>,
}

pub(super) fn names() -> Result<Vec<String>> {
    let mut names = if has_devices() { verbs::device_names() } else { Ok(Vec::new()) }
        .map_err(|cause| Error::system("list this machine's NICs", cause))?;
    // mlx5_2 before mlx5_10.
    names.sort_by(|one, other| (one.len(), one).cmp(&(other.len(), other)));
    Ok(names)
}

fn has_devices() -> bool {
    std::fs::read_dir(SYSFS).is_ok_and(|mut entries| entries.next().is_some())
}

/// The ports that `name` or `name:port` stands for.
pub(super) fn open(wanted: &str, names: &[String]) -> Result<Vec<NicPort>> {
    let (name, number) =
        wanted.trim().split_once(':').map_or((wanted.trim(), None), |(a, b)| (a, Some(b)));
    if !names.iter().any(|known| known == name) {
        return Err(Error::unknown("NIC", wanted, names.iter().map(String::as_str)));
    }
    let nic = Nic::get(name)?;
    let is_wanted = |port: &u8| number.is_none_or(|number| number.parse() == Ok(*port));
    let numbers = (1..=nic.device.limits().ports).filter(is_wanted);
    let ports: Vec<_> = numbers.map(|number| NicPort { nic: nic.clone(), number }).collect();
    let missing =
        || Error::invalid(format_args!("NIC {name} has no port {:?}", number.unwrap_or("")));
    (!ports.is_empty()).then_some(ports).ok_or_else(missing)
}

impl Nics {
    pub(crate) fn none() -> Self {
        Self { may_exist: false, ports: OnceLock::from(Vec::new()) }
    }

    /// These ports, opened now so that a wrong name is refused; or by default all, opened on first use.
    pub(crate) fn new(wanted: Option<&[String]>) -> Result<Self> {
        let mut nics = Self { may_exist: has_devices(), ports: OnceLock::new() };
        if let Some(wanted) = wanted {
            let (names, mut ports) = (names()?, Vec::<NicPort>::new());
            for port in
                wanted.iter().map(|it| open(it, &names)).collect::<Result<Vec<_>>>()?.concat()
            {
                let is_it = |it: &NicPort| (it.nic.key, it.number) == (port.nic.key, port.number);
                ports.extend((!ports.iter().any(is_it)).then_some(port));
            }
            crate::limits::check(ports.len(), MAX_RAILS, "NIC ports")?;
            nics = Self { may_exist: !ports.is_empty(), ports: OnceLock::from(ports) };
        }
        if nics.may_exist {
            [&CONTROL, &ROUTING, &REGISTERING].into_iter().try_for_each(Crew::start)?;
        }
        Ok(nics)
    }

    /// Slow on first use.
    pub(super) fn ports(&self) -> &[NicPort] {
        self.ports.get_or_init(|| {
            let skip = |cause: Error| warn_once!("a NIC is not used for rdma: {cause}");
            let names = names().map_err(skip).unwrap_or_default();
            let ports = names.iter().filter_map(|name| open(name, &names).map_err(skip).ok());
            ports.flatten().take(MAX_RAILS).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_of_a_page_table_is_derived_only_where_the_device_tells_it() {
        let limits = |vendor| Limits {
            vendor,
            ports: 1,
            queue_pairs: 1,
            requests: 1,
            completion_queues: 1,
            completions: 1,
            regions: 1,
            region_bytes: (1 << 20) * rustix::param::page_size() as u64 / 2,
            page_sizes: 1,
            reads: 1,
            has_windows: true,
        };
        assert_eq!(
            [0x1dd8, 0x02c9].map(|it| translation_entries(&limits(it))),
            [Some(1 << 20), None]
        );
    }
}
