"""Buffers by bare address, as NIXL's examples and tests use them."""

import ctypes

import numpy as np
import numpy.typing as npt

from ..._memory import empty

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_allocated: dict[int, npt.NDArray[np.uint8]] = {}


def malloc_passthru(size: int) -> int:
    """The address of this many bytes from the pool, which peers on this host copy once."""
    array = empty(size, "uint8", name="malloc_passthru")
    _allocated[array.ctypes.data] = array
    return int(array.ctypes.data)


def free_passthru(address: int) -> None:
    if address and _allocated.pop(address, None) is None:
        raise ValueError(f"{address:#x} is not from malloc_passthru, or has been freed")


def ba_buf(address: int, size: int) -> None:
    """Sets every byte to 0xBA."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    """Raises unless the two buffers hold the same bytes."""
    one, other = (np.asarray((ctypes.c_ubyte * size).from_address(it)) for it in (first, second))
    if not np.array_equal(one, other):
        raise AssertionError(f"the {size} bytes at {first:#x} and at {second:#x} differ")
