"""Every backend trains the same model as one worker would, and is timed rightly."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.backends import BACKENDS
from orchestrator.measure.link_task import LinkTask
from orchestrator.node.combine import combine
from orchestrator.node.ranks import lay_out

SYNCHRONOUS = [name for name, backend in BACKENDS.items() if not backend.asynchronous]
SLEEPER = {"step_ms": 400, "first_step_ms": 500, "build_ms": 500}
# Keras peeks at the first batches before it trains, and only a dataset then starts again from the beginning.
FIT = {"options": {"loop": "fit"}, "params": {"dataset": 1}}
WITHOUT = ("without_weight_gathers", "without_gradient_sync")
slow = pytest.mark.slow


def same(weights, expected, tolerance=1e-5):
    assert len(weights) == len(expected) > 0
    np.testing.assert_allclose(weights, expected, atol=tolerance)


@pytest.mark.parametrize("backend", SYNCHRONOUS)
def test_two_workers_end_with_the_weights_of_one(bench, backend):
    alone = bench.weights(backend, batch_per_worker=24)
    same(bench.weights(backend, workers=2, batch_per_worker=12), alone)
    same(bench.weights(backend, workers=2, batch_per_worker=4, grad_accumulation=3), alone)
    assert not np.allclose(bench.weights(backend, batch_per_worker=12), alone, atol=1e-3)


@pytest.mark.parametrize(
    ("backend", "settings", "tolerance"),
    [
        ("torch-ddp", {"workers": 4, "batch_per_worker": 6}, 1e-5),
        ("torch-ddp", {"options": {"compression": "fp16", "bucket_mb": 0.001}}, 2e-3),
        ("torch-ddp", {"precision": "bf16"}, 5e-2),
        ("torch-fsdp", {"params": {"shard": 1}, "options": {"compression": "bf16"}}, 2e-2),
        ("torch-fsdp", {"params": {"shard": 1}, "precision": "bf16"}, 5e-2),
        ("tf-multiworker", {"workers": 4, "batch_per_worker": 6}, 1e-5),
        ("tf-multiworker", {"options": {"compression": "fp16", "bucket_mb": 0.001}}, 2e-3),
        ("tf-multiworker", {"precision": "bf16"}, 5e-2),
        ("tf-mirrored", {"options": {"loop": "train_on_batch"}}, 1e-5),
        ("tf-mirrored", FIT, 1e-5),
        pytest.param("tf-central-storage", FIT, 1e-5, marks=slow),
        pytest.param("tf-central-storage", {"options": {"loop": "train_on_batch"}}, 1e-5, marks=slow),
    ],
    ids=str,
)
def test_settings_leave_the_result_as_it_was(bench, backend, settings, tolerance):
    split = bench.weights(backend, **{"workers": 2, "batch_per_worker": 12} | settings)
    alone = bench.weights(backend, batch_per_worker=24)
    same(split, alone, tolerance)
    if tolerance > 1e-5:  # The setting took effect.
        assert not np.allclose(split, alone, atol=1e-6, rtol=0)


@slow
@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
def test_a_compiled_model_trains_as_a_plain_one(bench, backend):
    job = {"workload": "keras_jobs.py:portable"} if backend == "tf-multiworker" else {}
    compiled = bench.weights(backend, workers=2, batch_per_worker=12, options={"compile": True}, timeout_s=300, **job)
    same(compiled, bench.weights(backend, batch_per_worker=24, **job))


@slow
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "tf-central-storage"])
def test_fp16_scales_its_loss_and_stays_finite(bench, backend):
    assert np.isfinite(bench.measured(backend, workers=2, precision="fp16", steps=20).loss)


@pytest.mark.parametrize(
    "backend", [name if name == "tf-central-storage" else pytest.param(name, marks=slow) for name in BACKENDS]
)
def test_a_model_with_batch_norm_trains(bench, backend):
    settings = {"workload": "resnet", "model_size": 4, "params": {"depth": 10, "image_size": 16}, "explain": True}
    outcome = bench.run(backend, workers=2, steps=2, **settings)
    assert outcome.status == "ok", outcome.error
    assert "Traceback" not in outcome.log and "Timeout" not in outcome.log


def test_hybrid_sharding_over_two_nodes(bench):
    trial = bench.trial(
        "torch-fsdp", workers=4, batch_per_worker=3, grad_accumulation=2, steps=5, options={"sharding": "hybrid"}
    )
    layout = lay_out(trial, [bench.node.allocate(trial, 2, (), alone=True) for _ in range(2)])
    endings = bench.node.run([process for site in layout for process in site])
    assert combine(trial, endings).status == "ok"
    same(endings[3].report.trained.weights[0], bench.weights("torch-fsdp", batch_per_worker=24))


def test_one_keras_job_ends_the_same_in_both_frameworks(bench):
    job = {"workload": "keras_jobs.py:portable", "workers": 2}
    in_torch, in_tensorflow = (sorted(bench.weights(backend, **job)) for backend in ("torch-ddp", "tf-multiworker"))
    same(in_torch, in_tensorflow, 1e-4)


@pytest.mark.parametrize(
    ("backend", "loop"),
    [
        ("tf-multiworker", "step"),
        pytest.param("tf-mirrored", "step", marks=slow),
        pytest.param("tf-mirrored", "fit", marks=slow),
        pytest.param("tf-mirrored", "train_on_batch", marks=slow),
        pytest.param("tf-multiworker", "fit", marks=slow),
        pytest.param("tf-central-storage", "step", marks=slow),
    ],
)
def test_a_tf_keras_model_trains(bench, backend, loop):
    split = bench.weights(backend, "legacy", workers=2, batch_per_worker=12, **FIT | {"options": {"loop": loop}})
    same(split, bench.weights(backend, "legacy", batch_per_worker=24))


def test_the_parameter_server_lowers_the_loss(bench):
    early, late = (bench.measured("tf-parameter-server", workers=2, steps=steps).loss for steps in (1, 60))
    assert late < early / 4


@pytest.mark.parametrize(
    "backend",
    [name if name in ("torch-ddp", "tf-parameter-server") else pytest.param(name, marks=slow) for name in BACKENDS],
)
@pytest.mark.parametrize("workers", [2, pytest.param(1, marks=slow), pytest.param(4, marks=slow)])
def test_a_sleeping_job_runs_at_its_known_rate(bench, backend, workers):
    """Sleep cannot be beaten, so the upper bound also shows that only finished updates are counted."""
    outcome = bench.run(backend, workers=workers, params=SLEEPER | {"tell_time": 1}, seconds=1.2)
    found = outcome.measured
    assert outcome.log.count("STEP") >= sum(step.samples for step in outcome.steps) / 10  # Every worker really slept.
    assert 20 < found.samples_per_s / workers <= 25
    assert found.samples_per_step == 10 * workers
    assert found.setup_s + found.warmup_s > 1


@pytest.mark.parametrize(
    ("backend", "options", "windows"),
    [
        ("torch-ddp", {}, {"train", "replay", "apart", "apart_replay", "solo"}),
        ("torch-fsdp", {}, {"train", "replay", "apart", "apart_replay", "solo", *WITHOUT}),
        ("tf-multiworker", {}, {"train", "replay", "apart", "apart_replay", "solo"}),
        ("tf-mirrored", {}, {"train", "replay", "apart", "apart_replay"}),
        ("tf-mirrored", {"loop": "fit"}, {"train", "replay"}),
    ],
    ids=["ddp", "fsdp", "multiworker", "mirrored", "fit"],
)
def test_replaying_takes_a_slow_loader_away(bench, backend, options, windows):
    params = {"step_ms": 10, "load_ms": 60}
    outcome = bench.run(backend, workers=2, options=options, params=params, seconds=0.4, explain=True)
    times = {row.window: row.step_time_s for row in outcome.diagnostics}
    assert set(times) == windows, outcome.log
    assert all((time > 0.055) == (window in ("train", "apart")) for window, time in times.items()), times


@pytest.mark.parametrize(
    ("backend", "settings", "reason"),
    [
        ("tf-multiworker", {"options": {"loop": "fit"}}, "Keras 3's fit fails under the multi-worker"),
        ("tf-mirrored", {"options": {"loop": "fit"}, "grad_accumulation": 2}, "neither accumulate"),
        ("tf-central-storage", {"precision": "fp16"}, "cannot update its loss scale"),
        ("torch-fsdp", {"workload": "keras_jobs.py:portable"}, "FSDP cannot shard a Keras model"),
    ],
    ids=str,
)
def test_what_cannot_work_is_skipped_with_its_reason(bench, backend, settings, reason):
    outcome = bench.run(backend, workers=2, **settings)
    assert (outcome.status, reason in outcome.error) == ("skipped", True), outcome.error


@slow
def test_a_gpu_trial_with_no_gpu_fails_rather_than_training_on_the_cpu(bench):
    for backend in ("torch-ddp", "tf-multiworker"):
        trial = bench.trial(backend, device="gpu", steps=2)
        site = replace(bench.node.allocate(trial, 1, (), alone=True), gpus=["99"])
        assert combine(trial, bench.node.run(lay_out(trial, [site])[0])).status == "failed"
    assert "FORKED True" in bench.run(job="tells_if_forked", steps=1).log  # Trials on the CPU start as fast as before.


@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
def test_the_link_probe_times_growing_messages(bench, backend):
    outcome = bench.run(backend, workers=2, task=LinkTask())
    assert outcome.status == "ok", outcome.error
    assert [row.message_bytes for row in outcome.links[:2]] == [4, 2**16]
    assert min(row.all_reduce_s for row in outcome.links) > 0
