"""The adaptive search against the full grid, in real sweeps of 4 worker counts, 8 batches and 4 model sizes.

    python -m benchmarks.adaptive_real [mlp|sleeping]

`sleeping` spends 0.1 ms a sample asleep, as if a device were at work, and exchanges `model_size` MB of real gradients.
"""

import sys

import pandas as pd

from benchmarks.adaptive_simulated import agreement, answers
from benchmarks.engine import timed_sweep
from tests.ray_head import KNOWN

COMMON = {"workers": [1, 2, 3, 4], "cpus_per_worker": 0.5, "seconds": 0.2}
JOBS = {
    "mlp": {"workload": "mlp", "model_size": [128, 256, 384, 512], "batch_per_worker": [32 << n for n in range(8)]},
    "sleeping": {
        "workload": f"{KNOWN}/torch_jobs.py:sized",
        "params": {"sample_ms": 0.1},
        "model_size": [1, 2, 4, 8],
        "batch_per_worker": [2 << n for n in range(8)],
    },
}


def main(name):
    keys = COMMON | JOBS[name]
    grid_s, grid = timed_sweep(keys | {"repeats": 3})
    search_s, search = timed_sweep(keys | {"search": "adaptive"})
    by_grid, by_search = (answers(trials, keys["batch_per_worker"]) for trials in (grid, search))
    table = pd.DataFrame({"grid": by_grid, "adaptive": by_search}).rename_axis(["size", "workers"])
    print("Break-evens, in steps from the smallest batch:")
    print(table.map(lambda steps: ", ".join(f"{step:.1f}" for step in steps), na_action="ignore"))
    agrees, share = agreement(by_search, by_grid), len(search) / len(grid)
    print(f"within a step: {agrees:.0%}; {len(search)} of {len(grid)} trials ({share:.0%})")
    print(f"{search_s:.0f} s against {grid_s:.0f} s")
    return agrees < 0.9 or share > 0.5


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1] if sys.argv[1:] else "mlp")))
