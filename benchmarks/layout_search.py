"""How far the layout that the search picks is from the best, on vTrain's published timings.

    python -m benchmarks.layout_search [layouts_vtrain.csv]

Each model, GPU count and global batch is one search, whose trials are answered from the table. Pipelining is a setting
of which the search knows nothing. Exits with 1 if the median loss is over 2%, or over a third of the points ran.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

from orchestrator.search.layouts import best_layout
from orchestrator.spec.point import Point

TIMINGS = Path(__file__).parents[2] / "shared/data/gpu/layouts_vtrain.csv"


def searched(table):
    """The step times of the layouts that it tried."""
    points = [
        Point(
            "gpt",
            "torch-ddp",
            "gpu",
            "strong",
            r.gpus,
            r.nodes,
            r.micro_batch,
            r.global_batch,
            tensor_parallel=r.tp,
            options={"stages": r.pp},
        )
        for r in table.itertuples()
    ]
    times, rows = {point.id: step_s for point, step_s in zip(points, table["step_s"], strict=True)}, {}
    history = SimpleNamespace(row=lambda point, repeat: rows.get(point.id), profile=lambda point: None)
    for request in best_layout(points, history, repeats=1, seed=0):
        rows[request.point.id] = {"status": "ok", "samples_per_s": 1 / times[request.point.id]}
    return [times[point_id] for point_id in rows]


def main():
    path = Path(sys.argv[1]) if sys.argv[1:] else TIMINGS
    if not path.exists():
        sys.exit(f"Skipped: there is no {path}.")
    timings, ours, rule, tried = pd.read_csv(path), [], [], 0
    for _, table in timings.groupby(["layers", "hidden", "heads", "seq_len", "gpus", "global_batch"]):
        times, best = searched(table), table["step_s"].min()
        by_rule = table.sort_values(["dp", "micro_batch"], ascending=False, kind="stable")["step_s"].iloc[0]
        ours.append(min(times) / best - 1)
        rule.append(by_rule / best - 1)
        tried += len(times)
    for name, losses in (("search", ours), ("least splitting, then largest batch", rule)):
        print(f"{name}: median {np.median(losses):.1%}, mean {np.mean(losses):.1%}, worst {max(losses):.0%}")
    print(f"{len(ours)} searches ran {tried} of {len(timings)} points ({tried / len(timings):.1%})")
    sys.exit(int(np.median(ours) > 0.02 or 3 * tried > len(timings)))


if __name__ == "__main__":
    main()
