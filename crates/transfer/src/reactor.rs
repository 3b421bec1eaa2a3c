//! The process's one epoll thread, for connections and timers.
//!
//! A source is told of readiness once for each time that it is armed. The clock ticks only while
//! some source is watched, so an idle process never wakes.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use tensorweir_memory::fork::{Descriptor, PerProcess};
use tensorweir_memory::{Error, Lock, Result, lifeline, workers};

/// The time between two ticks. Timeouts count ticks, so time for which this process was itself
/// stopped is not held against a peer.
pub(crate) const TICK: Duration = Duration::from_millis(100);
const CLOCK: u64 = 0;

/// Something that the reactor calls. No call may block for long.
pub(crate) trait Source: Send + Sync {
    /// Its descriptor is ready, and is now disarmed.
    fn on_ready(&self) {}

    /// A tick has passed. Returns whether to be told of the next.
    fn on_tick(&self) -> bool;
}

pub(crate) struct Reactor {
    epoll: Descriptor<OwnedFd>,
    clock: Descriptor<OwnedFd>,
    sources: Lock<HashMap<u64, Arc<dyn Source>>>,
    /// The sources to tell of the next tick; `None` while the clock is stopped.
    watched: Lock<Option<Vec<Arc<dyn Source>>>>,
}

/// A number that no other source of this process has.
pub(crate) fn next_key() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(CLOCK + 1);
    NEXT.fetch_add(1, Relaxed)
}

impl Reactor {
    /// The process's reactor, started on first use.
    pub(crate) fn get() -> Result<Arc<Self>> {
        static RUNNING: PerProcess<Lock<Option<Arc<Reactor>>>> = PerProcess::new();
        let mut running = RUNNING.get_or_init(Lock::default).lock();
        if let Some(reactor) = &*running {
            return Ok(reactor.clone());
        }
        let reactor = Arc::new(Self::new().map_err(|cause| Error::system("make a poller", cause))?);
        let own = reactor.clone();
        workers::spawn("tw-reactor", move || own.run())?;
        Ok(running.insert(reactor).clone())
    }

    fn new() -> io::Result<Self> {
        let epoll = Descriptor::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?))?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let clock =
            Descriptor::open(|| Ok(time::timerfd_create(TimerfdClockId::Monotonic, flags)?))?;
        epoll::add(&epoll, &clock, EventData::new_u64(CLOCK), EventFlags::IN)?;
        Ok(Self { epoll, clock, sources: Lock::default(), watched: Lock::default() })
    }

    /// Adds a source, not yet armed. The reactor holds it until it is removed.
    pub(crate) fn add(
        &self,
        key: u64,
        fd: BorrowedFd<'_>,
        source: Arc<dyn Source>,
    ) -> io::Result<()> {
        let mut sources = self.sources.lock();
        epoll::add(&self.epoll, fd, EventData::new_u64(key), EventFlags::ONESHOT)?;
        sources.insert(key, source);
        Ok(())
    }

    /// Has the source told once when one of these events holds. With none, disarms it.
    pub(crate) fn arm(&self, key: u64, fd: BorrowedFd<'_>, events: EventFlags) {
        // This fails only for a source that was removed.
        let _ =
            epoll::modify(&self.epoll, fd, EventData::new_u64(key), events | EventFlags::ONESHOT);
    }

    pub(crate) fn remove(&self, key: u64, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
        let _source = self.sources.lock().remove(&key);
    }

    /// Tells the source of each tick until it declines the next.
    pub(crate) fn watch(&self, source: Arc<dyn Source>) {
        let mut watched = self.watched.lock();
        if watched.is_none() {
            self.set_clock(TICK);
        }
        watched.get_or_insert_default().push(source);
    }

    fn set_clock(&self, period: Duration) {
        let period = period.try_into().expect("a tick is short");
        let setting = Itimerspec { it_interval: period, it_value: period };
        time::timerfd_settime(&self.clock, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer is ours and its period valid");
    }

    fn run(&self) {
        lifeline::hold();
        let mut buffer = [MaybeUninit::uninit(); 64];
        loop {
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut buffer, None) else { continue };
            for key in events.iter().map(|event| event.data.u64()) {
                if key == CLOCK {
                    self.tick();
                    continue;
                }
                let source = self.sources.lock().get(&key).cloned();
                if let Some(source) = source {
                    source.on_ready();
                }
            }
        }
    }

    fn tick(&self) {
        let _ = rustix::io::read(&self.clock, &mut [0; 8]);
        let mut due = self.watched.lock().replace(Vec::new()).unwrap_or_default();
        due.retain(|source| source.on_tick());
        let mut watched = self.watched.lock();
        due.extend(watched.take().unwrap_or_default());
        if due.is_empty() {
            self.set_clock(Duration::ZERO);
        } else {
            *watched = Some(due);
        }
    }
}
