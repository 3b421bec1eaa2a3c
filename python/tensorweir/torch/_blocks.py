"""A cache's blocks as torch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .. import _native

_UINT = 1
_DLPACK_CODES = {
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], 0),
    torch.uint8: _UINT,
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], 2),
    torch.bfloat16: 4,
    **dict.fromkeys([torch.complex64, torch.complex128], 5),
    torch.bool: 6,
}


def torch_dtype(dtype: Any) -> torch.dtype:
    """A dtype of torch or numpy, or its name."""
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    # numpy's "float" is not torch's, and it is numpy's names that a cache on the CPU takes.
    if not isinstance(found, torch.dtype) or (isinstance(dtype, str) and dtype in np.sctypeDict):
        element = np.dtype(dtype)
        found = getattr(torch, element.name, None) if element.isnative else None
    if not isinstance(found, torch.dtype):
        raise TypeError(f"torch has no dtype {dtype}")
    return found


@functools.lru_cache(maxsize=4096)
def form(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    strides: tuple[int, ...] | None = None,
    offset: int = 0,
) -> _native.Form:
    """How a tensor lies in its block; by default it is contiguous."""
    if strides is None:
        strides = torch.empty(shape, device="meta").stride()
    code, is_disguised = _DLPACK_CODES.get(dtype, _UINT), dtype not in _DLPACK_CODES
    return _native.Form(shape, dtype, (strides, offset, code, is_disguised))


def plain(tensor: torch.Tensor) -> tuple[torch.Tensor, _native.Form]:
    """A tensor whose bytes are the values of this one, and its form."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise ValueError("a sparse, quantized, nested or meta tensor cannot be put into a cache")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor, form(tuple(tensor.shape), tensor.dtype)


class _FollowStreams(TorchFunctionMode):
    """Shares a task's blocks with every stream on which the task calls torch."""

    def __init__(self, index: int, share: Callable[[], None]) -> None:
        super().__init__()
        self._index, self._share = index, share
        self._seen = {torch._C._cuda_getCurrentRawStream(index)}

    def _follow(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream not in self._seen:
            self._share()
            self._seen.add(stream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._follow()
        if func is torch.Tensor.record_stream:
            with torch.cuda.stream(args[1] if len(args) > 1 else next(iter(kwargs.values()))):
                self._follow()
        return func(*args, **(kwargs or {}))


def caller(device: str) -> Callable[..., Any]:
    """What calls the functions of tasks on a GPU."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    index = torch.device(device).index

    def call(fn: Callable[..., Any], args: tuple[Any, ...], share: Callable[[], None]) -> Any:
        with _FollowStreams(index, share):
            return fn(*args)

    return call
