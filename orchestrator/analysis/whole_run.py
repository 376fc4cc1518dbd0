"""Judges the whole run: a point's steady steps, from all its trials, plus the work that recurs, from its one profile.

This gives the verdict that the report shows and the searches follow. A profile adds to what the trials measured, and
never overrules it: where the two disagree, or work was seen only once, the interval is stretched to hold either.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Curve, CurvePoint, WholeRun
from orchestrator.analysis.curves import CurveRows, numbers
from orchestrator.analysis.ratios import Ratio
from orchestrator.analysis.scaling import Timings, with_choices
from orchestrator.analysis.stored_profile import StoredProfile
from orchestrator.analysis.unseen import could_change, not_watched
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.note import Note

MOST_SHIFT = 1.1
"""A profile's few longest steps move the trials' mean by no more than this factor. The interval holds both means."""


@dataclass(frozen=True)
class _Profiled:
    """A point that has both successful trials and a profile."""

    point: CurvePoint
    profile: StoredProfile
    rows: np.ndarray
    rates: np.ndarray
    """For each trial of `rows`, the samples a second over a whole run. Copies on several ranks count once."""
    step_s: float
    samples_per_step: float
    distinct_share: float
    steady_range_s: tuple[float, float]
    """How much shorter and how much longer the steady step could be than it was taken to be."""

    @property
    def doubt_s(self) -> float:
        return sum(doubt.most_s for doubt in self.profile.doubts)

    @property
    def could_be_faster(self) -> float:
        return self.step_s / max(self.step_s - self.steady_range_s[0], self.step_s / 100)

    @property
    def could_be_slower(self) -> float:
        return 1 + (self.steady_range_s[1] + self.doubt_s) / self.step_s


class _Steps:
    """The columns of a table of trials that say what a step took and did."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self.timings = Timings(trials)
        self._step_s = numbers(trials, "step_time_s")
        self._timed_steps = numbers(trials, "steps")
        self._distinct_share = np.nan_to_num(numbers(trials, "distinct_share"), nan=1)

    def profiled(self, point: CurvePoint, rows: np.ndarray, profile: StoredProfile) -> _Profiled:
        steady_s = self._step_s[rows]
        steady_range_s = (0.0, 0.0)
        waits_are_modelled = bool(point.assumes) and point.workers > 1  # The profile's steps hold none.
        # A window is a small sample of uneven steps, and a seeded script repeats the same one.
        if profile.uneven and not waits_are_modelled:
            means_s = (float(steady_s.mean()), profile.step_time_s)
            pooled_s = np.average(means_s, weights=(self._timed_steps[rows].mean(), profile.steps))
            least_s, most_s = means_s[0] / MOST_SHIFT, means_s[0] * MOST_SHIFT
            if profile.stalls_s is not None:  # What holds without those steps is no stall, but how the job runs.
                least_s, most_s = 0.0, max(most_s, profile.step_time_s - profile.stalls_s)
            pooled_s = float(np.clip(pooled_s, least_s, most_s))
            steady_s = steady_s * pooled_s / np.exp(np.log(steady_s).mean())
            steady_range_s = (pooled_s - min(means_s), max(means_s) - pooled_s)
        step_s = np.maximum(steady_s + profile.recurring_s, steady_s / 2)
        samples = self.timings.rate[rows] * self._step_s[rows]
        distinct_share = float(self._distinct_share[rows].mean())
        rates = samples * distinct_share / step_s
        means = (float(step_s.mean()), float(samples.mean()))
        return _Profiled(point, profile, rows, rates, *means, distinct_share, steady_range_s)


def with_whole_run(
    trials: pd.DataFrame,
    profiles: Mapping[str, StoredProfile],
    curve_rows: list[CurveRows],
    curves: list[Curve],
    min_efficiency: float,
) -> list[Curve]:
    """Return the curves with throughput, speed-up and verdict recomputed to include work such as validation.

    Only points that are in `profiles` change, and none on a curve whose baseline is not. Pass them through
    `priced_alike` first.
    """
    if not profiles:
        return curves
    steps = _Steps(trials)
    judged = []
    for rows, curve in zip(curve_rows, curves, strict=True):
        if curve.baseline and curve.baseline.point_id in profiles:
            curve = with_choices(_judge_curve(curve, rows, steps, profiles, min_efficiency), min_efficiency)
        judged.append(curve)
    return judged


def _judge_curve(
    curve: Curve, curve_rows: CurveRows, steps: _Steps, profiles: Mapping[str, StoredProfile], min_efficiency: float
) -> Curve:
    """Return the curve with whole-run figures on its profiled points, and notes on drift and on unpriced work."""
    profiled = []
    for point, rows in zip(curve.points, curve_rows.rows_by_point(), strict=True):
        if point.repeats and point.point_id and point.point_id in profiles:
            profiled.append(steps.profiled(point, steps.timings.usable(rows), profiles[point.point_id]))
    profiled = _with_shards_seen(profiled)
    rates = np.concatenate([run.rates for run in profiled])
    fit = steps.timings.fit([run.rows for run in profiled], rates)

    judged = {}
    for run, rate, ratio in zip(profiled, fit.throughputs, fit.ratios, strict=True):
        judged[run.point.scale] = _judge_point(run, profiled[0], rate, ratio)
    points = tuple(judged.get(point.scale, point) for point in curve.points)
    drifts = [_drift(run) for run in profiled if run.profile.drift]
    has_unknown_cost = any(run.profile.unseen for run in profiled)
    unseen = could_change(list(judged.values()), [run.doubt_s for run in profiled], has_unknown_cost, min_efficiency)
    return replace(curve, points=points, notes=(*curve.notes, *not_watched(points), *unseen, *drifts))


