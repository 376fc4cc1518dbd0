"""A job runs as the user's own would, unless the sweep says otherwise. Stand-ins take the place of GPUs."""

import pytest
import torch

from orchestrator.backends.torch_ddp import DDP
from orchestrator.errors import Unsupported
from orchestrator.trial.sessions import setup_of
from orchestrator.trial.trial import Process
from tests.notes import codes
from tests.trials import make_trial


def said(outcome, word):
    assert outcome.status == "ok", outcome.error
    return [line.removeprefix(f"{word} ") for line in outcome.log.splitlines() if line.startswith(word)]


@pytest.fixture
def on_gpu(monkeypatch):
    def session(capability, **settings):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return DDP(setup_of(Process(make_trial(device="gpu", threads=torch.get_num_threads(), **settings), "", "", {})))

    monkeypatch.setattr(torch.cuda, "set_device", id)
    return session


def test_pytorchs_kernels_are_left_alone_on_a_gpu(on_gpu):
    on_gpu((9, 0))
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark) == (True, False)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"options": {"tf32": False, "cudnn_benchmark": True}}, "False False True"),
        ({"options": {"tf32": False}, "precision": "tf32"}, "True True False"),
    ],
)
def test_the_sweep_sets_pytorchs_kernels(bench, settings, flags):
    assert said(bench.run(job="tells_its_kernels", steps=1, **settings), "KERNELS") == [flags]


def test_a_gpu_before_ampere_has_no_tf32_and_emulates_bf16(on_gpu):
    with pytest.raises(Unsupported, match="no TF32"):
        on_gpu((7, 5), precision="tf32")
    assert codes(on_gpu((7, 5), precision="bf16").notes) == ["trial.bf16_emulated"]
    assert not on_gpu((8, 0), precision="bf16").notes


@pytest.mark.parametrize(
    ("settings", "xla", "tf32"),
    [
        ({}, "True", "True"),
        ({"options": {"compile": False, "tf32": False}}, "False", "False"),
        ({"workers": 2}, "False", "True"),
        pytest.param({"options": {"loop": "train_on_batch"}}, "True", "True", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_keras_keeps_tf32_and_uses_xla_on_one_gpu(bench, settings, xla, tf32):
    outcome = bench.run("tf-mirrored", "beside_a_gpu", steps=2, **settings)
    assert (said(outcome, "XLA")[-1], said(outcome, "TF32")) == (xla, [tf32])


def test_a_job_that_xla_cannot_compile_runs_without_it(bench):
    assert "trial.xla_failed" in codes(
        bench.measured("tf-mirrored", "beside_a_gpu", steps=2, params={"calls_python": 1}).notes
    )


def test_mirrored_uses_tensorflows_own_collective(bench):
    outcome = bench.run("tf-mirrored", "tells_its_collective", workers=2, steps=1)
    assert (said(outcome, "COLLECTIVE"), outcome.measured.transport) == (["CollectiveAllReduce"], "ring")


def test_fsdp_in_bf16_gathers_bf16_and_reduces_fp32(bench):
    outcome = bench.run("torch-fsdp", "tells_what_travels", workers=2, steps=1, precision="bf16")
    sent = [line.split() for line in said(outcome, "SENT")]
    largest = max((each for each in sent if each[0] == "all_ga"), key=lambda each: int(each[2]))
    assert (largest[1], {kind for name, kind, _ in sent if name == "reduce"}) == ("torch.bfloat16", {"torch.float32"})


def test_fsdp_keeps_gradients_sharded_while_it_accumulates(bench):
    plain, accumulating = (
        said(bench.run("torch-fsdp", "tells_what_travels", workers=2, steps=1, grad_accumulation=n), "SENT reduce")
        for n in (1, 3)
    )
    assert len(accumulating) == 3 * len(plain) > 0
