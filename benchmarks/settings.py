"""Whether `run` blames a costly setting and no other, and how much time its experiments add.

    python -m benchmarks.settings [--only NAME,...] [FLAGS OF RUN]

Exits with 1 if a costly setting is not the first site, a healthy job has one blamed, or experiments add over half.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import orchestrator
from tests.ray_head import COMMAND

FOLDER = Path(__file__).parent / "configured"
COSTLY = ("ddp anomaly", "ddp buckets", "lightning profiler", "transformers overflow")
HEALTHY = (
    *("ddp plain", "ddp workers", "ddp nesterov", "lightning plain", "lightning workers", "lightning amsgrad"),
    *("transformers plain", "transformers workers", "accelerate nesterov", "accelerate workers"),
)
MOST_ADDED = 0.5


def swept(job, flags):
    """Return the sites of the largest point, the experiments' trials, and the share that those added to the run."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        line = ["torchrun", "train.py", *job.split()]
        command = [*COMMAND, "run", "--no-ray", "--workers=1,2", "--output", out, *flags, "--", *line]
        began = time.perf_counter()
        subprocess.run(command, cwd=FOLDER, check=True, capture_output=True)
        whole_s = time.perf_counter() - began
        table = out / "experiments.parquet"
        trials_s = pd.read_parquet(table)["trial_s"].tolist() if table.exists() else []
        sites = orchestrator.load(out).summary().curves[0].points[-1].sites
    return sites, len(trials_s), sum(trials_s) / (whole_s - sum(trials_s))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", type=lambda names: names.split(","), default=[*COSTLY, *HEALTHY])
    arguments, flags = parser.parse_known_args()
    failed = False
    for job in arguments.only:
        sites, trials, added = swept(job, flags)
        blamed = [site for site in sites if site.source == "experiment"]
        if job in COSTLY:
            is_right = bool(blamed) and blamed == [sites[0]] and sites[0].code.endswith(f"# {job.split()[1]}")
        else:
            is_right = not blamed
        failed |= not is_right or added > MOST_ADDED
        places = ", ".join(site.place for site in blamed) or "nothing"
        verdict = "right" if is_right else "WRONG"
        print(f"{job:24} {verdict}: blames {places}; {trials} trials add {added:.0%}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
