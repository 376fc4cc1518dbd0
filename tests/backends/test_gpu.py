"""The real CUDA paths."""

import json

import numpy as np
import pytest

from orchestrator.backends import BACKENDS
from orchestrator.node.hardware import describe, version_of

pytestmark = pytest.mark.gpu


def needs(backend, gpus):
    if len(describe().gpus) < gpus:
        pytest.skip(f"needs {gpus} NVIDIA GPU{'s' * (gpus > 1)}")
    if not version_of(BACKENDS[backend].framework):
        pytest.skip(f"needs {BACKENDS[backend].framework}")


@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_a_trial_runs_on_the_gpu(bench, backend, precision):
    needs(backend, 1)
    settings = {"workload": "mlp", "model_size": 2048, "batch_per_worker": 4096, "explain": True, "seconds": 1}
    outcome = bench.run(backend, device="gpu", precision=precision, **settings)
    assert outcome.status == "ok", outcome.error
    assert outcome.measured.peak_memory_bytes > 2 * outcome.measured.gradient_bytes
    assert json.loads(outcome.measured.gpu_utilization)[0] > 0
    timed = [step.step_time_s for step in outcome.steps if not step.warmup]
    assert np.mean(timed) == pytest.approx(outcome.measured.step_time_s, rel=0.25)


@pytest.mark.parametrize("backend", [name for name, backend in BACKENDS.items() if not backend.asynchronous])
def test_two_gpus_end_with_the_weights_of_one(bench, backend):
    needs(backend, 2)
    split = bench.weights(backend, device="gpu", workers=2, batch_per_worker=12)
    np.testing.assert_allclose(split, bench.weights(backend, device="gpu", batch_per_worker=24), atol=1e-4)


def test_the_parameter_server_lowers_the_loss_on_gpus(bench):
    needs("tf-parameter-server", 2)
    early, late = (bench.measured("tf-parameter-server", device="gpu", workers=2, steps=n).loss for n in (1, 60))
    assert late < early / 4


@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
def test_running_out_of_gpu_memory_is_a_result(bench, backend):
    needs(backend, 1)
    settings = {"workload": "mlp", "model_size": 2**20, "batch_per_worker": 2**18, "params": {"depth": 1}}
    assert bench.run(backend, device="gpu", **settings).status == "oom"
