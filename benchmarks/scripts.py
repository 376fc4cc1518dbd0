"""A sweep's throughput for real scripts, over what they clock for themselves under their usual launcher.

    python -m benchmarks.scripts [--pairs 20] [NAME ...]

Each script prints its own rate when given a number of seconds, and otherwise trains until it is stopped.
Exits with 1 if a mean ratio is more than 10% from 1.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import pairs

FOLDER = Path(__file__).parent / "clocked"
SECONDS = 1.5
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29533"]
CASES = {
    "single": ("torch_cnn.py", 1, []),
    "ddp": ("torch_cnn.py", 2, TORCHRUN),
    "hf": ("hf_bert.py", 1, []),
    "keras": ("keras_cnn.py", 1, []),
}


def own_rate(script, launcher):
    env = os.environ | {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *launcher, script, str(SECONDS)]
    done = subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True, timeout=120)
    if "samples/s:" not in done.stdout:
        sys.exit(f"{script} printed no rate:\n{done.stderr[-2000:]}")
    return float(done.stdout.rpartition("samples/s:")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--pairs", type=int, default=20)
    given = parser.parse_args()
    missed = False
    for name in given.names or CASES:
        script, workers, launcher = CASES[name]
        keys = {"script": script, "base_dir": FOLDER, "workers": workers, "seconds": SECONDS}
        ratio = pairs.over(partial(own_rate, script, launcher), keys, given.pairs)
        missed |= abs(ratio.mean - 1) > 0.1
        print(f"{name}: {ratio}", flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
