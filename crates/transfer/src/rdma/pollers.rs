//! Which completion queue a queue pair gets, and which poller a completion queue gets.
//!
//! The two are chosen independently, by the settings `queue_pairs_per_cq` and `pollers`. A queue is
//! destroyed with its last lease. Pollers start on first use, and sleep when they have no work.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use tensorweir_memory::fork::{Descriptor, PerProcess};
use tensorweir_memory::ledger::{self, Claim, Resource};
use tensorweir_memory::settings::{PER_NIC, POLLERS, QUEUE_PAIRS_PER_CQ};
use tensorweir_memory::wait::{self, Deadline, Step};
use tensorweir_memory::{Error, Lock, Result, workers};
use tensorweir_verbs as verbs;

use super::locking::{is_locking_tight, lock_queue};
use super::nic::{Nic, Watcher};
use super::poller::{BATCH, Bell, CompletionQueue, Driver, Poller, Port, Queue, Route};
use crate::reactor::next_key;

const COMPLETION_BYTES: u64 = 64;
const TIGHT_PAIRS_PER_QUEUE: u64 = 8;

/// Polls while there is work, and for a short while after it.
pub(super) fn drive(driver: &mut Driver, is_over: impl Fn() -> bool) {
    while !is_over() {
        let step = || if driver.turn(Instant::now) { Step::Progress } else { Step::Idle };
        let _ = wait::spin(&mut Deadline::at(None), step);
        if !is_over() {
            driver.sleep(Instant::now);
        }
    }
}

/// An eventfd, and a completion channel for each NIC whose queues the poller has served.
struct Channels {
    epoll: Descriptor<OwnedFd>,
    own: Descriptor<OwnedFd>,
    by_nic: Lock<HashMap<u64, Arc<verbs::Channel>>>,
}

const OWN: u64 = 0;

impl Channels {
    fn new() -> io::Result<Self> {
        let epoll = Descriptor::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?))?;
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let own = Descriptor::open(|| Ok(eventfd(0, flags)?))?;
        epoll::add(&epoll, &own, EventData::new_u64(OWN), EventFlags::IN)?;
        Ok(Self { epoll, own, by_nic: Lock::default() })
    }

    fn of(&self, nic: &Nic) -> io::Result<Arc<verbs::Channel>> {
        let mut by_nic = self.by_nic.lock();
        if let Some(channel) = by_nic.get(&nic.key) {
            return Ok(channel.clone());
        }
        let channel = verbs::Channel::new(&nic.device)?;
        epoll::add(&self.epoll, &channel, EventData::new_u64(nic.key), EventFlags::IN)?;
        Ok(by_nic.entry(nic.key).or_insert(channel).clone())
    }
}

impl Bell for Channels {
    fn ring(&self) {
        let _ = rustix::io::write(&self.own, &1u64.to_ne_bytes());
    }

    fn wait(&self, timeout: Option<Duration>) {
        let (mut buffer, timeout) =
            ([MaybeUninit::uninit(); 16], timeout.and_then(|timeout| timeout.try_into().ok()));
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut buffer, timeout.as_ref()) else {
            return;
        };
        for key in events.iter().map(|event| event.data.u64()) {
            match self.by_nic.lock().get(&key) {
                Some(channel) => {
                    let _ = channel.clear().or_else(|_| epoll::delete(&self.epoll, channel));
                }
                None => drop(rustix::io::read(&self.own, &mut [0; 8])),
            }
        }
    }
}

struct Counted {
    queue: Arc<verbs::CompletionQueue>,
    _claims: [Claim; 2],
}

impl CompletionQueue for Counted {
    fn poll(&self, into: &mut [verbs::Completion; BATCH]) -> io::Result<usize> {
        self.queue.poll(into)
    }

    fn arm(&self) -> io::Result<()> {
        self.queue.arm()
    }
}

