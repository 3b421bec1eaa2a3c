"""What programs import from `nixl._api`."""

from ..._native import nixl_prepped_dlist_handle, nixl_xfer_handle
from . import _bindings as nixlBind
from ._agent import nixl_agent, nixl_agent_config
from ._values import DEFAULT_COMM_PORT, nixl_thread_sync_t

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int
