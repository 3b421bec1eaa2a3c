"""numpy arrays on pool memory, and the ledger."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from . import _native
from ._table import Table

Shape = SupportsIndex | Iterable[SupportsIndex]


def dimensions(shape: Shape) -> tuple[int, ...]:
    """A shape as numpy and torch take it, as a tuple."""
    result = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in result):
        raise ValueError(f"shape {result} has a negative dimension")
    return result


def empty(
    shape: Shape, dtype: npt.DTypeLike = "float64", *, name: str = "tensorweir.empty"
) -> npt.NDArray[Any]:
    """An array on pool memory, which the ledger counts under `name` until its last reference."""
    lengths, element = dimensions(shape), np.dtype(dtype)
    if element.hasobject:
        raise TypeError(f"dtype {element} holds Python objects, which pool memory cannot")
    buffer = _native.PoolBuffer(math.prod(lengths) * element.itemsize, name)
    return np.ndarray(lengths, element, memoryview(buffer))


def zeros(
    shape: Shape, dtype: npt.DTypeLike = "float64", *, name: str = "tensorweir.zeros"
) -> npt.NDArray[Any]:
    """Like `empty`, filled with zeros."""
    array = empty(shape, dtype, name=name)
    array[...] = np.zeros((), array.dtype)
    return array


class Usage(Table[_native.UsageRow]):
    """The rows of the ledger. Prints as a table."""


def usage() -> Usage:
    """What this process holds of each scarce resource."""
    return Usage(*_native.usage())
