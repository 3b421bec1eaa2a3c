"""Tensorweir for torch: tensors on its memory, expert exchanges, and offloaded models."""

from ._experts import *  # noqa: F403
from ._memory import empty as empty
from ._memory import zeros as zeros
from ._offload import *  # noqa: F403
