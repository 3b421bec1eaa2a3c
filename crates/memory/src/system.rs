//! What the machine offers: cores, memory, and the NUMA node of the calling thread.

use std::fmt::Display;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::fork::PerProcess;
use crate::{Bytes, Error, ErrorKind, Result};

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(std::thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

/// The first number in a file.
pub(crate) fn read_number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number after `key` in text that has a key and a number on each line.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// The bytes that can be committed before the machine or this process's container runs out.
pub(crate) fn available_bytes() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let machine = field(&meminfo, "MemAvailable:").map_or(u64::MAX, |kib| kib * 1024);
    machine.min(cgroup_room_bytes().unwrap_or(u64::MAX))
}

/// Refuses an `action` that would commit more than that. The kernel's answer to too much would come
/// later, and be to kill a process.
pub(crate) fn check_available(len_bytes: usize, action: impl Display) -> Result<()> {
    let available = Bytes(available_bytes());
    if len_bytes as u64 <= available.0 {
        return Ok(());
    }
    let message = format_args!("cannot {action}: only {available} of memory is available");
    Err(Error::new(ErrorKind::Resource, message))
}

/// The least room under any enclosing cgroup (v2), counting its page cache as room.
fn cgroup_room_bytes() -> Option<u64> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|line| line.strip_prefix("0::"))?;
    let room = |group: &std::path::Path| {
        let file = |name| format!("/sys/fs/cgroup{}/memory.{name}", group.display());
        let limit = read_number(&file("max"))?;
        let stat = fs::read_to_string(file("stat")).ok()?;
        let cache = field(&stat, "active_file")? + field(&stat, "inactive_file")?;
        Some((limit + cache).saturating_sub(read_number(&file("current"))?))
    };
    std::path::Path::new(own).ancestors().filter_map(room).min()
}

/// The NUMA node of the core that runs this thread.
pub(crate) fn current_node() -> usize {
    static NODE_OF_CORE: PerProcess<Vec<usize>> = PerProcess::new();
    let nodes = NODE_OF_CORE.get_or_init(|| {
        let node_of = |core: usize| {
            let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
            let mut names = entries.flatten().map(|entry| entry.file_name());
            let node = names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok());
            Some(node.unwrap_or(0))
        };
        (0..).map_while(node_of).collect()
    });
    nodes.get(rustix::thread::sched_getcpu()).copied().unwrap_or(0)
}
