"""What each guard costs a job whose steps are as short as they get, over the same job with no guard on files.

    python -m benchmarks.guard [--rounds 12]

The job's loader has workers, which make a file in shared memory and a connection for every tensor.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from orchestrator.guard.plan import CHOICE
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from tests.trials import make_trial

SCRIPT = """
import torch
data = torch.utils.data.TensorDataset(torch.randn(10**6, 4), torch.randn(10**6, 1))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for x, y in torch.utils.data.DataLoader(data, 8, num_workers=1):
    (model(x) - y).square().mean().backward()
    optimizer.step()
"""
GUARDS = {"none": {CHOICE: "none"}, "mounts": {}, "landlock": {CHOICE: "landlock"}}


def measure(node, env):
    """The time of a step, and what the trial took beyond its steps."""
    trial = make_trial(words=("train.py",), batch_per_worker=0, seconds=1, env=env)
    began = time.perf_counter()
    result = combine(trial, node.run_alone(trial))
    return result.measured.step_time_s, time.perf_counter() - began - sum(step.step_time_s for step in result.steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Node(code_dir=Path(folder))) as node:
        Path(folder, "train.py").write_text(SCRIPT)
        taken = [{name: measure(node, env) for name, env in GUARDS.items()} for _ in range(rounds + 1)][1:]
    for name in GUARDS:
        step_s, rest_s = (statistics.median(each[name][part] for each in taken) for part in (0, 1))
        ratio = statistics.median(each[name][0] / each["none"][0] for each in taken)
        print(f"{name}: {step_s * 1e3:.2f} ms a step ({ratio:.2f}x), and {rest_s:.2f} s a trial beyond its steps")


if __name__ == "__main__":
    main()
