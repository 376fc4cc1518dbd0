"""Finds the ranks that the others wait for.

All ranks' steps take equally long, since they meet in each. A slow rank shows in how little of its step it waits.
"""

import math
from collections.abc import Mapping

from orchestrator.recording.joining import Joined
from orchestrator.recording.lines import Sampled, Work, growth
from orchestrator.spec.record import SlowRank

LEAST_SHARE = 0.1
"""A rank is slow if it is late by this share of a step, and by more than chance."""
LINE_SHARE = 0.4
"""A line is named if it has this share of the lateness."""


def slow_ranks(joined: Joined, sampled: Sampled) -> list[SlowRank]:
    """Return the slow ranks of one start, the slowest first. A pipeline's stages differ by design, so it has none.

    Where the run's speed changed, a rank must also be slow in its first or its last part, and is told as it was in
    the first. What came and went, or came on top, is a slow-down.
    """
    if joined.about.get("pipeline_parallel", 1) > 1:
        return []
    found = _among(sampled.whole, joined, sampled)
    if not sampled.parts:
        return found
    at_the_ends = {slow.rank: slow for part in (-1, 0) for slow in _among(sampled.parts[part], joined, sampled)}
    return [at_the_ends[slow.rank] for slow in found if slow.rank in at_the_ends]


def _among(works: Mapping[int, Work], joined: Joined, sampled: Sampled) -> list[SlowRank]:
    if len(works) < 2:
        return []
    step_s = next(iter(works.values())).step_s
    own_s = {rank: work.own_s for rank, work in works.items()}
    late = stand_out(own_s, {rank: work.error_s for rank, work in works.items()}, LEAST_SHARE * step_s)
    typical = works[_median_rank(own_s)]
    found = []
    for rank, late_s in late.items():
        line = sampled.culprit(growth(typical.lines, works[rank].lines, with_waits=False), LINE_SHARE * late_s)
        found.append(SlowRank(rank, joined.facts[rank]["node"], late_s, step_s, **sampled.located(line)))
    return found


def stand_out(seconds: Mapping[int, float], errors_s: Mapping[int, float], least_s: float) -> dict[int, float]:
    """Return by how much each rank exceeds the median rank, for those that do so surely and by `least_s`.

    The largest of n errors is about sqrt(2 ln n) standard errors, so the bar rises with the ranks.
    """
    typical = _median_rank(seconds)
    standard_errors = 2 + math.sqrt(2 * math.log(len(seconds)))
    excesses = {}
    for rank in sorted(seconds, key=seconds.__getitem__, reverse=True):
        excess_s = seconds[rank] - seconds[typical]
        if excess_s > max(least_s, standard_errors * math.hypot(errors_s[rank], errors_s[typical])):
            excesses[rank] = excess_s
    return excesses


def _median_rank(seconds: Mapping[int, float]) -> int:
    """Return the rank with the median time, and of two the quicker."""
    return sorted(seconds, key=seconds.__getitem__)[(len(seconds) - 1) // 2]
