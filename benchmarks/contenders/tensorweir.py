"""Tensorweir, with its default settings."""

from typing import Any

import torch

import tensorweir as tw
import tensorweir.torch as tw_torch
from contenders import Endpoint, Move
from workloads import Indices, Shape


class Tensorweir(Endpoint):
    """Both sides are registered regions."""

    def allocate(self, count: int, nbytes: int) -> list[torch.Tensor]:
        if self.setting != "pool":
            return super().allocate(count, nbytes)
        return [tw_torch.empty(nbytes, dtype=torch.uint8) for _ in range(count)]

    def start(self) -> Any:
        self.engine = tw.Engine(transports=["tcp"]) if self.setting == "tcp" else tw.Engine()
        self.local = self.side(self.tensors if len(self.tensors) > 1 else self.tensors[0])
        return self.local.handle if self.owner else None

    def side(self, tensors: torch.Tensor | list[torch.Tensor]) -> Any:
        return self.engine.register(tensors, writable=True)

    def connect(self, card: Any) -> None:
        self.handle = card
        self.engine.connect(card)

    def prepare(self, shape: Shape, direction: str) -> Move:
        submit = self.engine.read if direction == "read" else self.engine.write
        handle, side, size = self.handle, self.local, shape.block_bytes

        def move(remote: Indices, local: Indices) -> Any:
            transfer = submit(handle, side, tw.Blocks(size, remote=remote, local=local))
            transfer.wait()
            return transfer

        return move

    def submit_read(self, size: int, remote: Indices, local: Indices) -> Any:
        """Plans a read and starts it, without waiting."""
        blocks = tw.Blocks(size, remote=remote, local=local)
        return self.engine.read(self.handle, self.local, blocks)

    def confirm(self, result: Any) -> None:
        expected = "tcp" if self.setting == "tcp" else "shm"
        if result.path != expected:
            raise RuntimeError(f"the transfer took the path {result.path!r}, not {expected!r}")


class Unregistered(Tensorweir):
    """The caller passes a tensor from `torch.empty` to each call, and registers nothing."""

    def allocate(self, count: int, nbytes: int) -> list[torch.Tensor]:
        if self.owner:
            return super().allocate(count, nbytes)
        return Endpoint.allocate(self, count, nbytes)

    def side(self, tensors: torch.Tensor | list[torch.Tensor]) -> Any:
        return super().side(tensors) if self.owner else tensors
