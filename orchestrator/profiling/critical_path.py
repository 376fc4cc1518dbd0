"""Follows one step across the ranks, so that a wait is charged to what the awaited rank was doing.

The walk goes from the step's end back to its start. It stays on a rank while that works. Where the rank waits while
another still works, it moves to the one that was last to arrive. A collective thus keeps only the time in which all
ranks were in it. Times are counted back from each rank's own end of the step, so no clocks need agree.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from orchestrator.profiling.stacks import INTERVAL_S
from orchestrator.spec.profile import Sample

LEAST_LATENESS_S = 1.5 * INTERVAL_S
"""Ranks that arrive together can seem a sample apart."""


class _Stretch(NamedTuple):
    """Samples in a row in which a rank only waited, or only worked. Its times are seconds before the step's end."""

    nearest_s: float
    furthest_s: float
    waits: bool
    samples: list[Sample]

    def between(self, nearest_s: float, furthest_s: float) -> Iterator[Sample]:
        """Yield its samples, each cut down to its part between these times."""
        at_s = self.nearest_s
        for sample in self.samples:
            inside_s = min(at_s + sample.seconds, furthest_s) - max(at_s, nearest_s)
            if inside_s > 0:
                yield sample.scaled(inside_s / sample.seconds)
            at_s += sample.seconds


def critical_path(
    ranks: Sequence[Sequence[Sample]], last_rank: int, waits: Callable[[Sample], bool]
) -> Iterator[tuple[int, Sample]]:
    """Yield the samples that held up a step, each with its rank. The walk begins on `last_rank`."""
    stretches = [_stretches(samples, waits) for samples in ranks]
    rank, at_s = last_rank, 0.0
    while stretches[rank] and at_s < stretches[rank][-1].furthest_s:
        stretch = stretches[rank][_index_at(stretches[rank], at_s)]
        until_s, next_rank = stretch.furthest_s, rank
        if stretch.waits:
            until_s, next_rank = min(_arrivals(stretches, at_s, until_s), default=(until_s, rank))
        for sample in stretch.between(at_s, until_s):
            yield rank, sample
        rank, at_s = next_rank, until_s


def _stretches(samples: Sequence[Sample], waits: Callable[[Sample], bool]) -> list[_Stretch]:
    stretches = []
    at_s = 0.0
    for is_wait, group in groupby(reversed(samples), key=waits):
        in_a_row = list(group)
        furthest_s = at_s + sum(sample.seconds for sample in in_a_row)
        stretches.append(_Stretch(at_s, furthest_s, is_wait, in_a_row))
        at_s = furthest_s
    return stretches


def _index_at(stretches: list[_Stretch], at_s: float) -> int:
    return bisect_right(stretches, at_s, key=lambda stretch: stretch.furthest_s)


def _arrivals(ranks: list[list[_Stretch]], nearest_s: float, furthest_s: float) -> Iterator[tuple[float, int]]:
    """Yield when each rank that worked for long between these times last did so, and that rank."""
    for rank, stretches in enumerate(ranks):
        for stretch in stretches[_index_at(stretches, nearest_s) :]:
            if stretch.nearest_s >= furthest_s:
                break
            arrival_s = max(stretch.nearest_s, nearest_s)
            if not stretch.waits and min(stretch.furthest_s, furthest_s) - arrival_s > LEAST_LATENESS_S:
                yield arrival_s, rank
                break
