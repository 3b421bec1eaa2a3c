"""What is moved, and the proof that it arrived.

Every 8-byte word of both sides holds a value that names its side and position. Each check puts
the destination's own values back, so a block passes only if the latest transfer delivered it.
Nothing touches a transfer's blocks ahead of it, so checking warms no contender's caches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KIB = 1 << 10
MIB = 1 << 20
SIDE_BYTES = 512 * MIB
SETTINGS = ("pool", "plain", "tcp")
DIRECTIONS = ("read", "write")

Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]

_STEP = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that no two words are equal.
_CHUNK_BYTES = 256 * KIB


class Selection(NamedTuple):
    """Block indices on the owner's side and the caller's, applied to each tensor."""

    remote: Indices
    local: Indices


@dataclass(frozen=True)
class Shape:
    """`count` blocks of each tensor, in one transfer or, if `one_by_one`, in one for each."""

    name: str
    label: str
    block_bytes: int
    count: int
    tensors: int = 1
    one_by_one: bool = False
    threads: int = 1

    @property
    def tensor_bytes(self) -> int:
        return SIDE_BYTES // self.tensors // self.block_bytes * self.block_bytes

    def select(self, rng: np.random.Generator, count: int | None = None) -> Selection:
        blocks = self.tensor_bytes // self.block_bytes
        return Selection(*(rng.choice(blocks, count or self.count, replace=False) for _ in "rl"))


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("latency", "1 x 4 KiB", 4 * KIB, 1000, one_by_one=True),
        Shape("512b", "16384 x 512 B", 512, 16384),
        Shape("4k", "16384 x 4 KiB", 4 * KIB, 16384),
        Shape("16k", "4096 x 16 KiB", 16 * KIB, 4096),
        Shape("128k", "1024 x 128 KiB", 128 * KIB, 1024),
        Shape("bulk", "1 x 256 MiB", 256 * MIB, 1),
        Shape("serving", "160 x 625 x 4 KiB", 4 * KIB, 625, tensors=160),
    )
}


class Contents:
    """The values in one side's tensors."""

    def __init__(self, arrays: Sequence[Bytes], owner: bool) -> None:
        self._tensors = [array.view(np.uint64) for array in arrays]
        self._owner = owner
        for words, own in self._whole():
            words[:] = own

    def check_and_restore(self, block_bytes: int, here: Indices, there: Indices) -> None:
        """Raises unless blocks `here` hold the other side's blocks `there`."""
        row_bytes = min(block_bytes, _CHUNK_BYTES)
        split = block_bytes // row_bytes
        here, there = ((i[:, None] * split + np.arange(split)).ravel() for i in (here, there))
        ramp = np.arange(row_bytes // 8, dtype=np.uint64) * _STEP
        batch = _CHUNK_BYTES // row_bytes
        for number, tensor in enumerate(self._tensors):
            rows = tensor.reshape(-1, len(ramp))
            sent = _values(not self._owner, number, there * len(ramp))[:, None]
            own = _values(self._owner, number, here * len(ramp))[:, None]
            for start in range(0, len(here), batch):
                part = slice(start, start + batch)
                if not np.array_equal(rows[here[part]], sent[part] + ramp):
                    raise RuntimeError(f"wrong bytes arrived in tensor {number}")
                rows[here[part]] = own[part] + ramp

    def check_untouched(self) -> None:
        """Raises if any transfer wrote outside its blocks."""
        if not all(np.array_equal(words, own) for words, own in self._whole()):
            raise RuntimeError("bytes changed outside the selected blocks")

    def _whole(self) -> Iterator[tuple[Words, Words]]:
        ramp = np.arange(_CHUNK_BYTES // 8, dtype=np.uint64) * _STEP
        for number, tensor in enumerate(self._tensors):
            starts = np.arange(0, len(tensor), len(ramp))
            for start, first in zip(starts, _values(self._owner, number, starts), strict=True):
                words = tensor[start : start + len(ramp)]
                yield words, first + ramp[: len(words)]


def _values(owner: bool, tensor: int, positions: Indices) -> Words:
    return (positions + (owner << 60 | tensor << 40 | 1 << 39)).astype(np.uint64) * _STEP
