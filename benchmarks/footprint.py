"""What Tensorweir costs apart from moving bytes: memory for a peer, idle CPU and planning."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from processes import Pair, Side
from report import Cost
from workloads import DIRECTIONS, KIB, MIB, SHAPES, Selection, Shape

if TYPE_CHECKING:
    from contenders.tensorweir import Tensorweir

PLAN = Shape("plan", "100,000 x 4 KiB", 4 * KIB, 100_000)
PLAN_SAMPLES = 9
SETTLE_S = 0.2
IDLE_S = 3.0


def measure(setting: str, rng: np.random.Generator) -> list[Cost]:
    costs = []
    with ExitStack() as stack:
        pair = Pair(stack, "tensorweir", setting, PLAN)
        sides = {"owner": pair.owner, "caller": pair.caller}

        before = {role: process.call(_resident_bytes) for role, process in sides.items()}
        pair.connect()
        for shape in (SHAPES["16k"], SHAPES["128k"], SHAPES["bulk"]):
            for direction in DIRECTIONS:
                # Unchecked, because the check's own arrays would be counted.
                pair.caller.call(Side.transfer, shape, direction, shape.select(rng))
        if setting != "pool":  # There the owner's tensors count as resident in the caller too.
            for role, process in sides.items():
                added = (process.call(_resident_bytes) - before[role]) / MIB
                costs.append(Cost(setting, f"memory for a peer, {role}", added, 4, "MiB"))

        time.sleep(SETTLE_S)
        before_s = {role: process.call(_cpu_seconds) for role, process in sides.items()}
        time.sleep(IDLE_S)
        for role, process in sides.items():
            share = (process.call(_cpu_seconds) - before_s[role]) / IDLE_S
            costs.append(Cost(setting, f"idle CPU, {role}", 100 * share, 0.5, "% of a core"))

        plans = [pair.caller.call(_plan_seconds, PLAN.select(rng)) for _ in range(PLAN_SAMPLES)]
        costs.append(
            Cost(setting, f"planning {PLAN.label}", 1e3 * statistics.median(plans), 1, "ms")
        )
    return costs


def _resident_bytes(_: Side) -> int:
    """Private and shared memory, without code."""
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(line[1]) * KIB for line in lines if line[0] in ("RssAnon:", "RssShmem:"))


def _cpu_seconds(_: Side) -> float:
    return time.process_time()


def _plan_seconds(side: Side, selection: Selection) -> float:
    endpoint = cast("Tensorweir", side.endpoint)
    start = time.perf_counter()
    transfer = endpoint.submit_read(PLAN.block_bytes, *selection)
    seconds = time.perf_counter() - start
    transfer.wait()
    return seconds
