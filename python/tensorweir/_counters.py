"""Bytes, transfers and errors for each path."""

from . import _native
from ._table import Table


class Counters(Table[_native.CounterRow]):
    """A row for each role and path. Prints as a table."""


def counters() -> Counters:
    """What this process has moved so far, over all its engines."""
    return Counters(*_native.counters())
