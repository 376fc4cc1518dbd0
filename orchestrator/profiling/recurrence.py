"""Prices one kind of recurring work from the seconds that it took in each step. It is arithmetic alone.

Steps belong to rhythms, such as every epoch or every 1,000 steps, whose true periods are known. A step can belong to
several: the end of every third epoch is the end of an epoch too. So rhythms are priced from the most frequent to the
rarest, each from the steps in which it is the rarest, less what the others cost. Every price is a weighted sum of the
steps' seconds, and the same weights then charge the work to lines of source.

Work in any other step gets the period that its gaps show. What happened only once is never taken to recur: it is
reported with the shortest period that it could have, for the intervals to hold.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from orchestrator.spec.recurring import Basis, Work

Weights = dict[int, float]
"""By the index of a step: the seconds that one second of its recurring work adds to every step of the run."""

ONCE_ERROR, LEAST_ERROR = 0.25, 0.1
"""The relative error of a time that was taken once, and the least of any mean, since a machine's speed wanders."""
COLD = 1.15
"""A first validation or checkpoint that takes this much longer than any other was also tracing and importing."""
STALL = 1.5
"""A lone sighting that takes this much longer than any other, and a step more, met a stall."""
START = 0.1
"""What happens once within this first share of the steps is part of the start."""


class Rhythm(NamedTuple):
    """Steps that come round with a known period."""

    basis: Basis
    period: float
    steps: Sequence[int]
    file: str | None = None
    line: int | None = None


class Priced(NamedTuple):
    work: list[Work]
    weights: Weights
    steps_of: list[int]
    """For each of `work`, the step that shows it best."""


def price_kind(
    kind: str,
    seconds: Mapping[int, float],
    rhythms: Sequence[Rhythm],
    loose: Collection[int],
    step_count: int,
    usual_s: float,
) -> Priced:
    """Price a kind of work that took `seconds` in each step, in a run of `step_count` steps of about `usual_s`.

    `loose` are the steps that hold such work and belong to none of the `rhythms`.
    """
    priced = Priced([], defaultdict(float), [])
    ordered = sorted(rhythms, key=lambda rhythm: rhythm.period)
    rarest = {step: index for index, rhythm in enumerate(ordered) for step in rhythm.steps}
    estimators: list[Weights] = []
    for index, rhythm in enumerate(ordered):
        own = [step for step in rhythm.steps if rarest[step] == index]
        alone = {step: _less_others(step, ordered[:index], estimators) for step in own}
        estimators.append(_price_rhythm(priced, kind, rhythm, alone, seconds, usual_s))

    by_gaps, lone = _by_gaps(sorted(loose), seconds, step_count, is_pause=kind == "pause")
    if by_gaps:
        _price_rhythm(priced, kind, by_gaps, {step: {step: 1.0} for step in by_gaps.steps}, seconds, usual_s)
    for step in lone:
        priced.work.append(Work(kind, "once", max(step, step_count - step), seconds[step], 1))
        priced.steps_of.append(step)
    return priced._replace(weights=dict(priced.weights))


def _less_others(step: int, others: Sequence[Rhythm], estimators: Sequence[Weights]) -> Weights:
    """Return the weights that give a step's seconds, less the cost of those of the other rhythms that it is in."""
    weights: Weights = defaultdict(float, {step: 1.0})
    for rhythm, estimator in zip(others, estimators, strict=True):
        if step in rhythm.steps:
            for other_step, weight in estimator.items():
                weights[other_step] -= weight
    return weights


