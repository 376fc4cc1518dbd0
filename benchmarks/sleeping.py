"""A job that sleeps 50 ms a step at batch 10 runs at 200 samples/s a worker, less what its backend costs.

    python -m benchmarks.sleeping

Its build and first step take 2 s each. The job also prints the time of each step, which gives its own rate.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import orchestrator
from orchestrator.backends import BACKENDS
from tests.ray_head import KNOWN

KNOWN_RATE, BATCH = 200, 10
SWEEP = {"workers": [1, 2, 4], "batch_per_worker": BATCH, "repeats": 1, "seconds": 2, "explain": False}
SWEEP |= {"params": {"step_ms": 50, "first_step_ms": 2000, "build_ms": 2000, "least": 1, "tell_time": 1}}
SWEEP |= {"cpus_per_worker": 0.4}  # A parameter server is a fifth process on two cores.


def own_rate(folder, trial):
    """Over the job's last steps, as many as were timed."""
    log = Path(folder, "logs", f"{trial.trial_id}.log").read_text()
    times = np.sort([float(time) for time in re.findall(r"STEP ([\d.]+)", log)])[-trial.steps * trial.workers :]
    return BATCH * (trial.steps - 1) / (times[-trial.workers :].mean() - times[: trial.workers].mean())


def main():
    rows = []
    for framework, file in (("torch", "torch_jobs.py"), ("tensorflow", "keras_jobs.py")):
        backends = [name for name, backend in BACKENDS.items() if backend.framework == framework]
        with tempfile.TemporaryDirectory() as folder:
            results = orchestrator.run(
                SWEEP | {"workload": f"{KNOWN / file}:planted", "backend": backends}, output=folder
            )
            for trial in results.trials.itertuples():
                rate = trial.samples_per_s / trial.workers
                rows.append((trial.backend, trial.workers, rate, rate / own_rate(folder, trial)))
    table = pd.DataFrame(rows, columns=["backend", "workers", "samples/s a worker", "over its own clock"])
    print(table.pivot(index="backend", columns="workers").round(3).to_string())
    sys.exit(not ((table["samples/s a worker"] / KNOWN_RATE - 1).abs() <= 0.1).all())


if __name__ == "__main__":
    main()
