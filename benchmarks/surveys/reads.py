"""Reads between processes through each interface, beside the faster NIXL and a plain copy."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from processes import ContenderError, Process
from surveys import Finding, Wanted, alternate, growth, peak_mib, readers, together
from surveys.pieces import WORKS, Work
from workloads import KIB, SETTINGS

OURS = {
    "Rust": readers.Rust,
    "Python": readers.Python,
    "asyncio": readers.Asyncio,
    "NIXL layer": readers.Layer,
    "command": readers.Command,
}
PEERS = {"NIXL": readers.Nixl, "tuned NIXL": readers.TunedNixl}
COPY = "memcpy"
READERS = OURS | PEERS | {COPY: readers.Copy}
# From here on only two contenders are alive at once, so that their buffers fit in memory.
LARGE_BYTES = 500_000_000


def _make(side: Any, contender: str, work: str, setting: str) -> None:
    side.reader = READERS[contender](WORKS[work], setting)


def _call(side: Any, method: str, *args: Any) -> Any:
    return getattr(side.reader, method)(*args)


class Team:
    """An owner and its callers. They are stopped between turns, since some owners spin."""

    def __init__(self, stack: ExitStack, contender: str, work: Work, setting: str) -> None:
        self.work, self.name = work, contender
        self.all = [Process(f"{contender} on {work.name}") for _ in range(1 + work.peers)]
        for process in self.all:
            stack.callback(process.close)
        owner, *self.callers = self.all
        together(self.all, _make, contender, work.name, setting)
        together(self.all, peak_mib)
        card, self.digest = owner.call(_call, "own")
        together(self.callers, _call, "connect", card)
        self.signal(signal.SIGSTOP)

    def signal(self, number: signal.Signals) -> None:
        for process in self.all if self.name in PEERS else ():
            process.send_signal(number)

    def seconds(self) -> float:
        """For one read of each thread and peer."""
        self.signal(signal.SIGCONT)
        starts, ends = zip(*together(self.callers, _call, "run"), strict=True)
        self.signal(signal.SIGSTOP)
        seconds: float = (max(ends) - min(starts)) / self.work.repeats
        return seconds

    def finish(self) -> float:
        """Checks the bytes, and returns the MiB that it has taken, unless it ran a program."""
        self.signal(signal.SIGCONT)
        peak: float = sum(together(self.all, peak_mib))
        found = set().union(*together(self.callers, _call, "digests"))
        self.signal(signal.SIGSTOP)
        if self.digest is not None and found != {self.digest}:
            raise ContenderError(f"{self.name} delivered wrong bytes for {self.work.name}")
        return 0 if self.name in ("Rust", "command") else peak


def race(work: Work, setting: str, contenders: list[str]) -> tuple[dict[str, float], ...]:
    """Each contender's seconds, and its MiB."""
    with ExitStack() as stack:
        teams = [Team(stack, name, work, setting) for name in contenders]
        times = alternate({team.name: team.seconds for team in teams}, rounds=3)
        return times, {team.name: team.finish() for team in teams}


def compare(work: Work, setting: str, interfaces: list[str]) -> Iterator[Finding]:
    name = f"{setting}: {work.name}"
    if work.nbytes < LARGE_BYTES:
        heats = [[*interfaces, *PEERS, COPY]]
    else:
        trial, _ = race(work, setting, list(PEERS))
        heats = [[it, min(trial, key=trial.__getitem__)] for it in interfaces]
    for heat in heats:
        times, peaks = race(work, setting, heat)
        peer = min(times.keys() & PEERS, key=times.__getitem__)
        for ours in filter(OURS.__contains__, times):
            yield Finding(name, ours, times[ours], peer, times[peer], peak_mib=peaks[ours])
        if COPY in times and setting == "pool" and work.nbytes > 64 * KIB:
            best = min(times.keys() & OURS, key=times.__getitem__)
            yield Finding(name, best, times[best], COPY, times[COPY], "limit")


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    for setting in SETTINGS:
        found: dict[tuple[str, str], Finding] = {}
        for work in WORKS.values():
            able = (name for name, reader in OURS.items() if reader.can_do(work))
            interfaces = [it for it in able if is_wanted(f"{setting}: {work.name}, {it}")]
            for finding in compare(work, setting, interfaces) if interfaces else ():
                yield finding
                if finding.kind == "peer":
                    found[work.name, finding.interface] = finding
                    if small := found.get((work.tenth, finding.interface)):
                        yield from growth(small, finding)
