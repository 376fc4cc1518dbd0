"""Ratios of throughput between points, with intervals from the spread between trials.

The model is a two-way analysis of variance: log throughput = the point's level + the round's drift + noise. A machine
that is slow for a whole round therefore does not widen the intervals. Where the rounds cannot be used, each point's
trials are taken as independent repeats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from orchestrator.analysis.answers import Verdict

ALPHA = 0.05
SAME_WITHIN = 0.05
START_NOISE = 0.03
"""The least that two starts of a job are taken to differ by, until more have been seen."""
START_NOISE_WEIGHT = 4
"""How many starts that assumption counts as."""
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Ratio:
    """A ratio of two throughputs, with its 95% interval if there were repeats."""

    value: float
    low: float | None = None
    high: float | None = None

    def widened(self, *errors: float) -> "Ratio":
        """Return the ratio with relative errors added in quadrature. They must be independent of the trials' noise."""
        if not (self.low and self.high and any(errors)):
            return self
        half_width = math.hypot(math.log(self.high / self.value), *errors)
        factor = math.exp(half_width)
        return Ratio(self.value, self.value / factor, self.value * factor)

    @property
    def verdict(self) -> Verdict:
        """`same` if the interval is within 5% of 1, `faster` or `slower` if it excludes 1, else `inconclusive`."""
        low, high = self.low, self.high
        if low is None or high is None:
            low = high = self.value
        if low >= 1 - SAME_WITHIN - _ROUNDING and high <= 1 + SAME_WITHIN + _ROUNDING:
            return "same"
        if low > 1:
            return "faster"
        if high < 1:
            return "slower"
        return "inconclusive"


@dataclass(frozen=True)
class Fit:
    """Each point's throughput in a typical round, and its ratio to that of point 0."""

    throughputs: list[float]
    ratios: list[Ratio]


class _Levels(NamedTuple):
    """A least-squares fit of each point's log throughput."""

    levels: np.ndarray
    gap_variances: np.ndarray
    """The variance of each level's gap to the first, in units of the noise's variance."""
    residuals: np.ndarray
    degrees_of_freedom: int


class _Effects(NamedTuple):
    """The solution of the two-way model."""

    levels: np.ndarray
    drifts: np.ndarray
    gap_variances: np.ndarray


@cache
def t_quantile(degrees_of_freedom: int, alpha: float = ALPHA) -> float:
    """Return the half-width of a two-sided interval, in standard errors."""
    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))


def point_numbers(groups: Sequence[Sequence[object] | np.ndarray]) -> np.ndarray:
    """Return each trial's group index, as `fit` takes it: groups of 2 and 3 trials give [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def fit(
    throughput: np.ndarray, point: np.ndarray, rounds: np.ndarray, looks: float = 1, starts: np.ndarray | None = None
) -> Fit:
    """Estimate each point's throughput, and its ratio to that of point 0, from arrays with one entry a trial.

    `point` counts from 0 with no gaps. `rounds` is NaN for unpaired repeats. Trials with the same number in `starts`
    ran in the same processes. The intervals hold over `looks` examinations of the growing data (Bonferroni).
    """
    model = _fit_levels(np.log(throughput), point, rounds, starts)
    # Twelve digits undo the round trip through logarithms, so that a lone timing comes back as it was given.
    throughputs = [float(f"{value:.12g}") for value in np.exp(model.levels).tolist()]
    values = [value / throughputs[0] for value in throughputs]
    if model.degrees_of_freedom < 1:
        return Fit(throughputs, [Ratio(value) for value in values])

    noise_variance = (model.residuals @ model.residuals) / model.degrees_of_freedom
    standard_errors = np.sqrt(np.maximum(model.gap_variances, 0) * noise_variance)
    half_widths = t_quantile(model.degrees_of_freedom, ALPHA / looks) * standard_errors
    ratios = [Ratio(1.0)]
    for value, half_width in zip(values[1:], half_widths[1:].tolist(), strict=True):
        factor = math.exp(min(half_width, 100))
        ratios.append(Ratio(value, value / factor, value * factor))
    return Fit(throughputs, ratios)


def _fit_levels(logs: np.ndarray, point: np.ndarray, rounds: np.ndarray, starts: np.ndarray | None) -> _Levels:
    """Fit each point's log throughput: by start if trials shared processes, else paired by round, else by means."""
    if starts is not None and len(set(starts)) < len(starts):
        return _by_start(logs, point, starts)
    counts = np.bincount(point)
    if len(logs) > len(counts) > 1:
        paired = _two_way(logs, point, rounds)
        if paired:
            return paired
    levels = np.bincount(point, logs) / counts
    return _Levels(levels, 1 / counts + 1 / counts[0], logs - levels[point], len(logs) - len(counts))


