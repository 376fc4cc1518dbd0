"""Whether a trial costs more, or the sweep holds more memory, at trial 500 than at trial 50.

python -m benchmarks.long_sweep [TRIALS]
"""

import contextlib
import subprocess
import sys
import tempfile

import pandas as pd
import psutil


def memory_mb(pid):
    """Of the sweep's process and all that it started, Ray included, less the trial in progress."""
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            # A trial's processes are below both a launcher and its monitor, which have the same command line.
            if sum("node.launcher" in " ".join(parent.cmdline()) for parent in process.parents()) < 2:
                total += process.memory_info().rss
    return total / 1e6


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        keys = ["workload=mlp", "workers=1,2", f"repeats={count // 2}", "seconds=0.1", "explain=false"]
        command = [sys.executable, "-m", "orchestrator", "run", "--output", folder, "--address", "local"]
        command += [word for key in keys for word in ("--set", key)]
        run = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        memory = [memory_mb(run.pid) for line in run.stderr if line.startswith(("[50/", f"[{count - 2}/"))]
        assert run.wait() == 0
        between_s = pd.read_parquet(f"{folder}/trials.parquet")["started_at"].diff().dt.total_seconds()
    early, late = between_s[3:51].mean(), between_s[-48:].mean()
    print(f"a trial: {early:.3f} s in the first 50, {late:.3f} s in the last 50 of {count} ({late / early:.2f}x)")
    print(f"memory: {memory[0]:.0f} MB at trial 50, {memory[1]:.0f} MB at the end ({memory[1] / memory[0]:.2f}x)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
