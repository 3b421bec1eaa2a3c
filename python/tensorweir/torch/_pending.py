"""Tensors that are still in their checkpoint.

Slicing, casting, stacking and joining them reads nothing: it only works out which ranges of which
files the result is made of. So a loader can rename and fuse them as it would real tensors.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._cache import CheckpointError
from .._errors import MismatchError
from ._wrapper import Kind, Wrapper, aten, map_tensors

PathLike = str | os.PathLike[str]
Run = tuple[_native.StoredTensor, int, int]
"""A stored tensor, and the start and the end of a range of its elements."""

_CASTABLE = {torch.float16, torch.bfloat16, torch.float32}
_LAZY = {aten._to_copy.default, aten.clone.default, aten.cat.default, aten.stack.default}
_MAX_RUNS = 4096
"""A tensor that is cut finer than this is faster to convert once than to gather at each load."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cut(runs: Iterable[Run], start: int, end: int) -> Iterator[Run]:
    """The runs of a range of the elements that these runs hold end to end."""
    for stored, first, last in runs:
        if max(start, 0) < min(end, last - first):
            yield stored, first + max(start, 0), min(first + end, last)
        start, end = start - (last - first), end - (last - first)


@dataclass(frozen=True)
class _Recipe:
    dtype: torch.dtype
    runs: list[Run] | None
    """Where its elements are, if it is nothing but stored ones."""
    compute: Callable[[], torch.Tensor] | None = None
    device = torch.device("cpu")


class Pending(Wrapper):
    """A tensor that has not been read yet."""

    _source: _Recipe

    @staticmethod
    def of(stored: _native.StoredTensor) -> "Pending":
        dtype = getattr(torch, stored.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(
                f"the checkpoint {str(stored.path)!r} has {stored.name!r} as {stored.dtype}, "
                "which torch cannot hold"
            )
        meta = torch.empty(stored.shape, dtype=dtype, device="meta")
        return Pending(_Recipe(dtype, [(stored, 0, meta.numel())]), meta)

    def runs(self) -> list[Run] | None:
        """Where its elements are, if it can be read straight from the files."""
        recipe, start = self._source, int(self.storage_offset())
        if recipe.runs is None or self.dtype != recipe.dtype or not self.is_contiguous():
            return None
        return list(cut(recipe.runs, start, start + self.numel()))

    def _copy(self) -> torch.Tensor:
        recipe, runs = self._source, self.runs()
        if runs is not None:
            return _read(runs, self.dtype).view(self.shape)
        base = recipe.compute() if recipe.compute else _read(recipe.runs or [], recipe.dtype)
        view = torch.empty(0, dtype=self.dtype, device="cpu")
        return view.set_(base.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    @classmethod
    def _compute(cls, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        def compute() -> Any:
            real = map_tensors(lambda it: it._copy() if isinstance(it, cls) else it, (args, kwargs))
            return op(*real[0], **real[1])

        if any(at < len(args) and isinstance(args[at], cls) for at, _ in kind.written):
            raise CheckpointError(f"{op} changes a tensor that is still in its checkpoint")
        if op not in _LAZY or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return compute()
        metas = map_tensors(lambda it: it._meta if isinstance(it, cls) else it.to("meta"), args)
        meta = op(*metas, **{name: it for name, it in kwargs.items() if name != "device"})
        runs = _trace(op, args, meta) if meta.is_contiguous() else None
        return cls(_Recipe(meta.dtype, runs, compute if runs is None else None), meta)


def _read(runs: list[Run], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(sum(end - start for _, start, end in runs), dtype=dtype, device="cpu")
    _native.read_parts(runs, dtype_name(dtype), tensor)
    return tensor


def _trace(op: Any, args: Any, result: torch.Tensor) -> list[Run] | None:
    """The runs of the result of a lazy operator, if it has any."""
    is_join = op in (aten.cat.default, aten.stack.default)
    inputs = args[0] if is_join else [args[0]]
    sources = []
    for tensor in inputs:
        runs = tensor.runs() if isinstance(tensor, Pending) else None
        if runs is None:
            return None
        # Reading converts once, so it cannot stand for two roundings.
        is_stored = all(stored.dtype == dtype_name(tensor.dtype) for stored, _, _ in runs)
        can_cast = is_stored and {tensor.dtype, result.dtype} <= _CASTABLE
        if tensor.dtype != result.dtype and not can_cast:
            return None
        sources.append((runs, tensor.numel()))
    rows = math.prod(result.shape[: args[1]]) if is_join and len(args) > 1 else 1
    if rows * len(inputs) > _MAX_RUNS:
        return None
    return [
        run
        for row in range(rows)
        for runs, count in sources
        for run in cut(runs, row * count // rows, (row + 1) * count // rows)
    ]


def open_checkpoint(paths: PathLike | Iterable[PathLike]) -> dict[str, _native.StoredTensor]:
    """The tensors in safetensors files, indexes of them or folders, by name."""
    each = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    try:
        stored = _native.open_checkpoint([os.path.expanduser(os.fsdecode(it)) for it in each])
    except MismatchError as error:
        raise CheckpointError(str(error)) from None
    return {tensor.name: tensor for tensor in stored}


def describe(stored: dict[str, _native.StoredTensor]) -> str:
    """Names a checkpoint's files, for a message."""
    paths = sorted({str(tensor.path) for tensor in stored.values()})
    more = f" (with {len(paths) - 1} more files)" if len(paths) > 1 else ""
    return f"the checkpoint {paths[0]!r}{more}" if paths else "the checkpoint, which is empty,"


def some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(map(repr, ordered[:3])) + more


def wrong_shape(stored: _native.StoredTensor, shape: Iterable[int]) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint {str(stored.path)!r} has {stored.name!r} with shape {stored.shape}, "
        f"but the model needs {tuple(shape)}"
    )
