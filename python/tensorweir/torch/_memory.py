"""torch tensors on memory that the ledger counts."""

import math
from collections.abc import Sequence

import torch

from .. import _native
from .._memory import Shape, dimensions

# What torch.autograd.graph.increment_version calls; the wrapper is a fifth of a small transfer.
_increment_version = torch._C._increment_version


def as_tensor(buffer: _native.PoolBuffer, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A contiguous tensor on a buffer, which must not be empty, and which it keeps alive."""
    device = torch.device(buffer.device)
    if device.type == "cpu":
        raw = torch.frombuffer(buffer, dtype=torch.uint8)
    else:
        raw = torch.as_tensor(buffer, device=device)
    strides = torch.empty(shape, device="meta").stride()
    return torch.empty(0, dtype=dtype, device=device).set_(raw.untyped_storage(), 0, shape, strides)


def empty(
    shape: Shape,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    pin_memory: bool = False,
    name: str = "tensorweir.torch.empty",
) -> torch.Tensor:
    """A tensor that the ledger counts under `name` until its last reference.

    On the CPU it is pool memory, which `pin_memory` pins for the GPUs at once. `dtype` may be a
    name, as `Handle.dtype` is.
    """
    element = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype is None:
        element = torch.get_default_dtype()
    if not isinstance(element, torch.dtype):
        raise TypeError(f"{dtype!r} is not a torch dtype")
    place = torch.device("cpu" if device is None else device)
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot allocate on device {place}: only CPU and CUDA are supported")
    if pin_memory and place.type != "cpu":
        raise ValueError(f"only CPU memory can be pinned, not memory on {place}")
    lengths = dimensions(shape)
    nbytes = max(math.prod(lengths), 1) * element.itemsize
    buffer = _native.PoolBuffer(nbytes, name, "cuda" if pin_memory else place, pin_memory)
    return as_tensor(buffer, element, lengths)


def zeros(
    shape: Shape,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    pin_memory: bool = False,
    name: str = "tensorweir.torch.zeros",
) -> torch.Tensor:
    """Like `empty`, filled with zeros."""
    return empty(shape, dtype, device, pin_memory=pin_memory, name=name).zero_()


def _lock_storage(storage: torch.UntypedStorage) -> None:
    """Has torch refuse to resize a storage, as it does for any that numpy has seen."""
    if storage.resizable():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
