"""A state dict as the core takes it: names, local tensors, and where each lies in its whole."""

import functools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _native
from ._storage import has_memory

State: TypeAlias = Mapping[str, Any] | torch.nn.Module


def natural(what: str, value: int) -> int:
    """An integer that fits the core's."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    if not 0 <= (number := operator.index(value)) < 1 << 64:
        raise ValueError(f"{what} must not be negative or overflow 64 bits, but it is {value}")
    return number


@dataclass(frozen=True, eq=False)
class Slice:
    """In a state dict, a tensor that is only a box of its name's. A list gives several boxes.

    `offset` is the index of its first element in the whole. The whole's `shape` is checked against
    the other side's, if it is given.
    """

    tensor: torch.Tensor
    offset: Sequence[int]
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor) or _is_distributed(self.tensor):
            raise TypeError(f"a Slice takes a plain tensor, not {type(self.tensor).__name__}")
        for what in ("offset",) if self.shape is None else ("offset", "shape"):
            if not isinstance(indices := getattr(self, what), Sequence):
                raise TypeError(f"a Slice's {what} needs an int for each dimension: {indices!r}")
            checked = tuple(natural(f"a Slice's {what}", index) for index in indices)
            object.__setattr__(self, what, checked)


class Part(NamedTuple):
    name: str
    tensor: torch.Tensor
    placement: _native.Placement | None


def parts(state: State) -> Iterator[Part]:
    if isinstance(state, torch.nn.Module):
        state = state.state_dict()
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a state dict or a module, not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of a weight must be a str, not {name!r}")
        if _is_distributed(value):
            # A rank outside the mesh holds nothing.
            if (coordinate := value.device_mesh.get_coordinate()) is not None:
                mesh = value.device_mesh.shape, tuple(coordinate)
                try:
                    placement = _sharded(value.shape, value.placements, *mesh)
                except ValueError as error:
                    raise ValueError(f"{name!r}: {error}") from None
                yield Part(name, _checked(name, value._local_tensor), placement)
        elif isinstance(value, torch.Tensor):
            yield Part(name, _checked(name, value), None)
        elif value is not None:
            for box in value if isinstance(value, list | tuple) else [value]:
                if not isinstance(box, Slice):
                    kind = type(box).__name__
                    raise TypeError(f"{name!r} must be a torch tensor or Slices, not {kind}")
                placement = _native.Placement.slice(box.offset, box.shape)
                yield Part(name, _checked(name, box.tensor), placement)


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not has_memory(tensor):
        raise ValueError(f"{name!r}: a sparse, nested or quantized tensor has no plain memory")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name!r}: a {type(tensor).__name__} only wraps its values; unwrap it")
    return tensor


def _is_distributed(value: object) -> bool:
    """Never imports DTensor, which takes a second: if nothing has, this is none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


@functools.lru_cache(maxsize=1024)
def _sharded(
    shape: torch.Size, placements: tuple[Any, ...], mesh: tuple[int, ...], at: tuple[int, ...]
) -> _native.Placement:
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    shards = []
    for placement, count, index in zip(placements, mesh, at, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            split_factor = int(getattr(placement, "split_factor", 1))
            shards.append((placement.dim % len(shape), count, index, split_factor))
        elif not placement.is_replicate():
            raise ValueError(
                f"its placement {placement!r} gives no rank a part of its values; redistribute it "
                "to Shard or Replicate first"
            )
    return _native.Placement.sharded(shape, shards)
