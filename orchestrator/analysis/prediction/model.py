"""A model of step time: the formula, and a Gaussian process for what the formula misses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.optimize import OptimizeResult, approx_fprime, least_squares
from scipy.special import ndtr, softmax

from orchestrator.analysis.prediction.formula import Formula, Parameters, Shape

COVERAGE = 0.8
"""The probability with which a prediction's interval holds what a trial would measure."""
_AMPLITUDES = (2.5, 1.0, 0.4, 0.15)
"""Factors on the process's standard deviation. Some clusters follow the formula to a percent, others to a fifth."""

_LOWER_BOUNDS = Parameters(-30, -30, -0.5, -30, -1, -30, -1, 0, 0)
_UPPER_BOUNDS = Parameters(30, 30, 10, 30, 3, 30, 3, 3, np.log(10))
_NETWORK_GROWTH = Parameters._fields.index("network_growth")


@dataclass(frozen=True)
class Priors:
    """The two constants of the priors that are tuned. `benchmarks/prediction.py` chooses them by cross-validation."""

    network_growth: float = 0.2
    two_nodes_spread: float = 0.3


class StepTime(NamedTuple):
    """With probability `COVERAGE`, a trial's step takes between `time / factor` and `time * factor`."""

    time: float
    factor: float


@dataclass(frozen=True)
class _Fit:
    """The formula's parameters as fitted under one amplitude of the Gaussian process."""

    amplitude: float
    parameters: np.ndarray
    parameter_covariance: np.ndarray
    sync_shares: np.ndarray
    """The share of gradient sync in each timed step, as the kernel was given it."""
    cholesky: np.ndarray
    """The lower Cholesky factor of the residuals' covariance at amplitude 1."""
    log_evidence: float
    """The log marginal likelihood, up to a constant."""


class StepModel:
    """Predicts the step time of any shape from a handful of timed ones.

    The logarithm of a step time is taken to be the formula, plus a Gaussian process, plus noise.

    1. The formula's parameters have Gaussian priors. Their most probable values come from generalised least squares,
       and their covariance from the Jacobian there (Laplace's approximation). So what few timings leave open turns
       into a wide interval.
    2. The process carries the formula's errors at the timed shapes over to similar shapes (kriging).
    3. How large those errors are is not known in advance. So the model is fitted once for each of `_AMPLITUDES`, and
       a prediction is the mixture of the fits, weighted by their marginal likelihoods.
    """

    def __init__(self, shapes: list[Shape], step_times: list[float], priors: Priors | None = None) -> None:
        self._shapes = np.array(shapes, dtype=float)
        self._formula = Formula(self._shapes)

        # The unit of time is one batch on the fewest workers, at the batch size nearest to the typical one.
        workers, _, batch, accumulation = self._shapes.T
        log_batch = np.log(batch / self._formula.typical_batch)
        reference = np.lexsort((np.abs(log_batch), workers))[0]
        self._log_unit = np.log(step_times[reference] / accumulation[reference])
        self._log_times = np.log(step_times) - self._log_unit

        self._prior_mean, self._prior_std = _prior(priors or Priors(), log_batch[reference])
        # The kernel needs each step's share of gradient sync. A first fit with independent errors of 5% gives that.
        parameters = self._most_probable(self._prior_mean, 0.05 * np.eye(len(shapes))).x
        self._fits = []
        for amplitude in _AMPLITUDES:
            fit = self._fit(parameters, amplitude)
            self._fits.append(fit)
            parameters = fit.parameters

    def predict(self, shape: Shape) -> StepTime:
        """Return the predicted step time of a shape, in the unit of `step_times`, with its 80% interval."""
        asked = np.array([shape], dtype=float)
        means, standard_deviations = np.array([self._posterior(fit, asked) for fit in self._fits]).T
        weights = softmax([fit.log_evidence for fit in self._fits])
        half_width = _half_width_of_mixture(weights, means, standard_deviations)
        return StepTime(float(np.exp(weights @ means + self._log_unit)), float(np.exp(half_width)))

    def _residuals(self, parameters: np.ndarray) -> np.ndarray:
        return self._log_times - self._formula(parameters, self._shapes).log_times

    def _most_probable(self, start: np.ndarray, cholesky: np.ndarray) -> OptimizeResult:
        """Find the most probable parameters, given the Cholesky factor of the residuals' covariance."""
        whitening = solve_triangular(cholesky, np.eye(len(cholesky)), lower=True)

        def z_scores(parameters: np.ndarray) -> np.ndarray:
            prior = (parameters - self._prior_mean) / self._prior_std
            # This prior is skewed: sync seldom shrinks, but through a server it grows in step with the workers.
            if prior[_NETWORK_GROWTH] > 0:
                prior[_NETWORK_GROWTH] /= 2.5
            return np.concatenate([whitening @ self._residuals(parameters), prior])

        return least_squares(z_scores, start, bounds=(_LOWER_BOUNDS, _UPPER_BOUNDS), xtol=1e-4, ftol=1e-4)

    def _fit(self, start: np.ndarray, amplitude: float) -> _Fit:
        """Fit the formula's parameters from `start`, with the process's standard deviation scaled by `amplitude`."""
        sync_shares = self._formula(start, self._shapes).sync_shares
        kernel = _kernel(self._shapes, sync_shares, self._shapes, sync_shares)
        cholesky = np.linalg.cholesky(kernel + np.diag(_noise_variance(sync_shares)))
        optimum = self._most_probable(start, amplitude * cholesky)
        parameter_covariance = np.linalg.inv(optimum.jac.T @ optimum.jac)

        # Laplace's approximation: the posterior's height at its peak, times its volume.
        log_height = -optimum.cost - np.log(amplitude * np.diag(cholesky)).sum()
        log_volume = np.linalg.slogdet(parameter_covariance)[1] / 2
        return _Fit(amplitude, optimum.x, parameter_covariance, sync_shares, cholesky, log_height + log_volume)

    def _posterior(self, fit: _Fit, asked: np.ndarray) -> tuple[float, float]:
        """Return the mean and the standard deviation of the log step time at one shape, by kriging."""
        trend, sync_share = self._formula(fit.parameters, asked)
        covariances = _kernel(self._shapes, fit.sync_shares, asked, sync_share)[:, 0]
        weights = cho_solve((fit.cholesky, True), covariances)
        mean = trend[0] + weights @ self._residuals(fit.parameters)

        prior_variance = _kernel(asked, sync_share, asked, sync_share)[0, 0] + _noise_variance(sync_share)[0]
        process_variance = fit.amplitude**2 * (prior_variance - weights @ covariances)
        return mean, np.sqrt(process_variance + self._variance_from_parameters(fit, asked, weights))

    def _variance_from_parameters(self, fit: _Fit, asked: np.ndarray, weights: np.ndarray) -> float:
        """Return the variance that the parameters' uncertainty adds to the kriged mean, to first order."""
        shapes = np.vstack([asked, self._shapes])
        jacobian = approx_fprime(fit.parameters, lambda values: self._formula(values, shapes).log_times, 1e-6)
        # A parameter moves the formula at the asked shape, and the residuals at the timed ones the other way.
        gradient = jacobian[0] - weights @ jacobian[1:]
        return gradient @ fit.parameter_covariance @ gradient


