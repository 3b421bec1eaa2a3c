"""Sweeps through a cache that holds 60% of them, beside a loop that keeps the same share itself."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from processes import Process
from surveys import Finding, Wanted, alternate, growth, peak_mib
from surveys.pieces import equal, mixed
from workloads import MIB, Bytes

SHARE = 0.6
LOOP = "a loop by hand"
CASES = {
    "3,000 blocks of 1,001 bytes": equal(3000, 1001),
    "30,000 blocks of 1,001 bytes": equal(30_000, 1001),
    "2,000 blocks of 70,001 bytes": equal(2000, 70_001),
    "500 blocks to 8 MiB": mixed(500, 1, 8 * MIB),
}
TENTHS = {"30,000 blocks of 1,001 bytes": "3,000 blocks of 1,001 bytes"}


def add_one(block: Bytes) -> int:
    np.add(block, 1, out=block)
    return int(block[-1])


def largest(block: Bytes) -> int:
    return int(block.max())


def timed(sweep: Callable[[], list[int]]) -> Callable[[], float]:
    def run() -> float:
        start, results = time.perf_counter(), sweep()
        seconds = time.perf_counter() - start
        assert len(set(results)) == 1, "every block has had the same sweeps"
        return seconds

    return run


def _race(_: Any, case: str, writes: bool) -> dict[str, float]:
    import tensorweir as tw

    lengths, work = CASES[case](np.random.default_rng(0)), add_one if writes else largest
    budget, ends = int(lengths.sum() * SHARE), lengths.cumsum()
    with (
        tempfile.TemporaryFile(dir="/var/tmp") as file,
        tw.Cache(budget, "cpu", "/var/tmp") as cache,
    ):
        blocks = [cache.put(np.ones(length, np.uint8)) for length in lengths]
        tasks = [tw.Task(work, **{"write" if writes else "read": [it]}) for it in blocks]
        kept = [np.ones(length, np.uint8) for length in lengths[ends <= budget]]
        rest = list(zip(*(it[ends > budget].tolist() for it in (ends, lengths)), strict=True))
        scratch, fd = np.ones(lengths.max(), np.uint8), file.fileno()
        for end, length in rest:
            os.pwrite(fd, scratch[:length].data, end - length)

        def by_hand() -> list[int]:
            results = [work(block) for block in kept]
            for end, length in rest:
                block = scratch[:length]
                os.preadv(fd, [block.data], end - length)
                results.append(work(block))
                if writes:
                    os.pwrite(fd, block.data, end - length)
            return results

        return alternate({"ours": timed(lambda: cache.run(tasks)), "loop": timed(by_hand)}, 7)


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    for writes in False, True:
        found = {}
        for case in CASES:
            name = f"cache, {'in-place' if writes else 'read'} sweep: {case}"
            if is_wanted(name):
                with closing(Process(name)) as process:
                    process.call(peak_mib)
                    ours, loop = process.call(_race, case, writes).values()
                    peak = process.call(peak_mib)
                found[case] = Finding(name, "Python", ours, LOOP, loop, "limit", peak_mib=peak)
                yield found[case]
                if small := found.get(TENTHS.get(case, "")):
                    yield from growth(small, found[case])