def _by_start(logs: np.ndarray, point: np.ndarray, starts: np.ndarray) -> _Levels:
    """Fit each point's log throughput where several repeats ran in one start of the processes. Each start counts once.

    Such repeats are not independent. Starts are assumed to differ at least as much as the repeats within one do.
    """
    _, first_trial, start = np.unique(starts, return_index=True, return_inverse=True)
    start_means = np.bincount(start, logs) / np.bincount(start)
    point_of_start = point[first_trial]
    counts = np.bincount(point_of_start)
    levels = np.bincount(point_of_start, start_means) / counts

    squares_within = ((logs - start_means[start]) ** 2).sum()
    deviation_within = math.sqrt(squares_within / (len(logs) - len(start_means)))
    assumed = np.full(START_NOISE_WEIGHT, math.hypot(START_NOISE, deviation_within))
    residuals = np.concatenate([start_means - levels[point_of_start], assumed])
    return _Levels(levels, 1 / counts + 1 / counts[0], residuals, len(residuals) - len(counts))


def _two_way(logs: np.ndarray, point: np.ndarray, rounds: np.ndarray) -> _Levels | None:
    """Fit a level for each point and a drift for each round. Return None unless the rounds tie all points together."""
    if np.isnan(rounds).any():
        return None
    round_number = np.unique(rounds, return_inverse=True)[1]
    point_count = int(point.max()) + 1
    round_count = int(round_number.max()) + 1
    if point_count * round_count > 50 * len(logs):  # Hardly any round holds two points.
        return None

    cells = np.bincount(point * round_count + round_number, minlength=point_count * round_count)
    solve = _balanced if cells.min() == cells.max() else _with_missing_cells
    effects = solve(cells.reshape(point_count, round_count), np.bincount(point, logs), np.bincount(round_number, logs))
    if effects is None:
        return None
    residuals = logs - effects.levels[point] - effects.drifts[round_number]
    return _Levels(effects.levels, effects.gap_variances, residuals, len(logs) - point_count - round_count + 1)


def _balanced(cells: np.ndarray, point_sums: np.ndarray, round_sums: np.ndarray) -> _Effects | None:
    """Solve the two-way model by plain means, which needs every point equally often in every round."""
    trials_per_point = cells.sum(axis=1)
    levels = point_sums / trials_per_point
    drifts = round_sums / cells.sum(axis=0) - levels.mean()
    return _Effects(levels, drifts, 2 / trials_per_point)


def _with_missing_cells(cells: np.ndarray, point_sums: np.ndarray, round_sums: np.ndarray) -> _Effects | None:
    """Solve the two-way model by least squares. `cells` counts the trials of each point in each round.

    The more numerous of the two factors is eliminated first, so that the cost follows the number of trials.
    """
    more_points = cells.shape[0] > cells.shape[1]
    if more_points:
        solution = _eliminate_columns(cells.T, round_sums, point_sums)
    else:
        solution = _eliminate_columns(cells, point_sums, round_sums)
    if solution is None:
        return None

    root = solution.root
    if more_points:
        levels, drifts = solution.column_effects, solution.row_effects
        counts = cells.sum(axis=1)
        shares = cells / counts[:, None]
        from_drifts = (((shares - shares[0]) @ root) ** 2).sum(axis=1)
        gap_variances = 1 / counts + 1 / counts[0] + from_drifts
    else:
        levels, drifts = solution.row_effects, solution.column_effects
        gap_variances = ((root - root[0]) ** 2).sum(axis=1)
    typical = np.average(drifts, weights=cells.sum(axis=0))
    return _Effects(levels + typical, drifts - typical, gap_variances)


class _Solution(NamedTuple):
    row_effects: np.ndarray
    column_effects: np.ndarray
    root: np.ndarray
    """`root @ root.T` is the covariance of the row effects, in units of the noise's variance."""


def _eliminate_columns(counts: np.ndarray, row_sums: np.ndarray, column_sums: np.ndarray) -> _Solution | None:
    """Solve the normal equations for the rows, and then the columns. Return None if the design is disconnected."""
    column_counts = counts.sum(axis=0)
    shares = counts / column_counts
    information = np.diag(counts.sum(axis=1)) - shares @ counts.T
    eigenvalues, vectors = np.linalg.eigh(information)
    if (eigenvalues < 1e-8).sum() > 1:  # One is always zero, since a constant can move between rows and columns.
        return None
    root = vectors[:, 1:] / np.sqrt(eigenvalues[1:])
    row_effects = root @ (root.T @ (row_sums - shares @ column_sums))
    column_effects = (column_sums - row_effects @ counts) / column_counts
    return _Solution(row_effects, column_effects, root)
