"""Rehearsals against real runs, and what the emulation costs.

    python -m benchmarks.rehearsal lab [200Mbit,500Mbit]   step times on 2 and 4 nodes of the lab; needs root
    python -m benchmarks.rehearsal cost                    1,024 workers against 2, one collective, and rank 0's memory

The job sleeps for its device's work, so that four real ranks do not fight for two cores. In the lab each node has one
worker, so tensor parallelism, which a sweep keeps inside a node, is a script's. Exits with 1 if a target is missed.
"""

import contextlib
import itertools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import orchestrator
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.rehearsal.executor import RehearsingExecutor
from orchestrator.spec.link import Link, Rehearsal
from orchestrator.spec.placement import Placement, Share
from tests.lab import lab
from tests.ray_head import KNOWN
from tests.trials import make_trial

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from large_jobs import sleeping
from orchestrator import Context

way = sys.argv[1]
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
job = sleeping(Context(int(os.environ.get("WIDTH", 256)), 128 if way == "tensor" else 8, params={"step_ms": 200}))
model = job.model
if way == "tensor":
    parallelize_module(model, mesh, job.tensor_plan)
elif way == "fsdp":
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=float(way.removeprefix("ddp")))
optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
if sys.argv[2:]:
    one, began = torch.zeros(1), time.perf_counter()
    for _ in range(20_000):
        dist.all_reduce(one)
    print("EACH", (time.perf_counter() - began) / 20_000)
while True:
    job.loss(model, job.data[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
WAYS = ["ddp1", "ddp25", "fsdp", "tensor"]


def in_the_lab(folder, rates="200Mbit,500Mbit"):
    sweep = {
        "script": "train.py {way}",
        "params": {"way": WAYS},
        "workers": [2, 4],
        "cpus_per_worker": 1,  # The nodes share this machine's cores, and each would start a thread for all of them.
        "repeats": 3,
        "seconds": 1.5,
        "explain": False,
    }
    (folder / "sweep.yaml").write_text(json.dumps(sweep))
    real = {}

    def steps(document, link=None):
        return {
            (link or curve["key"]["link"], point["workers"], curve["key"]["params.way"]): point["step_time_s"]
            for curve in document["curves"]
            for point in curve["points"]
        }

    with lab(nodes=4, cpus=1) as nodes:
        for rate in rates.split(","):
            nodes.shape(rate.lower())
            done = nodes.orchestrator(
                "submit", "--address", nodes.address, "sweep.yaml", "--json", "--output", f"results/{rate}", cwd=folder
            )
            assert done.returncode == 0, done.stderr
            real |= steps(json.loads(done.stdout), rate)
    rehearsed = steps(
        orchestrator.rehearse(folder / "sweep.yaml", link=rates, output=folder / "out").summary().to_json()
    )
    misses = {key: rehearsed[key] / real[key] - 1 for key in real}
    for key, miss in misses.items():
        print(*key, f"real {real[key] * 1000:.0f} ms, rehearsed {rehearsed[key] * 1000:.0f} ms: {miss:+.1%}")
    pairs = [(a, b) for a, b in itertools.combinations(real, 2) if a[:2] == b[:2]]
    swapped = [(a, b) for a, b in pairs if (real[a] < real[b]) != (rehearsed[a] < rehearsed[b])]
    typical, worst = median(map(abs, misses.values())), max(map(abs, misses.values()))
    print(f"Median {typical:.1%}, worst {worst:.1%}. Pairs of layouts out of order: {swapped}, of {len(pairs)}")
    return typical <= 0.05 and worst <= 0.15 and not swapped


def cost(folder):
    free = Link("free", 1e15, 0)
    with (
        contextlib.closing(RehearsingExecutor(1, 1, False, None)) as executor,
        contextlib.closing(Node(code_dir=folder)) as node,
    ):

        def rehearse(workers, **settings):
            layout = Placement((Share(executor.nodes()[0], 1),) * workers)
            trial = make_trial(
                workers=workers, placement=layout, rehearsal=Rehearsal(free, free), folder=str(folder), **settings
            )
            executor.prepare([trial], [], 0)
            return executor.run(trial)

        met = True
        for way in ("ddp25", "fsdp"):
            script = {"words": ("train.py", way), "batch_per_worker": 0, "seconds": 0.3}
            script["env"] = {"WIDTH": "1024"}  # FSDP pads a weight to at least a row for each worker.
            few, many = (
                min((rehearse(n, **script).measured for _ in range(2)), key=lambda m: m.setup_s) for n in (2, 1024)
            )
            memory, more_s = many.peak_memory_bytes / few.peak_memory_bytes, many.setup_s - few.setup_s
            print(f"{way}: 1,024 workers take {memory:.3f} times the memory of 2, and {more_s:.3f} s more to set up")
            met &= memory < 1.01 and more_s < 1
        each_s = float(
            re.search(r"EACH (\S+)", rehearse(8, **script | {"words": ("train.py", "ddp25", "clock")}).log)[1]
        )
        print(f"A collective over a link that costs nothing takes {each_s * 1000:.3f} ms")
        job = {
            "workload": "large_jobs.py:sleeping",
            "model_size": 1024,
            "params": {"step_ms": 0, "depth": 16},
            "backend": "torch-fsdp",
            "steps": 3,
        }
        for large, what in ((True, "tensors"), (False, "resident memory")):
            trial = make_trial(workers=4, large=large, **job)
            real = combine(trial, node.run_alone(trial)).measured.peak_memory_bytes
            ratio = rehearse(4, large=large, **job).measured.peak_memory_bytes / real
            print(f"Under FSDP on 4 workers, {what}: {ratio:.3f} of a real run's {real / 1e6:.0f} MB")
            met &= abs(ratio - 1) < 0.05
    return met and each_s < 2e-4


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(KNOWN / "large_jobs.py", folder)
        (folder / "train.py").write_text(SCRIPT)
        sys.exit(int(not {"lab": in_the_lab, "cost": cost}[sys.argv[1]](folder, *sys.argv[2:])))


if __name__ == "__main__":
    main()
