"""The agent. Its calls have NIXL's names and arguments; the work is done in Rust."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from ..._native import NixlAgent, nixl_prepped_dlist_handle, nixl_xfer_handle
from . import _backend, _lists
from ._errors import nixlInvalidParamError, nixlNoTelemetryError, nixlNotSupportedError
from ._lists import MEMORY_TYPES, List, nixlRegDList, nixlRemoteDList, nixlXferDList
from ._values import DEFAULT_COMM_PORT, nixl_thread_sync_t, nixl_xfer_op_t, nixlXferTelemetry
from .logging import get_logger

if TYPE_CHECKING:
    from ._low_level import nixlAgent

Text = str | bytes
Backends = Sequence[str]
Notifications = dict[str, list[bytes]]

_OPERATIONS = {"READ": nixl_xfer_op_t.NIXL_READ, "WRITE": nixl_xfer_op_t.NIXL_WRITE}
_LOCAL = ("", b"", "NIXL_INIT_AGENT")


class nixl_agent_config:
    """How to make an agent. Transfers always progress, and any thread may always call it."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Backends = (_backend.NAME,),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread, self.num_threads = enable_prog_thread, num_threads
        self.enable_listen, self.port = enable_listen_thread, listen_port
        self.capture_telemetry, self.sync_mode = capture_telemetry, sync_mode
        self.backends = list(backends)


