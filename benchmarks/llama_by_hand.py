"""A Llama trained as one would write it with torch alone, to set the product's speed and memory against."""

import ctypes
import json
import multiprocessing
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")]


_mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
_mallinfo.restype = _Heap


class _Highest(TorchDispatchMode):
    """The most that the C allocator has handed out after any operation, beyond what it had at the start."""

    def __init__(self):
        super().__init__()
        self.start, self.most = self.now(), 0

    def now(self):
        heap = _mallinfo()
        return heap.mapped + heap.used

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operation(*args, **kwargs or {})
        self.most = max(self.most, self.now() - self.start)
        return result


def _model(trial):
    model = LlamaForCausalLM(LlamaConfig(**json.loads(Path(trial.target.workload.removeprefix("hf:")).read_text())))
    ways, layers = trial.target.tensor_parallel, model.model.layers
    replicas = trial.resources.workers // ways
    shard = trial.target.options.get("shard_size", replicas) if trial.target.backend == "torch-fsdp" else 1
    mesh = init_device_mesh("cpu", (replicas // shard, shard, ways), mesh_dim_names=("replicate", "shard", "tensor"))
    if ways > 1:
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in layers:
            parallelize_module(layer, mesh["tensor"], plan)
        parallelize_module(model.lm_head, mesh["tensor"], ColwiseParallel(output_layouts=Replicate()))
    for index in range(len(layers)) if trial.target.options.get("activation_checkpointing") else ():
        layers[index] = checkpoint_wrapper(layers[index])
    if shard == ways == 1:
        return torch.nn.parallel.DistributedDataParallel(model)
    for module in (*layers, model) if replicas > 1 else ():
        fully_shard(module, mesh=mesh["shard"] if shard == replicas else mesh["replicate", "shard"])
    return model


def _rank(trial, steps, rank, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if trial.resources.workers > os.cpu_count():  # or gloo's threads spin while the rank that they wait for has no core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=trial.resources.workers)
    torch.manual_seed(0)
    model, groups = _model(trial), {}
    for weight in model.parameters():
        groups.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=3e-4, fused=True)
    tokens = torch.randint(256, (trial.target.batch_per_worker, trial.target.params["seq_len"]))

    def step():
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3 if steps else 2):
        step()
    if steps:
        began = time.perf_counter()
        for _ in range(steps):
            step()
        found = (
            steps * len(tokens) * trial.resources.workers / trial.target.tensor_parallel / (time.perf_counter() - began)
        )
    else:
        with _Highest() as highest:
            step()
        own = sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in model.parameters())
        # Between steps it holds the weights, Adam's two moments, and under DDP the buckets.
        found = highest.most + own * (3 + isinstance(model, torch.nn.parallel.DistributedDataParallel))
    results.put(found)
    dist.barrier()


def by_hand(trial, steps=None):
    """Samples a second over so many `steps`. With none, the peak bytes of a step."""
    forking, store = (
        multiprocessing.get_context("fork"),
        Path(trial.target.workload[3:]).with_name(f"store-{time.time_ns()}"),
    )
    results = forking.Queue()
    ranks = [
        forking.Process(target=_rank, args=(trial, steps, rank, store, results))
        for rank in range(trial.resources.workers)
    ]
    for rank in ranks:
        rank.start()
    found = [results.get(timeout=300) for _ in ranks]
    for rank in ranks:
        rank.join()
    return min(found) if steps else max(found)
