"""Pieces of text with no markup, which the terminal and the page each lay out in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from orchestrator.analysis.labels import plain

T = TypeVar("T")


@dataclass(frozen=True)
class Line:
    text: str
    kind: Literal["plain", "good", "bad", "aside", "code"] = "plain"
    depth: int = 0


@dataclass(frozen=True)
class Block:
    """A subject and its answer on one line, with the details under them."""

    subject: str
    answer: str
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Grid:
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    left_out: int = 0

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, object]], total: int = 0) -> "Grid":
        """Build a table without the columns that hold nothing. `total` counts the rows that were left out too."""
        columns = {}
        for name in rows[0] if rows else ():
            cells = [_cell(row[name]) for row in rows]
            if any(cells):
                columns[name] = cells
        body = tuple(zip(*columns.values(), strict=True))
        return cls(tuple(columns), body, max(total - len(rows), 0))


def _cell(value: object) -> str:
    return "" if value is None else plain(value)


def spaced(items: Sequence[T], most: int) -> list[T]:
    """Choose at most `most` of the items to show, evenly spaced and with both ends."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]
