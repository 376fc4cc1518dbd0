"""Tests whether a point's throughput changed by more than chance, and whether that fails `--fail-below`."""

import math
import warnings
from dataclasses import dataclass, replace

from scipy.stats import ttest_ind

from orchestrator.analysis.compare.points import Timed
from orchestrator.analysis.ratios import ALPHA, Ratio
from orchestrator.errors import InputError

_KINDS_OF_SAMPLE = {None, "samples", "images", "sequences", "frames"}
"""Units that all count samples, and so can be compared with each other."""


@dataclass(frozen=True)
class Match:
    before: Timed
    after: Timed
    ratio: Ratio | None
    """Throughput after, over before. None unless both ran."""
    p_slower: float | None = None
    """The one-sided p-value of the second run's being slower. None for single timings."""
    trips: bool = False

    @property
    def verdict(self) -> str:
        if self.ratio:
            return self.ratio.verdict
        if self.before.repeats:
            return "broken"
        if self.after.repeats:
            return "mended"
        return "not_run"


def match(before: Timed, after: Timed) -> Match:
    """Return a `Match` with the ratio of throughput after to before, and its interval if either point has repeats."""
    if before.samples_per_s is None or after.samples_per_s is None:
        return Match(before, after, None)
    if before.unit != after.unit and not {before.unit, after.unit} <= _KINDS_OF_SAMPLE:
        raise InputError(f"The first run counts {before.unit} and the second {after.unit}. Give both in one unit.")
    ratio = after.samples_per_s / before.samples_per_s
    if before.repeats == after.repeats == 1:
        return Match(before, after, Ratio(ratio))
    if len(set(before.logs)) == len(set(after.logs)) == 1:  # With no noise at all, any slowing is certain.
        return Match(before, after, Ratio(ratio, ratio, ratio), p_slower=float(ratio >= 1))
    return _tested(before, after, ratio)


def _tested(before: Timed, after: Timed, ratio: float) -> Match:
    """Run a two-sample t-test on the logarithms. Rounds of different runs share no drift, so nothing is paired.

    Unequal counts of repeats get Welch's test, since pooling would trust the longer run's noise for both. A single
    timing has no variance of its own, so it borrows the other run's.
    """
    pooled = before.repeats == after.repeats or min(before.repeats, after.repeats) == 1
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns of identical repeats.
        test = ttest_ind(after.logs, before.logs, equal_var=pooled)
    interval = test.confidence_interval(1 - ALPHA)
    half_width = min((interval.high - interval.low) / 2, 100)  # The limit keeps exp() finite.
    factor = math.exp(half_width)
    p_slower = test.pvalue / 2 if test.statistic < 0 else 1 - test.pvalue / 2
    return Match(before, after, Ratio(ratio, ratio / factor, ratio * factor), float(p_slower))


def gate(matches: list[Match], fail_below: float) -> list[Match]:
    """Mark each point that no longer runs, or whose ratio is below `fail_below` and slower by more than chance."""
    significant = _significantly_slower(matches)
    gated = []
    for index, point in enumerate(matches):
        if point.ratio is None:
            trips = point.verdict == "broken"
        else:
            is_single_timing = point.p_slower is None
            trips = point.ratio.value < fail_below and (is_single_timing or index in significant)
        gated.append(replace(point, trips=trips))
    return gated


def _significantly_slower(matches: list[Match]) -> set[int]:
    """Return the indices of the points that are slower by Holm's method.

    It keeps the chance that any point of an unchanged job trips within ALPHA. The smallest of n p-values must be
    under ALPHA / n, the next under ALPHA / (n - 1), and so on until one is not.
    """
    p_values = [(point.p_slower, index) for index, point in enumerate(matches) if point.p_slower is not None]
    slower = set()
    for rank, (p_slower, index) in enumerate(sorted(p_values)):
        two_sided = 2 * p_slower  # As in the intervals, so that only a point whose verdict is `slower` trips.
        if two_sided > ALPHA / (len(p_values) - rank):
            break
        slower.add(index)
    return slower
