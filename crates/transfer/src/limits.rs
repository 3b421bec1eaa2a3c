//! Every stated limit. Each is set above real use, and input beyond it is refused.

use tensorweir_memory::{Count, Error, Result};

/// Tensors in one region, or in one side of a read or write.
pub const MAX_TENSORS: usize = 65_536;
/// Bytes in a handle. A tensor of a list adds about 25.
pub const MAX_HANDLE_BYTES: usize = 16 << 20;
/// Dimensions of a tensor.
pub const MAX_DIMENSIONS: usize = 64;
/// Indices in a [`Blocks`](crate::Blocks), or spans in a [`Spans`](crate::Spans).
pub const MAX_SELECTED: usize = 1 << 24;
/// Spans in one transfer: its selections' sizes, each times its number of tensors.
pub const MAX_PLAN_SPANS: usize = 1 << 26;
/// Reads, writes and notifications that one engine has started and that are not over.
pub const MAX_IN_FLIGHT: usize = 1 << 20;
/// Handles of one owner that one engine has used and that are still open.
pub const MAX_OPEN_HANDLES: usize = 65_536;
/// Bytes in one notification.
pub const MAX_NOTIFICATION_BYTES: usize = 1 << 20;
/// Notifications that an engine has received and not yet handed over.
pub const MAX_QUEUED_NOTIFICATIONS: usize = 262_144;
/// Bytes in those notifications.
pub const MAX_QUEUED_NOTIFICATION_BYTES: usize = 64 << 20;
/// Lost peers that an engine remembers until asked; the oldest are forgotten first.
pub const MAX_LOST_PEERS: usize = 4_096;
/// Connections to an engine that have not yet proved that they hold a handle.
pub const MAX_STRANGERS: usize = 256;

/// Refuses a count of `what` that is beyond its limit.
pub fn check(count: usize, limit: usize, what: impl std::fmt::Display) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    let (count, limit) = (Count(count as u64), Count(limit as u64));
    Err(Error::invalid(format_args!("{count} {what} are more than the limit of {limit}")))
}