def _prior(priors: Priors, reference_log_batch: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each parameter's prior."""
    mean = Parameters(
        fixed=-1.5,
        per_sample=-0.3 - reference_log_batch,
        contention=0.02,
        local=-2,
        local_growth=0.5,
        network=-1,
        network_growth=priors.network_growth,
        two_nodes=0.01,
        log_overlap=np.log(2),
    )
    standard_deviation = Parameters(
        fixed=1.5,
        per_sample=2,
        contention=0.05,
        local=1.5,
        local_growth=0.5,
        network=2,
        network_growth=0.1,
        two_nodes=priors.two_nodes_spread,
        log_overlap=0.6,
    )
    return np.array(mean), np.array(standard_deviation)


def _half_width_of_mixture(weights: np.ndarray, means: np.ndarray, standard_deviations: np.ndarray) -> float:
    """Return the half-width of the interval about the mean that holds `COVERAGE` of a mixture of normals."""
    centre = weights @ means
    half_widths = np.geomspace(1e-4, 10, 400)
    below_top = ndtr((centre + half_widths[:, None] - means) / standard_deviations)
    below_bottom = ndtr((centre - half_widths[:, None] - means) / standard_deviations)
    coverages = (below_top - below_bottom) @ weights
    return float(np.interp(COVERAGE, coverages, half_widths))


def _noise_variance(sync_shares: np.ndarray) -> np.ndarray:
    """Return the variance of one log timing. Networks are noisier than devices."""
    return 0.015**2 + (0.07 * sync_shares) ** 2


def _kernel(a: np.ndarray, a_sync_shares: np.ndarray, b: np.ndarray, b_sync_shares: np.ndarray) -> np.ndarray:
    """Return the covariance of the formula's errors between each shape of `a` and each of `b`.

    It is a sum of four exponential kernels, one for each kind of error. Each fades with the doublings between two
    shapes, and counts as far as its part of the step does.
    """
    a_workers, a_nodes, a_batch, _ = a.T
    b_workers, b_nodes, b_batch, _ = b.T
    workers = _doublings(a_workers, b_workers)
    nodes = _doublings(a_nodes, b_nodes)
    batch = _doublings(a_batch, b_batch)
    sync = np.outer(a_sync_shares, b_sync_shares)
    same_kind_of_link = np.equal.outer(a_nodes > 1, b_nodes > 1)
    both_distributed = np.outer(a_workers > 1, b_workers > 1)

    in_compute = 0.08**2 * np.exp(-batch / 2) * np.outer(1 - a_sync_shares, 1 - b_sync_shares)
    in_trend = 0.07**2 * np.exp(-workers / 16)
    in_sync = 0.14**2 * np.exp(-(workers + nodes) / 8) * np.where(same_kind_of_link, sync, 0)
    short_range = 0.04**2 * np.exp(-batch / 2 - workers / 3) * np.where(both_distributed, 0.5 + np.sqrt(sync), 0)
    return in_compute + in_trend + in_sync + short_range


def _doublings(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return how many doublings apart each value of `a` is from each of `b`."""
    return np.abs(np.subtract.outer(np.log2(a), np.log2(b)))
