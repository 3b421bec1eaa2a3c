"""Mooncake's transfer engine over TCP, without a metadata server."""

import os
from typing import Any

from mooncake.engine import TransferEngine

from contenders import Endpoint, Move
from workloads import MIB, Indices, Shape

# Mooncake refuses a batch that is longer than its queues.
BATCH_BLOCKS = 65535
OPTIONS = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(BATCH_BLOCKS),
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": str(BATCH_BLOCKS),
}


class Mooncake(Endpoint):
    def start(self) -> Any:
        for name, value in OPTIONS.items():
            os.environ.setdefault(name, value)
        self.engine = TransferEngine()
        _check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        for tensor in self.tensors:
            _check(self.engine.register_memory(tensor.data_ptr(), tensor.nbytes))
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.addresses

    def connect(self, card: Any) -> None:
        self.peer, self.remote_addresses = card

    def prepare(self, shape: Shape, direction: str) -> Move:
        single = getattr(self.engine, f"transfer_sync_{direction}")
        batch = getattr(self.engine, f"batch_transfer_sync_{direction}")
        peer, size = self.peer, shape.block_bytes
        local_base, remote_base = int(self.addresses[0]), int(self.remote_addresses[0])

        def move_one(remote: Indices, local: Indices) -> None:
            here, there = local_base + local.item() * size, remote_base + remote.item() * size
            _check(single(peer, here, there, size))

        def move_many(remote: Indices, local: Indices) -> None:
            here = (self.addresses[:, None] + local * size).ravel().tolist()
            there = (self.remote_addresses[:, None] + remote * size).ravel().tolist()
            for start in range(0, len(here), BATCH_BLOCKS):
                part = slice(start, start + BATCH_BLOCKS)
                _check(batch(peer, here[part], there[part], [size] * len(here[part])))

        return move_one if shape.one_by_one else move_many


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned {status}")
