"""A sweep's throughput, over that of the same job run bare.

    python -m benchmarks.disturbance [--pairs 20] [--workers 2]

Exits with 1 if a sleeping job is more than 3% off, or a real job's interval does not hold 1.

    python -m benchmarks.disturbance --busy-core

Instead runs one sweep on the quiet machine, then again with a core kept busy for a moment, for a long stretch, and
throughout. Exits with 1 if the quiet sweep is called disturbed, or if another's answer differs with no word of why.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial

import orchestrator
from benchmarks import bare, pairs
from benchmarks.sweep_cost import BACKEND
from orchestrator.analysis.cautions import DISTURBED
from orchestrator.workloads import reference
from tests.ray_head import KNOWN

SLEEPING = {"batch_per_worker": 10, "params": {"step_ms": 50}, "seconds": 2}
REAL = {"model_size": 512, "batch_per_worker": 512, "seconds": 1}
SPIN = "import time; time.sleep({}); end = time.time() + {}\nwhile time.time() < end: pass"


def busy_core(workers):
    def sweep(name, after_s, busy_s):
        keys = REAL | {"workload": "mlp", "workers": [1, workers], "repeats": 6, "explain": False}
        began = time.monotonic()
        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen([sys.executable, "-c", SPIN.format(after_s, busy_s)]) as other,
        ):
            try:
                results = orchestrator.run(keys, output=f"{folder}/results", address="local")
            finally:
                other.kill()
        took_s, trials, [curve] = time.monotonic() - began, results.tables.trials, results.summary().curves
        point = curve.points[-1]
        print(
            f"{name}: {point.speedup:.2f}x ({point.speedup_low:.2f} to {point.speedup_high:.2f}), {point.verdict}; "
            f"{trials.retakes.sum()} retakes, {trials.disturbance.count()} of {len(trials)} marked, {took_s:.0f} s",
            flush=True,
        )
        return point, any(note.code == DISTURBED for note in curve.notes), took_s

    quiet, missed, took_s = sweep("quiet", 0, 0)
    for case in (("a moment", took_s / 2, 2), ("a long stretch", took_s / 2, took_s / 2), ("throughout", 0, 3600)):
        point, said, _ = sweep(*case)
        overlaps = point.speedup_low <= quiet.speedup_high and quiet.speedup_low <= point.speedup_high
        missed |= not (said or (overlaps and point.verdict == quiet.verdict))
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--busy-core", action="store_true")
    given = parser.parse_args()
    if given.busy_core:
        sys.exit(int(busy_core(given.workers)))

    def compare(framework, settings, count):
        by_hand = partial(bare.launch, framework, settings | {"folder": str(KNOWN)}, given.workers)
        keys = settings | {"backend": BACKEND[framework], "workers": given.workers, "base_dir": KNOWN}
        return pairs.over(by_hand, keys, count)

    missed = False
    for framework, module in (("torch", "torch_jobs"), ("tensorflow", "keras_jobs")):
        sleeping = compare(framework, SLEEPING | {"workload": f"{module}:planted"}, 3)
        print(f"{framework}, sleeping: {sleeping}", flush=True)
        real = compare(framework, REAL | {"workload": reference("mlp", framework)}, given.pairs)
        print(f"{framework}, real: {real}", flush=True)
        missed |= abs(sleeping.mean - 1) > 0.03 or not real.low <= 1 <= real.high
    idle = pairs.idle_cores(REAL | {"workload": "mlp", "workers": given.workers})
    print(f"Ray, idle: {idle:.1%} of a core")
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
