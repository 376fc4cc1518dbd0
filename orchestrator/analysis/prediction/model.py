"""Step time as a function of workers, nodes and batch: a formula, and a Gaussian process for what it misses.

The formula is of the form of Pollux's (OSDI 2021): compute and gradient sync, partly overlapped. Priors let it be
fitted to a handful of timings, and turn what those leave open into the width of the interval.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.optimize import OptimizeResult, approx_fprime, least_squares
from scipy.special import ndtr, softmax

COVERAGE = 0.8
# Some clusters follow the formula to a percent and others stray by a fifth. Each level is weighed by its evidence.
_ROUGHNESS = (2.5, 1.0, 0.4, 0.15)


class Setup(NamedTuple):
    workers: float
    nodes: float
    batch: float
    accumulation: float = 1


class _Parameters(NamedTuple):
    """Times are logarithms, in units of the step on the fewest workers."""

    fixed: float
    per_sample: float
    contention: float
    """What sharing a node adds to compute, at the most."""
    local: float
    local_growth: float
    """Gradient sync grows as this power of the workers."""
    network: float
    network_growth: float
    two_nodes: float
    """Collective libraries lay two nodes out differently, which can be slower than three or four."""
    log_overlap: float


@dataclass(frozen=True)
class Priors:
    """The two constants that matter. `benchmarks/prediction.py` chooses them leaving one model out at a time."""

    network_growth: float = 0.2
    two_nodes_spread: float = 0.3


_LOWEST = _Parameters(-30, -30, -0.5, -30, -1, -30, -1, 0, 0)
_HIGHEST = _Parameters(30, 30, 10, 30, 3, 30, 3, 3, np.log(10))
_GROWTH = _Parameters._fields.index("network_growth")


@dataclass(frozen=True)
class _Fit:
    roughness: float
    parameters: np.ndarray
    covariance: np.ndarray
    share: np.ndarray
    """Of gradient sync in each timed step."""
    root: np.ndarray
    """The Cholesky factor of the residuals' covariance at roughness 1."""
    log_evidence: float


