"""Results, the targets that they are held to, and their text and JSON forms."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from workloads import Shape


class Target(NamedTuple):
    """A multiple of NIXL's best speed or, where one is given, a share of the bare baseline's."""

    nixl: float
    bare: float | None = None

    def __str__(self) -> str:
        return f"{self.nixl:g}x" + (f" or {self.bare:.0%}" if self.bare else "")


_COLUMN = {"latency": 0, "512b": 1, "4k": 2, "16k": 2, "serving": 2, "128k": 3, "bulk": 3}
_TARGETS = {
    "pool": (Target(2), Target(20), Target(3), Target(2)),
    "plain": (Target(1), Target(10), Target(2), Target(1.25, 0.85)),
    "tcp": (Target(1), Target(10), Target(2, 0.85), Target(1.25, 0.85)),
}
_RIVALS = {"nixl": ["nixl"], "best_nixl": ["nixl", "nixl-tuned"], "bare": ["bare"]}
_VERDICTS = {True: "met", False: "MISSED", None: "-"}


@dataclass
class Cell:
    """Every contender's times for one setting, shape and direction."""

    setting: str
    shape: Shape
    direction: str
    seconds: dict[str, list[float]] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return "us" if self.shape.one_by_one else "GB/s"

    @property
    def target(self) -> Target:
        return _TARGETS[self.setting][_COLUMN[self.shape.name]]

    def median(self, contender: str) -> float | None:
        """In `unit`."""
        if contender not in self.seconds:
            return None
        shape, seconds = self.shape, statistics.median(self.seconds[contender])
        if shape.one_by_one:
            return seconds * 1e6
        return shape.tensors * shape.count * shape.block_bytes / seconds / 1e9

    def speedup(self, rival: str) -> float | None:
        """Tensorweir's speed over that of the fastest contender that stands for `rival`."""
        medians = {name: statistics.median(seconds) for name, seconds in self.seconds.items()}
        theirs = [medians[name] for name in _RIVALS[rival] if name in medians]
        return min(theirs) / medians["tensorweir"] if theirs and "tensorweir" in medians else None

    def met(self, nixl: str = "best_nixl") -> bool | None:
        """None if that depends on a contender that did not run."""
        bars = [(self.speedup(nixl), self.target.nixl)]
        if self.target.bare:
            bars.append((self.speedup("bare"), self.target.bare))
        if any(speedup is not None and speedup >= bar for speedup, bar in bars):
            return True
        return None if any(speedup is None for speedup, _ in bars) else False


@dataclass
class Cost:
    """A figure that must stay within a limit."""

    setting: str
    name: str
    value: float
    limit: float
    unit: str

    def met(self) -> bool:
        return self.value <= self.limit


@dataclass
class Report:
    contenders: Sequence[str]
    cells: list[Cell] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        parts = [self._speeds()] if self.cells else []
        if self.costs:
            rows = [
                [c.setting, c.name, c.unit, f"{c.value:.2f}", f"{c.limit:g}", _VERDICTS[c.met()]]
                for c in self.costs
            ]
            parts.append(_table(["setting", "cost", "unit", "tensorweir", "limit", ""], rows, 3))
        parts += [f"{name} is absent: {reason}" for name, reason in self.absent.items()]
        verdicts = [cell.met() for cell in self.cells] + [cost.met() for cost in self.costs]
        met, missed, unknown = (verdicts.count(verdict) for verdict in _VERDICTS)
        parts.append(f"Against the best NIXL: {met} met, {missed} missed, {unknown} not judged.")
        return "\n\n".join(parts)

    def json(self) -> dict[str, Any]:
        cells = [
            {
                "setting": cell.setting,
                "shape": cell.shape.name,
                "direction": cell.direction,
                "unit": cell.unit,
                "medians": {name: cell.median(name) for name in cell.seconds},
                "speedup": {name: cell.speedup(name) for name in _RIVALS},
                "target": cell.target._asdict(),
                "met": {name: cell.met(name) for name in ("nixl", "best_nixl")},
                "seconds": cell.seconds,
            }
            for cell in self.cells
        ]
        costs = [asdict(cost) | {"met": cost.met()} for cost in self.costs]
        return {"transfers": cells, "costs": costs, "absent": self.absent}

    def _speeds(self) -> str:
        names = [name for name in self.contenders if any(name in c.seconds for c in self.cells)]
        ratios = ["vs nixl", "vs best nixl", "vs bare"]
        header = ["setting", "shape", "", "unit", *names, *ratios, "target", "nixl", "best"]
        rows = [
            [
                *(cell.setting, cell.shape.label, cell.direction, cell.unit),
                *(_figure("{:.2f}", cell.median(name)) for name in names),
                _figure("{:.2f}x", cell.speedup("nixl")),
                _figure("{:.2f}x", cell.speedup("best_nixl")),
                _figure("{:.0%}", cell.speedup("bare")),
                *(str(cell.target), _VERDICTS[cell.met("nixl")], _VERDICTS[cell.met()]),
            ]
            for cell in self.cells
        ]
        return _table(header, rows, 4)


def _figure(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def _table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            text.ljust(widths[i]) if i < text_columns else text.rjust(widths[i])
            for i, text in enumerate(row)
        ).rstrip()
        for row in (header, *rows)
    )
