"""NIXL's exceptions. Each message starts with NIXL's status, and goes on with the cause."""

from ..._errors import Error

__all__ = [
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
]


class _Error(Error):
    _status = ""

    def __init_subclass__(cls, status: str = "") -> None:
        cls._status = status or cls._status

    def __str__(self) -> str:
        return ": ".join(filter(None, [f"NIXL_ERR_{self._status}", super().__str__()]))


class nixlNotPostedError(_Error, status="NOT_POSTED"):
    """The transfer has never been started."""


class nixlInvalidParamError(_Error, status="INVALID_PARAM"):
    """An argument is wrong."""


class nixlBackendError(_Error, status="BACKEND"):
    """The engine, a device or the system refused."""


class nixlNotFoundError(_Error, status="NOT_FOUND"):
    """An agent, a back end or a registration is not known, or no longer."""


class nixlMismatchError(_Error, status="MISMATCH"):
    """Bytes from a peer cannot be understood."""


class nixlNotAllowedError(_Error, status="NOT_ALLOWED"):
    """The call would be unsafe."""


class nixlRepostActiveError(_Error, status="REPOST_ACTIVE"):
    """The transfer is still running."""


class nixlUnknownError(_Error, status="UNKNOWN"):
    """Never raised here."""


class nixlNotSupportedError(_Error, status="NOT_SUPPORTED"):
    """Tensorweir does not have this part of NIXL."""


class nixlRemoteDisconnectError(_Error, status="REMOTE_DISCONNECT"):
    """The peer died, closed or went silent."""


class nixlCancelledError(_Error, status="CANCELED"):
    """The transfer was stopped."""


class nixlNoTelemetryError(_Error, status="NO_TELEMETRY"):
    """The agent does not capture telemetry."""
