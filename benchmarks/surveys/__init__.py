"""The parts of `everything.py`. Each module's `survey` yields findings for one feature."""

import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from processes import Process

ROUNDS = 5

Wanted = Callable[[str], bool]
"""Whether the work of this name is to be timed."""


@dataclass(frozen=True)
class Finding:
    """One cost of ours beside a rival's, which is a peer, a physical limit, or a linear growth."""

    work: str
    interface: str
    ours: float
    rival: str
    theirs: float
    kind: str = "peer"
    unit: str = "s"
    peak_mib: float = 0
    """The most memory that we held for it, or 0 if that was not measured."""

    @property
    def distance(self) -> float:
        return self.ours / self.theirs


def alternate(runs: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median of the seconds that each run returns. They take turns, after one to warm up."""
    times = [{name: run() for name, run in runs.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in runs}


def together(processes: Sequence[Process], function: Callable[..., Any], *args: Any) -> list[Any]:
    """Calls a function in all of these processes at once."""
    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(lambda process: process.call(function, *args), processes))


def peak_mib(side: Any) -> float:
    """By how much this process's resident memory has risen, at most, since the first call."""
    status = Path("/proc/self/status").read_text()
    mib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
    first: float = vars(side).setdefault("first_mib", mib)
    return mib - first


def as_ranks(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Calls a function in each process of a new gloo group."""
    with ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        processes = [Process(f"rank {rank}") for rank in range(count)]
        for rank, process in enumerate(processes):
            stack.callback(process.close)
            process.call(_take_rank, rank)
        together(processes, _join, store, count)
        return together(processes, function, *args)


def _take_rank(side: Any, rank: int) -> None:
    side.rank = rank


def _join(side: Any, store: str, count: int) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo", store, rank=side.rank, world_size=count)


def growth(small: Finding, large: Finding) -> Iterator[Finding]:
    """Time and memory, beside those of the same work at a tenth of the size."""
    time = replace(large, rival="10 times the smaller", theirs=10 * small.ours, kind="growth")
    yield time
    if small.peak_mib:
        yield replace(time, ours=large.peak_mib, theirs=10 * small.peak_mib, unit="MiB")
