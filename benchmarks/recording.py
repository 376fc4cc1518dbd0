"""What recording costs, and whether a record's speed-up is the job's own.

python -m benchmarks.recording overhead [--pairs 10]   a 20 ms step and start-up, in paired runs
python -m benchmarks.recording long [--steps 1000000]  a rank's file and memory
python -m benchmarks.recording wide [--ranks 1024]     analysing a made-up record
python -m benchmarks.recording clocks JOB.py...        jobs that print `whole_run_samples_per_s=`, on 1 and 2 workers
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import stats

import orchestrator
from tests.made_up_record import MadeUp

JOBS = Path(__file__).parent / "recorded"
ORCHESTRATOR = [sys.executable, "-m", "orchestrator"]


def output_of(line, record=None, **variables):
    prefix = [*ORCHESTRATOR, "record", "--output", record, "--"] if record else []
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run([*map(str, prefix + line)], env=env, capture_output=True, text=True)
    if done.returncode or "recording has stopped" in done.stderr:
        raise RuntimeError(done.stderr)
    return done.stdout


def with_interval(values, unit):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{np.mean(values):.2f}{unit} ({low:.2f} to {high:.2f})"


def overhead(flags, folder):
    def timed(record):
        began = time.time()
        times = json.loads(output_of([sys.executable, JOBS / "stepping.py", flags.steps or 200], record))
        return np.array([times["step_s"], times["cpu_s"], times["first_step_at"] - began])

    plain, recorded = [], []
    for pair in range(flags.pairs):
        for is_recorded in (pair % 2, not pair % 2):
            (recorded if is_recorded else plain).append(timed(folder / str(pair) if is_recorded else None))
    added = np.array(recorded) - np.array(plain)
    step_s, _, start_s = np.mean(plain, axis=0)
    print(f"A step of {1000 * step_s:.1f} ms takes {with_interval(100 * added[:, 0] / step_s, '%')} longer.")
    print(f"The CPU time that all its threads add is {with_interval(100 * added[:, 1] / step_s, '%')} of the step.")
    print(f"A start of {start_s:.1f} s takes {with_interval(added[:, 2], ' s')} longer.")


def long(flags, folder):
    steps = flags.steps or 1_000_000
    memory_mb = [float(line) for line in output_of([sys.executable, JOBS / "tiny_steps.py", steps], folder).split()]
    size_mb = sum(path.stat().st_size for path in folder.rglob("*.rec")) / 1e6
    began = time.perf_counter()
    [run] = orchestrator.load(folder).summary().records
    print(f"{run.steps:,} steps take {size_mb:.1f} MB, and are analysed in {time.perf_counter() - began:.1f} s.")
    print("The job's memory after each tenth, in MB:", ", ".join(f"{mb:.0f}" for mb in memory_mb))


def wide(flags, folder):
    steps = flags.steps or 20_000
    slow, slowing = flags.ranks // 3, flags.ranks - 1
    delays = {slow: (0.02, range(steps)), slowing: (0.05, range(steps // 2, steps))}
    MadeUp(flags.ranks, steps, delays=delays, checkpoint=(1000, 10), ranks_on_node=8, window_steps=50).write(folder)
    size_gb = sum(path.stat().st_size for path in folder.rglob("*.rec")) / 1e9
    began = time.perf_counter()
    said = json.loads(output_of([*ORCHESTRATOR, "analyze", folder, "--json"]))
    elapsed_s = time.perf_counter() - began
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{flags.ranks:,} ranks of {steps:,} steps, {size_gb:.2f} GB: {elapsed_s:.0f} s and {peak_gb:.2f} GB.")
    slowdowns = [(one["step"], one["ranks"]) for one in said["records"][0]["slowdowns"]]
    print(f"Planted: rank {slow} slow, and rank {slowing} from step {steps // 2:,}.")
    print(f"Found: slow ranks {[one['rank'] for one in said['slow_ranks']]}, slow-downs {slowdowns}.")


def clocks(flags, folder):
    print("job: the speed-up by its own clocks, by the records, and the error")
    for index, job in enumerate(flags.jobs):
        rates = []
        for workers in (1, 2):
            line = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}", job]
            if "DEVICES" in job.read_text():  # It drives all its devices from one process.
                line = [sys.executable, job]
            said = output_of(line, folder / str(index) / str(workers), DEVICES=str(workers))
            rates.append(float(re.search(r"whole_run_samples_per_s=([\d.]+)", said)[1]))
        [curve] = orchestrator.load(folder / str(index)).summary().curves
        point, own = curve.points[1], rates[1] / rates[0]
        first_site = point.sites[0].place if point.sites else None
        name = job.parent.name if job.name == "train.py" else job.stem
        print(
            f"{name}: {own:.3f}, {point.speedup:.3f}, {point.speedup / own - 1:+.1%} ({point.cause}, {first_site})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["overhead", "long", "wide", "clocks"])
    parser.add_argument("jobs", nargs="*", type=Path)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the records")
    flags = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[flags.part](flags, flags.keep or Path(scratch))
