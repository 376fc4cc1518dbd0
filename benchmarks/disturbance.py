"""A sweep's throughput, over that of the same job run bare.

    python -m benchmarks.disturbance [--pairs 20] [--workers 2]

Exits with 1 if a sleeping job is more than 3% off, or a real job's interval does not hold 1.
"""

import argparse
import sys
from functools import partial

from benchmarks import bare, pairs
from benchmarks.sweep_cost import BACKEND
from orchestrator.workloads import reference
from tests.ray_head import KNOWN

SLEEPING = {"batch_per_worker": 10, "params": {"step_ms": 50}, "seconds": 2}
REAL = {"model_size": 512, "batch_per_worker": 512, "seconds": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()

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
