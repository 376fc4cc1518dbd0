"""`format-1/` holds two sweeps, and the results folders that the release of that format made of them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.spec.hardware import Hardware
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from tests.fake_executor import FakeExecutor, run_on, timed

pytestmark = pytest.mark.parametrize("name", ["job", "script"])


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "project"))


@pytest.fixture
def executor(project, name):
    """With the hardware that the folder was measured on."""
    [node] = json.loads((project / name / "environment.json").read_text())["nodes"]
    return FakeExecutor(
        cpus=2, hardware=Hardware(**{field: node[field] for field in Hardware.__dataclass_fields__.keys() & node})
    )


def speedups(document):
    return [(point["point_id"], point["speedup"]) for curve in document["curves"] for point in curve["points"]]


def test_it_opens_whole(project, name):
    results = orchestrator.load(project / name)
    for table, opened in {"steps": results.steps, **vars(results.tables)}.items():
        if (path := project / name / f"{table}.parquet").exists():
            stored = pd.read_parquet(path)
            pd.testing.assert_frame_equal(opened[stored.columns], stored)
    stored = json.loads((project / name / "summary.json").read_text())
    assert dict(speedups(results.summary().to_json())) == pytest.approx(dict(speedups(stored)))


def test_its_points_keep_their_ids(project, name, executor):
    points = expand(read_sweep(project / f"{name}.yaml"), executor.nodes())
    assert {point.id for point in points} == set(pd.read_parquet(project / name / "trials.parquet")["point_id"])


def test_it_resumes_without_measuring_anything_again(project, name, executor):
    before = pd.read_parquet(project / name / "trials.parquet").query("status == 'ok'").reset_index(drop=True)
    after = run_on(executor, project / f"{name}.yaml", project / name).query("status == 'ok'").reset_index(drop=True)
    assert executor.ran == []
    kept = before.columns.drop("workload")  # The script's line was stored with a key in it.
    pd.testing.assert_frame_equal(after[kept], before[kept], check_dtype=False)
    assert "made-up" not in after.to_csv() + (project / name / "environment.json").read_text()


def test_added_repeats_join_its_curve(project, name, executor):
    run_on(executor, project / f"{name}.yaml", project / name, "repeats=4", "try_fixes=false")
    [curve] = orchestrator.load(project / name).summary().curves
    assert [point.repeats for point in curve.measured] == [4, 4]


def test_rows_that_were_miscounted_are_measured_anew(project, name, executor):
    executor.answer = lambda trial: timed(
        trial, samples_per_step=8, replicas=1, precision="bf16" if trial.target.launch_line else None
    )
    run = (executor, project / f"{name}.yaml", project / name, "repeats=4", "try_fixes=false")
    run_on(*run)
    trials = run_on(*run).query("status == 'ok'")
    assert trials["precision"].nunique() == 1
    assert set(trials["samples_per_step"]) == ({8} if name == "script" else {8, 16})  # A job's were always right.
