"""The estimate of memory, against CUDA's own allocator and choice of kernels."""

import pytest

from orchestrator.memory.task import MemoryTask, SizedJob
from tests.large import config, real_size_job

pytestmark = pytest.mark.simulated_gpu


def estimate(bench, job):
    task = MemoryTask((SizedJob(bench.trial(**job).target, 1, on_gpu=True),))
    [footprint] = bench.run(**job, device="gpu", task=task).footprints
    return footprint


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("gpt2-medium", "bf16"), ("llama-1.1b", "fp32")])
def test_the_estimate_is_what_the_allocator_gives(bench, tmp_path, name, precision):
    job = real_size_job(tmp_path, name, precision=precision)
    allocated = bench.measured(**job, device="gpu", seconds=0.1, large=True).peak_memory_bytes
    assert estimate(bench, job).peak_bytes == pytest.approx(allocated, rel=0.03)


@pytest.mark.slow
def test_grouped_heads_have_their_flops_counted(bench, tmp_path):
    job = {"workload": config(tmp_path, num_key_value_heads=2), "params": {"seq_len": 32}}
    matrices = 2 * (3 * 64 * 64 + 3 * 64 * 128) + 64 * 256
    attention = 2 * 14 * 32 * 32 * 64
    assert estimate(bench, job).flops_per_sample == pytest.approx(6 * matrices * 32 + attention, rel=0.001)
