//! Who is who: engines, processes, hosts, and the peers that users see.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorweir_memory::Memory;
use tensorweir_memory::fork::PerProcess;

use crate::Handle;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    use rustix::rand::{GetRandomFlags, getrandom};
    const { assert!(N <= 256, "longer requests can be cut short") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("every supported kernel has getrandom");
    bytes
}

/// Tells an engine from every other, including one that restarts on the same port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct EngineId(pub(crate) [u8; 16]);

impl fmt::Display for EngineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// A process's address space, in which positions can be compared.
pub(crate) struct Space {
    pub(crate) id: u64,
    /// Added to addresses, so that a handle shows which tensors overlap and not where they are.
    secret_shift: u64,
}

impl Space {
    pub(crate) fn own() -> &'static Self {
        static OWN: PerProcess<Space> = PerProcess::new();
        OWN.get_or_init(|| Self {
            id: u64::from_le_bytes(random()),
            secret_shift: u64::from_le_bytes(random()) >> 6,
        })
    }

    pub(crate) fn position(&self, memory: &Memory) -> u64 {
        memory.as_ptr() as u64 + self.secret_shift
    }
}

/// Equal for two threads that share a kernel and a network namespace, and so a loopback.
pub fn host_id() -> [u8; 8] {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    let mut id = [0; 8];
    blake3::Hasher::new().update(&boot).update(&network.to_le_bytes()).finalize_xof().fill(&mut id);
    id
}

/// An engine, and how to reach it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) engine: EngineId,
    pub(crate) pid: u32,
    pub(crate) space: u64,
    pub(crate) host: [u8; 8],
    /// Whether it listens on its Unix socket.
    pub(crate) shm: bool,
    /// Whether it may have a NIC for RDMA.
    pub(crate) rdma: bool,
    /// Where it listens for TCP, in the order to try.
    pub(crate) addresses: Vec<SocketAddr>,
}

/// Another engine. Two values are equal if they are the same engine.
#[derive(Clone)]
pub struct Peer(Arc<Known>);

struct Known {
    engine: EngineId,
    pid: u32,
    address: Option<SocketAddr>,
    handle: Option<Handle>,
}

impl Peer {
    /// The owner of a handle.
    pub(crate) fn owner_of(handle: &Handle) -> Self {
        let Origin { engine, pid, addresses, .. } = handle.origin();
        let (address, handle) = (addresses.first().copied(), Some(handle.clone()));
        Self(Arc::new(Known { engine: *engine, pid: *pid, address, handle }))
    }

    /// An engine that connected to us, over TCP from `address` or else from this host.
    pub(crate) fn visitor(engine: EngineId, pid: u32, address: Option<SocketAddr>) -> Self {
        Self(Arc::new(Known { engine, pid, address, handle: None }))
    }

    pub(crate) fn engine(&self) -> EngineId {
        self.0.engine
    }

    /// The handle by which we came to know it, and can connect again.
    pub(crate) fn handle(&self) -> Option<&Handle> {
        self.0.handle.as_ref()
    }

    /// Its engine's id, as [`Engine::id`](crate::Engine::id) gives it there.
    pub fn id(&self) -> String {
        self.0.engine.to_string()
    }

    /// Its process id, on its own host.
    pub fn pid(&self) -> u32 {
        self.0.pid
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.0.engine == other.0.engine
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.engine.hash(state);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.address {
            Some(address) => write!(f, "peer {address} (pid {})", self.0.pid),
            None => write!(f, "peer on this host (pid {})", self.0.pid),
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
