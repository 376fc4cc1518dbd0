"""Throughput as measured here, over that of the same job run bare, on two workers and in alternating pairs.

    python -m benchmarks.disturbance [PAIRS]

The product's side is its training processes under their supervisor, with no Ray daemons beside them.
"""

import sys

import numpy as np
from scipy import stats

from benchmarks import bare
from benchmarks.engine import BACKEND
from orchestrator.measure.local import run_trial
from orchestrator.measure.node import Node
from orchestrator.measure.spec import Trial
from orchestrator.workloads import reference
from tests.ray_head import KNOWN

WORKERS = 2


def ratios(node, framework, settings, pairs):
    def measured():
        trial = Trial(backend=BACKEND[framework], workers=WORKERS, **settings)
        return run_trial(node, trial).measured["samples_per_s"]

    def by_hand():
        return bare.launch(framework, settings | {"folder": str(KNOWN)}, WORKERS)

    for pair in range(pairs):
        rates = {way: way() for way in ((measured, by_hand) if pair % 2 else (by_hand, measured))}
        yield rates[measured] / rates[by_hand]


def main(pairs):
    node = Node("127.0.0.1", KNOWN)
    try:
        for framework, module in (("torch", "torch_jobs"), ("tensorflow", "keras_jobs")):
            sleeping = {
                "workload": f"{module}:planted",
                "batch_per_worker": 10,
                "params": {"step_ms": 50},
                "seconds": 2,
            }
            real = {"workload": reference("mlp", framework), "model_size": 512, "batch_per_worker": 512, "seconds": 0.8}
            for name, settings, count in (("sleeping", sleeping, 2), ("real", real, pairs)):
                logs = np.log(list(ratios(node, framework, settings, count)))
                low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
                print(
                    f"{framework}, {name}: {np.exp(logs.mean()):.3f} ({low:.3f} to {high:.3f}), {count} pairs",
                    flush=True,
                )
    finally:
        node.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
