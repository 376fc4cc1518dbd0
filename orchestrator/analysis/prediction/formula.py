"""Step time as a formula of workers, nodes and batch.

It has the form of Pollux's (OSDI 2021): compute and gradient sync, partly overlapped.
"""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """How a step is spread over workers, nodes and batches. `batch` is each worker's."""

    workers: float
    nodes: float
    batch: float
    accumulation: float = 1

    @property
    def samples(self) -> float:
        """The samples of one step."""
        return self.workers * self.batch * self.accumulation


class Parameters(NamedTuple):
    """The formula's unknowns. Times are logarithms, in units of the step on the fewest workers."""

    fixed: float
    """The compute time that does not depend on the batch."""
    per_sample: float
    """The compute time that is proportional to the batch, at a typical batch."""
    contention: float
    """The share that sharing a node adds to compute, at the most."""
    local: float
    """The time of gradient sync inside one node, on the fewest workers that were timed so."""
    local_growth: float
    """That time grows as this power of the workers."""
    network: float
    """The time of gradient sync between nodes, on the fewest workers that were timed so."""
    network_growth: float
    two_nodes: float
    """Collective libraries lay two nodes out differently, which can be slower than three or four."""
    log_overlap: float
    """At 0, compute and gradient sync add up. The larger it is, the nearer a step is to the longer of the two."""


class Steps(NamedTuple):
    """What the formula gives for some shapes, with one entry for each."""

    log_times: np.ndarray
    sync_shares: np.ndarray
    """The share of gradient sync in each step."""


class Formula:
    """Evaluates the formula. Shapes are the rows of an array, and the timed ones set its reference points."""

    def __init__(self, timed_shapes: np.ndarray) -> None:
        workers, nodes, batch, _ = timed_shapes.T
        self.typical_batch = np.exp(np.log(batch).mean())
        self._fewest_local = min(workers[(nodes == 1) & (workers > 1)], default=2)
        self._fewest_networked = min(workers[nodes > 1], default=2)

    def __call__(self, values: np.ndarray, shapes: np.ndarray) -> Steps:
        parameters = Parameters(*values)
        workers, nodes, batch, accumulation = shapes.T
        compute = self._compute(parameters, workers, nodes, batch)
        log_sync = self._log_sync(parameters, workers, nodes)

        # Only a step's last batch syncs gradients. It takes (compute ** p + sync ** p) ** (1 / p), with p the overlap.
        overlap = np.exp(parameters.log_overlap)
        log_last_batch = np.logaddexp(overlap * np.log(compute), overlap * log_sync) / overlap
        log_step = np.log((accumulation - 1) * compute + np.exp(log_last_batch))
        log_sync_share = overlap * (log_sync - log_last_batch) + log_last_batch - log_step
        return Steps(log_step, np.exp(log_sync_share))

    def _compute(self, parameters: Parameters, workers: np.ndarray, nodes: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Return the time to compute one batch."""
        alone = np.exp(parameters.fixed) + np.exp(parameters.per_sample) * batch / self.typical_batch
        workers_per_node = np.ceil(workers / nodes)
        return alone * (1 + parameters.contention * (1 - 1 / workers_per_node))

    def _log_sync(self, parameters: Parameters, workers: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return the logarithm of the time of gradient sync, which is minus infinity for one worker."""
        peers = np.maximum(workers - 1, 1)
        local = parameters.local + parameters.local_growth * np.log(peers / (self._fewest_local - 1))
        network = parameters.network + parameters.network_growth * np.log(workers / self._fewest_networked)
        network += np.where(nodes == 2, parameters.two_nodes, 0)
        log_sync = np.where(nodes > 1, network, local)
        return np.where(workers > 1, log_sync, -np.inf)
