"""Tensorweir for torch: tensors on its memory, expert exchanges, and offloaded models."""

from ._experts import Exchange, ExpertScope, Routed
from ._memory import empty, zeros
from ._offload import Offloaded, offload

__all__ = ["Exchange", "ExpertScope", "Offloaded", "Routed", "empty", "offload", "zeros"]
