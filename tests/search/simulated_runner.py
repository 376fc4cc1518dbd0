"""An engine that runs a search on a formula instead of a cluster."""

import itertools

import numpy as np
import pandas as pd

from orchestrator.spec.point import Point


def points(workers=(1, 2), batches=(32,), sizes=(None,), scaling="weak"):
    return [
        Point(
            "job", "torch-ddp", "cpu", scaling, count, 1,
            batch_per_worker=batch if scaling == "weak" else batch // count,
            global_batch=batch * count if scaling == "weak" else batch,
            model_size=size,
        )
        for size in sizes
        for batch in batches
        for count in workers
    ]  # fmt: skip


class SimulatedRunner:
    """`outcome(point)` is its true throughput, or the status of its failure. The machine's speed drifts.

    `recurring_s(point)`, if given, is the work between steps that the point's profile finds.
    """

    def __init__(self, outcome, noise=0.0, drift=0.0, seed=0, recurring_s=None):
        self.recurring_s = recurring_s
        self.outcome, self.noise, self.drift = outcome, noise, drift
        self.rows, self.requests = {}, []
        self._random, self._speed = np.random.default_rng(seed), 0.0

    def row(self, point, repeat):
        return self.rows.get((point.id, repeat))

    def profile(self, point):
        if self.recurring_s is None or not self.row(point, 0):
            return None
        seconds = self.recurring_s(point)
        step_s = point.global_batch / self.outcome(point)
        return {"watched_steps": 200, "step_time_s": step_s, "recurring_s": seconds, "checkpoint_s": seconds}

    def run(self, search, points, repeats, seed=0, limit=None):
        """The requests that the search made in this run."""
        made = []
        for request in itertools.islice(search(points, self, repeats=repeats, seed=seed), limit):
            assert self.row(request.point, request.repeat) is None, "asked twice"
            row = request.point.columns() | {"repeat": request.repeat, "looks": 1 if repeats else 3}
            self.rows[request.point.id, request.repeat] = row | self._measure(request)
            made.append(request)
        self.requests += made
        return made

    def trials(self):
        return pd.DataFrame(list(self.rows.values()))

    def _measure(self, request):
        outcome = "skipped" if request.skip else self.outcome(request.point)
        if isinstance(outcome, str):
            return {"status": outcome, "error": request.skip, "samples_per_s": None}
        self._speed = 0.98 * self._speed + self._random.normal(0, self.drift)
        rate = outcome * np.exp(self._speed + self._random.normal(0, self.noise))
        return {"status": "ok", "samples_per_s": rate, "step_time_s": request.point.global_batch / rate}
