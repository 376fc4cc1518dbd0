"""A job in fp32 on a machine that turns TF32 on, as NVIDIA's images do."""

import contextlib

import pytest

from orchestrator.node.node import Node
from tests.bench import Bench
from tests.notes import codes

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]


def test_tf32_is_noticed_unless_the_sweep_turns_it_off(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    with contextlib.closing(Node()) as node:
        left_alone = Bench(node).measured(device="gpu", steps=2)
        turned_off = Bench(node).measured(device="gpu", steps=2, options={"tf32": False})
    assert "trial.tf32" in codes(left_alone.notes)
    assert "trial.tf32" not in codes(turned_off.notes)
