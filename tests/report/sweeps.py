"""Tables of made-up sweeps whose right answers follow from their step times."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.report.wording import word
from orchestrator.results import schema
from orchestrator.results.folder import Folder
from orchestrator.results.parquet import StepParts, TableFile
from orchestrator.results.store import Store
from orchestrator.results.tables import Tables
from orchestrator.spec.result import StepRow


def frame(rows):
    table = pd.DataFrame(rows)
    names = [column.name for column in schema.TRIALS]
    return table.reindex(columns=[*names, *(name for name in table if name not in names)])


def trial(workers, samples_per_s, batch=32, **more):
    return {
        "workload": "mlp",
        "backend": "torch-ddp",
        "scaling": "weak",
        "workers": workers,
        "nodes": 1,
        "batch_per_worker": batch,
        "global_batch": batch * workers,
        "status": "ok",
        "unit": "samples",
        "samples_per_s": samples_per_s,
    } | more


def sweep(places=((1, 1), (2, 1)), batches=(32,), sizes=(256,), backends=("torch-ddp",), repeats=3, wait_s=0.0, **more):
    """A step computes for 1 ms plus 0.1 ms a sample at size 256, and syncs for 10 ms, or 40 ms between nodes."""
    noise, trials, windows = np.random.default_rng(0), [], []
    for backend, size, batch, (workers, nodes) in itertools.product(backends, sizes, batches, places):
        point = f"{backend}-{size}-{batch}-{workers}-{nodes}"
        compute_s = (0.001 + 0.0001 * batch * size / 256) * (1 if backend == "torch-ddp" else 1.3)
        sync_s = 0 if workers == 1 else 0.01 if nodes == 1 else 0.04
        parts = {"train": wait_s + sync_s, "replay": sync_s, "apart": wait_s, "apart_replay": 0, "solo": 0}
        for repeat in range(repeats):
            steps = {name: (compute_s + extra_s) * noise.lognormal(0, 0.01) for name, extra_s in parts.items()}
            trials.append(
                trial(workers, batch * workers / steps["train"], batch, backend=backend, model_size=size, nodes=nodes)
                | {"trial_id": f"{point}-{repeat}", "point_id": point, "repeat": repeat, "grad_accumulation": 1}
                | {"step_time_s": steps["train"], "data_wait_s": wait_s, "setup_s": 2.0, "warmup_s": 0.5}
                | {"gradient_bytes": 5_300_000, "transport": "gloo", "device": "cpu", "format_version": 1}
                | more
            )
            windows += [
                {"format_version": 1, "trial_id": f"{point}-{repeat}", "window": name, "rank": rank, "steps": 20}
                | {
                    "node": f"10.0.0.{1 + rank * nodes // workers}",
                    "step_time_s": step_s,
                    "slowest_step_time_s": step_s,
                }
                | {"data_wait_s": wait_s if name in ("train", "apart") else 0.0}
                for name, step_s in steps.items()
                for rank in range(1 if name == "solo" else workers)
                if workers > 1 or name in ("train", "replay")
            ]
    return Tables(frame(trials), diagnostics=pd.DataFrame(windows), name="made-up")


def store(tables, path):
    """As a results folder. Each trial has a warm-up step of 9 s, then three steps of its mean."""
    folder = Folder(path)
    Store(folder, word).begin(f"name: {json.dumps(tables.name)}\n", tables.environment)
    rows = [{k: v for k, v in record.items() if not pd.isna(v)} for record in tables.trials.to_dict("records")]
    parts = StepParts(folder, set())
    for row in (row for row in rows if row["status"] == "ok"):
        steps = itertools.product(range(row["workers"]), range(4))
        time_s, batch = row["step_time_s"], row["batch_per_worker"]
        parts.append(row["trial_id"], [StepRow(rank, n, n == 0, time_s if n else 9.0, 0.0, batch) for rank, n in steps])
    TableFile(folder, "diagnostics").append(tables.diagnostics.to_dict("records"))
    TableFile(folder, "trials").append(rows)
    return path


def with_failure(tables, error, status="failed"):
    row = trial(64, None, model_size=256, status=status, error=error, trial_id="bad-0", point_id="bad", repeat=0)
    first = tables.trials.iloc[0]
    row |= {name: first[name] for name in ("workload", "device", "grad_accumulation", "format_version")}
    return replace(tables, trials=frame([*tables.trials.to_dict("records"), row]))
