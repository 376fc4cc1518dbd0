"""A small Llama in several layouts, against a hand-written loop.

    python -m benchmarks.layouts memory          the estimate, the column, and what the loop's allocator holds
    python -m benchmarks.layouts speed [PAIRS]   throughput on two workers, in alternating pairs
    python -m benchmarks.layouts lab             hybrid against full sharding over a slow link; needs root

Exits with 1 if an estimate is 10% off, a throughput 5% off, or hybrid sharding does not win with a reason.
"""

import contextlib
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.llama_by_hand import by_hand
from benchmarks.pairs import Ratio
from orchestrator.measure.tasks import CheckTask
from orchestrator.memory.task import MemoryTask, SizedJob
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from tests.lab import lab
from tests.large import LAYOUTS, config, layout
from tests.trials import make_trial

SHAPE = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 6, "vocab_size": 2048}


def run(node, trial):
    result = combine(trial, node.run_alone(trial))
    assert result.status == "ok", result.error
    return result


def memory(node, job):
    trials = {
        f"{name}{', checkpointing' * on}": make_trial(**job, **layout(name, 16, activation_checkpointing=on))
        for name in LAYOUTS
        for on in (False, True)
    }
    configurations = tuple(SizedJob(trial.target, trial.resources.workers) for trial in trials.values())
    estimates = run(node, make_trial(MemoryTask(configurations), **job)).footprints
    for (name, trial), estimate in zip(trials.items(), estimates, strict=True):
        column, allocated = (
            run(node, replace(trial, task=CheckTask(steps=1))).measured.peak_memory_bytes,
            by_hand(trial),
        )
        ratios = [estimate.peak_bytes / column, estimate.peak_bytes / allocated]
        print(
            f"{name}: {estimate.peak_bytes / 1e6:.0f} MB; column {ratios[0]:.3f}, allocator {ratios[1]:.3f}",
            flush=True,
        )
        yield max(abs(ratio - 1) for ratio in ratios) < 0.1


def speed(node, job, pairs="12"):
    for backend, ways in (("torch-ddp", 1), ("torch-fsdp", 1), ("torch-fsdp", 2)):
        trial, logs = (
            make_trial(**job, backend=backend, workers=2, tensor_parallel=ways, batch_per_worker=2, seconds=1.5),
            [],
        )
        ways_to_run = (lambda t: run(node, t).measured.samples_per_s, lambda t: by_hand(t, steps=8))
        for pair in range(int(pairs)):
            rates = {way: way(trial) for way in ways_to_run[:: 1 if pair % 2 else -1]}
            logs.append(np.log(rates[ways_to_run[0]] / rates[ways_to_run[1]]))
        ratio = Ratio(np.exp(np.mean(logs)), *np.exp(stats.ttest_1samp(logs, 0).confidence_interval()), len(logs))
        print(f"{backend}, tensor parallel {ways}: {ratio}", flush=True)
        yield abs(ratio.mean - 1) < 0.05


def slow_link(node, job):
    sweep = {
        "workload": "hf:llama.json",
        "model_size": 2,
        "params": job["params"],
        "backend": "torch-fsdp",
        "workers": 4,
    }
    (node.code_dir / "sweep.yaml").write_text(
        json.dumps(sweep | {"options": {"shard_size": [2, 4]}, "repeats": 2, "seconds": 1})
    )
    with lab(nodes=2, rate="200mbit", cpus=2) as nodes:
        done = nodes.orchestrator("submit", "--address", nodes.address, "sweep.yaml", "--json", cwd=node.code_dir)
    assert done.returncode == 0, done.stderr
    [best] = json.loads(done.stdout)["best_layouts"]
    print(f"The best has shard size {best['key']['options.shard_size']}. {best['why']}")
    yield best["key"]["options.shard_size"] == 2 and not best["ties"] and "weight gathers" in best["why"]


def main():
    check = {"memory": memory, "speed": speed, "lab": slow_link}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Node(code_dir=Path(folder))) as node:
        job = {"workload": config(Path(folder), **SHAPE), "params": {"seq_len": 128}, "large": True}
        sys.exit(int(False in list(check(node, job, *sys.argv[2:]))))


if __name__ == "__main__":
    main()
