"""Each built-in is the same job in PyTorch and in Keras."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orchestrator.workloads import WORKLOADS
from tests.needs import ROOT
from tests.workloads import framework_probe
from tests.workloads.framework_probe import CASES, NOT_TRAINED
from tests.workloads.sample_data import write_images, write_table

FRAMEWORKS = ("torch", "tensorflow")
QUICK = ("polynomial", "mlp", "cnn", "alexnet-small", "resnet", "transformer")
"""One case of each built-in. The rest are slow."""


def cases(without=()):
    return [
        pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES if case not in without
    ]


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory):
    """Of the cases whose tests were selected."""
    specs = [item.callspec for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    wanted = sorted({"polynomial", *(spec.params["case"] for spec in specs if "case" in spec.params)})
    folder = tmp_path_factory.mktemp("frameworks")
    write_table(folder / "table.csv")
    write_images(folder / "images")
    # On a GPU, TF32 would blur the comparison.
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1"}

    def probe(framework):
        command = [sys.executable, framework_probe.__file__, framework, folder, *wanted]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return framework, pickle.loads((folder / f"{framework}.pickle").read_bytes())

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(probe, FRAMEWORKS))


def test_every_built_in_has_a_case():
    assert set(WORKLOADS) <= {CASES[case][0] for case in QUICK}


@pytest.mark.parametrize("case", cases())
def test_same_parameters_loss_and_gradients(seen, case):
    torch, keras = seen["torch"][case], seen["tensorflow"][case]
    assert torch["parameters"] == keras["parameters"] == sum(slope.size for slope in torch["gradients"].values())
    assert keras["loss"] == pytest.approx(torch["loss"], rel=1e-5)
    assert torch["gradients"].keys() == keras["gradients"].keys()
    for name, slope in torch["gradients"].items():
        assert np.linalg.norm(keras["gradients"][name] - slope) < 1e-5 * np.linalg.norm(slope), name


@pytest.mark.parametrize("case", cases())
def test_same_optimizer_and_unit(seen, case):
    torch, keras = seen["torch"][case], seen["tensorflow"][case]
    assert keras["optimizer"] == pytest.approx(torch["optimizer"])
    assert keras["count"] == torch["count"] == ((48, "tokens") if case == "transformer" else (8, "samples"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("case", cases(without=NOT_TRAINED))
def test_the_loss_falls(seen, framework, case):
    losses = seen[framework][case]["losses"]
    assert np.isfinite(losses).all()
    assert np.mean(losses[-8:]) < np.mean(losses[:8])


@pytest.mark.parametrize("case", cases(without=["digits"]))
def test_fsdp_has_something_to_wrap(seen, case):
    assert seen["torch"][case]["shards"]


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
