"""Seeded trials of a job whose true step is known, with drift from round to round and noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.results import schema
from orchestrator.results.tables import Tables
from orchestrator.spec.point import Point

WINDOWS = ("train", "replay", "apart", "apart_replay", "solo")


@dataclass(frozen=True)
class Step:
    """Seconds. The last rank is the straggler."""

    compute: float
    input: float = 0.0
    communication: float = 0.0
    contention: float = 0.0
    straggler: float = 0.0
    late_batches: float = 0.0
    hidden_input: float = 0.0
    """Loading that shows only when there is no all-reduce to hide behind."""

    @property
    def replay(self):
        return self.compute + self.contention + self.straggler + self.communication

    @property
    def train(self):
        return self.replay + self.input + self.late_batches


def point(workers=1, batch=32, scaling="weak", **settings):
    """`batch` is the one that `scaling` holds."""
    per_worker = batch if scaling == "weak" else batch // workers
    defaults = {"workload": "mlp", "backend": "torch-ddp", "device": "cpu", "nodes": 1}
    return Point(
        scaling=scaling,
        workers=workers,
        batch_per_worker=per_worker,
        global_batch=per_worker * workers * settings.get("grad_accumulation", 1),
        **defaults | settings,
    )


def frame(rows, table="trials"):
    """With every column of the schema."""
    made, names = pd.DataFrame(rows), [column.name for column in schema.TABLES[table]]
    return made.reindex(columns=[*names, *(name for name in made if name not in names)])


def simulate(
    points: list[Point],
    truth: Callable[[Point], Step],
    *,
    rounds=3,
    drift=0.15,
    noise=0.02,
    window_noise=0.0,
    windows=(),
    seed=0,
    **columns,
) -> Tables:
    """`drift` strikes a whole round, `noise` a whole trial, `window_noise` one window. All are relative."""
    random = np.random.default_rng(seed)
    pace = {(p.curve_id, r): np.exp(random.normal(0, drift)) for p in points for r in range(rounds)}
    trials, diagnostics = [], []
    for p in points:
        step, settings = truth(p), p.columns()
        for repeat in range(rounds):
            slow = pace[p.curve_id, repeat] * np.exp(random.normal(0, noise))
            factors = dict(zip(WINDOWS, slow * np.exp(random.normal(0, window_noise, len(WINDOWS))), strict=True))
            step_s, trial_id = step.train * factors["train"], f"{p.id}-{repeat}"
            measured = {
                "trial_id": trial_id,
                "repeat": repeat,
                "looks": 1,
                "status": "ok",
                "unit": "samples",
                "samples_per_s": p.global_batch / step_s,
                "step_time_s": step_s,
                "data_wait_s": (step.input + step.late_batches / p.workers) * factors["train"],
            }
            trials.append(settings | measured | columns)
            for window in windows if p.workers > 1 else [w for w in windows if w in ("train", "replay")]:
                for row in _ranks(
                    p, step, window, factors[window] * np.exp(random.normal(0, window_noise / 3, p.workers))
                ):
                    diagnostics.append(row | {"trial_id": trial_id, "window": window})
    return Tables(frame(trials), frame(diagnostics, "diagnostics"))


def _ranks(p, step, window, factors):
    last = np.arange(p.workers) == p.workers - 1
    waits = step.input + last * step.late_batches + (window == "apart") * step.hidden_input
    waits = waits * (window in ("train", "apart"))
    if window.startswith("apart"):
        steps = (step.compute + step.contention + last * step.straggler + waits) * factors
    else:
        together = {"train": step.train, "replay": step.replay, "solo": step.compute}[window]
        steps = np.full(1 if window == "solo" else p.workers, together * factors.mean())
    for rank, step_s in enumerate(steps):
        yield {
            "rank": rank,
            "node": f"10.0.0.{rank * p.nodes // p.workers + 1}",
            "step_time_s": step_s,
            "data_wait_s": waits[rank] * factors[rank],
            "slowest_step_time_s": steps.max(),
        }
