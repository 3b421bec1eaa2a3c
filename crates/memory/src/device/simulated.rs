//! A device for tests: host memory that only its streams may touch, each on a thread and late.
//!
//! It is as strict as a GPU. Its kernels reach host memory only once that is pinned, its memory is
//! shared only by ticket, and after a fault every stream and event fails. Each number is a device of
//! its own, so tests that run side by side do not disturb each other.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use super::backend::{Allocation, Backend, Held, Kernel, Mark, Queue};
use super::host::Host;
use super::{Device, DmaBuf, Lane, Stream, Ticket, watcher};
use crate::fork::PerProcess;
use crate::wait::{Deadline, Signal};
use crate::{Error, ErrorKind, Lock, Memory, Result, SharedFile, map_shared};

/// How a simulated device behaves.
#[derive(Clone, Copy, Debug)]
pub struct Behaviour {
    /// Each piece of work starts up to this late.
    pub delay: Duration,
    /// Its memory.
    pub capacity_bytes: usize,
    /// Whether it refuses to pin pool memory.
    pub refuses_pins: bool,
    /// Whether it refuses to share its memory, with processes and with NICs.
    pub refuses_exports: bool,
    /// Whether it has failed, so that no more work runs.
    pub has_failed: bool,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            delay: Duration::from_micros(200),
            capacity_bytes: 4 << 30,
            refuses_pins: false,
            refuses_exports: false,
            has_failed: false,
        }
    }
}

/// A device that nothing else in this process has.
pub fn new(behaviour: Behaviour) -> Device {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let device = Device::Simulated(NEXT.fetch_add(1, Relaxed) as u32);
    change(device, |its| *its = behaviour);
    device
}

/// Changes how a simulated device behaves from now on.
pub fn change(device: Device, change: impl FnOnce(&mut Behaviour)) {
    let Device::Simulated(number) = device else { panic!("{device} is not simulated") };
    change(&mut Simulator::get(number).behaviour.lock());
}

/// Queues a kernel of the test's own, which is given `memories` as host memory.
pub fn run(stream: &Stream, memories: &[Memory], kernel: impl FnOnce(&[Memory]) + Send + 'static) {
    // As with a real kernel, nothing keeps the memories from being reused; only from being unmapped.
    let view = |memory: &Memory| {
        let held = find(memory.as_ptr() as usize).map(|(_, block)| block);
        let owner: Arc<dyn Any + Send + Sync> = match held {
            Some(block) => block,
            None => Arc::new(memory.clone()),
        };
        // SAFETY: this is host memory underneath, which the owner keeps mapped.
        unsafe { Memory::from_raw(memory.as_ptr(), memory.len_bytes(), true, owner) }
    };
    let views: Vec<_> = memories.iter().map(view).collect();
    let queue = world().queues.lock().get(&stream.as_raw()).and_then(Weak::upgrade);
    queue.expect("the stream is simulated").push(Box::new(move || kernel(&views)));
}

/// How many kernels of the library a simulated device has been given.
pub fn launches(device: Device) -> u64 {
    let Device::Simulated(number) = device else { panic!("{device} is not simulated") };
    Simulator::get(number).launches.load(Relaxed)
}

struct Block {
    id: u64,
    file: SharedFile,
    memory: Memory,
}

#[derive(Default)]
struct World {
    devices: Lock<HashMap<u32, &'static Simulator>>,
    queues: Lock<HashMap<usize, Weak<Delayed>>>,
    blocks: Lock<BTreeMap<usize, Arc<Block>>>,
    /// The ends of pinned ranges, by their starts.
    pinned: Lock<BTreeMap<usize, usize>>,
    next_id: AtomicU64,
}

fn world() -> &'static World {
    static WORLD: PerProcess<World> = PerProcess::new();
    WORLD.get_or_init(World::default)
}

fn find(address: usize) -> Option<(usize, Arc<Block>)> {
    let blocks = world().blocks.lock();
    let (&start, block) = blocks.range(..=address).next_back()?;
    (address < start + block.memory.len_bytes()).then(|| (start, block.clone()))
}

const IDENTITY: [u8; 16] = *b"simulated device";

/// All simulated devices share their memory, so any that this process has will do.
pub(super) fn in_use(identity: [u8; 16]) -> Option<Device> {
    let first = world().devices.lock().keys().min().copied();
    first.filter(|_| identity == IDENTITY).map(Device::Simulated)
}

