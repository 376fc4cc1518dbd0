"""The CUDA paths, on real GPUs. PyTorch's also run on simulated ones."""

import json

import numpy as np
import pytest

from orchestrator.backends import BACKENDS
from orchestrator.node.hardware import describe, version_of
from orchestrator.simulated_gpu.gpus import simulated_type
from tests.notes import codes

pytestmark = pytest.mark.gpu


def needs(backend, gpus):
    if len(describe().gpus) < gpus:
        pytest.skip(f"needs {gpus} NVIDIA GPU{'s' * (gpus > 1)}")
    if not version_of(BACKENDS[backend].framework):
        pytest.skip(f"needs {BACKENDS[backend].framework}")
    if simulated_type() and BACKENDS[backend].framework != "torch":
        pytest.skip("only PyTorch runs on the simulated GPU")


@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_a_trial_runs_on_the_gpu(bench, backend, precision):
    needs(backend, 1)
    settings = {"workload": "mlp", "model_size": 2048, "batch_per_worker": 4096, "explain": True, "seconds": 1}
    outcome = bench.run(backend, device="gpu", precision=precision, **settings)
    if "no TF32" in (outcome.error or ""):
        pytest.skip(outcome.error)
    assert outcome.status == "ok", outcome.error
    assert outcome.measured.peak_memory_bytes > 2 * outcome.measured.gradient_bytes
    assert json.loads(outcome.measured.gpu_utilization)[0] > 0
    timed = [step.step_time_s for step in outcome.steps if not step.warmup]
    assert np.mean(timed) == pytest.approx(outcome.measured.step_time_s, rel=0.25)


@pytest.mark.parametrize("backend", [name for name, backend in BACKENDS.items() if not backend.asynchronous])
def test_two_gpus_end_with_the_weights_of_one(bench, backend):
    needs(backend, 2)
    exact = {"device": "gpu", "options": {"tf32": False}}
    split = bench.weights(backend, workers=2, batch_per_worker=12, **exact)
    np.testing.assert_allclose(split, bench.weights(backend, batch_per_worker=24, **exact), atol=1e-4)


def test_only_loading_that_leaves_the_gpu_idle_is_a_wait(bench):
    needs("torch-ddp", 1)
    hidden, slow = (bench.measured(job="keeps_the_gpu_busy", device="gpu", params={"load_ms": ms}) for ms in (30, 400))
    assert hidden.data_wait_s < 0.005
    assert slow.data_wait_s == pytest.approx(0.4 - hidden.step_time_s, abs=0.03)


def test_loading_behind_a_busy_gpu_is_no_wait_in_tensorflow(bench):
    needs("tf-multiworker", 1)
    outcome = bench.run("tf-multiworker", "keeps_the_gpu_busy", device="gpu", params={"load_ms": 10}, explain=True)
    step_s = {row.window: row.step_time_s for row in outcome.diagnostics}
    assert outcome.measured.data_wait_s == pytest.approx(step_s["train"] - step_s["replay"], abs=0.005)


@pytest.mark.skipif(bool(simulated_type()), reason="only the real NCCL chooses links")
@pytest.mark.parametrize("backend", ["torch-ddp", "tf-mirrored"])
def test_nccl_names_its_links_and_its_fallback(bench, backend):
    needs(backend, 2)
    settings = {"device": "gpu", "workers": 2, "steps": 3}
    assert bench.measured(backend, **settings).transport in ("nccl (NVLink)", "nccl (PCIe)", "nccl (host memory)")
    forced = bench.measured(
        backend, env={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket"}, **settings
    )
    assert forced.transport == "nccl (TCP)"
    assert "trial.nccl_tcp_inside_node" in codes(forced.warnings)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fsdp_trains_normalised_layers_in_mixed_precision(bench, precision):
    needs("torch-fsdp", 2)
    found = bench.measured("torch-fsdp", "tells_what_travels", device="gpu", workers=2, steps=5, precision=precision)
    assert np.isfinite(found.loss)


def test_the_parameter_server_lowers_the_loss_on_gpus(bench):
    needs("tf-parameter-server", 2)
    early, late = (bench.measured("tf-parameter-server", device="gpu", workers=2, steps=n).loss for n in (1, 60))
    assert late < early / 4


@pytest.mark.parametrize("backend", ["torch-ddp", "tf-multiworker"])
def test_running_out_of_gpu_memory_is_a_result(bench, backend):
    needs(backend, 1)
    settings = {"workload": "mlp", "model_size": 2**20, "batch_per_worker": 2**18, "params": {"depth": 1}}
    assert bench.run(backend, device="gpu", **settings).status == "oom"
