"""Times Tensorweir, NIXL, Mooncake and bare C, moving blocks of tensors between two processes.

Contenders take turns within each round, so that a machine's changing speed affects them alike.
Every transfer has fresh random indices, is timed from the index arrays to completion, and has its
bytes checked. The table gives medians.

settings:
  pool    same host; Tensorweir's tensors are from its pool (bare: one copy, huge pages)
  plain   same host; all tensors are from torch.empty (bare: a 1 MiB shared ring)
  tcp     loopback TCP; all tensors are from torch.empty (bare: one socket)

`nixl` has UCX's defaults and `nixl-tuned` the fastest options that we found; each target is judged
against `nixl`, and against the faster of the two. `unregistered` is Tensorweir with a plain tensor
as the local side. The shape `footprint` measures Tensorweir's memory for a peer, idle CPU and
planning time.
"""

import argparse
import importlib
import itertools
import json
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import footprint
from contenders import CONTENDERS, competes
from processes import AbsentError, ContenderError, Pair, Side, isolate
from report import Cell, Report
from workloads import DIRECTIONS, SETTINGS, SHAPES, Shape

# Short transfers are repeated within a turn, until either of these is reached.
TURN_S = 0.02
TURN_TRANSFERS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add_filter(flag: str, choices: Collection[str]) -> None:
        def parse(text: str) -> list[str]:
            names = text.split(",")
            if unknown := [name for name in names if name not in choices]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not in {','.join(choices)}")
            return [name for name in choices if name in names]

        text = f"any of {','.join(choices)} (default: all)"
        parser.add_argument(flag, type=parse, default=list(choices), metavar="A,B", help=text)

    add_filter("--settings", SETTINGS)
    add_filter("--shapes", [*SHAPES, "footprint"])
    add_filter("--contenders", CONTENDERS)
    add_filter("--directions", DIRECTIONS)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def take_turn(pair: Pair, cell: Cell, rng: np.random.Generator, first: bool) -> list[float]:
    """Warms a contender up, in full on its first turn, and returns its times."""
    shape = cell.shape
    seconds: list[float] = []
    with pair.turn():
        warm_up = shape.count if first else max(1, shape.count // 8)
        pair.transfer(shape, cell.direction, shape.select(rng, warm_up))
        calls = shape.count if shape.one_by_one else 1
        while len(seconds) < TURN_TRANSFERS and sum(seconds) * calls < TURN_S:
            seconds.append(pair.transfer(shape, cell.direction, shape.select(rng)))
    return seconds


def race(
    setting: str,
    shapes: Sequence[Shape],
    arguments: argparse.Namespace,
    rng: np.random.Generator,
    report: Report,
) -> None:
    """Measures shapes that have the same tensors, with one pair of processes for a contender."""
    with ExitStack() as stack:
        pairs: dict[str, Pair] = {}
        for name in arguments.contenders:
            if name in report.absent or not any(competes(name, setting, s) for s in shapes):
                continue
            try:
                pairs[name] = Pair(stack, name, setting, shapes[0])
            except AbsentError as error:
                report.absent[name] = str(error)
                continue
            with pairs[name].turn():
                pairs[name].connect()

        for shape, direction in itertools.product(shapes, arguments.directions):
            print(f"{setting} {shape.name} {direction}", file=sys.stderr)
            cell = Cell(setting, shape, direction)
            names = [name for name in pairs if competes(name, setting, shape)]
            for number in range(arguments.rounds):
                for name in names:
                    seconds = take_turn(pairs[name], cell, rng, first=number == 0)
                    cell.seconds.setdefault(name, []).extend(seconds)
                names = names[1:] + names[:1]
            report.cells.append(cell)

        for pair in pairs.values():
            with pair.turn():
                for process in pair.processes:
                    process.call(Side.check_untouched)


def run(arguments: argparse.Namespace, report: Report) -> None:
    importlib.import_module("torch")  # Once, for all the processes that are forked from this one.
    rng = np.random.default_rng()
    shapes = [SHAPES[name] for name in arguments.shapes if name in SHAPES]
    for setting in arguments.settings:
        for _, group in itertools.groupby(shapes, lambda shape: shape.tensors):
            race(setting, list(group), arguments, rng, report)
        if "footprint" in arguments.shapes and "tensorweir" in arguments.contenders:
            try:
                report.costs += footprint.measure(setting, rng)
            except AbsentError as error:
                report.absent["tensorweir"] = str(error)


def main() -> None:
    arguments = parse_arguments()
    isolate()
    report = Report(arguments.contenders)
    try:
        run(arguments, report)
    except ContenderError as error:
        sys.exit(str(error))
    finally:
        print(report.text())
        if arguments.json:
            arguments.json.write_text(json.dumps(report.json(), indent=1) + "\n")


if __name__ == "__main__":
    main()
