import dataclasses

import pytest

from orchestrator.executors.local import this_machine
from orchestrator.node import hardware


@pytest.mark.parametrize(("visible", "gpus"), [(None, 4), ("", 0), ("-1", 0), ("1,3", 2), ("0,1,2,3,4,5", 4)])
def test_this_machine_offers_only_the_visible_gpus(monkeypatch, visible, gpus):
    machine = dataclasses.replace(hardware.describe(), gpus=["NVIDIA A100-SXM4-80GB"] * 4)
    monkeypatch.setattr(hardware, "describe", lambda: machine)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (this_machine().gpus, this_machine().accelerator_type) == (gpus, "A100" if gpus else None)
