"""How much of a job's true fix `tune` recovers, whether the patch keeps its promise, and its false gains.

    python -m benchmarks.tuning [--budget 5m] [--epochs 8] JOB.py ...
    python -m benchmarks.tuning --healthy 20 [--budget 1m] JOB.py ...

The jobs are as in `benchmarks.whole_run`. Exits with 1 if under 90% of the fix's gain is recovered, if the patched
script is 10% off the promised rate, or if its weights differ. With `--healthy` the fixed jobs are tuned in turn, and it
exits with 1 if more than one run in 20 reports a gain.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.whole_run import TORCHRUN, output
from tests.ray_head import COMMAND

LAST_LINE = "\nif rank == 0:\n    print('weights=', sum(float(w.double().abs().sum()) for w in model.parameters()))\n"


def tuned(job, given):
    flags = ["--workers=2", "--json", "--output=out", f"--budget={given.budget}", *["--no-ray"] * given.no_ray]
    return json.loads(output(job, *COMMAND, "tune", *flags, "--", "torchrun", job.name, "1000"))


def own_run(job, epochs, fixed=False):
    printed = output(job, "env", f"FIXED={fixed:d}", *TORCHRUN, "--nproc-per-node=2", job.name, str(epochs))
    return [float(re.search(rf"{name}= ?([\d.]+)", printed)[1]) for name in ("whole_run_samples_per_s", "weights")]


def falls_short(job, given):
    found = tuned(job, given)
    (before, weights), (fixed, _) = own_run(job, given.epochs), own_run(job, given.epochs, fixed=True)
    if found["patch"]:
        subprocess.run(["patch", "-s", "-p1", "-i", found["patch"]], cwd=job.parent, check=True)
    after, patched_weights = own_run(job, given.epochs)
    recovered, kept = (after - before) / (fixed - before), after / found["after_samples_per_s"]
    trials = pd.read_parquet(job.parent / "out/trials.parquet")
    names = [f"remedies.{each['name']}" for each in found["changes"]]
    print(
        f"{job.name}: {', '.join(each['name'] for each in found['changes'])}; promised {found['gain']:.2f}x, own clock "
        f"{after / before:.2f}x, true fix {fixed / before:.2f}x; recovered {recovered:.0%}; rate {kept:.3f} of the "
        f"promise; weights differ by {abs(patched_weights / weights - 1):.0e}; all first in trial "
        f"{trials[names].notna().all(axis=1).idxmax() + 1} of {len(trials)}",
        flush=True,
    )
    return recovered < 0.9 or abs(kept - 1) > 0.1 or abs(patched_weights / weights - 1) > 1e-5


def gains(job, given):
    found = tuned(job, given)
    tried = sum(not each["why"].startswith("not ") for each in found["rejected"])
    print(
        f"{job.name}: {found['gain']:.2f}x {[each['name'] for each in found['changes']]}, {tried} in vain", flush=True
    )
    return bool(found["changes"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", type=Path)
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--healthy", type=int, default=0)
    parser.add_argument("--no-ray", action="store_true")
    given = parser.parse_args()
    os.environ["FIXED"] = str(int(given.healthy > 0))
    missed = 0
    for source in itertools.islice(itertools.cycle(given.jobs), given.healthy or len(given.jobs)):
        with tempfile.TemporaryDirectory() as folder:
            job = Path(shutil.copy(source, folder))
            job.write_text(job.read_text() + LAST_LINE)
            missed += (gains if given.healthy else falls_short)(job, given)
    sys.exit(missed > given.healthy / 20)


if __name__ == "__main__":
    main()
