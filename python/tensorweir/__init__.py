"""Moves tensors between processes and machines at hardware speed."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._cache import Block, Cache, CacheStats, CheckpointError, Task
from ._counters import Counters, counters
from ._errors import (
    AccessError,
    CancelledError,
    DeviceError,
    Error,
    MismatchError,
    PeerLostError,
    PeerSilentError,
    ResourceError,
    TimeoutError,
)
from ._memory import Usage, empty, usage, zeros
from ._native import (
    Blocks,
    CounterRow,
    Engine,
    Grant,
    Handle,
    Notification,
    Peer,
    Read,
    Region,
    Spans,
    Transfer,
    UsageRow,
    Write,
    __version__,
    configure,
    metrics,
    set_limit,
    trim,
)

__all__ = [
    "AccessError",
    "Block",
    "Blocks",
    "Cache",
    "CacheStats",
    "CancelledError",
    "CheckpointError",
    "CounterRow",
    "Counters",
    "DeviceError",
    "Engine",
    "Error",
    "Grant",
    "Handle",
    "MismatchError",
    "Notification",
    "Peer",
    "PeerLostError",
    "PeerSilentError",
    "Read",
    "Region",
    "ResourceError",
    "Spans",
    "Task",
    "TimeoutError",
    "Transfer",
    "Usage",
    "UsageRow",
    "Write",
    "__version__",
    "configure",
    "counters",
    "empty",
    "metrics",
    "set_limit",
    "trim",
    "usage",
    "zeros",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
