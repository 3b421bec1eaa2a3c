//! What a kind of device must provide. All checking is done above these traits.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;

use super::{DmaBuf, Lane, Ticket};
use crate::{Locality, Memory, Result};

/// Something of a driver's, which is given back on drop. That may wait for every running kernel.
pub(crate) struct Held {
    pub(crate) address: usize,
    pub(crate) _release: Box<dyn Send + Sync>,
}

/// The allocation that some device memory lies in.
pub(crate) struct Allocation {
    /// Never used for another allocation of this device in this process.
    pub(crate) id: u64,
    pub(crate) address: usize,
    pub(crate) len_bytes: usize,
}

/// One device.
pub(crate) trait Backend: Send + Sync {
    fn allocate(&'static self, len_bytes: usize) -> Result<Held>;

    fn free_bytes(&self) -> Result<u64>;

    /// Pinned host memory from the driver itself.
    fn allocate_host(&'static self, len_bytes: usize) -> Result<Held>;

    /// Lets every device of this kind reach host memory. A failure leaves nothing behind.
    ///
    /// # Safety
    /// The range must stay mapped until the result is dropped.
    unsafe fn pin(&'static self, address: usize, len_bytes: usize) -> Result<Held>;

    /// The address by which this device's kernels reach all of `memory`, if they can as it is.
    fn reach(&self, memory: &Memory) -> Option<usize>;

    /// Whether its driver knows this address as memory of its own. True if it cannot tell.
    fn holds(&self, _address: usize) -> bool {
        true
    }

    fn new_queue(&'static self) -> Result<Arc<dyn Queue>>;

    /// A queue that the process shares, and that goes ahead of the program's own kernels.
    fn lane(&'static self, lane: Lane) -> Result<Arc<dyn Queue>>;

    /// # Safety
    /// `raw` must be a stream of this device that outlives the result.
    unsafe fn borrow_queue(&'static self, raw: usize) -> Result<Arc<dyn Queue>>;

    /// How many blocks of threads run side by side, at one to a processor.
    fn processors(&self) -> u32;

    /// The allocation around `memory`, if other processes can map it.
    fn allocation(&self, memory: &Memory) -> Result<Allocation>;

    fn export(&self, allocation: &Allocation) -> Result<Ticket>;

    /// Readies device memory for a NIC to reach, and gives a dma-buf of its pages if there can be one.
    fn open_to_nic(&self, memory: &Memory) -> Result<Option<DmaBuf>>;

    /// Whether a kernel can be launched without a wait. With `load`, makes it so.
    fn has_loaded(&self, _kernel: &'static Kernel, _load: bool) -> Result<bool> {
        Ok(true)
    }

    fn locality(&self) -> Locality {
        Locality::default()
    }

    /// Maps another process's allocation, which then stays valid even if that process dies.
    fn import(&'static self, ticket: &Ticket) -> Result<Held>;
}

/// Work that runs in order. No call waits for it.
///
/// # Safety
/// In every unsafe method, the addresses must stay valid until the work has run.
pub(crate) trait Queue: Send + Sync {
    /// Copies between any two of the process's addresses.
    unsafe fn copy(&self, to: usize, from: usize, len_bytes: usize) -> Result<()>;

    unsafe fn fill(&self, to: usize, byte: u8, len_bytes: usize) -> Result<()>;

    /// Runs a kernel with the arguments that it documents, whose addresses come from `reach`.
    unsafe fn launch(&self, kernel: &'static Kernel, blocks: u32, arguments: &[u64]) -> Result<()>;

    /// Marks the end of the work so far. `None` means that it has all run.
    fn record(&self) -> Result<Option<Box<dyn Mark>>>;

    /// Holds later work back until a mark has passed. False if the mark is of another kind of device.
    fn wait(&self, mark: &dyn Mark) -> Result<bool>;

    fn is_idle(&self) -> Result<bool>;

    /// The driver's own handle.
    fn raw(&self) -> usize;
}

/// A place in a queue.
pub(crate) trait Mark: Any + Send + Sync {
    /// After an error too, the work before it touches no memory any more.
    fn has_passed(&self) -> Result<bool>;
}

/// One function, in a form for each kind of device. Every argument is 64 bits.
pub(crate) struct Kernel {
    pub(crate) name: &'static CStr,
    /// Made by `scripts/build-kernels`.
    pub(crate) ptx: &'static str,
    /// Threads in a block.
    pub(crate) threads: u32,
    /// Does all of the work on the calling thread.
    pub(crate) on_host: unsafe fn(&[u64]),
}
