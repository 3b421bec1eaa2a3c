"""The parts of `everything.py`. Each module's `survey` yields findings for one feature."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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


def growth(small: Finding, large: Finding, factor: int) -> Iterator[Finding]:
    rival = f"{factor} times the smaller"
    ours, theirs = large.ours, factor * small.ours
    yield Finding(large.work, large.interface, ours, rival, theirs, "growth", large.unit)