def _with_shards_seen(runs: list[_Profiled]) -> list[_Profiled]:
    """Count every rank's samples on a rehearsed curve whose epochs get shorter, whatever rank 0 made of its sampler.

    The script then shares out the data set itself.
    """
    # These are the samples of one rank's epoch.
    lengths = [(run.profile.epoch_steps or math.nan) * run.samples_per_step / run.point.workers for run in runs]
    if not (runs[-1].point.assumes and lengths[-1] < 0.9 * lengths[0]):
        return runs
    return [replace(run, rates=run.rates / run.distinct_share, distinct_share=1) for run in runs]


def _judge_point(run: _Profiled, baseline: _Profiled, rate: float, from_trials: Ratio) -> CurvePoint:
    """Return the point with its whole-run figures. `rate` and `from_trials` are its fitted throughput and speed-up."""
    point = run.point
    ratio = _with_profiles_errors(from_trials, run, baseline)
    epoch_steps = run.profile.epoch_steps
    whole_run = WholeRun(
        step_s=run.step_s,
        samples_per_step=run.samples_per_step,
        distinct_share=run.distinct_share,
        epoch_s=epoch_steps and epoch_steps * run.step_s,
        passes_per_epoch=_passes_per_epoch(run, baseline),
        profiled_steps=run.profile.steps,
        share=_shares(run),
        repeats_can_settle=_repeats_can_settle(from_trials, run, baseline),
        unseen=run.profile.unpriced,
    )
    return replace(
        point,
        samples_per_s=rate,
        tokens_per_s=point.tokens_per_s and point.tokens_per_s * rate / (point.samples_per_s or 1),
        speedup=ratio.value,
        speedup_low=ratio.low,
        speedup_high=ratio.high,
        efficiency=ratio.value * baseline.point.workers / point.workers,
        verdict="baseline" if run is baseline else ratio.verdict,
        whole_run=whole_run,
    )


def _with_profiles_errors(ratio: Ratio, run: _Profiled, baseline: _Profiled) -> Ratio:
    """Widen an interval by the errors of the recurring work and any rehearsed link, and stretch it over doubts."""
    errors = [one.profile.error_s() / one.step_s for one in (run, baseline)]
    ratio = ratio.widened(*errors, run.point.link_error or 0, baseline.point.link_error or 0)
    if ratio.low is None or ratio.high is None:
        return ratio
    low = ratio.low / run.could_be_slower / baseline.could_be_faster
    high = ratio.high * run.could_be_faster * baseline.could_be_slower
    return Ratio(ratio.value, low, high)


def _repeats_can_settle(from_trials: Ratio, run: _Profiled, baseline: _Profiled) -> bool:
    """Return whether more repeats could lead to a verdict other than `inconclusive`.

    Endless repeats leave an interval as wide as the profiles' errors. It is likeliest to be clear of 1 at either end
    of the trials' own interval, and likeliest to count as `same` at the value nearest to 1.
    """
    if from_trials.low is None or from_trials.high is None:
        return True
    nearest_to_one = min(max(1.0, from_trials.low), from_trials.high)
    for speedup in (from_trials.low, nearest_to_one, from_trials.high):
        if _with_profiles_errors(Ratio(speedup, speedup, speedup), run, baseline).verdict != "inconclusive":
            return True
    return False


def _shares(run: _Profiled) -> dict[str, float]:
    """Return the share of the run that the steps take, and each kind of recurring work."""
    profile = run.profile
    step_s = max(run.step_s, (profile.step_time_s + profile.recurring_s) * 1e-9)
    parts = {str(cause.part): profile.recurring_by_cause[cause.name] / step_s for cause in RECURRING}
    # The parts and the step come from different runs, so the parts could otherwise exceed the whole.
    scale = min(1, 0.999 / (sum(parts.values()) or 1))
    parts = {part: share * scale for part, share in parts.items()}
    return {"steps": 1 - sum(parts.values())} | parts


def _passes_per_epoch(run: _Profiled, baseline: _Profiled) -> float:
    """Return how many times an epoch trains on each sample, taking the baseline's distinct samples as the data set."""
    if not (run.profile.epoch_steps and baseline.profile.epoch_steps):
        return 1 / run.distinct_share
    samples = run.profile.epoch_steps * run.samples_per_step
    baseline_samples = baseline.profile.epoch_steps * baseline.samples_per_step
    return round(samples / baseline_samples / baseline.distinct_share, 1)


def _drift(run: _Profiled) -> Note:
    return Note("scaling.drift", workers=run.point.workers, steps=run.profile.steps, change=run.profile.drift)
