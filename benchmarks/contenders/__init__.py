"""The engines under test. Each has a module here, which only its own processes import."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from workloads import Bytes, Indices, Shape

if TYPE_CHECKING:
    import torch

# Moves the blocks with these remote and local indices, and returns once they have arrived.
Move = Callable[[Indices, Indices], Any]

CONTENDERS = {
    "tensorweir": ("tensorweir", "Tensorweir"),
    "unregistered": ("tensorweir", "Unregistered"),
    "nixl": ("nixl", "Nixl"),
    "nixl-tuned": ("nixl", "TunedNixl"),
    "mooncake": ("mooncake", "Mooncake"),
    "bare": ("bare", "Bare"),
}


class Endpoint(ABC):
    """One process's end of a contender: the owner of the remote tensors, or the caller."""

    def __init__(self, setting: str, shape: Shape, owner: bool) -> None:
        self.setting = setting
        self.owner = owner
        self.threads = shape.threads
        self.tensors = self.allocate(shape.tensors, shape.tensor_bytes)
        self.addresses = np.array([tensor.data_ptr() for tensor in self.tensors], np.int64)

    def allocate(self, count: int, nbytes: int) -> "list[torch.Tensor]":
        import torch

        return [torch.empty(nbytes, dtype=torch.uint8) for _ in range(count)]

    def arrays(self) -> list[Bytes]:
        return [tensor.numpy() for tensor in self.tensors]

    @abstractmethod
    def start(self) -> Any:
        """Starts the engine and registers the tensors. The owner returns what `connect` needs."""

    @abstractmethod
    def connect(self, card: Any) -> None:
        """Connects the caller to the owner."""

    @abstractmethod
    def prepare(self, shape: Shape, direction: str) -> Move:
        """Does, untimed, whatever does not depend on the indices."""

    def confirm(self, result: Any) -> None:
        """Checks, untimed, what a `Move` returned."""
        del result


def load(contender: str) -> type[Endpoint]:
    module, name = CONTENDERS[contender]
    endpoint: type[Endpoint] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return endpoint


def competes(contender: str, setting: str, shape: Shape) -> bool:
    if contender == "mooncake":  # Without RDMA, TCP is its only path between CPU tensors.
        return setting == "tcp"
    return contender != "unregistered" or shape.one_by_one
