"""A sweep of a Hugging Face script on 1 and 2 workers, against the same six trials in a loop of `torchrun`.

    python -m benchmarks.script_starts

Start-up and the report are counted. Exits with 1 if the sweep takes over half the time of the loop, on either executor.
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.scripts import FOLDER, SECONDS

REPEATS = 3
LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29533"]


def seconds(*command):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    began = time.perf_counter()
    subprocess.run(command, cwd=FOLDER, env=env, check=True, capture_output=True)
    return time.perf_counter() - began


def sweep_s(*executor):
    settings = [f"--set={each}" for each in (f"repeats={REPEATS}", f"seconds={SECONDS}", "explain=false")]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "orchestrator", "run", *executor, "--workers=1,2", "--output", out, *settings]
        return seconds(*command, "--", *LAUNCHER, "hf_bert.py")


def main():
    loop_s = sum(seconds(*LAUNCHER, f"--nproc-per-node={n}", "hf_bert.py", str(SECONDS)) for n in [1, 2] * REPEATS)
    sweeps = {"Ray": sweep_s("--address", "local"), "no Ray": sweep_s("--no-ray")}
    for name, taken_s in sweeps.items():
        print(f"{name}: {taken_s:.0f} s, {taken_s / loop_s:.2f} of the loop's {loop_s:.0f} s")
    sys.exit(max(sweeps.values()) > loop_s / 2)


if __name__ == "__main__":
    main()