#[derive(Default)]
pub(super) struct Simulator {
    behaviour: Lock<Behaviour>,
    used_bytes: AtomicUsize,
    launches: AtomicU64,
    lanes: [OnceLock<Arc<dyn Queue>>; Lane::ALL.len()],
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn refused<T>(kind: ErrorKind, what: &str) -> Result<T> {
    Err(Error::new(kind, format_args!("the simulated device {what}")))
}

impl Simulator {
    pub(super) fn get(number: u32) -> &'static Self {
        watcher::start().expect("a test can start a thread");
        world().devices.lock().entry(number).or_insert_with(|| Box::leak(Box::default()))
    }

    fn check(&self) -> Result<()> {
        if self.behaviour.lock().has_failed {
            refused(ErrorKind::Device, "has failed")
        } else {
            Ok(())
        }
    }

    fn pinned(address: usize, len_bytes: usize, with: impl Send + Sync + 'static) -> Held {
        world().pinned.lock().insert(address, address + len_bytes);
        let unpin = move || {
            world().pinned.lock().remove(&address);
        };
        Held { address, _release: Box::new((OnDrop(unpin), with)) }
    }
}

impl Backend for Simulator {
    fn allocate(&'static self, len_bytes: usize) -> Result<Held> {
        if len_bytes as u64 > self.free_bytes()? {
            return refused(ErrorKind::Resource, "is out of memory");
        }
        let failed = |cause| Error::system("allocate simulated memory", cause);
        let file = SharedFile::new("tensorweir-simulated", len_bytes).map_err(failed)?;
        let memory = map_shared(file.as_fd()).map_err(failed)?;
        let (address, id) = (memory.as_ptr() as usize, world().next_id.fetch_add(1, Relaxed));
        world().blocks.lock().insert(address, Arc::new(Block { id, file, memory }));
        self.used_bytes.fetch_add(len_bytes, Relaxed);
        let free = move || {
            self.used_bytes.fetch_sub(len_bytes, Relaxed);
            world().blocks.lock().remove(&address);
        };
        Ok(Held { address, _release: Box::new(OnDrop(free)) })
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(self.behaviour.lock().capacity_bytes.saturating_sub(self.used_bytes.load(Relaxed))
            as u64)
    }

    fn allocate_host(&self, len_bytes: usize) -> Result<Held> {
        let words = vec![0u64; len_bytes.div_ceil(8).max(1)];
        Ok(Self::pinned(words.as_ptr() as usize, len_bytes, words))
    }

    unsafe fn pin(&self, address: usize, len_bytes: usize) -> Result<Held> {
        if self.behaviour.lock().refuses_pins {
            return refused(ErrorKind::Device, "refuses to pin");
        }
        Ok(Self::pinned(address, len_bytes, ()))
    }

    fn reach(&self, memory: &Memory) -> Option<usize> {
        let address = memory.as_ptr() as usize;
        let is_pinned = || {
            let end = world().pinned.lock().range(..=address).next_back().map(|(_, &end)| end);
            end.is_some_and(|end| address + memory.len_bytes() <= end)
        };
        (matches!(memory.device(), Device::Simulated(_)) || is_pinned()).then_some(address)
    }

    fn new_queue(&'static self) -> Result<Arc<dyn Queue>> {
        Ok(Delayed::new(self))
    }

    fn lane(&'static self, lane: Lane) -> Result<Arc<dyn Queue>> {
        Ok(self.lanes[lane as usize].get_or_init(|| Delayed::new(self)).clone())
    }

    unsafe fn borrow_queue(&self, raw: usize) -> Result<Arc<dyn Queue>> {
        let queue = world().queues.lock().get(&raw).and_then(Weak::upgrade);
        queue.map_or_else(|| refused(ErrorKind::Invalid, "has no such stream"), |it| Ok(it as _))
    }

    fn processors(&self) -> u32 {
        1
    }

    fn allocation(&self, memory: &Memory) -> Result<Allocation> {
        match find(memory.as_ptr() as usize) {
            Some((address, block)) if !self.behaviour.lock().refuses_exports => {
                Ok(Allocation { id: block.id, address, len_bytes: block.memory.len_bytes() })
            }
            _ => refused(ErrorKind::Device, "refuses to share"),
        }
    }

    fn export(&self, allocation: &Allocation) -> Result<Ticket> {
        let (_, block) = find(allocation.address).expect("the caller holds it");
        let path = format!("/proc/{}/fd/{}", std::process::id(), block.file.as_fd().as_raw_fd());
        Ok(Ticket { device: IDENTITY, len_bytes: allocation.len_bytes, handle: path.into_bytes() })
    }

