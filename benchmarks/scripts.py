"""The probe's throughput for real scripts, over what they clock for themselves under their usual launcher.

    python benchmarks/scripts.py [--pairs 3] [NAME ...]

Each script prints its own rate when given a number of seconds, and otherwise trains until it is stopped. The two ways
alternate, since machines drift. Exits with 1 if a median ratio is more than 10% from 1.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from orchestrator.measure.local import run_trial
from orchestrator.measure.node import Node
from orchestrator.measure.spec import SCRIPT_TASK, Trial

FOLDER = Path(__file__).parent / "clocked"
SECONDS = 3
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29533"]
CASES = {
    "single": ("torch_cnn.py", "torch-ddp", 1, []),
    "ddp": ("torch_cnn.py", "torch-ddp", 2, TORCHRUN),
    "hf": ("hf_bert.py", "torch-ddp", 1, []),
    "keras": ("keras_cnn.py", "tf-mirrored", 1, []),
}


def own_rate(script, launcher):
    env = os.environ | {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *launcher, script, str(SECONDS)]
    done = subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True, timeout=120)
    if "samples/s:" not in done.stdout:
        sys.exit(f"{script} printed no rate:\n{done.stderr[-2000:]}")
    return float(done.stdout.rpartition("samples/s:")[2].split()[0])


def probed_rate(node, script, backend, workers):
    trial = Trial(
        script, (script,), task=SCRIPT_TASK, backend=backend, workers=workers, batch_per_worker=0, seconds=SECONDS
    )
    outcome = run_trial(node, trial)
    if outcome.status != "ok":
        sys.exit(f"{script}: {outcome.error}")
    return outcome.measured["samples_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()
    began, missed = time.monotonic(), False
    with closing(Node("127.0.0.1", FOLDER)) as node:
        for name in args.names or CASES:
            script, backend, workers, launcher = CASES[name]
            ratios = []
            for pair in range(args.pairs):
                if pair % 2:
                    probed, own = probed_rate(node, script, backend, workers), own_rate(script, launcher)
                else:
                    own, probed = own_rate(script, launcher), probed_rate(node, script, backend, workers)
                ratios.append(probed / own)
            median = statistics.median(ratios)
            missed |= abs(median - 1) > 0.1
            print(
                f"{name:8}probe / own clock: {median:.2f}  ({', '.join(f'{each:.2f}' for each in ratios)})", flush=True
            )
    print(f"{time.monotonic() - began:.0f} s")
    sys.exit(missed)


if __name__ == "__main__":
    main()
