"""The adaptive search against the full grid, on simulated jobs with noise and drift.

    python -m benchmarks.adaptive_simulated [--jobs 20] [--noise 0.02,0.05,0.1]

Each job has 4 worker counts, 8 batches and 4 model sizes, and so 12 break-evens along the batch.
"""

import argparse
import math
import sys

import numpy as np
import pandas as pd

from orchestrator.analysis.break_even import break_even
from orchestrator.analysis.scaling import scaling
from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from tests.search.simulated_runner import SimulatedRunner, points

BATCHES = (4, 8, 16, 32, 64, 128, 256, 512)
POINTS = points((1, 2, 4, 8), BATCHES, (1, 2, 4, 8))


def random_job(seed):
    """Its true throughput. The break-evens lie anywhere in the range of batches, and some beyond it."""
    random = np.random.default_rng(seed)
    fixed, exchange = random.uniform(0, 8), 2 ** random.uniform(3.5, 9)
    by_size, by_workers = random.uniform(-0.7, 0.7), random.uniform(0, 1)
    contention, overlap = random.uniform(0, 0.1), random.uniform(1, 2)

    def throughput(point):
        others = point.workers - 1
        compute = (fixed + point.batch_per_worker) * (1 + contention * others)
        sync = others and exchange * point.model_size**by_size * 2 * others ** (1 + by_workers) / point.workers
        return point.global_batch / point.model_size / (compute**overlap + sync**overlap) ** (1 / overlap)

    return throughput


def answers(trials, batches=BATCHES):
    """For each model size and worker count, the crossings in steps of the grid. Beyond it is half a step outside."""
    curves = scaling(trials)
    found = {}
    for entry in break_even(curves):
        if entry.axis == "batch_per_worker":
            found.setdefault((entry.key["model_size"], entry.workers), []).append(_step(entry, curves, batches))
    return found


def _step(entry, curves, batches):
    if entry.status == "crosses":
        return math.log2(entry.value / batches[0])
    if entry.status != "inconclusive":
        return -0.5 if entry.status == "always" else len(batches) - 0.5
    # Verdicts that are open at one end only put the crossing there. Open ones elsewhere are no answer.
    own = [curve.point(entry.workers, 1) for curve in curves if curve.key["model_size"] == entry.key["model_size"]]
    verdicts = {point.batch_per_worker: point.verdict for point in own if point}
    undecided = [batch for batch, verdict in verdicts.items() if verdict == "inconclusive"]
    return batches.index(undecided[0]) if undecided in ([batches[0]], [batches[-1]]) else math.nan


def agreement(found, reference):
    """The share of the reference's lines on which `found` is within a step. One with no answer counts against it."""
    return np.mean(
        [all(abs(a - b) <= 1 for a in found.get(line, [math.nan]) for b in reference[line]) for line in reference]
    )


def compare(seed, noise):
    job = random_job(seed)
    exact, full, sparse = SimulatedRunner(job), *(SimulatedRunner(job, noise, 0.01, [seed, n]) for n in (1, 2))
    exact.run(grid, POINTS, 2)
    full.run(grid, POINTS, 3, seed)
    sparse.run(adaptive, POINTS, None, seed)
    truth, by_grid, by_search = (answers(engine.trials()) for engine in (exact, full, sparse))

    true = {(point.model_size, point.batch_per_worker, point.workers): job(point) for point in POINTS}
    held = [
        point.speedup_low <= true[size, batch, point.workers] / true[size, batch, 1] <= point.speedup_high
        for curve in scaling(sparse.trials())
        for size, batch in [(curve.key["model_size"], curve.key["batch_per_worker"])]
        for point in curve.points
        if point.speedup_low is not None
    ]
    return {
        "trials, of the grid's": len(sparse.rows) / len(full.rows),
        "agrees with the grid": agreement(by_search, by_grid),
        "with the truth": agreement(by_search, truth),
        "grid with the truth": agreement(by_grid, truth),
        "intervals held": np.mean(held),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--noise", default="0.02,0.05,0.1", help="the spread of one trial")
    arguments = parser.parse_args()
    scores = {}
    for noise in map(float, arguments.noise.split(",")):
        jobs = pd.DataFrame([compare(seed, noise) for seed in range(arguments.jobs)])
        scores[f"{noise:.0%} noise"] = {"most trials": jobs["trials, of the grid's"].max(), **jobs.mean()}
    table = pd.DataFrame(scores).T
    print("Agreement is within one step of the grid.", table.to_string(float_format="{:.1%}".format), sep="\n")
    return 0 if (table["agrees with the grid"] >= 0.9).all() and (table["most trials"] <= 0.5).all() else 1


if __name__ == "__main__":
    sys.exit(main())
