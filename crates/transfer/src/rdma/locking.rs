//! `ulimit -l`, against which the kernel counts all that NICs pin: registrations and queues.

use rustix::process::{Resource as Rlimit, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tensorweir_memory::Result;
use tensorweir_memory::ledger::{self, Claim, Resource};

/// The ledger's device for what NICs have locked, which `ulimit -l` bounds for all of them together.
pub(super) const LOCKED_ON: &str = "nics";
/// Under a lower `ulimit -l`, our own queues and buffers are kept small.
pub const TIGHT_LOCK_BYTES: u64 = 256 << 20;

/// How much this process may lock, unless it may lock any amount.
pub fn lock_limit() -> Option<u64> {
    let is_free =
        capabilities(None).is_ok_and(|its| its.effective.contains(CapabilitySet::IPC_LOCK));
    // Capabilities in a user namespace, whose map is not the whole range, do not lift the limit.
    let is_real =
        || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|it| it.contains("4294967295"));
    getrlimit(Rlimit::Memlock).current.filter(|_| !(is_free && is_real()))
}

/// Whether our own queues and buffers must be small to leave room under `ulimit -l`.
pub(super) fn is_locking_tight() -> bool {
    lock_limit().is_some_and(|limit| limit < TIGHT_LOCK_BYTES)
}

/// Call before claiming locked bytes: a program may have changed its limit.
pub(super) fn update_lock_limit() {
    ledger::set_device_limit(Resource::LockedBytes, LOCKED_ON, lock_limit());
}

/// Claims the memory that a driver pins for a queue, whose length it rounds up.
pub(super) fn lock_queue(entries: u32, entry_bytes: u64) -> Result<Claim> {
    update_lock_limit();
    let len_bytes = u64::from(entries).next_power_of_two() * entry_bytes;
    ledger::claim(Resource::LockedBytes, LOCKED_ON, "rdma queues", len_bytes)
}
