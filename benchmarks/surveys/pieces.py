"""Reads that nothing was tuned to: pieces of one buffer on each side."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workloads import KIB, MIB, Bytes, Indices


@dataclass(frozen=True)
class Work:
    name: str
    form: str
    """How the pieces are told to Tensorweir: as "tensors", "blocks" or "spans"."""
    make_lengths: Callable[[np.random.Generator], Indices]
    repeats: int = 1
    threads: int = 1
    peers: int = 1
    tenth: str = ""
    """The name of the same work at a tenth of the size."""

    @cached_property
    def lengths(self) -> Indices:
        return self.make_lengths(np.random.default_rng(0))

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum())

    @property
    def buffer_bytes(self) -> int:
        return self.nbytes + 64 * len(self.lengths) * (self.form != "blocks")

    def offsets(self, is_owner: bool) -> Indices:
        """The pieces lie in a random order, and unless they are blocks, at any alignment."""
        rng = np.random.default_rng([1, is_owner])
        order = rng.permutation(len(self.lengths))
        gaps = rng.integers(1, 64, len(order)) * (self.form != "blocks")
        offsets = np.empty_like(order)
        offsets[order] = np.cumsum(self.lengths[order] + gaps) - self.lengths[order]
        return offsets

    def pieces(self, buffer: Bytes, is_owner: bool) -> list[Bytes]:
        places = zip(self.offsets(is_owner).tolist(), self.lengths.tolist(), strict=True)
        return [buffer[offset : offset + length] for offset, length in places]

    def digest(self, buffer: Bytes, is_owner: bool) -> int:
        digest = 0
        for piece in self.pieces(buffer, is_owner):
            digest = zlib.crc32(piece.data, digest)
        return digest


def equal(count: int, length: int) -> Callable[[np.random.Generator], Indices]:
    return lambda _: np.full(count, length)


def mixed(count: int, least: int, most: int) -> Callable[[np.random.Generator], Indices]:
    """Every order of magnitude is as likely as any other."""
    return lambda rng: np.exp(rng.uniform(np.log(least), np.log(most), count)).astype(np.int64)


WORKS = {
    work.name: work
    for work in (
        Work("1 byte", "tensors", equal(1, 1), repeats=3000),
        Work("70,001 bytes", "tensors", equal(1, 70_001), repeats=1000),
        Work("700,001 bytes", "tensors", equal(1, 700_001), repeats=200),
        Work("3,000,017 bytes", "tensors", equal(1, 3_000_017), repeats=50),
        Work("4.3 GB", "tensors", equal(1, 4_300_000_003)),
        Work("37 blocks of 1,000 bytes", "blocks", equal(37, 1000), repeats=1000),
        Work("100,003 blocks of 1,000 bytes", "blocks", equal(100_003, 1000)),
        Work(
            "1,000,030 blocks of 1,000 bytes",
            "blocks",
            equal(1_000_030, 1000),
            tenth="100,003 blocks of 1,000 bytes",
        ),
        Work("30,000 spans to 64 KiB", "spans", mixed(30_000, 1, 64 * KIB)),
        Work("300 spans to 8 MiB", "spans", mixed(300, 1, 8 * MIB)),
        Work("5,000 tiny tensors", "tensors", mixed(5000, 4, 400), repeats=5),
        Work("50,000 tiny tensors", "tensors", mixed(50_000, 4, 400), tenth="5,000 tiny tensors"),
        Work("8 threads, 9,001 bytes", "tensors", equal(1, 9001), repeats=200, threads=8),
        Work("8 threads, 3,000,017 bytes", "tensors", equal(1, 3_000_017), repeats=5, threads=8),
        Work("16 peers, 9,001 bytes", "tensors", equal(1, 9001), repeats=200, peers=16),
        Work("16 peers, 3,000,017 bytes", "tensors", equal(1, 3_000_017), repeats=5, peers=16),
    )
}
