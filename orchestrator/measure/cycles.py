"""A job that collects data and then learns from it goes in cycles of steps. Only whole cycles have its true rate."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from orchestrator.spec.report import Step

RARE_GENERATION = 20
"""Generation that has not come again after this many times its length is a small part of the run, or the set-up."""


def partial_cycles(steps: Sequence[Step], paused: Collection[int] = ()) -> set[int]:
    """Return the indices of the steps to leave out, so that the rest are whole cycles.

    A cycle starts with a step that generates. If that step is among the `paused`, its whole cycle goes with it.
    """
    starts = [index for index, step in enumerate(steps) if step.generation_s]
    if len(starts) < 2:
        return set()
    cycles = [list(range(start, following)) for start, following in pairwise(starts)]
    ends = [*range(starts[-1], len(steps)), *range(starts[0])]
    if all(len(cycle) == len(ends) for cycle in cycles):  # The steps at the two ends make up one more.
        cycles.append(ends)
    kept = {index for cycle in cycles if cycle[0] not in paused for index in cycle}
    return set(range(len(steps))) - kept if kept else set()
