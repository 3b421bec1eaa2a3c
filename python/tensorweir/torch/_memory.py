"""torch tensors on pool memory."""

import math

import torch

from .. import _native
from .._memory import Shape, dimensions

# What torch.autograd.graph.increment_version calls; the wrapper is a fifth of a small transfer.
_increment_version = torch._C._increment_version


def empty(
    shape: Shape,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    name: str = "tensorweir.torch.empty",
) -> torch.Tensor:
    """A tensor on pool memory, which the ledger counts under `name` until its last reference.

    `dtype` may be a name, as `Handle.dtype` is.
    """
    element = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype is None:
        element = torch.get_default_dtype()
    if not isinstance(element, torch.dtype):
        raise TypeError(f"{dtype!r} is not a torch dtype")
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"cannot allocate on device {device}: only CPU memory is supported")
    lengths = dimensions(shape)
    # torch refuses an empty buffer.
    buffer = _native.PoolBuffer(max(math.prod(lengths), 1) * element.itemsize, name)
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=element, device="cpu")
    strides = torch.empty(lengths, device="meta").stride()
    return tensor.set_(storage, 0, lengths, strides)


def zeros(
    shape: Shape,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    name: str = "tensorweir.torch.zeros",
) -> torch.Tensor:
    """Like `empty`, filled with zeros."""
    return empty(shape, dtype, device, name=name).zero_()


def _lock_storage(storage: torch.UntypedStorage) -> None:
    """Has torch refuse to resize a storage, as it does for any that numpy has seen."""
    if storage.resizable():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
