"""Ratios of throughput, with intervals from the spread between trials: log throughput = point + round."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import stdtrit

from orchestrator.analysis.answers import Verdict

ALPHA = 0.05
SAME_WITHIN = 0.05
START_NOISE, START_NOISE_WEIGHT = 0.03, 4
"""The least that two starts are taken to differ by, until more have been seen, and how many starts that counts as."""


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float | None = None
    high: float | None = None

    def widened(self, *shares: float) -> "Ratio":
        """By errors that are independent of the trials' noise, and of each other."""
        if not (self.low and self.high and any(shares)):
            return self
        factor = math.exp(math.hypot(math.log(self.high / self.value), *shares))
        return Ratio(self.value, self.value / factor, self.value * factor)

    @property
    def verdict(self) -> Verdict:
        low, high = (self.value, self.value) if self.low is None or self.high is None else (self.low, self.high)
        if low >= 1 - SAME_WITHIN - 1e-9 and high <= 1 + SAME_WITHIN + 1e-9:
            return "same"
        return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


@dataclass(frozen=True)
class Fit:
    """Each point's throughput in a typical round, and its ratio to that of point 0."""

    throughputs: list[float]
    ratios: list[Ratio]


@cache
def t_quantile(degrees_of_freedom: int, alpha: float = ALPHA) -> float:
    """How many standard errors a two-sided interval reaches."""
    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))


def fit(
    throughput: np.ndarray, point: np.ndarray, rounds: np.ndarray, looks: float = 1, starts: np.ndarray | None = None
) -> Fit:
    """One entry a trial. `point` counts from 0 with no gaps; `rounds` is NaN for unpaired repeats.

    Trials with the same number in `starts` ran in the same processes.
    """
    logs, counts = np.log(throughput), np.bincount(point)
    two_way = _two_way(logs, point, rounds) if len(logs) > len(counts) > 1 else None
    if starts is not None and len(set(starts)) < len(starts):
        level, variance, residuals, freedom = _by_start(logs, point, starts)
    elif two_way:
        level, variance, residuals, freedom = two_way
    else:
        level = np.bincount(point, logs) / counts
        variance, residuals, freedom = 1 / counts + 1 / counts[0], logs - level[point], len(logs) - len(counts)
    # Twelve digits undo the round trip through logarithms, so that a lone timing comes back as it was given.
    throughputs = [float(f"{value:.12g}") for value in np.exp(level).tolist()]
    values = [value / throughputs[0] for value in throughputs]
    if freedom < 1:
        return Fit(throughputs, [Ratio(value) for value in values])
    reach = t_quantile(freedom, ALPHA / looks) * np.sqrt(np.maximum(variance, 0) * (residuals @ residuals) / freedom)
    factors = [math.exp(min(value, 100)) for value in reach.tolist()]
    ratios = [Ratio(value, value / factor, value * factor) for value, factor in zip(values, factors, strict=True)]
    return Fit(throughputs, [Ratio(1.0), *ratios[1:]])


def _by_start(
    logs: np.ndarray, point: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """As `_two_way`, where repeats share their processes' luck and are not paired in time. Each start counts once.

    One start says nothing of the next, so starts are taken to differ at least as much as the windows within one do.
    """
    _, first, start = np.unique(starts, return_index=True, return_inverse=True)
    means, counts = np.bincount(start, logs) / np.bincount(start), np.bincount(point[first])
    level = np.bincount(point[first], means) / counts
    within = math.sqrt(((logs - means[start]) ** 2).sum() / (len(logs) - len(means)))
    assumed = np.full(START_NOISE_WEIGHT, math.hypot(START_NOISE, within))
    residuals = np.concatenate([means - level[point[first]], assumed])
    return level, 1 / counts + 1 / counts[0], residuals, len(residuals) - len(counts)


def _two_way(
    logs: np.ndarray, point: np.ndarray, rounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int] | None:
    """Levels, the variance of each one's gap to the first in units of the noise, residuals, and degrees of freedom.

    None where the rounds do not tie all points together.
    """
    if np.isnan(rounds).any():
        return None
    round_ = np.unique(rounds, return_inverse=True)[1]
    points, round_count = int(point.max()) + 1, int(round_.max()) + 1
    if points * round_count > 50 * len(logs):  # Hardly any round holds two points.
        return None
    cells = np.bincount(point * round_count + round_, minlength=points * round_count).reshape(points, round_count)
    if cells.min() == cells.max():
        per_point = len(logs) / points
        level = np.bincount(point, logs) / per_point
        drift = np.bincount(round_, logs) / (len(logs) / round_count) - level.mean()
        variance = np.full(points, 2 / per_point)
    else:
        solved = _with_missing_cells(cells, np.bincount(point, logs), np.bincount(round_, logs))
        if solved is None:
            return None
        level, drift, variance = solved
    return level, variance, logs - level[point] - drift[round_], len(logs) - points - round_count + 1


def _with_missing_cells(
    cells: np.ndarray, point_sums: np.ndarray, round_sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Least squares with the longer side eliminated first, so that the cost follows the number of trials."""
    by_round = cells.shape[0] > cells.shape[1]
    table, kept_sums, other_sums = (cells.T, round_sums, point_sums) if by_round else (cells, point_sums, round_sums)
    shares = table / table.sum(axis=0)
    information = np.diag(table.sum(axis=1)) - shares @ table.T
    eigenvalues, vectors = np.linalg.eigh(information)
    if (eigenvalues < 1e-8).sum() > 1:
        return None
    root = vectors[:, 1:] / np.sqrt(eigenvalues[1:])  # root @ root.T is the pseudo-inverse
    kept = root @ (root.T @ (kept_sums - shares @ other_sums))
    other = (other_sums - kept @ table) / table.sum(axis=0)
    if by_round:
        level, drift, counts = other, kept, cells.sum(axis=1)
        variance = 1 / counts + 1 / counts[0] + (((shares.T - shares.T[0]) @ root) ** 2).sum(axis=1)
    else:
        level, drift, variance = kept, other, ((root - root[0]) ** 2).sum(axis=1)
    typical = np.average(drift, weights=cells.sum(axis=0))
    return level + typical, drift - typical, variance
