"""Rows that print as a table."""

from collections.abc import Iterable
from typing import TypeVar

Row = TypeVar("Row")


class Table(list[Row]):
    def __init__(self, rows: Iterable[Row], table: str) -> None:
        super().__init__(rows)
        self._table = table

    def __repr__(self) -> str:
        return self._table