    fn open_to_nic(&self, _: &Memory) -> Result<Option<DmaBuf>> {
        if self.behaviour.lock().refuses_exports {
            refused(ErrorKind::Device, "refuses to share")
        } else {
            Ok(None)
        }
    }

    fn import(&self, ticket: &Ticket) -> Result<Held> {
        let path = String::from_utf8_lossy(&ticket.handle).into_owned();
        let file = std::fs::File::options().read(true).write(true).open(path);
        match file.and_then(|file| map_shared(file.as_fd())) {
            Ok(memory) if memory.len_bytes() == ticket.len_bytes => {
                Ok(Held { address: memory.as_ptr() as usize, _release: Box::new(memory) })
            }
            _ => refused(ErrorKind::Device, "cannot map that"),
        }
    }
}

type Work = Box<dyn FnOnce() + Send>;

/// As many pieces of work as a GPU's stream takes before it makes its caller wait.
const MAX_QUEUED: usize = 1024;

#[derive(Default)]
struct Progress {
    done: AtomicU64,
    has_failed: AtomicBool,
    signal: Signal,
}

struct Delayed {
    device: &'static Simulator,
    id: usize,
    /// With how much has been given.
    sender: Lock<(mpsc::SyncSender<Work>, u64)>,
    progress: Arc<Progress>,
}

impl Delayed {
    fn new(device: &'static Simulator) -> Arc<Self> {
        let (sender, receiver) = mpsc::sync_channel::<Work>(MAX_QUEUED);
        let id = world().next_id.fetch_add(1, Relaxed) as usize + 1;
        let progress = Arc::new(Progress::default());
        let queue = Arc::new(Self {
            device,
            id,
            sender: Lock::new((sender, 0)),
            progress: progress.clone(),
        });
        world().queues.lock().insert(id, Arc::downgrade(&queue));
        std::thread::spawn(move || {
            let mut random = id as u64;
            for work in receiver {
                random = random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
                let delay = device.behaviour.lock().delay;
                std::thread::sleep(delay * (random >> 56) as u32 / 255);
                match device.check() {
                    Ok(()) => work(),
                    Err(_) => progress.has_failed.store(true, Relaxed),
                }
                progress.done.fetch_add(1, Release);
                progress.signal.notify_all();
            }
            world().queues.lock().remove(&id);
        });
        queue
    }

    fn push(&self, work: Work) {
        let (sender, given) = &mut *self.sender.lock();
        sender.send(work).expect("no work has panicked");
        *given += 1;
    }

    fn give(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.device.check().map(|()| self.push(Box::new(|| work().expect("the host cannot fail"))))
    }

    fn place(&self) -> Place {
        Place { progress: self.progress.clone(), count: self.sender.lock().1 }
    }
}

impl Queue for Delayed {
    unsafe fn copy(&self, to: usize, from: usize, len_bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.give(move || unsafe { Host.copy(to, from, len_bytes) })
    }

    unsafe fn fill(&self, to: usize, byte: u8, len_bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.give(move || unsafe { Host.fill(to, byte, len_bytes) })
    }

    unsafe fn launch(&self, kernel: &'static Kernel, blocks: u32, arguments: &[u64]) -> Result<()> {
        let arguments = arguments.to_vec();
        self.device.launches.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        self.give(move || unsafe { Host.launch(kernel, blocks, &arguments) })
    }

    fn record(&self) -> Result<Option<Box<dyn Mark>>> {
        Ok(Some(Box::new(self.place())))
    }

    fn wait(&self, mark: &dyn Mark) -> Result<bool> {
        let Some(place) = (mark as &dyn Any).downcast_ref::<Place>().cloned() else {
            return Ok(false);
        };
        let wait = move || {
            let has_passed = || !matches!(place.has_passed(), Ok(false));
            let _ = place.progress.signal.sleep(&mut Deadline::at(None), has_passed);
            Ok(())
        };
        self.give(wait).map(|()| true)
    }

    fn is_idle(&self) -> Result<bool> {
        self.place().has_passed()
    }

    fn raw(&self) -> usize {
        self.id
    }
}

#[derive(Clone)]
struct Place {
    progress: Arc<Progress>,
    count: u64,
}

impl Mark for Place {
    fn has_passed(&self) -> Result<bool> {
        let has_passed = self.progress.done.load(Acquire) >= self.count;
        if has_passed && self.progress.has_failed.load(Relaxed) {
            return refused(ErrorKind::Device, "has failed");
        }
        Ok(has_passed)
    }
}
