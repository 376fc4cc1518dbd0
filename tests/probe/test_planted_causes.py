"""A cost planted in a plain DDP script is the one that the verdict names."""

import pandas as pd
import pytest

from orchestrator.diagnosis.summarize import summarize
from orchestrator.results import schema
from orchestrator.results.tables import Tables

ROUNDS = 3


def two_workers(measure, flags):
    trials, diagnostics = [], []
    for repeat in range(ROUNDS):
        for workers in (1, 2):
            outcome = measure(f"ddp.py --batch-size 8 {flags}", workers=workers, batch_per_worker=8, explain=True)
            name = {"trial_id": f"{workers}-{repeat}"}
            settings = {"workload": "ddp.py", "backend": "torch-ddp", "device": "cpu", "scaling": "weak", "nodes": 1}
            settings |= {"workers": workers, "batch_per_worker": 8, "global_batch": 8 * workers, "grad_accumulation": 1}
            figures = vars(outcome.measured) | dict.fromkeys(["warnings", "notes", "assumes"])
            trials.append(name | settings | figures | {"repeat": repeat, "looks": 1, "status": "ok"})
            diagnostics += [name | row._asdict() for row in outcome.diagnostics]
    columns = [column.name for column in schema.TRIALS]
    tables = Tables(trials=pd.DataFrame(trials, columns=columns), diagnostics=pd.DataFrame(diagnostics))
    [curve] = summarize(tables).curves
    return curve.points[-1]


@pytest.mark.slow
def test_slow_loader(measure):
    """Each rank has a loader of its own, so it scales, and is the bottleneck all the same."""
    assert two_workers(measure, "--batch-s 0.1 --step-s 0.02").bottleneck == "input"


@pytest.mark.slow
def test_slow_rank(measure):
    assert two_workers(measure, "--step-s 0.02 --last-rank-s 0.1").cause == "straggler"


@pytest.mark.slow
def test_huge_gradient(measure):
    assert two_workers(measure, "--ballast 10000000").cause == "communication"
