//! What a [`Refusal`] stands for at each end, on every path.

use tensorweir_memory::{Bytes, Count, Error, ErrorKind, warn_once};

use super::wire::Refusal;
use crate::limits::{MAX_OPEN_HANDLES, MAX_QUEUED_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATIONS};
use crate::{Handle, Peer};

impl Refusal {
    /// What a peer is told of a failure of our device, whose cause stays in our log.
    pub(crate) fn of_device(cause: Error) -> Self {
        warn_once!("a peer's request for device memory failed: {cause}");
        if cause.kind() == ErrorKind::Resource { Self::OutOfStaging } else { Self::DeviceFailed }
    }

    /// The error of the caller that `peer` has refused.
    pub(crate) fn by(self, peer: &Peer) -> Error {
        let (kind, cause) = match self {
            Self::Closed => {
                (ErrorKind::Access, "the handle's region or grant is closed".to_owned())
            }
            Self::WrongKey => (ErrorKind::Access, "the handle's key is wrong".to_owned()),
            Self::ReadOnly => (ErrorKind::Access, "the handle is read-only".to_owned()),
            Self::OutOfRange => (ErrorKind::Access, "the bytes are outside the region".to_owned()),
            Self::TooManyHandles => (
                ErrorKind::Resource,
                format!(
                    "this engine has opened the limit of {} of its handles; it must close some grants",
                    Count(MAX_OPEN_HANDLES as u64)
                ),
            ),
            Self::PathForbidden => (
                ErrorKind::Access,
                "these tensors can be reached only by a path that is not among its transports"
                    .to_owned(),
            ),
            Self::DeviceFailed => (ErrorKind::Device, "its GPU has failed".to_owned()),
            Self::OutOfStaging => (
                ErrorKind::Resource,
                "it has no pinned memory to stage its GPU's tensors; see its log".to_owned(),
            ),
            Self::InboxFull => (
                ErrorKind::Resource,
                format!(
                    "its queue of notifications is full (the limit is {}, or {}), so this one was not \
                 delivered; it must call notifications()",
                    Count(MAX_QUEUED_NOTIFICATIONS as u64),
                    Bytes(MAX_QUEUED_NOTIFICATION_BYTES as u64)
                ),
            ),
        };
        Error::new(kind, format_args!("{peer} refused: {cause}"))
    }

    /// The same for a handle's owner.
    pub(crate) fn by_owner(self, handle: &Handle) -> Error {
        self.by(&Peer::owner_of(handle))
    }
}
