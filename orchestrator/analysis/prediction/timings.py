"""A curve's points, as the model takes them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import CurveRows
from orchestrator.analysis.prediction.formula import Shape
from orchestrator.analysis.prediction.model import COVERAGE
from orchestrator.analysis.ratios import t_quantile


@dataclass(frozen=True)
class TimedPoint:
    curve: Curve
    point: CurvePoint
    factor: float | None
    """80% of trials lie within this factor of the point's throughput. None without repeats."""

    @cached_property
    def shape(self) -> Shape:
        point = self.point
        accumulation = point.grad_accumulation or 1
        if point.batch_per_worker:
            batch = point.batch_per_worker
        elif point.global_batch:
            batch = point.global_batch / point.workers / accumulation
        else:
            batch = stand_in_batch(self.curve.key, point.workers)
        return Shape(point.workers, point.nodes or 1, batch, accumulation)

    @property
    def step_time(self) -> float:
        """The step's time. It is in seconds only if the batch is known and throughput counts samples."""
        return self.shape.samples / (self.point.samples_per_s or math.nan)


def timed_points(curve: Curve, rows: CurveRows, log_rates: np.ndarray) -> list[TimedPoint]:
    """Give each point a prediction interval for one more trial. `log_rates` has NaN for each trial that failed.

    The standard deviation between trials is pooled along the curve.
    """
    ok = ~np.isnan(log_rates)
    log_rates = log_rates[ok]
    point_of_trial = rows.point_of[ok]
    degrees_of_freedom = len(log_rates) - len(curve.measured)
    if degrees_of_freedom == 0:
        return [TimedPoint(curve, point, None) for point in curve.points]

    means = np.bincount(point_of_trial, log_rates) / np.maximum(np.bincount(point_of_trial), 1)
    standard_deviation = np.linalg.norm(log_rates - means[point_of_trial]) / math.sqrt(degrees_of_freedom)
    quantile = t_quantile(degrees_of_freedom, 1 - COVERAGE)
    timed = []
    for point in curve.points:
        # A new trial differs from the point's mean by its own noise, and by the error of that mean.
        half_width = quantile * standard_deviation * math.sqrt(1 + 1 / max(point.repeats, 1))
        timed.append(TimedPoint(curve, point, math.exp(half_width)))
    return timed


def stand_in_batch(key: dict[str, Any], workers: int) -> float:
    """Make up a batch per worker for timings that give none: 1 / workers in strong scaling, and otherwise 1."""
    return 1 / workers if key.get("scaling") == "strong" else 1
