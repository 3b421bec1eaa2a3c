"""Tensorweir for torch: tensors on its memory, weight sync, expert exchanges, offloaded models."""

from .._native import Manifest
from ._experts import Exchange, ExpertScope, Routed
from ._memory import empty, zeros
from ._offload import Offloaded, offload
from ._publish import Published, publish
from ._pull import Pull, pull
from ._state import Slice

__all__ = [
    "Exchange",
    "ExpertScope",
    "Manifest",
    "Offloaded",
    "Published",
    "Pull",
    "Routed",
    "Slice",
    "empty",
    "offload",
    "publish",
    "pull",
    "zeros",
]
