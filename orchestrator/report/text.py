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
        """Without the columns that hold nothing. `total` counts the rows that were left out too."""
        texts = [{name: "" if value is None else plain(value) for name, value in row.items()} for row in rows]
        header = tuple(name for name in (texts[0] if texts else ()) if any(row[name] for row in texts))
        return cls(header, tuple(tuple(row[name] for name in header) for row in texts), max(total - len(rows), 0))


def spaced(items: Sequence[T], most: int) -> list[T]:
    """What to show when there is too much: at most this many, evenly spaced, with both ends."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]
