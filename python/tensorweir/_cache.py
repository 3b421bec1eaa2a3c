"""A cache of blocks within a byte budget."""

import functools
import os
import sys
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self

import numpy as np

from . import _native
from ._errors import Error
from ._memory import Shape, dimensions
from ._native import Block, CacheStats, Task

__all__ = ["Block", "Cache", "CacheStats", "CheckpointError", "Task"]

Size = int | str


class CheckpointError(Error, ValueError):
    """A checkpoint is missing or damaged, or does not match the model."""


@functools.lru_cache(maxsize=1024)
def _numpy_form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> _native.Form:
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which a cache cannot")
    if dtype.shape:
        return _numpy_form(shape + dtype.shape, dtype.base)
    return _native.Form(shape, dtype)


def _torch_blocks() -> ModuleType:
    from .torch import _blocks

    return _blocks


def _is_torch(value: object, kind: str) -> bool:
    """Never imports torch: if nothing has, this is nothing of its."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; put its data and its mask apart")
    if isinstance(value, bytes):
        value = memoryview(value)
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    return np.asarray(value, order="C")


def _clear_frames(error: BaseException) -> None:
    """A traceback keeps the variables of its frames, and so the pins of a task that failed."""
    errors, seen = [error], {id(error)}
    while errors:
        error = errors.pop()
        traceback.clear_frames(error.__traceback__)
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *inner):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)


class Cache:
    """Keeps blocks within `budget` on `device`, over a slower tier. Threads may share it.

    The CPU's slower tier is a file in `spill_dir`. A GPU's is pinned host memory, and files below
    that if there is a `host_budget`. `watermarks` replaces the process-wide setting. Without
    `lookahead`, the least recently used block is evicted and nothing is prefetched. Files bypass
    the page cache once the data exceeds free memory, unless `direct_io` says otherwise.
    """

    def __init__(
        self,
        budget: Size,
        device: object = "cpu",
        spill_dir: str | os.PathLike[str] | None = None,
        *,
        host_budget: Size | None = None,
        watermarks: tuple[int, int] | None = None,
        lookahead: bool = True,
        direct_io: bool | None = None,
        name: str = "cache",
    ) -> None:
        folder = None if spill_dir is None else os.path.expanduser(os.fsdecode(spill_dir))
        bounds = None if watermarks is None else str(watermarks)
        if isinstance(watermarks, Iterable) and not isinstance(watermarks, str):
            bounds = f"({', '.join(map(str, watermarks))})"
        self._native = _native.BlockCache(
            budget, device, folder, host_budget, bounds, bool(lookahead), direct_io, name
        )
        self._is_host = self.device == "cpu"
        self._call = None if self._is_host else _torch_blocks().caller(self.device)

    @property
    def device(self) -> str:
        """Where tasks get their blocks."""
        return self._native.device

    @property
    def budget(self) -> int:
        """The budget, in bytes."""
        return self._native.budget

    def put(self, tensor: Any) -> Block:
        """A block with a copy of a tensor.

        Tasks get it as a torch tensor if it was one or the cache is on a GPU, and else as an array.
        """
        if _is_torch(tensor, "Tensor"):
            return self._native.put(*_torch_blocks().plain(tensor))
        array = _as_array(tensor)
        return self._native.put(array, self._form(array.shape, array.dtype))

    def zeros(self, shape: Shape, dtype: Any = "float64") -> Block:
        """A block of zeros, which takes no room until it is used. `dtype` may be torch's."""
        return self._native.zeros(self._form(dimensions(shape), dtype))

    def _form(self, shape: tuple[int, ...], dtype: Any) -> _native.Form:
        is_torchs_name = isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_"))
        if self._is_host and not is_torchs_name and not _is_torch(dtype, "dtype"):
            return _numpy_form(shape, np.dtype(dtype))
        form: _native.Form = _torch_blocks().form(shape, _torch_blocks().torch_dtype(dtype))
        return form

    def get(self, block: Block) -> Any:
        """A copy of a block, as tasks get it. It needs no room in the budget."""
        if not isinstance(block, Block):
            raise TypeError(f"block must be a Block, not {type(block).__name__}")
        if isinstance(block.dtype, np.dtype):
            copy = np.empty(block.shape, block.dtype)
        else:
            copy = sys.modules["torch"].empty(block.shape, dtype=block.dtype, device=self.device)
        self._native.get(block, copy)
        return copy

    def run(self, tasks: Iterable[Task]) -> list[Any]:
        """Runs tasks in order on this thread, reading ahead in them, and returns their results.

        A tensor that escapes from a task keeps its block resident, and dirty if it is writable.
        """
        try:
            return self._native.run([tasks] if isinstance(tasks, Task) else tasks, self._call)
        except BaseException as error:
            if self._native.stats().pinned_bytes:
                _clear_frames(error)
            raise

    def flush(self) -> None:
        """Writes back every dirty block that no task is writing, and waits for that."""
        self._native.flush()

    def stats(self) -> CacheStats:
        """What the cache has done so far."""
        return self._native.stats()

    def close(self) -> None:
        """Waits for write-backs, and frees every block. Tensors that escaped stay valid."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cache(budget={self.budget}, device={self.device!r})"
