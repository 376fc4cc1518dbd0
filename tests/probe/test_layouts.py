"""Models that are split over their workers, and language models. Each trains on a known batch."""

import importlib.util

import pytest

from tests.needs import require

START = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
PLAN = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    optimizer.zero_grad(); model(torch.full((6, 8), float(replica))).square().mean().backward(); optimizer.step()
"""
TENSOR = 'parallel.parallelize_module(model, init_device_mesh("cpu", (size,)), PLAN); replica = 0'
FSDP = "fully_shard(model); replica = rank"
BOTH = """
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
parallel.parallelize_module(model, mesh["tensor"], PLAN); fully_shard(model, mesh=mesh["data"]); replica = rank // 2
"""
HYBRID = 'fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))); replica = rank'
PIPELINE = """
from torch.distributed import pipelining
stage = nn.Sequential(*[nn.Linear(8, 8) for _ in range(2 // size)])
schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(stage, rank, size, "cpu"), 3, nn.MSELoss())
optimizer = torch.optim.SGD(stage.parameters(), 1e-4)
while True:
    optimizer.zero_grad()
    schedule.step(*[torch.ones(6, 8)] * (rank == 0), target=torch.ones(6, 8) if rank == size - 1 else None)
    optimizer.step()
"""
LANGUAGE = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory, self.head = nn.Embedding(50, 4), nn.GRU(4, 4), nn.Linear(4, OUTPUTS)
    def forward(self, ids):
        return self.head(self.memory(self.words(TURN))[0])
model = Model()
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.randint(50, (7, 3))).mean().backward(); optimizer.step()
"""
DEEPSPEED = """
import argparse, deepspeed, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
rank = parser.parse_args().local_rank
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}])
config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
assert rank == torch.distributed.get_rank()
while True:
    engine.backward(engine(torch.rand(3, 8)).mean()); engine.step()
"""


@pytest.mark.parametrize(
    ("split", "workers", "backend", "replicas", "tensor_parallel"),
    [
        (TENSOR, 1, "torch-ddp", 1, 1),
        (TENSOR, 2, "torch-ddp", 1, 2),
        (FSDP, 1, "torch-fsdp", 1, 1),
        (FSDP, 2, "torch-fsdp", 2, 1),
        (BOTH, 4, "torch-fsdp", 2, 2),
        (HYBRID, 4, "torch-fsdp", 4, 1),
    ],
    ids=["tensor alone", "tensor", "FSDP alone", "FSDP", "both", "hybrid"],
)
def test_ranks_that_share_a_batch_count_it_once(measure, split, workers, backend, replicas, tensor_parallel):
    found = measure(source=START + split + LOOP, workers=workers).measured
    assert (found.backend, found.replicas, found.tensor_parallel) == (backend, replicas, tensor_parallel)
    assert found.samples_per_step == 6 * replicas
    assert found.counted_batch == 6
    assert found.parameters == 280
    assert found.warnings == ()


@pytest.mark.parametrize("views", [False, True])
def test_the_older_fsdp_reports_the_whole_models_size(measure, views):
    split = f"""
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
how = dict(device_id=torch.device("cpu"), use_orig_params={views})
model[0] = FSDP(model[0], **how); model = FSDP(model, **how); replica = rank
"""
    found = measure(source=START + split + LOOP, workers=2).measured
    assert (found.backend, found.parameters, found.gradient_bytes) == ("torch-fsdp", 280, 4 * 280)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pipelines_stages_share_their_micro_batches_and_no_gradients(measure, workers):
    found = measure(source=START + PIPELINE, workers=workers).measured
    assert (found.samples_per_step, found.pipeline_parallel, found.parameters) == (6, workers, 144)
    assert found.counted_batch == 2
    assert found.counted_accumulation == 3
    assert found.warnings == ()
    assert found.notes == ()


@pytest.mark.parametrize(
    ("turn", "outputs", "samples", "tokens"), [("ids", 50, 3, 21), ("ids.T", 50, 7, 21), ("ids", 2, 3, 0)]
)
def test_sequences_and_their_tokens(measure, turn, outputs, samples, tokens):
    found = measure(source=LANGUAGE.replace("TURN", turn).replace("OUTPUTS", str(outputs))).measured
    assert found.samples_per_step == samples
    assert found.warnings == ()
    assert (found.tokens_per_s or 0) * found.step_time_s == pytest.approx(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_deepspeed_by_its_own_launcher_steps_once_for_all_parameter_groups(measure, workers):
    require(importlib.util.find_spec("deepspeed"), "needs DeepSpeed")
    source = "import torch; assert torch.get_num_threads() == 1" + DEEPSPEED
    line = "deepspeed --num_gpus 8 --bind_cores_to_rank train.py"
    found = measure(line, source, workers=workers, timeout_s=400).measured
    assert (found.backend, found.samples_per_step, found.counted_accumulation) == ("deepspeed", 6 * workers, 2)
    assert found.parameters == 72
    assert found.warnings == ()
