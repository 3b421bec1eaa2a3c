//! What a cache is made with, and what it reports.

use std::path::PathBuf;
use std::time::Duration;

use tensorweir_memory::Device;
use tensorweir_memory::settings::Watermarks;

/// What a cache is made with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most that its blocks take of the device's memory.
    pub budget_bytes: u64,
    /// Where tasks get their blocks.
    pub device: Device,
    /// On a GPU, the most pinned host memory to keep below it; the rest goes to files. Without
    /// this, every block that leaves the GPU stays in host memory.
    pub host_budget_bytes: Option<u64>,
    /// The folder of its spill files. By default `TMPDIR`, or else `/var/tmp`.
    pub spill_dir: Option<PathBuf>,
    /// In place of the process-wide setting.
    pub watermarks: Option<Watermarks>,
    /// Whether to evict by next use and to prefetch, or only to evict the least recently used.
    pub lookahead: bool,
    /// Whether files bypass the page cache. By default they do once the data exceeds free memory.
    pub direct_io: Option<bool>,
    /// Its holder's name in the ledger.
    pub name: String,
    /// Whether to overwrite each slot as it is freed, so that a late use shows. For tests.
    #[doc(hidden)]
    pub poisons: bool,
}

impl Options {
    /// On the host, with the defaults.
    pub fn new(budget_bytes: u64) -> Self {
        Self {
            budget_bytes,
            device: Device::Cpu,
            host_budget_bytes: None,
            spill_dir: None,
            watermarks: None,
            lookahead: true,
            direct_io: None,
            name: "cache".to_owned(),
            poisons: false,
        }
    }

    /// What a block of this length takes of a budget on a device. Kernels choose their methods, and
    /// so their rounding, by alignment, so it is that of torch's own allocators.
    pub fn slot_bytes(device: Device, len_bytes: usize) -> u64 {
        let align_bytes = if device.is_host() { 64 } else { 256 };
        (len_bytes as u64).max(1).checked_next_multiple_of(align_bytes).unwrap_or(u64::MAX)
    }
}

/// What a cache has done so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Uses of a block that needed no load.
    pub hits: u64,
    /// Uses that needed one, even if it was started early.
    pub misses: u64,
    /// Loads that were started early.
    pub prefetches: u64,
    /// Bytes loaded from the tier below.
    pub bytes_in: u64,
    /// Bytes written back to it.
    pub bytes_out: u64,
    /// The bytes in use now. Blocks that the watermark has freed do not count.
    pub used_bytes: u64,
    /// The most that was in use.
    pub peak_bytes: u64,
    /// The bytes that tasks, and memory that escaped from them, hold now.
    pub pinned_bytes: u64,
    /// Tasks that found no room with nothing in flight.
    pub stalls: u64,
    /// How long threads have waited for room or for loads.
    pub stall_time: Duration,
    /// The watermark, in percent.
    pub watermark: u8,
    /// The same for the host's tier, if that has a budget.
    pub host: Option<Box<Stats>>,
}