class nixl_agent:
    """A named engine. It closes when it is collected, or when the program exits."""

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        if not agent_name:
            raise ValueError("an agent's name must not be empty")
        config = nixl_conf or nixl_agent_config()
        self.name = agent_name
        self.listen_port = config.port if config.enable_listen else None
        self.notifs: Notifications = {}
        self._notifs_lock = threading.RLock()
        self._lower: nixlAgent | None = None
        self.plugin_list = [_backend.NAME]
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.nixl_mems, self.nixl_ops = dict(MEMORY_TYPES), dict(_OPERATIONS)
        wanted = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower()
        self._has_telemetry = config.capture_telemetry or wanted in ("1", "y", "yes", "on", "true")
        self._core = cast(NixlAgent, _backend.Absent())
        for backend in config.backends:
            if backend == _backend.NAME or backend in _backend.STORAGE:
                self.create_backend(backend)
            else:
                get_logger("api").warning("Tensorweir has no back end %r; it is left out", backend)

    @property
    def agent(self) -> "nixlAgent":
        """The same agent, with the calls of NIXL's lower layer."""
        from ._low_level import nixlAgent

        # Not kept, since a cycle would leave the memory open after the program has let go of us.
        return self._lower or nixlAgent(self)

    @agent.setter
    def agent(self, lower: "nixlAgent") -> None:
        self._lower = lower

    def _using(self, backends: Backends) -> NixlAgent:
        for backend in backends:
            if backend not in self.backends:
                raise KeyError(f"the agent has no back end {backend!r}")
        return self._core

    # Back ends

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return list(_backend.MEMORY_TYPES) if backend == _backend.NAME else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return dict.fromkeys(_backend.PARAMETERS, "") if backend == _backend.NAME else {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """Starts the engine. "host", "transports", "nics" and "timeout" are its options."""
        if backend != _backend.NAME:
            _backend.refuse(backend)
        if self.backends:
            raise nixlInvalidParamError(f"the agent has its back end {backend!r} already")
        core, host = _backend.start(self.name, initParams or {})
        if self.listen_port is not None:
            self.listen_port = core.listen(host, self.listen_port)
        # At exit this runs while the memory that peers may be writing to is still there.
        weakref.finalize(self, core.close)
        self._core = core
        self.backends[backend] = id(core)
        self.backend_mems[backend] = self.get_plugin_mem_types(backend)
        self.backend_options[backend] = dict(initParams or {})

    # Descriptor lists

    def _list_or_none(self, cls: type[List], descs: Any, mem_type: str | None) -> List | None:
        try:
            return _lists.make(cls, descs, mem_type)
        except _lists.Unfit as error:
            get_logger("api").error("%s", error)
            return None

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        """From tuples of 3, an N x 3 array or tensors. Anything else is logged, and gives None."""
        return self._list_or_none(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        """From tuples of 4, an N x 3 array or tensors. Anything else is logged, and gives None."""
        return self._list_or_none(nixlRegDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> nixlRemoteDList | None:
        """From tuples that end with an agent's name. Anything else is logged, and gives None."""
        return self._list_or_none(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return _lists.expect(_lists._List, descs)._to_bytes()

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """Reads what `get_serialized_descs` gave. Nothing is unpickled."""
        return _lists.from_bytes(serialized_descs)

    # Memory

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Backends = ()
    ) -> nixlRegDList:
        """Opens memory to the peers that get metadata from now on. Keep it until deregistered."""
        descs = _lists.make(nixlRegDList, reg_list, mem_type)
        self._using(backends).register(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Backends = ()) -> None:
        """Ends every transfer on the memory. When this returns, nothing touches it any more."""
        self._using(backends).deregister(_lists.expect(nixlRegDList, dereg_list))

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> NoReturn:
        if backend not in self.backends:
            raise ValueError(f"the agent has no back end {backend!r}")
        raise nixlNotSupportedError("only storage can be queried, and Tensorweir has none")

    def prep_mem_view(self, dlist: Any, *, backends: Backends | None = None) -> NoReturn:
        raise nixlNotSupportedError("Tensorweir has no API for kernels, which memory views serve")

    def release_mem_view(self, mvh: int) -> NoReturn:
        self.prep_mem_view(mvh)

    # Transfers

    def make_connection(self, remote_agent: Text, backends: Backends = ()) -> None:
        self._using(backends).connect(remote_agent)

    def prep_xfer_dlist(
        self, agent_name: Text, xfer_list: Any, mem_type: str | None = None, backends: Backends = ()
    ) -> nixl_prepped_dlist_handle:
        """Resolves a list at an agent, or as the local side if that is "NIXL_INIT_AGENT".

        A row of an N x 5 array is an address, a length, a device, a stride and a count of blocks.
        """
        core, name = self._using(backends), None if agent_name in _LOCAL else agent_name
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] in ((3,), (5,)):
            if mem_type is not None:
                return core.prepare(name, xfer_list, MEMORY_TYPES[mem_type])
            if xfer_list.shape[1] == 5:
                raise ValueError('strided descriptors need a mem_type, such as "DRAM"')
        descs = _lists.make(nixlXferDList, xfer_list, mem_type)
        return core.prepare(name, descs, descs._kind)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Text = b"",
        backends: Backends = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """A "READ" or a "WRITE" between descriptors of two prepared lists, chosen by index."""
        return (self._using(backends) if backends else self._core).select(
            _OPERATIONS[operation],
            local_xfer_side,
            local_indices,
            remote_xfer_side,
            remote_indices,
            notif_msg,
            not skip_desc_merge,
        )

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Backends = (),
    ) -> nixl_xfer_handle:
        """A "READ" or a "WRITE" between two whole lists."""
        return (self._using(backends) if backends else self._core).describe(
            _OPERATIONS[operation], local_descs, remote_descs, remote_agent, notif_msg
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        """Starts it, or starts it again once it is over. Gives "DONE" or "PROC", or raises."""
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Gives "DONE" or "PROC", or raises. Called in a tight loop, it works on the transfer."""
        return handle._poll()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise nixlNoTelemetryError("make the agent with capture_telemetry=True")
        return nixlXferTelemetry(*handle._telemetry())

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """There is no model of cost, which NIXL's callers know as the method "UNKNOWN"."""
        return 0, 0, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        """Always "UCX". `handle.path` tells how the bytes went."""
        return _backend.NAME

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """Cancels it if it runs, and returns once it no longer touches this process's memory."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        """Does not wait. Raises if this one, or an earlier one, is known not to have arrived."""
        self._using(() if backend is None else [backend]).notify(remote_agent_name, notif_msg)

    def get_new_notifs(self, backends: Backends = ()) -> Notifications:
        """Takes the messages that have arrived, by their senders' names."""
        return self._using(backends).notifications({})

    def update_notifs(self, backends: Backends = ()) -> Notifications:
        """Adds the messages that have arrived to `notifs`, and returns that."""
        with self._notifs_lock:
            self.notifs = {name: list(messages) for name, messages in self.notifs.items()}
            return self._using(backends).notifications(self.notifs)

    def check_remote_xfer_done(
        self,
        remote_agent_name: Text,
        lookup_tag: bytes,
        backends: Backends = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes from `notifs` the agent's first message that starts with the tag, or holds it."""
        with self._notifs_lock:
            notifs = self._using(backends).notifications(self.notifs)
            messages = notifs.get(os.fsdecode(remote_agent_name), [])
            for index, message in enumerate(messages):
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    del messages[index]
                    return True
        return False

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """Whoever has it can read and write all that is registered now. Send it as a password."""
        return self._core.metadata(None, True)

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Backends = ()
    ) -> bytes:
        """Opens only these registrations. A peer's first metadata needs `inc_conn_info`."""
        return self._using(backends).metadata(_lists.expect(nixlRegDList, descs), inc_conn_info)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Loads an agent's metadata, on top of what is known of it, and returns its name."""
        return self._core.add_remote(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        self._core.remove_remote(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        """Whether the agent is loaded, with registrations that hold these descriptors."""
        return self._core.knows(agent, descs)

    # Metadata by listener. These return at once, and log a failure.

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._core.send(_listener(ip_addr), port, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        metadata = self.get_partial_agent_metadata(descs, inc_conn_info, backends)
        self._core.send(_listener(ip_addr), port, metadata)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self._core.fetch(_listener(ip_addr), port, remote_agent)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._core.invalidate(_listener(ip_addr), port)


def _listener(ip_addr: str) -> str:
    if not ip_addr:
        raise nixlInvalidParamError("Tensorweir has no etcd client; give a peer's ip_addr")
    return ip_addr
