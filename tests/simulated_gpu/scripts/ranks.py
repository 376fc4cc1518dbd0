"""Run under torchrun on two GPUs. Each rank writes what it saw to a JSON file in the folder that is named."""

import copy
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from orchestrator.simulated_gpu.gpus import GPUS, simulated_type

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))


def mine(dtype=torch.float32):
    return torch.tensor([1.5, -2.0], device="cuda").to(dtype) * (rank + 1)


def reduced(operation, dtype=torch.float32):
    tensor = mine(dtype)
    dist.all_reduce(tensor, operation)
    return tensor.tolist()


def collectives():
    shard, swapped, received = torch.empty(1, device="cuda"), torch.empty_like(mine()), torch.empty_like(mine())
    dist.reduce_scatter_tensor(shard, mine())
    dist.all_to_all_single(swapped, mine())
    transfers = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, mine(), 1 - rank)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    objects = [None, None]
    dist.all_gather_object(objects, "ab"[rank] * 300_000)
    alone = mine()
    dist.all_reduce(alone, group=[dist.new_group([0]), dist.new_group([1])][rank])
    return {
        "sum": reduced(dist.ReduceOp.SUM, torch.float16),
        "mean": reduced(dist.ReduceOp.AVG, torch.bfloat16),
        "max": reduced(dist.ReduceOp.MAX, torch.int64),
        "shard": shard.tolist(),
        "swapped": swapped.tolist(),
        "received": received.tolist(),
        "objects": [[text[-1], len(text)] for text in objects],
        "alone": alone.tolist(),
    }


def weights_after_training(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    return torch.cat([weight.flatten() for weight in whole]).tolist()


def trained():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(8, 4)
    my_rows = rows.chunk(2)[rank].cuda()
    return {
        "cpu": weights_after_training(copy.deepcopy(model), rows),
        "ddp": weights_after_training(nn.parallel.DistributedDataParallel(copy.deepcopy(model).cuda()), my_rows),
        "fsdp": weights_after_training(fully_shard(copy.deepcopy(model).cuda()), my_rows),
    }


def large_models_train():
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        model = wrap(nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(4))))
        for _ in range(3):
            model(torch.randn(64, 4096, device="cuda")).sum().backward()
    return True


def seconds_beside_a_straggler():
    """Rank 1 is busy for 0.3 s, and then both reduce what takes the link 0.02 s."""
    gpu = GPUS[simulated_type()]
    gradients = torch.empty(int(0.02 * gpu.link_gb_per_s * 1e9), dtype=torch.uint8, device="cuda")
    dist.barrier()
    began = time.monotonic()
    torch.cuda._sleep(int(rank * 0.3 * gpu.clock_mhz * 1e6))
    dist.all_reduce(gradients)
    queued = time.monotonic()
    torch.cuda.synchronize()
    return {"began": began, "queued": queued, "ended": time.monotonic()}


seen = collectives() | trained() | seconds_beside_a_straggler() | {"large": large_models_train()}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
