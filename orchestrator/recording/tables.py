"""Makes a sweep's tables of recorded runs. Each run is one trial, however many steps it has."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.recording import profiles, reading
from orchestrator.recording.doubts import doubts
from orchestrator.recording.runs import Run, runs_in, told
from orchestrator.results import schema
from orchestrator.results.tables import Tables, empty
from orchestrator.spec.note import Note, Word

Row = dict[str, Any]
_SETTINGS = ("workload", "model_size", "backend", "device", "precision", "batch_per_worker", "grad_accumulation")
_LEAST_OTHER_SIZE = 1.05
"""Sharding pads weights, so smaller differences in their count are not another model."""


def read_records(locations: Sequence[str | os.PathLike[str]], word: Word) -> Tables:
    """Read one record, or several as one table. They may still be growing."""
    given = {Path(location).expanduser().resolve(): os.fspath(location) for location in locations}
    runs = runs_in(list(given))
    rows = [_trial(run, word) for run in runs]
    for job in {row["workload"] for row in rows}:
        _onto_curves([row for row in rows if row["workload"] == job])

    runs_by_point: dict[str, list[Run]] = defaultdict(list)
    records = []
    for run, row in zip(runs, rows, strict=True):
        point_id = _point_id(row)
        row |= {"point_id": point_id, "trial_id": f"{point_id}-{len(runs_by_point[point_id])}"}
        runs_by_point[point_id].append(run)
        records.append(told(run, point_id, given[min(run.folders)]))
    profiled = profiles.profiled(runs_by_point, word)
    return Tables(
        _table("trials", rows),
        name=", ".join(dict.fromkeys(row["workload"] for row in rows)) or "record",
        output=next(iter(given.values())) if len(given) == 1 else None,
        environment=_environment(runs),
        warnings=tuple(doubts(runs, records)),
        records=tuple(records),
        whole_runs=_table("whole_run", profiled.whole_runs),
        sites=_table("sites", profiled.sites),
        stacks=_table("stacks", profiled.stacks),
        blamed=_table("blamed", profiled.blamed),
    )


def _table(name: str, rows: list[Row]) -> pd.DataFrame:
    if not rows:
        return empty(name)
    return pd.DataFrame(rows, columns=empty(name).columns).assign(format_version=schema.FORMAT_VERSION)


def _trial(run: Run, word: Word) -> Row:
    """Return a run's row of the trials, with its steady steps."""
    main = run.main
    about = main.about
    workers_by_node = Counter(facts["node"] for facts in main.facts.values())
    workers_each = about["workers"] // about["processes"]
    row = {
        "workload": about["job"],
        "backend": about.get("backend"),
        "device": "gpu" if about.get("gpu") else "cpu",
        "precision": about.get("precision"),
        "workers": about["workers"],
        "nodes": run.nodes,
        "basis": "recorded",
        "looks": 1,
        "hardware": " + ".join(sorted({facts["gpu"] for facts in main.facts.values() if facts.get("gpu")})) or None,
        "placement": ", ".join(f"{node}:{count * workers_each}" for node, count in workers_by_node.items()),
        "parameters": about.get("parameters"),
        "gradient_bytes": about.get("gradient_bytes"),
        "threads_per_worker": about.get("threads"),
        "started_at": datetime.fromtimestamp(run.began_at, UTC),
    }
    price = run.price
    if not price.totals:
        return row | {"status": "skipped", "error": word(Note("record.too_few_steps", steps=run.steps))}

    step_s = price.a_step("steady_s")
    counts_samples = bool(price.totals["samples"])
    samples = price.a_step("samples") if counts_samples else main.replicas * workers_each
    digests = [facts["first_batch"] for facts in main.facts.values() if facts.get("first_batch")]
    distinct_share = min(1, len(set(digests)) / len(digests) * main.start.processes / main.replicas) if digests else 1
    first_step_s = run.starts[0].time_of_day(run.starts[0].about.get("first_pass_s", 0)) - run.began_at
    return (
        row
        | _batch(run)
        | {
            "status": "ok",
            "unit": "samples" if counts_samples else "batches",
            "samples_per_s": samples / step_s,
            "tokens_per_s": price.a_step("tokens") / step_s or None,
            "step_time_s": step_s,
            "data_wait_s": price.a_step("wait_s") if about.get("sees_loader") else None,
            "steps": run.steps,
            "samples_per_step": samples,
            "replicas": round(main.replicas * workers_each),
            "tensor_parallel": about.get("tensor_parallel", 1),
            "pipeline_parallel": about.get("pipeline_parallel", 1),
            "same_samples": distinct_share < 1,
            "distinct_share": distinct_share,
            "setup_s": max(first_step_s, 0),
        }
    )


