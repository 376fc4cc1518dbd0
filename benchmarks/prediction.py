"""How well `predict` does on published measurements, beside the formula of Pollux (OSDI 2021).

    python -m benchmarks.prediction [FOLDER] [--leave-one-out]

FOLDER holds `pollux.csv` and other tables with `workers`, `batch_per_worker` and `samples_per_s`.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from orchestrator.analysis.prediction import predict
from orchestrator.analysis.prediction.formula import Shape
from orchestrator.analysis.prediction.model import Priors, StepModel
from orchestrator.importing import read_timings

PUBLISHED = Path(__file__).parent.parent.parent / "shared" / "data" / "published"
PLACE = ["workers", "nodes", "batch_per_worker"]


def sparse_split(rows):
    """Up to 16 workers in powers of two, at the smallest, middle and largest batch; and all other rows."""
    batches = sorted(set(rows["batch_per_worker"]))
    chosen = [batches[0], batches[len(batches) // 2], batches[-1]]
    known = rows["workers"].isin([1, 2, 4, 8, 16]) & rows["batch_per_worker"].isin(chosen)
    return rows[known], rows[~known]


def step_times(rows):
    return (rows["workers"] * rows["batch_per_worker"] / rows["samples_per_s"]).to_numpy()


def pollux(known, asked):
    def log_step(p, rows):
        workers, nodes, batch = rows[PLACE].to_numpy(dtype=float).T
        sync = np.where(nodes > 1, p[4] + p[5] * (workers - 2), p[2] + p[3] * (workers - 2)) * (workers > 1)
        return np.log((p[0] + p[1] * batch) ** p[6] + sync ** p[6]) / p[6]

    steps = step_times(known)
    start = steps.min() * np.array([0.5, 0.5 / known["batch_per_worker"].mean(), 0.2, 0.02, 1, 0.02])
    bounds = ([1e-9] * 6 + [1], [np.inf] * 6 + [10])
    fits = [
        least_squares(lambda p: log_step(p, known) - np.log(steps), [*start, overlap], bounds=bounds, x_scale="jac")
        for overlap in (1.2, 3)
    ]
    best = min(fits, key=lambda fit: fit.cost)
    return asked["workers"] * asked["batch_per_worker"] / np.exp(log_step(best.x, asked))


def ours(known, asked):
    """Each row's error, and whether its interval held. NaN where the answer is `unknown`."""
    found = predict(read_timings(known), at=asked[[name for name in PLACE if name in asked]])
    rate, low, high = np.array([(one.samples_per_s, one.low, one.high) for one in found], dtype=float).T
    measured = asked["samples_per_s"].to_numpy()
    return np.abs(rate / measured - 1), (low <= measured) & (measured <= high)


def on_sparse_split(table):
    scores = {}
    for model, rows in table.groupby("model"):
        known, asked = sparse_split(rows)
        errors, held = ours(known, asked)
        reference = np.abs(pollux(known, asked) / asked["samples_per_s"] - 1).mean()
        scores[model] = {"Pollux's error": reference, "our error": errors.mean(), "80% interval held": held.mean()}
    return pd.DataFrame(scores).T


def leaving_one_out(table):
    """Each model's error under the priors that suit the other models best."""
    errors = {}
    for priors in itertools.starmap(Priors, itertools.product((0, 0.1, 0.2, 0.3), (0.01, 0.15, 0.3, 0.6))):
        errors[priors] = {}
        for name, rows in table.groupby("model"):
            known, asked = sparse_split(rows)
            model = StepModel([Shape(*row) for row in known[PLACE].to_numpy()], list(step_times(known)), priors)
            steps = np.array([model.predict(Shape(*row))[0] for row in asked[PLACE].to_numpy()])
            errors[priors][name] = np.abs(step_times(asked) / steps - 1).mean()
    by_priors = pd.DataFrame(errors)
    chosen = {name: by_priors.drop(index=name).mean().idxmin() for name in by_priors.index}
    return {name: (priors, errors[priors][name]) for name, priors in chosen.items()}


def on_last_points(table):
    """The last point of every curve of three or more, from those before it."""
    held = table["batch_per_worker"].mask(table["strategy"].str.contains("fixed global batch"), 0)
    settings = [name for name in table if name not in (*PLACE, "samples_per_s")]
    scores = []
    for _, rows in table.groupby([*settings, held], dropna=False):
        rows = rows.drop(columns=settings).dropna().sort_values("workers").drop_duplicates("workers")
        if len(rows) >= 3:
            scores.append(np.concatenate(ours(rows[:-1], rows[-1:])))
    errors, inside = np.array(scores).reshape(-1, 2).T
    answered = ~np.isnan(errors)
    return errors[answered], inside[answered], int((~answered).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=PUBLISHED)
    parser.add_argument("--leave-one-out", action="store_true", help="also choose the priors without each model")
    arguments = parser.parse_args()
    if not (arguments.folder / "pollux.csv").exists():
        print(f"Skipped: {arguments.folder} holds no pollux.csv.")
        return 0
    table = pd.read_csv(arguments.folder / "pollux.csv")
    scores = on_sparse_split(table)
    scores.loc["mean"] = scores.mean(skipna=False)
    print("The sparse split", scores.to_string(float_format="{:.1%}".format), sep="\n")
    if arguments.leave_one_out:
        left_out = leaving_one_out(table)
        print("\nLeaving one model out")
        for name, (priors, error) in left_out.items():
            print(f"{name:12} {error:6.1%}  {priors}")
        print(f"{'mean':12} {np.mean([error for _, error in left_out.values()]):6.1%}")

    print("\nThe last point of single curves")
    for path in sorted(set(arguments.folder.glob("*.csv")) - {arguments.folder / "pollux.csv"}):
        errors, inside, unknown = on_last_points(pd.read_csv(path))
        if len(errors):
            print(
                f"{path.name:20} {len(errors):3} curves: median error {np.median(errors):.1%}, mean "
                f"{errors.mean():.1%}, interval held {inside.mean():.0%}; {unknown} more unknown"
            )
    reference, error, coverage = scores.loc["mean"]
    return 0 if error <= reference and 0.7 <= coverage <= 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