class StepModel:
    def __init__(self, setups: list[Setup], step_times: list[float], priors: Priors | None = None) -> None:
        priors = priors or Priors()
        self._setups = np.array(setups, dtype=float)
        workers, nodes, batch, accumulation = self._setups.T
        self._batch_unit = np.exp(np.log(batch).mean())
        self._fewest_local = min(workers[(nodes == 1) & (workers > 1)], default=2)
        self._fewest_networked = min(workers[nodes > 1], default=2)
        typical = np.lexsort((np.abs(np.log(batch / self._batch_unit)), workers))[0]
        self._log_unit = np.log(step_times[typical] / accumulation[typical])
        self._logs = np.log(step_times) - self._log_unit

        per_sample = -0.3 - np.log(batch[typical] / self._batch_unit)
        self._mean = np.array(_Parameters(-1.5, per_sample, 0.02, -2, 0.5, -1, priors.network_growth, 0.01, np.log(2)))
        self._spread = np.array(_Parameters(1.5, 2, 0.05, 1.5, 0.5, 2, 0.1, priors.two_nodes_spread, 0.6))
        parameters = self._solve(self._mean, 0.05 * np.eye(len(setups))).x
        self._fits = []
        for roughness in _ROUGHNESS:
            self._fits.append(self._fit(parameters, roughness))
            parameters = self._fits[-1].parameters

    def predict(self, setup: Setup) -> tuple[float, float]:
        """The step time, and the factor within which it lies with probability `COVERAGE`."""
        means, deviations = np.array([self._posterior(fit, np.array([setup], dtype=float)) for fit in self._fits]).T
        weights = softmax([fit.log_evidence for fit in self._fits])
        centre = weights @ means
        reach = np.geomspace(1e-4, 10, 400)[:, None]
        held = (ndtr((centre + reach - means) / deviations) - ndtr((centre - reach - means) / deviations)) @ weights
        return float(np.exp(centre + self._log_unit)), float(np.exp(np.interp(COVERAGE, held, reach[:, 0])))

    def _formula(self, parameters: np.ndarray, setups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each step's time, and the share of gradient sync in it."""
        p = _Parameters(*parameters)
        workers, nodes, batch, accumulation = setups.T
        compute = np.exp(p.fixed) + np.exp(p.per_sample) * batch / self._batch_unit
        compute *= 1 + p.contention * (1 - 1 / np.ceil(workers / nodes))
        local = p.local + p.local_growth * np.log(np.maximum(workers - 1, 1) / (self._fewest_local - 1))
        network = p.network + p.network_growth * np.log(workers / self._fewest_networked) + p.two_nodes * (nodes == 2)
        sync = np.where(workers > 1, np.where(nodes > 1, network, local), -np.inf)
        overlap = np.exp(p.log_overlap)
        last = np.logaddexp(overlap * np.log(compute), overlap * sync) / overlap
        step = np.log((accumulation - 1) * compute + np.exp(last))  # Only a step's last batch syncs gradients.
        return step, np.exp(overlap * (sync - last) + last - step)

    def _solve(self, start: np.ndarray, root: np.ndarray) -> OptimizeResult:
        whiten = solve_triangular(root, np.eye(len(root)), lower=True)

        def surprises(parameters: np.ndarray) -> np.ndarray:
            prior = (parameters - self._mean) / self._spread
            if prior[_GROWTH] > 0:  # Sync seldom shrinks, but through a server it grows in step with the workers.
                prior[_GROWTH] /= 2.5
            return np.concatenate([whiten @ (self._logs - self._formula(parameters, self._setups)[0]), prior])

        return least_squares(surprises, start, bounds=(_LOWEST, _HIGHEST), xtol=1e-4, ftol=1e-4)

    def _fit(self, start: np.ndarray, roughness: float) -> _Fit:
        share = self._formula(start, self._setups)[1]
        root = np.linalg.cholesky(_kinship(self._setups, share, self._setups, share) + np.diag(_noise(share)))
        found = self._solve(start, roughness * root)
        covariance = np.linalg.inv(found.jac.T @ found.jac)
        evidence = np.linalg.slogdet(covariance)[1] / 2 - found.cost - np.log(roughness * np.diag(root)).sum()
        return _Fit(roughness, found.x, covariance, share, root, evidence)

    def _posterior(self, fit: _Fit, asked: np.ndarray) -> tuple[float, float]:
        """Mean and deviation of the logarithm of the step time, by kriging around the linearised formula."""
        trend, share = self._formula(fit.parameters, asked)
        kinship = _kinship(self._setups, fit.share, asked, share)[:, 0]
        weights = cho_solve((fit.root, True), kinship)
        mean = trend[0] + weights @ (self._logs - self._formula(fit.parameters, self._setups)[0])
        straying = _kinship(asked, share, asked, share)[0, 0] + _noise(share)[0] - weights @ kinship
        setups = np.vstack([asked, self._setups])
        slopes = approx_fprime(fit.parameters, lambda near: self._formula(near, setups)[0], 1e-6)
        lever = slopes[0] - weights @ slopes[1:]
        return mean, np.sqrt(fit.roughness**2 * straying + lever @ fit.covariance @ lever)


def _noise(share: np.ndarray) -> np.ndarray:
    """The variance of one timing. Networks are noisier than devices."""
    return 0.015**2 + (0.07 * share) ** 2


def _kinship(a: np.ndarray, a_share: np.ndarray, b: np.ndarray, b_share: np.ndarray) -> np.ndarray:
    """How alike the formula's errors are at two setups: a covariance that fades with the doublings between them."""
    workers, nodes, batch = (np.abs(np.subtract.outer(np.log2(a[:, i]), np.log2(b[:, i]))) for i in range(3))
    sync = np.outer(a_share, b_share)
    same_wires = np.equal.outer(a[:, 1] > 1, b[:, 1] > 1)
    distributed = np.outer(a[:, 0] > 1, b[:, 0] > 1)
    return (
        0.08**2 * np.exp(-batch / 2) * np.outer(1 - a_share, 1 - b_share)
        + 0.07**2 * np.exp(-workers / 16)
        + 0.14**2 * np.exp(-(workers + nodes) / 8) * sync * same_wires
        + 0.04**2 * np.exp(-batch / 2 - workers / 3) * (0.5 + np.sqrt(sync)) * distributed
    )
