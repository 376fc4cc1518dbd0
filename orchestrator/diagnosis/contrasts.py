"""Estimates weighted sums of the rungs of two ladders, with intervals."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from orchestrator.analysis.ratios import t_quantile

_BORROWED_DEGREES_OF_FREEDOM = 4
"""How much the noise of all windows counts beside a contrast's own repeats."""


@dataclass(frozen=True)
class Seconds:
    """An estimate, and its 95% interval if there were repeats."""

    value: float
    low: float | None = None
    high: float | None = None

    def surely_exceeds(self, bound: float) -> bool:
        return self.low is not None and self.low > bound


class Contrasts:
    """Weighted sums of the columns of `times`, which are a point's rungs and then its baseline's. Rows are rounds.

    A contrast is a vector of weights, one for each column. It has a value in every round, and the spread of those
    values gives its interval.
    """

    def __init__(self, times: np.ndarray, point_rungs: list[str], baseline_rungs: list[str]) -> None:
        self._means = times.mean(axis=0)
        self._rounds = len(times)
        logs = np.log(times / self._means)
        self._without_drift = times / np.exp(logs.mean(axis=1, keepdims=True))

        # How much a window scatters within a trial: the residual of a two-way fit, pooled over both ladders.
        squares = 0.0
        self._window_degrees = 0
        for start, rungs in ((0, point_rungs), (len(point_rungs), baseline_rungs)):
            # `slowest` comes from the same window as `median`, so it says nothing more of the noise.
            block = logs[:, [start + index for index, name in enumerate(rungs) if name != "slowest"]]
            squares += _residual_squares(block)
            self._window_degrees += (block.shape[0] - 1) * (block.shape[1] - 1)
        self._window_variance = squares / max(self._window_degrees, 1)

    def value(self, weights: np.ndarray) -> float:
        return float(self._means @ weights)

    def estimate(self, weights: np.ndarray, scatter: Literal["ignore", "borrow", "floor"] = "ignore") -> Seconds:
        """Return the weighted sum of the mean step times, with a 95% interval if there are several rounds.

        A few rounds estimate their variance poorly, so `scatter` can bring in the variance pooled over all windows.
        `borrow` averages it in (a moderated t), for a gap within a trial. `floor` makes it a lower bound, for a gap
        between trials.
        """
        value = self.value(weights)
        degrees = self._rounds - 1
        if degrees < 1:
            return Seconds(value)
        variance = float((self._without_drift @ weights).var(ddof=1))
        expected = self._window_variance * float(((self._means * weights) ** 2).sum())
        borrowed = max(0, min(_BORROWED_DEGREES_OF_FREEDOM, self._window_degrees - degrees))
        if scatter == "borrow":
            variance = (degrees * variance + borrowed * expected) / (degrees + borrowed)
            degrees += borrowed
        elif scatter == "floor" and expected > 0:
            variance = max(variance, expected)
            degrees += int(borrowed * expected / variance / 2)
        half_width = t_quantile(degrees) * math.sqrt(variance / self._rounds)
        return Seconds(value, value - half_width, value + half_width)


def _residual_squares(block: np.ndarray) -> float:
    """Return the sum of squares that is left once the means of rows and columns are taken out."""
    residuals = block - block.mean(axis=0) - block.mean(axis=1, keepdims=True) + block.mean()
    return float((residuals**2).sum())
