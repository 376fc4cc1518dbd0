"""Lists the operators of each one-GPU row's step, so that fitting needs no simulation."""

import gc
import os
import pickle
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass

from benchmarks.gpu_types import rows as published_rows
from orchestrator.simulated_gpu.environment import priced_variables


@dataclass
class Captured:
    status: str
    """`ok`, `oom`, or `failed`, as for a model that timm no longer has."""
    calls: list = ()
    """Each distinct call, with its count."""
    other_s: float = 0
    """The device's time outside operators, as in copies from the host."""
    host_s: float = 0


def rows_to_capture(data, models):
    rows = [*published_rows.paik(data), *published_rows.fms(data), *published_rows.timm(data, models)]
    return [row for row in rows if row.workers == 1 and row.step_s]


def path_of(work, row):
    return work / "captured" / f"{row.name}.pickle"


def run(data, work, models, sources):
    (work / "captured").mkdir(exist_ok=True)
    wanted = [row for row in rows_to_capture(data, models) if row.source.partition("-")[0] in sources]
    missing = [row for row in wanted if not path_of(work, row).exists()]
    for gpu_type in dict.fromkeys(row.gpu_type for row in missing):
        env = os.environ | priced_variables(gpu_type) | {"CUDA_VISIBLE_DEVICES": "0"}
        task = pickle.dumps((work, [row for row in missing if row.gpu_type == gpu_type]))
        code = f"from {__name__} import capture_all; capture_all()"
        subprocess.run([sys.executable, "-c", code], input=task, env=env, check=True)


def capture_all():
    """Capture the rows on standard input. They are all for the simulated GPU that this process runs on."""
    import torch
    import torch.distributed as dist

    from orchestrator.simulation.rank.pricing import Pricing

    work, rows = pickle.load(sys.stdin.buffer)
    pricing = Pricing(rows[0].gpu_type, refuse=print)
    pricing.native.skip_waits(True)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for row in rows:
        began = time.process_time()
        try:
            captured = capture(row, pricing)
        except torch.OutOfMemoryError:
            captured = Captured("oom")
        except Exception:
            traceback.print_exc(limit=-1)
            captured = Captured("failed")
        path_of(work, row).write_bytes(pickle.dumps(captured))
        gc.collect()
        gc.freeze()  # The list of prices only grows.
        torch.cuda.empty_cache()
        print(f"{row.name}: {captured.status}, {time.process_time() - began:.1f} s", flush=True)


def capture(row, pricing):
    from benchmarks.gpu_types import published
    from orchestrator.simulation.rank.weights import HollowWeights

    given = published.parse(row.arguments)
    weights = HollowWeights(pricing.native)
    try:
        step = published.RECIPES[given.recipe](given)
    finally:
        weights.end()
    for _ in range(1 if given.recipe == "timm" else 2):  # For the optimizer's state, and DDP's buckets.
        step()
    calls_before, before = pricing.calls(), pricing.native.totals()
    began_s, began_cpu_s = time.perf_counter(), time.process_time()
    step()
    on_cpu = min(1, (time.process_time() - began_cpu_s) / (time.perf_counter() - began_s))  # Others may share the core.
    after, calls = pricing.native.totals(), pricing.calls() - calls_before
    priced_s = sum(entry.price.device_s * count for entry, count in calls.items())
    host_s = (after.now_s - after.host_waited_s) - (before.now_s - before.host_waited_s)
    other_s = max(0, after.computed_s - before.computed_s - priced_s)
    return Captured("ok", [(entry.call, count) for entry, count in calls.items()], other_s, host_s * on_cpu)
