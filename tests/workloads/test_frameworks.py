"""Each built-in is the same job in PyTorch and in Keras."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.workloads import WORKLOADS
from tests.needs import ROOT
from tests.workloads import framework_probe
from tests.workloads.framework_probe import CASES, NOT_TRAINED
from tests.workloads.sample_data import write_images, write_table

FRAMEWORKS = ("torch", "tensorflow")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    write_table(folder / "table.csv")
    write_images(folder / "images")
    # On a GPU, TF32 would blur the comparison.
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    for framework in FRAMEWORKS:
        command = [sys.executable, framework_probe.__file__, framework, folder]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
    return {framework: pickle.loads((folder / f"{framework}.pickle").read_bytes()) for framework in FRAMEWORKS}


def test_every_built_in_has_a_case():
    assert set(WORKLOADS) <= {name for name, _, _ in CASES.values()}


@pytest.mark.parametrize("case", CASES)
def test_same_parameters_loss_and_gradients(seen, case):
    torch, keras = seen["torch"][case], seen["tensorflow"][case]
    assert torch["parameters"] == keras["parameters"] == sum(slope.size for slope in torch["gradients"].values())
    assert keras["loss"] == pytest.approx(torch["loss"], rel=1e-5)
    assert torch["gradients"].keys() == keras["gradients"].keys()
    for name, slope in torch["gradients"].items():
        assert np.linalg.norm(keras["gradients"][name] - slope) < 1e-5 * np.linalg.norm(slope), name


@pytest.mark.parametrize("case", CASES)
def test_same_optimizer_and_unit(seen, case):
    torch, keras = seen["torch"][case], seen["tensorflow"][case]
    assert keras["optimizer"] == pytest.approx(torch["optimizer"])
    assert keras["count"] == torch["count"] == ((48, "tokens") if case == "transformer" else (8, "samples"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("case", [case for case in CASES if case not in NOT_TRAINED])
def test_the_loss_falls(seen, framework, case):
    losses = seen[framework][case]["losses"]
    assert np.isfinite(losses).all()
    assert np.mean(losses[-8:]) < np.mean(losses[:8])


def test_fsdp_has_something_to_wrap(seen):
    assert all(seen["torch"][case]["shards"] for case in CASES if case != "digits")


def test_documented_sizes_are_the_classic_models(seen):
    assert seen["torch"]["polynomial"]["parameters"] == 3
    assert seen["torch"]["classics"] == {
        "cnn": 1_199_882,
        "alexnet": 61_100_840,
        "resnet-18": 11_689_512,
        "resnet-50": 25_557_032,
        "gpt-2": 124_439_808,
    }


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_process_imports_one_framework(seen, framework):
    assert seen[framework]["imported"] == {framework}
