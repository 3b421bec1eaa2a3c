"""Sweeps and Cholesky on direct I/O with three quarters of the data resident, beside StarPU.

python benchmarks/residency_disk.py [--only read] [--schedulers dmdar,lws] [--folder DIR]

Needs a C compiler, pkg-config, libstarpu-dev and libopenblas-dev. Every contender runs the same C
kernels. StarPU is run with each scheduler and with one and two workers, and its best counts.
It finishes each pass before the next, as an iteration must, and is free to reorder within one.
"""

import argparse
import ctypes
import itertools
import mmap
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorweir as tw

MIB = 1 << 20
HERE = Path(__file__).parent
WARM_PASSES = 4


@dataclass(frozen=True)
class Work:
    kind: str
    blocks: int
    """On a side, for Cholesky."""
    length: int
    """Numbers in a block, or on a tile's side."""
    rounds: int = 0
    passes: int = 0

    @property
    def total(self) -> int:
        return self.blocks * (self.blocks + 1) // 2 if self.kind == "cholesky" else self.blocks

    @property
    def block_bytes(self) -> int:
        return 8 * self.length ** (2 if self.kind == "cholesky" else 1)

    @property
    def budget(self) -> int:
        return self.total * self.block_bytes * 3 // 4 // MIB * MIB


