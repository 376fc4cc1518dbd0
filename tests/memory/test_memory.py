"""The estimate on fake tensors, against arithmetic and against real steps."""

import pytest

from orchestrator.memory.task import MemoryTask, SizedJob
from tests.large import LAYOUTS, config, layout, real_size_job

JOB = {"workload": "large_jobs.py:split", "model_size": 256}
PARAMETERS = 2 * (4 * 256**2 + 3 * 256)
UNCOUNTED = """
import torch
from torch.utils import flop_counter
from orchestrator import TorchJob

flop_counter.flop_registry[torch.ops.aten.addmm] = lambda *_, **__: 1 / 0

def build(ctx):
    return TorchJob(model=torch.nn.Linear(8, 1), data=[torch.ones(2, 8)], loss=lambda model, rows: model(rows).sum())
"""


def estimates(bench, job, *layouts, on_gpu=False):
    trials = [bench.trial(**job, **each) for each in layouts]
    configurations = [SizedJob(t.target, t.resources.workers, t.resources.memory_bytes, on_gpu) for t in trials]
    outcome = bench.run(**job, task=MemoryTask(tuple(configurations)))
    assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
    return outcome.footprints


def test_the_parts_and_the_flops_are_those_of_arithmetic(bench):
    alone, sharded, recomputing = estimates(
        bench, JOB, {}, layout("fsdp"), {"options": {"activation_checkpointing": True}}
    )
    for part in ("weights", "gradients", "optimizer"):
        assert (alone.parts[part], sharded.parts[part]) == (4 * PARAMETERS, PARAMETERS)
    # Three products for each of four layers, but the first layer's input needs no gradient.
    assert alone.flops_per_sample == recomputing.flops_per_sample == 11 * 2 * 2 * 256**2


def test_the_largest_batch_fits_and_a_tenth_more_does_not(bench):
    capped = {"memory_bytes": 30_000_000, "large": True}
    [found] = estimates(bench, JOB, capped)
    peak = bench.measured(**JOB, **capped, batch_per_worker=found.batch_per_worker, steps=1).peak_memory_bytes
    assert peak == pytest.approx(found.peak_bytes, rel=0.02)
    outcome = bench.run(**JOB, **capped, batch_per_worker=int(1.1 * found.batch_per_worker), steps=1)
    assert (outcome.status, "memory_per_worker is 30.0 MB" in outcome.error) == ("oom", True)


def test_a_job_that_reads_values_gets_no_estimate_and_no_verdict(bench):
    [found] = estimates(bench, JOB | {"params": {"peeks": 1}}, {})
    assert not found.impossible and "scalar" in found.why


@pytest.mark.parametrize(
    ("name", "checkpointing", "precision"),
    [
        ("fsdp-tp2", False, "fp32"),
        *(pytest.param(name, on, "fp32", marks=pytest.mark.slow) for name in LAYOUTS for on in [name != "ddp-tp2"]),
        *(pytest.param(name, False, "bf16", marks=pytest.mark.slow) for name in ("ddp", "fsdp")),
    ],
)
def test_three_blocks_stand_for_a_deep_model(bench, tmp_path, name, checkpointing, precision):
    job = {"workload": config(tmp_path, num_hidden_layers=10), "params": {"seq_len": 32}, "precision": precision}
    split = layout(name, activation_checkpointing=checkpointing)
    [found] = estimates(bench, job, split)
    assert found.peak_bytes == pytest.approx(
        bench.measured(**job, **split, steps=1, large=True).peak_memory_bytes, rel=0.1
    )
    matrices = 10 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 256
    assert found.flops_per_sample == pytest.approx(6 * matrices * 32 + 10 * 14 * 32 * 32 * 64, rel=0.001)


@pytest.mark.parametrize(("name", "allocated_gb"), [("gpt2-medium", 49.7), ("llama-1.1b", 55.6)])
def test_the_estimate_for_a_gpu_needs_no_cuda(bench, tmp_path, name, allocated_gb):
    """The figures are those of CUDA's allocator, in tests/simulated_gpu/test_estimate.py."""
    [found] = estimates(bench, real_size_job(tmp_path, name), {}, on_gpu=True)
    assert found.peak_bytes == pytest.approx(allocated_gb * 1e9, rel=0.01)


@pytest.mark.slow
def test_a_gpus_kernels_work_in_a_split_layout_and_leave_no_trace(bench, tmp_path):
    job = {"workload": config(tmp_path, attention_dropout=0.1), "params": {"seq_len": 256}, "precision": "bf16"}
    trial = bench.trial(**job, **layout("fsdp-tp2", global_batch=64, activation_checkpointing=True))
    on_cpu, on_gpu = (SizedJob(trial.target, 4, on_gpu=on) for on in (False, True))
    gpu, cpu_afterwards = bench.run(**job, task=MemoryTask((on_gpu, on_cpu))).footprints
    assert gpu.peak_bytes < cpu_afterwards.peak_bytes / 2
    assert [cpu_afterwards] == bench.run(**job, task=MemoryTask((on_cpu,))).footprints


def test_an_estimate_stands_though_the_flops_cannot_be_counted(bench, tmp_path):
    (tmp_path / "uncounted.py").write_text(UNCOUNTED)
    [found] = estimates(bench, {"workload": f"{tmp_path}/uncounted.py:build"}, {})
    assert found.parts["weights"] == 4 * 9
    assert found.flops_per_sample is None


def test_a_layouts_estimate_does_not_depend_on_those_before_it(bench, tmp_path):
    job = {"workload": config(tmp_path), "params": {"seq_len": 16}}
    layouts = [layout(name) for name in ("ddp-tp2", "fsdp-tp2", "hybrid", "tp4")]
    forwards, backwards = estimates(bench, job, *layouts), estimates(bench, job, *reversed(layouts))
    assert [each.peak_bytes for each in forwards] == [each.peak_bytes for each in reversed(backwards)]
