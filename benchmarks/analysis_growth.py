"""Does the analysis take time in step with its input? Times the summary of 10,000 and 100,000 trials of each shape."""

import sys
import time

import numpy as np
import pandas as pd

from orchestrator import Results
from orchestrator.results.tables import Tables

MOST_GROWTH = 15
SHAPES = {
    "many curves": lambda n: (n // 12, 4, 3),
    "many points": lambda n: (1, n // 3, 3),
    "many rounds": lambda n: (1, 4, n // 4),
    "single timings": lambda n: (n // 4, 4, 1),
}


def table(curves: int, points: int, rounds: int) -> Tables:
    random = np.random.default_rng(0)
    size, workers, repeat = (axis.ravel() for axis in np.indices((curves, points, rounds)))
    step_s = (0.1 + 0.03 * workers) * random.lognormal(0, 0.05, len(size))
    trials = pd.DataFrame(
        {
            "scaling": "weak",
            "model_size": size + 1,
            "workers": workers + 1,
            "repeat": repeat,
            "status": np.where(random.random(len(size)) < 0.01, "oom", "ok"),
            "samples_per_s": 32 * (workers + 1) / step_s,
            "step_time_s": step_s,
            "data_wait_s": step_s / 10,
        }
    )
    return Tables(trials)


def cpu_seconds(tables: Tables) -> float:
    start = time.process_time()
    Results(tables).summary().to_json()
    return time.process_time() - start


def main() -> int:
    worst = 0.0
    for name, shape in SHAPES.items():
        small, large = (cpu_seconds(table(*shape(trials))) for trials in (10_000, 100_000))
        print(f"{name:15} {small:5.2f} s, then {large:5.2f} s: {large / small:.1f} times as long")
        worst = max(worst, large / small)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
