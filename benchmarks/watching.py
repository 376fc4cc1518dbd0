"""How well and how soon a million-step epoch is priced, and what watching adds to a 20 ms step.

    python -m benchmarks.watching

Exits with 1 if the epoch is 10% off or takes three minutes to price, or if the steady step is 2% longer with a watch.
"""

import subprocess
import sys
import tempfile
import time

import pandas as pd

import orchestrator
from benchmarks.scripts import FOLDER
from tests.ray_head import COMMAND


def swept(out, explain):
    flags = ["--no-ray", "--workers=1", "--output", out, f"--set=explain={explain}"]
    subprocess.run([*COMMAND, "run", *flags, "--", "long_epoch.py"], cwd=FOLDER, check=True, capture_output=True)
    return orchestrator.load(out)


def main():
    true_s = float(subprocess.check_output([sys.executable, "long_epoch.py", "clock"], cwd=FOLDER))
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        watched = swept(f"{out}/watched", True)
        taken_s = time.perf_counter() - began
        epoch = watched.whole_run()["epoch_s"].item() / true_s
        plain_s = swept(f"{out}/plain", False).trials["step_time_s"].mean()
        steady = watched.trials["step_time_s"].mean() / plain_s
        sampled = pd.read_parquet(f"{out}/watched/whole_run.parquet")["step_time_s"].item() / plain_s
    print(f"an epoch of {true_s:,.0f} s is priced at {epoch:.3f} times that, in {taken_s:.0f} s")
    print(f"over the step with no watch: the steady step {steady:.3f}, the step within the watch {sampled:.3f}")
    sys.exit(abs(epoch - 1) > 0.1 or taken_s > 180 or steady > 1.02)


if __name__ == "__main__":
    main()
