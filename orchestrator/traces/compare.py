"""Says what changed between two traces."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from orchestrator.spec.note import Note
from orchestrator.traces.answer import TraceAnswer
from orchestrator.traces.sites import LEAST_SHARE, kernels_by_operator

_MOST_CHANGES = 8
_SMALLEST_CHANGE = 0.01
"""Two runs of the same job differ by this much, however even the steps of each are."""


@dataclass(frozen=True)
class Change:
    """The seconds of a step that something took before and after."""

    name: str
    before_s: float
    after_s: float


@dataclass(frozen=True)
class TraceComparison:
    before: TraceAnswer
    after: TraceAnswer
    ratio: float | None
    """Steps a second, after over before. None unless both traces mark their steps."""
    ratio_low: float | None
    ratio_high: float | None
    verdict: str
    """faster, slower or inconclusive."""
    parts: tuple[Change, ...]
    """Compute and each cause."""
    sites: tuple[Change, ...]
    kernels: tuple[Change, ...]
    warnings: tuple[Note, ...]

    def trips(self, fail_below: float | None) -> bool:
        """Return whether the steps are slower by more than the gate allows, and no interval shows that to be noise."""
        may_be_noise = self.ratio_high is not None and self.ratio_high >= 1
        return bool(fail_below and self.ratio and self.ratio < fail_below and not may_be_noise)


def compare(before: TraceAnswer, after: TraceAnswer) -> TraceComparison:
    warnings = tuple(_doubts(before, after))
    ratio = before.step_s / after.step_s if before.steps and after.steps else None
    margin = _margin(_step_times_s(before), _step_times_s(after))
    low, high = (ratio / margin, ratio * margin) if ratio and margin else (None, None)
    verdict = "inconclusive"
    if low and low > 1:
        verdict = "faster"
    elif high and high < 1:
        verdict = "slower"
    if not ratio:  # One side's figures are for a step, or neither's are.
        return TraceComparison(before, after, None, None, None, verdict, (), (), (), warnings)
    old, new = before.timelines[0].timeline, after.timelines[0].timeline
    if old.is_blind or new.is_blind or before.on_gpu != after.on_gpu:  # A host's time is no part of a device's.
        return TraceComparison(before, after, ratio, low, high, verdict, (), (), (), warnings)

    least_s = LEAST_SHARE * max(before.step_s, after.step_s)
    return TraceComparison(
        before,
        after,
        ratio,
        low,
        high,
        verdict,
        parts=tuple(part for part in _changes(_parts(before), _parts(after)) if part.before_s + part.after_s > least_s),
        # A line on one side would be an operator on the other, so every site would seem to have moved.
        sites=_largest(_changes(_sites(before), _sites(after)), least_s) if old.has_stacks == new.has_stacks else (),
        kernels=_largest(_changes(_kernels(before), _kernels(after)), least_s),
        warnings=warnings,
    )


def _doubts(before: TraceAnswer, after: TraceAnswer) -> Iterator[Note]:
    if not (before.steps and after.steps):
        yield Note("trace.no_steps_to_compare")
    old, new = _setup(before), _setup(after)
    differences = tuple((name, old[name], new[name]) for name in old if old[name] != new[name])
    if differences:
        yield Note("trace.unlike", differences=differences)


def _setup(answer: TraceAnswer) -> dict[str, object]:
    return {
        "GPU": answer.gpu,
        "ranks": answer.world_size or 1,
        "kernels recorded": answer.on_gpu,
        "stacks recorded": answer.timelines[0].timeline.has_stacks,
    }


def _step_times_s(answer: TraceAnswer) -> np.ndarray:
    """Return the first rank's steps. The ranks move together, so the others' are no further evidence."""
    return answer.timelines[0].timeline.steps.times_s


def _margin(before_s: np.ndarray, after_s: np.ndarray) -> float | None:
    """Return the factor of the 95% interval of the ratio of two mean steps, by Welch's method on their logarithms."""
    if min(len(before_s), len(after_s)) < 2:
        return None
    variances = [times.var(ddof=1) / len(times) / times.mean() ** 2 + 1e-18 for times in (before_s, after_s)]
    degrees_of_freedom = sum(variances) ** 2 / sum(
        variance**2 / (len(times) - 1) for variance, times in zip(variances, (before_s, after_s), strict=True)
    )
    return math.exp(math.hypot(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(sum(variances)), _SMALLEST_CHANGE))


def _parts(answer: TraceAnswer) -> dict[str, float]:
    parts = {"compute": answer.compute_s}
    for cause in {cause for rank in answer.timelines for cause in rank.costs["cause"]}:
        parts[cause or "unexplained"] = fmean(rank.cost_s(cause) for rank in answer.timelines)
    return parts


def _sites(answer: TraceAnswer) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for site in answer.sites:
        seconds[f"{site.place or site.code} ({site.kind})"] += site.saves_s
    return seconds


def _kernels(answer: TraceAnswer) -> dict[str, float]:
    return {kernels.operator or "": kernels.time_s for kernels in kernels_by_operator(answer.timelines, None)}


def _changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[Change]:
    """Pair the seconds by name, with the largest change first."""
    changes = [Change(name, before.get(name, 0.0), after.get(name, 0.0)) for name in sorted({*before, *after})]
    return sorted(changes, key=lambda change: -abs(change.after_s - change.before_s))


def _largest(changes: list[Change], least_s: float) -> tuple[Change, ...]:
    return tuple(change for change in changes[:_MOST_CHANGES] if abs(change.after_s - change.before_s) >= least_s)
