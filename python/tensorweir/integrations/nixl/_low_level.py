"""NIXL's lower layer, which there lies under `nixl_agent` and here on top of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._native import nixl_prepped_dlist_handle, nixl_xfer_handle
from . import _backend
from ._agent import Notifications, Text, nixl_agent, nixl_agent_config
from ._lists import nixlRegDList, nixlXferDList
from ._values import (
    DEFAULT_COMM_PORT,
    nixl_mem_t,
    nixl_status_t,
    nixl_thread_sync_t,
    nixlXferTelemetry,
)

__all__ = ["nixlAgent", "nixlAgentConfig"]

Backends = Sequence[int]

_SUCCESS = nixl_status_t.NIXL_SUCCESS
_STATUS = {"DONE": _SUCCESS, "PROC": nixl_status_t.NIXL_IN_PROG}
_OPERATIONS = ("READ", "WRITE")


@dataclass
class nixlAgentConfig:
    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT
    num_workers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False


class nixlAgent:
    """Its handles are objects, not integers. With one back end, it ignores lists of them."""

    def __init__(self, name: str | nixl_agent, config: nixlAgentConfig | None = None) -> None:
        if isinstance(name, str):
            it = config or nixlAgentConfig()
            options = it.useProgThread, it.useListenThread, it.listenPort, it.captureTelemetry
            name = nixl_agent(name, nixl_agent_config(*options, backends=[]))
        self._agent = name

    def getAvailPlugins(self) -> list[str]:
        return self._agent.get_plugin_list()

    def getPluginParams(self, backend: str) -> tuple[dict[str, str], list[str]]:
        if backend != _backend.NAME:
            _backend.refuse(backend)
        return self._agent.get_plugin_params(backend), self._agent.get_plugin_mem_types(backend)

    def getBackendParams(self, backend: int) -> tuple[dict[str, str], list[str]]:
        return self._agent.get_backend_params(_backend.NAME), list(_backend.MEMORY_TYPES)

    def createBackend(self, backend: str, parameters: Mapping[str, str]) -> int:
        self._agent.create_backend(backend, parameters)
        return self._agent.backends[backend]

    def registerMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        self._agent.register_memory(descs)
        return _SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Backends = ()) -> nixl_status_t:
        self._agent.deregister_memory(descs)
        return _SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> None:
        self._agent.query_memory(descs, _backend.NAME)

    def makeConnection(self, agent: Text, backends: Backends = ()) -> nixl_status_t:
        self._agent.make_connection(agent)
        return _SUCCESS

    def prepXferDlist(self, *arguments: Any) -> nixl_prepped_dlist_handle:
        """Takes an agent's name unless it is the local side, then a list or a type and an array."""
        name, first, *rest = arguments if isinstance(arguments[0], Text) else ("", *arguments)
        if isinstance(first, nixl_mem_t):
            return self._agent._core.prepare(name or None, rest[0], first)
        return self._agent.prep_xfer_dlist(name, first)

    def makeXferReq(
        self,
        operation: int,
        local_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Text = "",
        backend: Backends = (),
        skip_desc_merg: bool = False,
    ) -> nixl_xfer_handle:
        sides = local_side, local_indices, remote_side, remote_indices
        make = self._agent.make_prepped_xfer
        return make(_OPERATIONS[operation], *sides, notif_msg, (), skip_desc_merg)

    def createXferReq(
        self,
        operation: int,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = "",
        backend: Backends = (),
    ) -> nixl_xfer_handle:
        make = self._agent.initialize_xfer
        return make(_OPERATIONS[operation], local_descs, remote_descs, remote_agent, notif_msg)

    def postXferReq(self, reqh: nixl_xfer_handle, notif_msg: Text = "") -> nixl_status_t:
        return _STATUS[self._agent.transfer(reqh, notif_msg)]

    def getXferStatus(self, reqh: nixl_xfer_handle) -> nixl_status_t:
        return _STATUS[self._agent.check_xfer_state(reqh)]

    def getXferTelemetry(self, reqh: nixl_xfer_handle) -> nixlXferTelemetry:
        return self._agent.get_xfer_telemetry(reqh)

    def queryXferBackend(self, reqh: nixl_xfer_handle) -> int:
        return self._agent.backends[_backend.NAME]

    def releaseXferReq(self, handle: nixl_xfer_handle | nixl_prepped_dlist_handle) -> nixl_status_t:
        handle.release()
        return _SUCCESS

    releasedDlistH = releaseXferReq

    def getNotifs(self, notif_map: Notifications, backends: Backends = ()) -> Notifications:
        return self._agent._core.notifications({key: [*it] for key, it in notif_map.items()})

    def genNotif(self, remote_agent: Text, msg: Text, backends: Backends = ()) -> nixl_status_t:
        self._agent.send_notif(remote_agent, msg)
        return _SUCCESS

    def getLocalMD(self) -> bytes:
        return self._agent.get_agent_metadata()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Backends = ()
    ) -> bytes:
        return self._agent.get_partial_agent_metadata(descs, inc_conn_info)

    def loadRemoteMD(self, metadata: bytes) -> bytes:
        return self._agent.add_remote_agent(metadata)

    def invalidateRemoteMD(self, agent: Text) -> nixl_status_t:
        self._agent.remove_remote_agent(agent)
        return _SUCCESS

    def checkRemoteMD(self, agent: Text, descs: nixlXferDList) -> nixl_status_t:
        is_known = self._agent.check_remote_metadata(agent, descs)
        return _SUCCESS if is_known else nixl_status_t.NIXL_ERR_NOT_FOUND

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._agent.send_local_metadata(ip_addr, port)

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Backends = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        self._agent.send_partial_agent_metadata(descs, inc_conn_info, (), ip_addr, port)

    def fetchRemoteMD(
        self, remote_agent: Text, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        self._agent.fetch_remote_metadata(remote_agent, ip_addr, port)

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._agent.invalidate_local_metadata(ip_addr, port)