def _batch(run: Run) -> Row:
    """Return the batch columns, or none if the batch varies from step to step, as one of so many tokens does."""
    main = run.main
    sizes, counts = np.unique((main.samples / main.steps)[main.plain].round(), return_counts=True)
    if counts.max() <= counts.sum() / 2 or not sizes[counts.argmax()]:
        return {}
    global_batch = int(sizes[counts.argmax()])
    accumulation = main.about.get("accumulation", 1)
    replicas = main.replicas * main.about["workers"] / main.about["processes"]
    batch = max(1, round(global_batch / replicas / accumulation))
    return {"global_batch": global_batch, "batch_per_worker": batch, "grad_accumulation": accumulation}


def _onto_curves(rows: list[Row]) -> None:
    """Set the columns that decide which of one script's runs lie on a curve: what was held as workers were added."""
    timed = [row for row in rows if row["status"] == "ok"]
    if not timed:
        return
    largest = max(timed, key=lambda row: row["workers"])
    _tell_models_apart(timed)
    if len({row["backend"] for row in timed if row["workers"] > 1}) == 1:  # One worker has nothing to shard.
        for row in timed:
            row["backend"] = largest["backend"]

    def values(*names: str) -> int:
        return len({tuple(row.get(name) for name in names) for row in timed})

    is_strong = values("global_batch") < values("batch_per_worker", "grad_accumulation")
    by_accumulation = is_strong and values("batch_per_worker") < values("grad_accumulation")
    accumulates = any((row.get("grad_accumulation") or 1) > 1 for row in timed)
    for row in rows:
        if row["status"] != "ok":
            row |= {name: largest.get(name) for name in (*_SETTINGS, "global_batch")}
        row["scaling"] = "strong" if is_strong else "weak"
        row["auto_accumulation"] = by_accumulation or None
        if not accumulates:
            row["grad_accumulation"] = None


def _tell_models_apart(rows: list[Row]) -> None:
    """If one script trained models of several sizes, give each run the count of its weights as its `model_size`."""
    whole = [row for row in rows if row["parameters"] and row["pipeline_parallel"] == 1]
    sizes: list[int] = []
    for row in sorted(whole, key=lambda row: row["parameters"]):
        if not sizes or row["parameters"] > _LEAST_OTHER_SIZE * sizes[-1]:
            sizes.append(row["parameters"])
        row["model_size"] = sizes[-1]
    if len(sizes) == 1:
        for row in whole:
            del row["model_size"]


def _point_id(row: Row) -> str:
    settings = [row.get(name) for name in (*_SETTINGS, "workers", "nodes")]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def _environment(runs: Sequence[Run]) -> dict[str, Any]:
    """Return what `environment.json` would hold: the last run's job, and the nodes of all."""
    nodes = {}
    for run in runs:
        gpus: dict[str, list[str]] = defaultdict(list)
        for facts in run.main.facts.values():
            node = facts["node"]
            gpus[node] += [facts["gpu"]] if facts.get("gpu") else []
            nodes[node] = {"address": node, "cores": facts["cores"], "gpus": gpus[node], "versions": facts["versions"]}
    if not runs:
        return {}
    about = runs[-1].main.about
    return {"job": {"workload": about["job"], "arguments": about["arguments"]}, "nodes": list(nodes.values())}


def read_steps(locations: Sequence[str | os.PathLike[str]], trials: pd.DataFrame) -> pd.DataFrame:
    """Return the table with a row for each run, rank and step. `trials` is that of `read_records`."""
    runs = runs_in(list({Path(location).expanduser().resolve(): None for location in locations}))
    parts = []
    for run, trial_id in zip(runs, trials["trial_id"], strict=False):
        steps_before = 0
        for joined in run.starts:
            for rank, path in sorted(joined.start.paths.items()):
                file = reading.read(path)
                steps = file.steps[: len(joined.steps)]
                columns = {
                    "step": steps_before + np.arange(len(steps)),
                    "warmup": ~joined.plain[: len(steps)],
                    "step_time_s": np.diff(steps["end_s"], prepend=file.facts.get("first_pass_s", 0)),
                    "data_wait_s": steps["wait_s"].astype(float),
                    "samples": steps["samples"].astype(int),
                }
                labels = {"format_version": schema.FORMAT_VERSION, "trial_id": trial_id, "rank": rank}
                parts.append(pd.DataFrame(labels | columns))
            steps_before += len(joined.steps)
    return pd.concat(parts, ignore_index=True) if parts else empty("steps")
