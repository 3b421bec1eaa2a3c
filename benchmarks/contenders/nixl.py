"""NIXL over UCX, with prepared descriptor lists and a progress thread on the owner only."""

import os
from typing import Any

import numpy as np
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

from contenders import Endpoint, Move
from workloads import Indices, Shape

# Left to itself, UCX makes a system call for each block on one host. Its shared-memory queues are
# several times faster, but it uses them only once it need not handle a peer's failure.
TUNED_HOST = {"UCX_TLS": "sysv,self", "UCX_MM_SEG_SIZE": "32k", "UCX_MM_FIFO_SIZE": "64"}
TUNED_HOST_BACKEND = {"ucx_error_handling_mode": "none"}
TUNED_TCP = {
    "UCX_TCP_PUT_ENABLE": "n",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
}


def make_agent(name: str, setting: str, is_owner: bool, is_tuned: bool, threads: int = 1) -> Any:
    is_tcp = setting == "tcp"
    os.environ.update({"UCX_TLS": "tcp"} if is_tcp else {})
    if is_tuned:
        os.environ.update(TUNED_TCP if is_tcp else TUNED_HOST)
    locking = nixl_thread_sync_t.NIXL_THREAD_SYNC_RW if threads > 1 else None
    config = nixl_agent_config(enable_prog_thread=is_owner, backends=[], sync_mode=locking)
    agent = nixl_agent(name, config)
    agent.create_backend("UCX", TUNED_HOST_BACKEND if is_tuned and not is_tcp else {})
    return agent


class Nixl(Endpoint):
    """With UCX's defaults."""

    is_tuned = False

    def start(self) -> Any:
        name = "owner" if self.owner else "caller"
        self.agent = make_agent(name, self.setting, self.owner, self.is_tuned, self.threads)
        self.agent.register_memory(self.tensors)
        self.lists: dict[Shape, tuple[Any, Any]] = {}
        return self.agent.get_agent_metadata(), self.addresses

    def connect(self, card: Any) -> None:
        metadata, self.remote_addresses = card
        self.peer = self.agent.add_remote_agent(metadata)
        self.agent.make_connection(self.peer)

    def prepare(self, shape: Shape, direction: str) -> Move:
        if shape not in self.lists:
            self.lists[shape] = (
                self._describe("", self.addresses, shape),
                self._describe(self.peer, self.remote_addresses, shape),
            )
        local_list, remote_list = self.lists[shape]
        agent, operation, many = self.agent, direction.upper(), shape.tensors > 1
        run = self.run
        firsts = np.arange(shape.tensors)[:, None] * (shape.tensor_bytes // shape.block_bytes)

        def move(remote: Indices, local: Indices) -> Any:
            if many:
                remote, local = (firsts + remote).ravel(), (firsts + local).ravel()
            return run(agent.make_prepped_xfer(operation, local_list, local, remote_list, remote))

        return move

    def run(self, request: Any) -> Any:
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        request.release()
        if state != "DONE":
            raise RuntimeError(f"the transfer ended in the state {state}")
        return request

    def _describe(self, agent_name: str, addresses: Indices, shape: Shape) -> Any:
        size = shape.block_bytes
        runs = [(address, size, 0, size, shape.tensor_bytes // size) for address in addresses]
        return self.agent.prep_xfer_dlist(agent_name, np.array(runs, np.uint64), "DRAM")


class TunedNixl(Nixl):
    """With the fastest UCX options that we found."""

    is_tuned = True
