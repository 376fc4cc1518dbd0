"""The estimate on fake tensors, against arithmetic and against real steps."""

import pytest

from orchestrator.memory.task import Configuration, MemoryTask
from tests.large import LAYOUTS, config, layout

JOB = {"workload": "large_jobs.py:split", "model_size": 256}
PARAMETERS = 2 * (4 * 256**2 + 3 * 256)


def estimates(bench, job, *layouts):
    trials = [bench.trial(**job, **each) for each in layouts]
    configurations = [Configuration(t.target, t.resources.workers, t.resources.memory_bytes) for t in trials]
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


def test_a_layouts_estimate_does_not_depend_on_those_before_it(bench, tmp_path):
    job = {"workload": config(tmp_path), "params": {"seq_len": 16}}
    layouts = [layout(name) for name in ("ddp-tp2", "fsdp-tp2", "hybrid", "tp4")]
    forwards, backwards = estimates(bench, job, *layouts), estimates(bench, job, *reversed(layouts))
    assert [each.peak_bytes for each in forwards] == [each.peak_bytes for each in reversed(backwards)]
