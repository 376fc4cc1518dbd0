"""Judges the whole run: a point's steady steps, from all its trials, plus the work that recurs, from its one profile.

This gives the verdict that the report shows and the searches follow.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Curve, CurvePoint, WholeRun
from orchestrator.analysis.curves import CurveRows, numbers
from orchestrator.analysis.ratios import Ratio
from orchestrator.analysis.scaling import Timings, with_choices
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.note import Note

RECURRING_ERROR = 0.1
"""Work that recurs is timed only a few times, so this share of it is added to the intervals."""


@dataclass(frozen=True)
class StoredProfile:
    """A point's row of `whole_run.parquet`. Its times are seconds a step."""

    steps: int
    step_time_s: float
    recurring_s: float
    recurring_by_cause: dict[str, float]
    uneven: bool
    """Whether the steps differ much in length."""
    drift: float | None
    epoch_steps: float | None
    checkpoint_bytes: int | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "StoredProfile":
        return cls(
            steps=row["watched_steps"],
            step_time_s=row["step_time_s"],
            recurring_s=row["recurring_s"],
            recurring_by_cause={cause.name: row.get(f"{cause.part}_s") or 0.0 for cause in RECURRING},
            uneven=bool(row.get("uneven")),
            drift=row.get("drift"),
            epoch_steps=row.get("epoch_steps"),
            checkpoint_bytes=row.get("checkpoint_bytes"),
        )

    def whole_step_s(self, steady_s: np.ndarray, timed_steps: float, pool: bool = True) -> np.ndarray:
        """Return each trial's seconds a step, with recurring work such as validation added to its `steady_s`.

        If steps vary much in length, `steady_s` is first scaled to the mean of the trials' and the profile's steps,
        weighted by how many each timed. `timed_steps` is that count for a trial.
        """
        if self.uneven and pool:  # A window is a small sample of such steps, and a seeded script repeats the same one.
            pooled_s = np.average([steady_s.mean(), self.step_time_s], weights=(timed_steps, self.steps))
            steady_s = steady_s * pooled_s / math.exp(np.log(steady_s).mean())
        return np.asarray(np.maximum(steady_s + self.recurring_s, steady_s / 2))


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

    @property
    def recurring_error(self) -> float:
        return RECURRING_ERROR * max(0, self.profile.recurring_s) / self.step_s


class _Steps:
    """The columns of a table of trials that say what a step took and did."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self.timings = Timings(trials)
        self._step_s = numbers(trials, "step_time_s")
        self._timed_steps = numbers(trials, "steps")
        self._distinct_share = np.nan_to_num(numbers(trials, "distinct_share"), nan=1)

    def profiled(self, point: CurvePoint, rows: np.ndarray, profile: StoredProfile) -> _Profiled:
        waits_are_modelled = bool(point.assumes) and point.workers > 1  # The profile's steps hold none.
        step_s = profile.whole_step_s(self._step_s[rows], self._timed_steps[rows].mean(), not waits_are_modelled)
        samples = self.timings.rate[rows] * self._step_s[rows]
        distinct_share = float(self._distinct_share[rows].mean())
        rates = samples * distinct_share / step_s
        return _Profiled(point, profile, rows, rates, float(step_s.mean()), float(samples.mean()), distinct_share)


def stored_profiles(whole_runs: pd.DataFrame) -> dict[str, StoredProfile]:
    """Return the profiles of a `whole_run` table, by point id."""
    with_none = whole_runs.astype(object).where(whole_runs.notna(), None)
    return {row["point_id"]: StoredProfile.from_row(row) for row in with_none.to_dict("records")}


def with_whole_run(
    trials: pd.DataFrame,
    profiles: Mapping[str, StoredProfile],
    curve_rows: list[CurveRows],
    curves: list[Curve],
    min_efficiency: float,
) -> list[Curve]:
    """Return the curves with throughput, speed-up and verdict recomputed to include work such as validation.

    Only points that are in `profiles` change, and none on a curve whose baseline is not.
    """
    if not profiles:
        return curves
    steps = _Steps(trials)
    judged = []
    for rows, curve in zip(curve_rows, curves, strict=True):
        if curve.baseline and curve.baseline.point_id in profiles:
            curve = with_choices(_judge_curve(curve, rows, steps, profiles), min_efficiency)
        judged.append(curve)
    return judged


def _judge_curve(curve: Curve, curve_rows: CurveRows, steps: _Steps, profiles: Mapping[str, StoredProfile]) -> Curve:
    """Return the curve with whole-run figures on its profiled points, and a note for each whose step time drifted."""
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
    return replace(curve, points=points, notes=(*curve.notes, *drifts))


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
    """Return the point with its whole-run figures. `rate` and `from_trials` are its fitted throughput and speed-up.

    The interval is widened by the errors of the recurring work and of any rehearsed link.
    """
    point = run.point
    floor = (run.recurring_error, baseline.recurring_error, point.link_error or 0, baseline.point.link_error or 0)
    ratio = from_trials.widened(*floor)
    epoch_steps = run.profile.epoch_steps
    whole_run = WholeRun(
        step_s=run.step_s,
        samples_per_step=run.samples_per_step,
        distinct_share=run.distinct_share,
        epoch_s=epoch_steps and epoch_steps * run.step_s,
        passes_per_epoch=_passes_per_epoch(run, baseline),
        profiled_steps=run.profile.steps,
        share=_shares(run),
        repeats_can_settle=_repeats_can_settle(from_trials, floor),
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


def _repeats_can_settle(from_trials: Ratio, floor: tuple[float, ...]) -> bool:
    """Return whether more repeats could lead to a verdict other than `inconclusive`.

    Endless repeats leave an interval as wide as the errors in `floor`. It is likeliest to be clear of 1 at either end
    of the trials' own interval, and likeliest to count as `same` at the value nearest to 1.
    """
    if from_trials.low is None or from_trials.high is None:
        return True
    nearest_to_one = min(max(1.0, from_trials.low), from_trials.high)
    for speedup in (from_trials.low, nearest_to_one, from_trials.high):
        if Ratio(speedup, speedup, speedup).widened(*floor).verdict != "inconclusive":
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