/// Which poller a queue has: its NIC's own, or one of a fixed number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Seat {
    Nic(u64),
    Numbered(u64),
}

struct Shared {
    nic: u64,
    /// The settings that it was made under.
    policy: [u64; 2],
    queue: Weak<Queue>,
    raw: Weak<verbs::CompletionQueue>,
}

#[derive(Default)]
struct Pollers {
    by_seat: HashMap<Seat, (Arc<Poller>, Arc<Channels>)>,
    queues: Vec<Shared>,
    queues_made: u64,
}

/// A lease for a queue pair of this depth, and the completion queue to make it on.
pub(super) fn attach(
    nic: &Nic,
    depth: u32,
    route: &Weak<dyn Route>,
) -> Result<(Port, Arc<verbs::CompletionQueue>)> {
    static ALL: PerProcess<Lock<Pollers>> = PerProcess::new();
    let (mut all, policy) =
        (ALL.get_or_init(Lock::default).lock(), [POLLERS.get()?, QUEUE_PAIRS_PER_CQ.get()?]);
    all.queues.retain(|shared| shared.queue.strong_count() > 0);
    let lease = |shared: &Shared| {
        let (queue, raw) = shared.queue.upgrade().zip(shared.raw.upgrade())?;
        Some((queue.attach(depth.into(), route.clone())?, raw))
    };
    let fitting = |shared: &&Shared| (shared.nic, shared.policy) == (nic.key, policy);
    if let Some(found) = all.queues.iter().filter(fitting).find_map(lease) {
        return Ok(found);
    }
    let (queue, raw) = all.make_queue(nic, depth, policy)?;
    Ok((queue.attach(depth.into(), route.clone()).expect("it is new, and has room"), raw))
}

impl Pollers {
    fn make_queue(
        &mut self,
        nic: &Nic,
        depth: u32,
        policy @ [pollers, pairs]: [u64; 2],
    ) -> Result<(Arc<Queue>, Arc<verbs::CompletionQueue>)> {
        let seat = match pollers {
            PER_NIC => Seat::Nic(nic.key),
            count => Seat::Numbered(self.queues_made % count),
        };
        let (poller, channels) = self.poller(seat)?;
        // A queue's entries count against `ulimit -l`.
        let pairs = if is_locking_tight() { pairs.min(TIGHT_PAIRS_PER_QUEUE) } else { pairs };
        let entries = (pairs as u32).min(nic.device.limits().completions / depth) * depth;
        let claim = ledger::claim(Resource::CompletionQueues, &nic.name, "pollers", 1)?;
        let (id, locked) = (next_key(), lock_queue(entries, COMPLETION_BYTES)?);
        let made = channels.of(nic).and_then(|it| verbs::CompletionQueue::new(&it, entries, id));
        let (raw, claim) = claim.cover(made).map_err(|cause| {
            nic.explain("make a completion queue", Resource::CompletionQueues, &cause)
        })?;
        let counted = Arc::new(Counted { queue: raw.clone(), _claims: [claim, locked] });
        let queue = Queue::new(counted, &poller, entries.into(), pairs as usize);
        let weak = Arc::downgrade(&queue);
        nic.watch(id, Watcher::Queue(weak.clone()));
        self.queues.push(Shared { nic: nic.key, policy, queue: weak, raw: Arc::downgrade(&raw) });
        self.queues_made += 1;
        Ok((queue, raw))
    }

    fn poller(&mut self, seat: Seat) -> Result<(Arc<Poller>, Arc<Channels>)> {
        if let Some(running) = self.by_seat.get(&seat) {
            return Ok(running.clone());
        }
        let channels = Arc::new(Channels::new().map_err(|it| Error::system("make a poller", it))?);
        let (poller, mut driver) = Poller::new(channels.clone());
        workers::spawn("tw-poller", move || drive(&mut driver, || false))?;
        Ok(self.by_seat.entry(seat).or_insert((poller, channels)).clone())
    }
}
