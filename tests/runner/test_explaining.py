"""Planted causes are named, and a remedy is measured: a quick subset of `benchmarks/causes.py`."""

import json
import shutil

import pandas as pd
import pytest

from tests.executors.test_local import local
from tests.ray_head import KNOWN, write_sweep

pytestmark = pytest.mark.slow

CASES = {
    "none": {"sample_ms": 20},
    "small_batch": {"step_ms": 160},
    "input": {"sample_ms": 1, "load_ms": 160},
    "straggler": {"sample_ms": 2, "slow_rank_ms": 120},
}


@pytest.mark.parametrize(
    ("job", "backend", "causes"),
    [
        ("torch_jobs.py", "torch-ddp", ["small_batch", "input"]),
        ("keras_jobs.py", "tf-multiworker", list(CASES)),
        ("torch_jobs.py", "torch-fsdp", ["small_batch"]),
    ],
    ids=["torch", "tensorflow", "fsdp"],
)
def test_the_planted_cause_is_named_and_stays_out_of_the_curves(tmp_path, job, backend, causes):
    shutil.copytree(KNOWN, tmp_path, dirs_exist_ok=True)
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    keys = {"workload": f"{job}:planted", "backend": backend, "params": {"case": causes}, "repeats": 3}
    sweep = write_sweep(tmp_path, **keys, batch_per_worker=None, global_batch=20, explain=True, watch=0.5)
    done = local("run", sweep, "--output", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    found = {curve["key"]["params.case"]: curve["points"][1]["cause"] for curve in json.loads(done.stdout)["curves"]}
    assert found == {cause: cause for cause in causes}
    assert len(pd.read_parquet(tmp_path / "out/trials.parquet")) == 6 * len(causes)


def test_a_remedy_is_measured_against_the_unchanged_job(tmp_path):
    """A step costs the same at any batch, so twice the batch is twice the throughput."""
    keys = {"batch_per_worker": None, "global_batch": 20, "params": {"step_ms": 100}}
    sweep = write_sweep(tmp_path, **keys, repeats=3, explain=True, watch=0.5, try_fixes=True)
    done = local("run", sweep, "--output", tmp_path / "out", "--json")
    point = json.loads(done.stdout)["curves"][0]["points"][1]
    fix, *others = (fix for fix in point["fixes"] if fix["gain"])
    assert not others or point["causes"] != ["small_batch"]  # On a busy machine the exchange is a lesser cause.
    assert (fix["name"], fix["changes_optimisation"], fix["flags"]) == ("larger_batch", True, "--set global_batch=40")
    assert fix["gain"] == pytest.approx(2, rel=0.2)
    assert len(pd.read_parquet(tmp_path / "out/trials.parquet")) == 6
