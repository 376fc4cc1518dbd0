"""The adaptive search against the full grid, in real sweeps of 4 worker counts, 8 batches and 4 model sizes.

    python -m benchmarks.adaptive_real [--seconds 0.2]

Exits with 1 if under 90% of the break-evens agree within a step, or the search took over half the grid's trials.
"""

import argparse
import sys

import numpy as np
import pandas as pd
import psutil

from benchmarks.adaptive_simulated import agreement, answers
from benchmarks.sweep_cost import timed_sweep

SWEEP = {
    "workload": "mlp",
    "workers": [1, 2, 3, 4],
    "cpus_per_worker": 0.5,
    "model_size": [128, 256, 384, 512],
    "batch_per_worker": [32 << step for step in range(8)],
}


def noise(trials):
    """The spread of one trial about its point's mean, as a share."""
    return np.sqrt(np.log(trials["samples_per_s"]).groupby(trials["point_id"]).var().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one trial; longer ones are less noisy")
    sweep = SWEEP | {"seconds": parser.parse_args().seconds}
    psutil.cpu_times_percent()  # The next call reports on the time since this one.
    grid_s, grid = timed_sweep(sweep | {"repeats": 3})
    search_s, search = timed_sweep(sweep | {"search": "adaptive"})
    by_grid, by_search = (answers(trials, SWEEP["batch_per_worker"]) for trials in (grid, search))
    table = pd.DataFrame({"grid": by_grid, "adaptive": by_search}).rename_axis(["size", "workers"])
    print("Break-evens, in steps from the smallest batch:")
    print(table.map(lambda steps: ", ".join(f"{step:.1f}" for step in steps), na_action="ignore"))
    agrees, share = agreement(by_search, by_grid), len(search) / len(grid)
    print(f"within a step: {agrees:.0%}; {len(search)} of {len(grid)} trials ({share:.0%})")
    print(f"{search_s:.0f} s against {grid_s:.0f} s")
    print(f"noise of one trial: {noise(grid):.0%} in the grid, {noise(search):.0%} in the search")
    print(f"CPU time taken by the hypervisor: {getattr(psutil.cpu_times_percent(), 'steal', 0):.0f}%")
    return agrees < 0.9 or share > 0.5


if __name__ == "__main__":
    sys.exit(int(main()))
