"""The same 48 trials of half a second, run five ways, start-up and report included.

    python -m benchmarks.sweep_cost [--ways grid,no-ray,adaptive,loop,trainer] [--frameworks torch] [--sample 48]

With `--sample N`, the loop and the Trainer run N of the trials, and their times are scaled to 48.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks import bare
from orchestrator.executors.ray.address import private_environment
from orchestrator.workloads import reference

SECONDS, REPEATS = 0.5, 3
GRID = {"model_size": [64, 256], "batch_per_worker": [16, 64, 256, 1024], "workers": [1, 2]}
TRIALS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())] * REPEATS
BACKEND = {"torch": "torch-ddp", "tensorflow": "tf-multiworker"}


def product(framework, search, flag="--address=local"):
    keys = {"workload": "mlp", "backend": BACKEND[framework], "search": search, "repeats": REPEATS, "seconds": SECONDS}
    return timed_sweep(GRID | keys, flag)


def timed_sweep(keys, flag="--address=local"):
    """Wall seconds of the command, and the trials."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.yaml").write_text(json.dumps(keys | {"explain": False}))
        began = time.perf_counter()
        command = [sys.executable, "-m", "orchestrator", "run", "sweep.yaml", "--output", "out", flag]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began, pd.read_parquet(Path(folder, "out/trials.parquet"))


def settings(framework, trial):
    return trial | {"workload": reference("mlp", framework), "seconds": SECONDS}


def loop(framework, trials):
    began = time.perf_counter()
    for trial in trials:
        bare.launch(framework, settings(framework, trial), trial["workers"])
    return (time.perf_counter() - began) / len(trials) * len(TRIALS)


def trainer(count):
    """In a process of its own, with a private Ray as the product starts one."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        command = [
            sys.executable,
            "-c",
            f"from benchmarks.sweep_cost import tune_trainers; tune_trainers({count}, {home!r})",
        ]
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | private_environment(Path(home)), check=True, capture_output=True)
        total, tuning = time.perf_counter() - began, float(Path(home, "seconds").read_text())
    return total - tuning + tuning / count * len(TRIALS)


def tune_trainers(count, folder):
    """As Ray's guide has it: each Tune trial builds a `TorchTrainer`."""
    import ray
    from ray import train, tune
    from ray.train.torch import TorchTrainer

    def drive(config):
        trial = config["trial"]
        TorchTrainer(
            lambda: train.report({"samples_per_s": bare.in_torch(settings("torch", trial))}),
            scaling_config=train.ScalingConfig(num_workers=trial["workers"]),
            run_config=train.RunConfig(name=f"train-{tune.get_context().get_trial_id()}", storage_path=folder),
        ).fit()

    ray.init("local", include_dashboard=False, _temp_dir=folder)
    began = time.perf_counter()
    results = tune.Tuner(
        tune.with_resources(drive, tune.PlacementGroupFactory([{"memory": 1 << 20}])),
        param_space={"trial": tune.grid_search(TRIALS[:count])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=folder),
    ).fit()
    assert not results.errors
    Path(folder, "seconds").write_text(str(time.perf_counter() - began))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", default="grid,no-ray,adaptive,loop,trainer")
    parser.add_argument("--frameworks", default="torch,tensorflow")
    parser.add_argument("--sample", type=int, default=len(TRIALS))
    given = parser.parse_args()
    ways = given.ways.split(",")
    for framework in given.frameworks.split(","):
        grid_s, trials = product(framework, "grid")
        # From one trial's start to the next's, so that Tune, storing and the link probe count too.
        between_s = trials["started_at"].diff().dt.total_seconds().shift(-1)
        beyond_s = (between_s - trials["steps"] * trials["step_time_s"]).mean()
        print(f"{framework}: grid {grid_s:.0f} s; a trial costs {beyond_s:.2f} s beyond its timed steps", flush=True)
        if alone_s := "no-ray" in ways and product(framework, "grid", "--no-ray")[0]:
            print(f"  with no Ray {alone_s:.0f} s", flush=True)
        if "adaptive" in ways:
            seconds, trials = product(framework, "adaptive")
            print(f"  adaptive {seconds:.0f} s, {len(trials)} trials", flush=True)
        if "loop" in ways:
            seconds = loop(framework, TRIALS[: given.sample])
            launch_s = seconds / len(TRIALS) - SECONDS
            print(f"  loop {seconds:.0f} s: the grid takes 1/{seconds / grid_s:.1f} of it", flush=True)
            if alone_s:
                print(f"  with no Ray it takes 1/{seconds / alone_s:.1f} of it")
            print(
                f"  a launch costs {launch_s:.2f} s beyond its timed steps: a trial 1/{launch_s / beyond_s:.1f} of it"
            )
        if "trainer" in ways and framework == "torch":
            seconds = trainer(given.sample)
            print(f"  Tune with a Trainer a trial {seconds:.0f} s: the grid takes 1/{seconds / grid_s:.1f} of it")


if __name__ == "__main__":
    main()