def _price_rhythm(
    priced: Priced, kind: str, rhythm: Rhythm, alone: dict[int, Weights], seconds: Mapping[int, float], usual_s: float
) -> Weights:
    """Add a rhythm's work to `priced`, and return the weights that give its seconds. `alone` gives each sighting's."""
    sightings = {step: _weighted_sum(weights, seconds) for step, weights in alone.items()}
    if not sightings:
        return {}
    order = list(sightings)
    odd = _odd_one(kind, sightings, usual_s)
    odd_s = 0.0 if odd is None else sightings.pop(odd)

    estimator: Weights = defaultdict(float)
    for step in sightings:
        for other_step, weight in alone[step].items():
            estimator[other_step] += weight / len(sightings)
    for step, weight in estimator.items():
        priced.weights[step] += weight / rhythm.period

    each_s = statistics.fmean(sightings.values())
    error_s = _error_s(list(sightings.values()), estimator, seconds, len(order)) / rhythm.period
    priced.work.append(Work(kind, rhythm.basis, rhythm.period, each_s, len(order), error_s, rhythm.file, rhythm.line))
    priced.steps_of.append(max(sightings, key=sightings.__getitem__))
    if odd is not None and not _was_cold(kind, odd, order, each_s):
        turns = max(order.index(odd) + 1, len(order) - order.index(odd))
        priced.work.append(Work(kind, "once", turns * rhythm.period, odd_s - each_s, 1))
        priced.steps_of.append(odd)
    return estimator


def _odd_one(kind: str, sightings: Mapping[int, float], usual_s: float) -> int | None:
    """Return the step of the one sighting, if any, that took too long to stand for the others."""
    if len(sightings) < 2:
        return None
    second, longest = sorted(sightings, key=sightings.__getitem__)[-2:]
    longest_s, second_s = sightings[longest], sightings[second]
    if kind != "pause" and second_s <= 0 and len(sightings) <= 3:  # No stall looks like a validation or a checkpoint.
        return None
    if _was_cold(kind, longest, list(sightings), second_s) and longest_s > COLD * second_s:
        return longest
    return longest if longest_s > STALL * max(0.0, second_s) + usual_s else None


def _was_cold(kind: str, step: int, order: Sequence[int], others_s: float) -> bool:
    return kind != "pause" and step == order[0] and others_s > 0


def _error_s(sightings: Sequence[float], estimator: Weights, seconds: Mapping[int, float], seen: int) -> float:
    """Return half the width of the 95% interval of the sightings' mean, which `estimator` gives from `seconds`.

    A few sightings say little of their own spread, so each timing is taken to have an error in proportion to it.
    """
    share = ONCE_ERROR if seen == 1 else 2 * LEAST_ERROR
    assumed_s = share * math.hypot(*(weight * seconds.get(step, 0) for step, weight in estimator.items()))
    if len(sightings) < 2:
        return assumed_s
    observed_s = 2.5 * statistics.stdev(sightings) / math.sqrt(len(sightings))
    return max(assumed_s, math.hypot(observed_s, LEAST_ERROR * statistics.fmean(sightings)))


def _by_gaps(
    steps: Sequence[int], seconds: Mapping[int, float], step_count: int, is_pause: bool
) -> tuple[Rhythm | None, list[int]]:
    """Return the rhythm that the gaps between these steps show, or else those of them that may be one of a kind.

    Two pauses can be two stalls, so they count as a rhythm only if they are evenly spaced and about as long.
    """
    if not steps:
        return None, []
    period = (steps[-1] - steps[0]) / (len(steps) - 1) if len(steps) > 1 else 0
    has_stopped = step_count - steps[-1] > max(2.2 * period, step_count / 2)
    by_chance = is_pause and len(steps) == 2 and not _alike(steps, seconds)
    if len(steps) == 1 or has_stopped or by_chance:
        return None, [step for step in steps if step > START * step_count]
    shortest_period = step_count / (len(steps) + 1)  # With any shorter one, it would have been seen more often.
    return Rhythm("gaps", max(period, shortest_period), steps), []


def _alike(steps: Sequence[int], seconds: Mapping[int, float]) -> bool:
    first_gap, second_gap = (later - earlier for earlier, later in pairwise([0, *steps]))
    shorter_s, longer_s = sorted(seconds[step] for step in steps)
    return abs(first_gap - second_gap) <= 2 + 0.15 * second_gap and longer_s < 2 * shorter_s


def _weighted_sum(weights: Weights, seconds: Mapping[int, float]) -> float:
    return sum(weight * seconds.get(step, 0) for step, weight in weights.items())
