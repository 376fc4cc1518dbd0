"""With `--no-ray`: from the command to a sleeping job's first step, over what `python -c "import torch"` takes.

    python -m benchmarks.first_trial [--pairs 7]

Exits with 1 if the median ratio is over 1.5.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.ray_head import COMMAND, write_sweep


def first_step_s():
    with tempfile.TemporaryDirectory() as folder:
        sweep = write_sweep(folder, workers=1, repeats=1, params={"step_ms": 10, "tell_time": 1})
        began = time.monotonic()
        subprocess.run([*COMMAND, "run", sweep, "--no-ray", "--output", "out"], cwd=folder, capture_output=True)
        log = next(Path(folder).glob("out/logs/*-0.log")).read_text()
    return float(re.search(r"STEP ([\d.]+)", log)[1]) - began


def import_s():
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7)
    pairs = [(first_step_s(), import_s()) for _ in range(parser.parse_args().pairs)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    ratio = statistics.median(ratios)
    print(f"first step {ours:.2f} s, import {theirs:.2f} s: {ratio:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    sys.exit(ratio > 1.5)


if __name__ == "__main__":
    main()