WORKS = {
    "read": Work("read", 256, MIB // 4, rounds=1, passes=8),
    "write": Work("write", 256, MIB // 4, rounds=1, passes=8),
    "read-busy": Work("read", 256, MIB // 4, rounds=6, passes=8),
    "write-busy": Work("write", 256, MIB // 4, rounds=12, passes=8),
    "cholesky": Work("cholesky", 24, 256),
}


def build(folder: Path) -> ctypes.CDLL:
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "starpu-1.3"], text=True)
    for source, more in [("kernels", ["-shared", "-fPIC"]), ("starpu", flags.split())]:
        options = ["-O3", "-march=native", "-fassociative-math", "-fno-signed-zeros"]
        options += ["-fno-trapping-math", "-o", str(folder / source), "-lopenblas", "-lm"]
        subprocess.check_call(["cc", HERE / f"residency_{source}.c", *options, *more])
    return ctypes.CDLL(str(folder / "kernels"))


def tasks(work: Work, kernels: ctypes.CDLL, blocks: list[tw.Block]) -> tuple[Any, Any]:
    """Those that set the data up, and the runs that are timed."""

    def calling(name: str, *numbers: Any) -> Callable[..., int]:
        kernel = getattr(kernels, name)
        return lambda *arrays: kernel(*(ctypes.c_void_p(it.ctypes.data) for it in arrays), *numbers)

    if work.kind != "cholesky":
        count = ctypes.c_size_t(work.length)
        fill = [tw.Task(calling("fill_block", count), write=[it]) for it in blocks]
        kernel = calling("sum_block" if work.kind == "read" else "add_to_block", count, work.rounds)
        sweep = [tw.Task(kernel, **{work.kind: [it]}) for it in blocks]
        return fill + sweep * WARM_PASSES, [sweep] * work.passes

    places = [(i, j) for i in range(work.blocks) for j in range(i + 1)]
    tile = dict(zip(places, blocks, strict=True))
    factor, solve, update = (
        calling(f"{it}_tile", work.length) for it in ("factor", "solve", "update")
    )

    def cholesky() -> Iterator[tw.Task]:
        for k in range(work.blocks):
            yield tw.Task(factor, write=[tile[k, k]])
            for i in range(k + 1, work.blocks):
                yield tw.Task(solve, read=[tile[k, k]], write=[tile[i, k]])
            for i, j in places:
                if j > k:
                    yield tw.Task(update, read=[tile[i, k], tile[j, k]], write=[tile[i, j]])

    make = [tw.Task(calling("fill_tile", work.length, *it), write=[tile[it]]) for it in places]
    return make, [cholesky()]


def ours(work: Work, kernels: ctypes.CDLL, folder: Path, budget: int, **options: Any) -> Any:
    """The seconds, the last number of the data, and the bytes moved in and out."""
    with tw.Cache(budget, spill_dir=folder, direct_io=True, **options) as cache:
        blocks = [cache.zeros(work.block_bytes // 8) for _ in range(work.total)]
        before, timed = tasks(work, kernels, blocks)
        cache.run(before)
        if work.kind == "read":
            cache.flush()  # Saving the data once is part of setting it up.
        first, start = cache.stats(), time.perf_counter()
        for run in timed:
            cache.run(run)
        seconds, last = time.perf_counter() - start, cache.stats()
        moved = last.bytes_in - first.bytes_in, last.bytes_out - first.bytes_out
        return seconds, cache.get(blocks[-1])[-1], moved


def starpu(
    work: Work, folder: Path, scheduler: str, workers: int, **more: str
) -> tuple[float, float]:
    settings = {
        "STARPU_HOME": str(folder),
        "STARPU_SILENT": "1",
        "STARPU_SCHED": scheduler,
        "STARPU_NCPU": str(workers),
        "STARPU_LIMIT_CPU_MEM": str(work.budget // MIB),
        "STARPU_DISK_SWAP": str(folder),
        "STARPU_DISK_SWAP_BACKEND": "unistd_o_direct",
    }
    command = [folder / "starpu", *map(str, vars(work).values())]
    try:
        output = subprocess.check_output(command, env=os.environ | settings | more, timeout=60)
    except subprocess.SubprocessError as failure:
        print(f"  StarPU with {scheduler} and {workers} worker(s) failed: {failure}")
        return float("inf"), float("nan")
    seconds, last = map(float, output.split())
    return seconds, last


def disk_seconds(work: Work, folder: Path) -> float:
    """What four threads of bare direct I/O take to move the quarter that is not resident."""
    size, count = work.block_bytes, work.total - work.budget // work.block_bytes
    buffer = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(size) * count)
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)

    def move(call: Any, at: int) -> None:
        call(file, [memoryview(buffer)[at * size : (at + 1) * size]], at * size)

    calls = [os.preadv] if work.kind == "read" else [os.preadv, os.pwritev]
    moves = [
        (call, (at + index * count // 2) % count)
        for at in range(count)
        for index, call in enumerate(calls)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(move, itertools.repeat(os.pwritev), range(count)))
        start = time.perf_counter()
        list(pool.map(move, *zip(*moves * work.passes, strict=True)))
        seconds = time.perf_counter() - start
    os.close(file)
    return seconds


def compare(
    name: str, kernels: ctypes.CDLL, folder: Path, schedulers: list[str], rounds: int
) -> None:
    work = WORKS[name]
    print(
        f"{name}: {work.total} blocks of {work.block_bytes // 1024} KiB in {work.budget // MIB} MiB"
    )
    setups = list(itertools.product(schedulers, (1, 2)))
    trials = {setup: starpu(work, folder, *setup)[0] for setup in setups} if setups else {}
    best = min(trials, key=trials.__getitem__, default=None)
    print("  StarPU, once each:", ", ".join(f"{s} x{n} {it:.2f}" for (s, n), it in trials.items()))
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        seconds, last, moved = ours(work, kernels, folder, work.budget)
        turn = {"tensorweir": seconds, "compute": ours(work, kernels, folder, 2 * work.budget)[0]}
        if work.kind != "cholesky":
            turn["disk"] = disk_seconds(work, folder)
        if best:
            turn["starpu"], theirs = starpu(work, folder, *best)
            assert not abs(theirs - last) > 1e-9, f"the results differ: {theirs} and {last}"
            if work.kind != "cholesky":
                turn["starpu with no barriers"], _ = starpu(work, folder, *best, NO_BARRIERS="1")
        for contender, each in turn.items():
            times.setdefault(contender, []).append(each)
    median = {contender: statistics.median(each) for contender, each in times.items()}
    print("  " + ", ".join(f"{contender} {each:.3f} s" for contender, each in median.items()))
    print(f"  moved {moved[0] // MIB} MiB in and {moved[1] // MIB} MiB out")
    has_targets = work.kind != "cholesky"
    slack = median["tensorweir"] / max(median["compute"], median.get("disk", 0))
    target = f" (target 1.25x: {'met' if slack <= 1.25 else 'MISSED'})" * has_targets
    print(f"  {slack:.2f}x the longer of compute and disk{target}")
    if best:
        ratio = median["starpu"] / median["tensorweir"]
        target = f" (target 2x: {'met' if ratio >= 2 else 'MISSED'})" * has_targets
        print(f"  {ratio:.2f}x StarPU with {best[0]} and {best[1]} worker(s){target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKS, action="append")
    parser.add_argument("--schedulers", default="eager,prio,lws,dmda,dmdar,dmdas")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to use")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        kernels, schedulers = build(Path(folder)), options.schedulers.replace(",", " ").split()
        for name in options.only or WORKS:
            compare(name, kernels, Path(folder), schedulers, options.rounds)


if __name__ == "__main__":
    main()
