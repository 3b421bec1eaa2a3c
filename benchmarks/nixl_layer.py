"""Times one program for NIXL's API on Tensorweir's layer and on NIXL, beside Tensorweir's own API.

The method and the settings are those of transfers.py: contenders take turns, every transfer has
fresh random indices, is timed from the index arrays to completion, and has its bytes checked.

cases:
  vllm        a read of 100,000 blocks of 4 KiB over 160 tensors, by index into prepared lists
  unprepared  the same, with initialize_xfer on N x 3 arrays
  tuples      the same, on lists of tuples
  sglang      as many blocks, written in 25 transfers by 4 threads
  small       a read of 4 KiB by index
  small-list  the same, with initialize_xfer on one tuple
  prepare     preparing 8 million descriptors, in each form
"""

import argparse
import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from contenders import CONTENDERS, Move
from processes import Pair, Side, isolate
from report import Cell, _table
from transfers import take_turn
from workloads import SETTINGS, SHAPES, Indices, Shape

CONTENDERS["layer"] = ("layer", "Layer")
NAMES = ("layer", "tensorweir", "nixl", "nixl-tuned")
FORMS = ("N x 5", "N x 3", "get_xfer_descs", "N x 3, shuffled", "tuples")
PREPARED, REQUESTS = 8_000_000, 25


def by_index(endpoint: Any, shape: Shape, direction: str) -> Move:
    return type(endpoint).prepare(endpoint, shape, direction)


def by_list(endpoint: Any, shape: Shape, direction: str, tuples: bool = False) -> Move:
    if not hasattr(endpoint, "agent"):
        return by_index(endpoint, shape, direction)
    agent, size = endpoint.agent, shape.block_bytes

    def descs(addresses: Indices, indices: Indices) -> Any:
        if shape.one_by_one:
            return agent.get_xfer_descs([(int(addresses[0] + indices[0] * size), size, 0)], "DRAM")
        starts = (addresses[:, None] + indices * size).ravel()
        if tuples:
            return agent.get_xfer_descs([(start, size, 0) for start in starts.tolist()], "DRAM")
        rows = np.zeros((len(starts), 3), np.int64)
        rows[:, 0], rows[:, 1] = starts, size
        return agent.get_xfer_descs(rows, "DRAM")

    def move(remote: Indices, local: Indices) -> Any:
        lists = descs(endpoint.addresses, local), descs(endpoint.remote_addresses, remote)
        return endpoint.run(agent.initialize_xfer(direction.upper(), *lists, endpoint.peer))

    return move


workers = functools.cache(ThreadPoolExecutor)


def by_threads(endpoint: Any, shape: Shape, direction: str) -> Move:
    one, pool = by_index(endpoint, shape, direction), workers(shape.threads)
    return lambda *sides: [*pool.map(one, *(np.array_split(it, REQUESTS) for it in sides))][-1]


class Case(NamedTuple):
    shape: Shape
    direction: str
    style: Callable[[Any, Shape, str], Move]


SERVING, SMALL = SHAPES["serving"], SHAPES["latency"]
CASES = {
    "vllm": Case(SERVING, "read", by_index),
    "unprepared": Case(SERVING, "read", by_list),
    "tuples": Case(SERVING, "read", functools.partial(by_list, tuples=True)),
    "sglang": Case(replace(SERVING, threads=4), "write", by_threads),
    "small": Case(SMALL, "read", by_index),
    "small-list": Case(SMALL, "read", by_list),
}


def adopt(side: Side, case: str) -> None:
    side.endpoint.prepare = functools.partial(CASES[case].style, side.endpoint)


def time_preparing(side: Side, form: str) -> float:
    """The seconds from descriptors in this form to a prepared list of the owner's memory."""
    endpoint, size = side.endpoint, 64
    agent, each = endpoint.agent, PREPARED // len(endpoint.remote_addresses)
    if form == "N x 5":
        descs: Any = np.array([(start, size, 0, size, each) for start in endpoint.remote_addresses])
    else:
        descs = np.zeros((PREPARED, 3), np.int64)
        descs[:, 0] = (endpoint.remote_addresses[:, None] + np.arange(each) * size).ravel()
        descs[:, 1] = size
    if form == "N x 3, shuffled":
        np.random.default_rng().permuted(rows := descs[:, 0].reshape(-1, each), axis=1, out=rows)
    elif form == "tuples":
        descs = [(start, size, 0) for start in descs[:, 0].tolist()]
    start = time.perf_counter()
    listed = agent.get_xfer_descs(descs, "DRAM") if form == "get_xfer_descs" else descs
    prepared = agent.prep_xfer_dlist(endpoint.peer, listed, "DRAM")
    seconds = time.perf_counter() - start
    prepared.release()
    return seconds


def connect(stack: ExitStack, names: list[str], setting: str, shape: Shape) -> dict[str, Pair]:
    pairs = {}
    for name in names:
        pairs[name] = Pair(stack, name, setting, shape)
        with pairs[name].turn():
            pairs[name].connect()
    return pairs


def race(pairs: dict[str, Pair], setting: str, case: str, rounds: int) -> list[str]:
    cell, names, rng = Cell(setting, *CASES[case][:2]), list(pairs), np.random.default_rng()
    for number in range(rounds):
        for name in names:
            with pairs[name].turn():
                pairs[name].caller.call(adopt, case)
            cell.seconds.setdefault(name, []).extend(take_turn(pairs[name], cell, rng, number == 0))
        names = names[1:] + names[:1]
    median = {name: statistics.median(seconds) for name, seconds in cell.seconds.items()}
    figures = [f"{cell.median(name):.2f}" for name in pairs]
    ratios = [f"{median[name] / median['layer']:.2f}x" for name in pairs if name != "layer"]
    return [setting, case, cell.unit, *figures, *ratios]


def race_preparing(names: list[str], forms: list[str], rounds: int) -> str:
    rows = []
    with ExitStack() as stack:
        pairs = connect(stack, [it for it in names if it in ("layer", "nixl")], "plain", SERVING)
        for form in forms:
            seconds: dict[str, list[float]] = {name: [] for name in pairs}
            for name in [*pairs] * rounds:
                with pairs[name].turn():
                    seconds[name].append(pairs[name].caller.call(time_preparing, form))
            rows.append([form, *(f"{statistics.median(it) * 1e3:.2f}" for it in seconds.values())])
    return _table([f"ms to prepare {PREPARED:,} descriptors", *pairs], rows, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    filters = {"settings": SETTINGS, "cases": (*CASES, "prepare"), "rivals": NAMES[1:]}
    for flag, choices in (filters | {"forms": FORMS}).items():
        parser.add_argument(f"--{flag}", nargs="*", choices=choices, default=list(choices))
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    arguments = parser.parse_args()
    isolate()
    importlib.import_module("torch")  # Once, for all the processes that are forked from this one.
    names, rows = ["layer", *arguments.rivals], []
    cases = [case for case in CASES if case in arguments.cases]
    for setting in arguments.settings:
        for shape in dict.fromkeys(CASES[case].shape for case in cases):
            with ExitStack() as stack:
                pairs = connect(stack, names, setting, shape)
                for case in (case for case in cases if CASES[case].shape == shape):
                    rows.append(race(pairs, setting, case, arguments.rounds))
                    print(*rows[-1], file=sys.stderr)
    if rows:
        versus = [f"vs {name}" for name in arguments.rivals]
        print(_table(["setting", "case", "unit", *names, *versus], rows, 3))
    if "prepare" in arguments.cases:
        print(race_preparing(names, arguments.forms, arguments.rounds))


if __name__ == "__main__":
    main()
