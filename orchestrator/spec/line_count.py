"""What one line did in one step, apart from taking time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

Place = tuple[str, int]
"""A file, and a line."""


class Operand(NamedTuple):
    """A variable that a line reads, and that holds tensors."""

    name: str
    size: int
    """Their elements."""
    made_at: Place | None


@dataclass
class LineCount:
    place: Place
    caller: Place | None
    """The line that was running when this one first did."""
    runs: int = 0
    operands: tuple[Operand, ...] = ()
    """As they were when it first ran."""
    gathers: bool = False
    """Whether it gathers from all ranks, itself or in what it calls."""
    fingerprint: str | None = None
    """Some of its operands' values, by which ranks are compared. It is not stored."""
    repeated: bool = False
    """Whether its operands are the same on all ranks."""

    def leads_to(self) -> list[Place]:
        """Return the lines that called it, or made its operands."""
        return [place for place in (self.caller, *(operand.made_at for operand in self.operands)) if place]

    def renamed(self, name: Callable[[Place], Place]) -> "LineCount":
        operands = [operand._replace(made_at=operand.made_at and name(operand.made_at)) for operand in self.operands]
        return replace(self, place=name(self.place), caller=self.caller and name(self.caller), operands=tuple(operands))


def leading_to(counts: Sequence[LineCount], places: Iterable[Place]) -> list[LineCount]:
    """Return the counts of these lines and of all that lead to them, in their order."""
    by_place = {count.place: count for count in counts}
    found = set()
    waiting = list(places)
    while waiting:
        place = waiting.pop()
        if place in by_place and place not in found:
            found.add(place)
            waiting += by_place[place].leads_to()
    return [count for count in counts if count.place in found]
