"""Every failure that is not a wrong argument."""

import builtins


class Error(Exception):
    """The base of Tensorweir's errors."""

    may_still_land: bool = False
    """Whether a peer never confirmed the end of a write, so that its bytes may yet arrive."""


class PeerLostError(Error):
    """The peer died, closed or cannot be reached."""


class AccessError(Error):
    """The key is wrong, the handle is read-only, or the thing is closed."""


class ResourceError(Error):
    """A limit, ours or the system's, would be passed."""


class DeviceError(Error):
    """A GPU or its driver is missing, or has failed."""


class MismatchError(Error):
    """The two ends disagree."""


class CancelledError(Error):
    """The transfer was cancelled, or its engine closed."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time ran out."""


class PeerSilentError(PeerLostError, TimeoutError):
    """The peer made no progress for the engine's timeout."""
