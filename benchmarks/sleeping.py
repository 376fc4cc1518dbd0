"""A job that sleeps 50 ms a step at batch 10 runs at 200 samples/s a worker. Its build and first step take 2 s each.

python -m benchmarks.sleeping
"""

import sys
import tempfile

import pandas as pd

import orchestrator
from orchestrator.backends import BACKENDS
from tests.ray_head import KNOWN

KNOWN_RATE = 200
SWEEP = {"workers": [1, 2, 4], "batch_per_worker": 10, "repeats": 1, "seconds": 2, "explain": False}
SWEEP |= {"params": {"step_ms": 50, "first_step_ms": 2000, "build_ms": 2000}}


def main():
    found = []
    for framework, file in (("torch", "torch_jobs.py"), ("tensorflow", "keras_jobs.py")):
        backends = [name for name, backend in BACKENDS.items() if backend.framework == framework]
        # A parameter server is a fifth process on two cores.
        sweep = SWEEP | {"workload": f"{KNOWN / file}:planted", "backend": backends, "cpus_per_worker": 0.4}
        with tempfile.TemporaryDirectory() as folder:
            found.append(orchestrator.run(sweep, output=folder).trials)
    trials = pd.concat(found)
    rates = trials.assign(rate=trials["samples_per_s"] / trials["workers"]).pivot(index="backend", columns="workers")[
        "rate"
    ]
    print(f"samples/s a worker; the truth is just under {KNOWN_RATE}\n{rates.round(1)}")
    sys.exit(not ((rates / KNOWN_RATE - 1).abs() <= 0.1).all(axis=None))


if __name__ == "__main__":
    main()
