"""The whole run's speed-up on 2 workers against a job's own clock, and whether its guilty line is named.

    python -m benchmarks.whole_run [--fixed] [--epochs 3] [--set KEY=VALUE] [JOB.py ...]

A job takes a number of epochs, prints `whole_run_samples_per_s=`, marks a line `# guilty`, and mends it if `FIXED=1`.
The default jobs are those in `reported/`. Exits with 1 if a speed-up is 10% off, or more than one guilty line in ten is
not among the first three sites. With `--fixed` it exits with 1 if a line is still blamed for over 10% of the step.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.ray_head import COMMAND

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def output(job, *command):
    return subprocess.run(command, cwd=job.parent, capture_output=True, text=True, check=True).stdout


def on_two_workers(job, settings):
    with tempfile.TemporaryDirectory() as out:
        flags = ["--no-ray", "--workers=1,2", "--json", "--output", out, *(f"--set={each}" for each in settings)]
        document = output(job, *COMMAND, "run", *flags, "--", "torchrun", job.name, "1000")
    return json.loads(document)["curves"][0]["points"][1]


def own_rate(job, workers, epochs):
    printed = output(job, *TORCHRUN, f"--nproc-per-node={workers}", job.name, str(epochs))
    return float(re.search(r"whole_run_samples_per_s=([\d.]+)", printed)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("reported/*.py")))
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    os.environ["FIXED"] = str(int(given.fixed))
    off = unnamed = 0
    for job in (job.resolve() for job in given.jobs):
        point = on_two_workers(job, given.set)
        run, top = point["whole_run"], point["sites"][:3]
        step_s = point["step_time_s"] / run["share"]["steps"]
        blamed = ", ".join(f"{site['line']} ({site['kind']}, {site['saves_s'] / step_s:.0%})" for site in top)
        said = f"{job.name}: steady {point['speedup']:.2f}x, whole {run['speedup']:.2f}x, {point['cause']}; {blamed}"
        if given.fixed:
            off += any(site["saves_s"] > 0.1 * step_s for site in top)
        else:
            own = own_rate(job, 2, given.epochs) / own_rate(job, 1, given.epochs)
            named = next((place for place, site in enumerate(top, 1) if "# guilty" in site["code"]), 0)
            off, unnamed = off + (abs(run["speedup"] / own - 1) > 0.1), unnamed + (not named)
            said += f"; own clock {own:.2f}x, ratio {run['speedup'] / own:.3f}; "
            said += f"site {named}, fix: {top[named - 1]['fix']}" if named else "NOT NAMED"
        print(said, flush=True)
    sys.exit(off > 0 or unnamed > len(given.jobs) / 10)


if __name__ == "__main__":
    main()
