"""Rehearses the published rows as a user would, with constants that were fitted without their source."""

import contextlib
import os
import pickle
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.gpu_types import rows as published_rows
from benchmarks.gpu_types.fit import score
from orchestrator.analysis.scaling import scaling
from orchestrator.api.rehearsing import plan_rehearsal
from orchestrator.measure.tasks import TimeTask
from orchestrator.report.progress import ProgressDisplay
from orchestrator.report.wording import word
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.simulation.prices.roofline import VARIABLE
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep

SCRIPT = Path(__file__).with_name("published.py")
SOURCES = {"paik", "fms"}


def run(data, work, sources):
    for source in sorted(set(sources) & SOURCES):
        rows = getattr(published_rows, source)(data)
        os.environ[VARIABLE] = str(work / f"without-{source}.json")
        trials = {}
        for gpu_type in dict.fromkeys(row.gpu_type for row in rows):
            trials |= rehearsed([row for row in rows if row.gpu_type == gpu_type], work / "rehearsed")
        report(source, trials)


def sweep_of(row):
    line = shlex.join(["torchrun", str(SCRIPT), *row.arguments])
    return read_sweep({"script": line, "workers": [row.workers], "seconds": 0.3})


def rehearsed(rows, folder):
    """Return the row of `trials.parquet` for each of one GPU's published rows. They share one launcher."""
    folder.mkdir(exist_ok=True)
    gpu_type = rows[0].gpu_type
    executor = plan_rehearsal(sweep_of(max(rows, key=lambda row: row.workers)), gpu_type=gpu_type).executor
    trials = {}
    with contextlib.closing(executor):
        for row in rows:
            path = folder / f"{row.name}.pickle"
            if not path.exists():
                sweep, unused, [links] = plan_rehearsal(sweep_of(row), gpu_type=gpu_type)
                unused.close()
                [point] = [point.rehearsed(links) for point in expand(sweep, executor.nodes())]
                dispatcher = Dispatcher(sweep, executor, ProgressDisplay())
                dispatcher.use_for([point])
                trial = dispatcher.time(point, TimeTask(seconds=sweep.seconds)).columns(word)
                if trial["status"] not in ("ok", "oom"):
                    raise RuntimeError(f"{row.name}: {trial['error']}")
                path.write_bytes(pickle.dumps(trial))
            trials[row] = pickle.loads(path.read_bytes())
    return trials


def report(source, trials):
    points = {row: scaling(pd.DataFrame([trial]))[0].points[0] for row, trial in trials.items()}
    timed = {row: point for row, point in points.items() if row.step_s and point.fits}
    for row, point in timed.items():
        print(
            f"{row.name}: {point.step_time_s * 1000:.0f} ms for {row.step_s * 1000:.0f}, bound by the {point.bound}; "
            f"{point.peak_memory_bytes / 1e9:.2f} GB for {row.allocated_bytes / 1e9:.2f}"
        )
    misses = np.log([point.step_time_s / row.step_s for row, point in timed.items()])
    held = [point.step_time_low_s <= row.step_s <= point.step_time_high_s for row, point in timed.items()]
    score(f"{source}, step time", misses, held)
    score(f"{source}, memory", np.log([point.peak_memory_bytes / row.allocated_bytes for row, point in timed.items()]))
    right = sum(point.fits == bool(row.step_s) for row, point in points.items())
    print(f"{source}: `fits` is right for {right} of {len(points)} rows")

    for curve in dict.fromkeys(row.curve for row in trials if row.curve):
        on_curve = {row: trial for row, trial in trials.items() if row.curve == curve}
        simulated = pd.DataFrame(on_curve.values()).assign(workload=curve)
        real = pd.DataFrame({"workers": row.workers, "samples_per_s": 1 / row.step_s} for row in on_curve)
        counts = [scaling(table)[0].recommended_workers for table in (simulated, real)]
        print("{}: it recommends {}, and the real timings {}".format(curve, *counts))
