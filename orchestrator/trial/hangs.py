"""Says which ranks of a stuck job are where, and which of them the others wait for."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

P = TypeVar("P", bound=Hashable)

_WAITS = (
    "torch/autograd/",
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "tensorflow/python/eager/",
    "tensorflow/python/distribute/",
    "measure/peers.py",
)
_MOST_RANGES = 6


class Position(NamedTuple, Generic[P]):
    """Where one rank is."""

    place: P
    waiting: bool
    """Whether it is in a call that can wait for another rank."""
    steps: int = 0
    """How many it has finished, if that is known."""


class Group(NamedTuple, Generic[P]):
    ranks: tuple[int, ...]
    position: Position[P]
    awaited: bool
    """Whether the other ranks wait for these."""


def can_wait(file: str) -> bool:
    """Return whether a thread whose innermost frame is in this file may be waiting for another rank."""
    return any(part in file for part in _WAITS)


def grouped(positions: Mapping[int, Position[P]]) -> list[Group[P]]:
    """Return the ranks in groups that are at the same place, with those that the others wait for first.

    Those are the ranks outside any collective, while others are in one. But on a GPU a rank waits at whichever line
    next reads a result, and ranks can wait in different collectives. Then it is the ranks that are steps behind, or
    else the smallest group. If nothing tells the groups apart, none is named.
    """
    ranks_at = defaultdict(list)
    for rank in sorted(positions):
        ranks_at[positions[rank]].append(rank)
    suspects = [position for position in ranks_at if not position.waiting] or list(ranks_at)
    if len(suspects) == len(ranks_at):
        fewest_steps = min(position.steps for position in suspects)
        suspects = [position for position in suspects if position.steps == fewest_steps]
    if len(suspects) == len(ranks_at):
        most_ranks = max(len(ranks) for ranks in ranks_at.values())
        suspects = [position for position in suspects if len(ranks_at[position]) < most_ranks]
    groups = [Group(tuple(ranks), position, position in suspects) for position, ranks in ranks_at.items()]
    return sorted(groups, key=lambda group: not group.awaited)


def named(ranks: Iterable[int]) -> str:
    """Write `rank 3`, or `ranks 0-2, 4-7`."""
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and rank == ranges[-1][1] + 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return f"rank {ranges[0][0]}"
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_MOST_RANGES])
    more = sum(last - first + 1 for first, last in ranges[_MOST_RANGES:])
    return f"ranks {listed} and {more:,} more" if more else f"ranks {listed}"
