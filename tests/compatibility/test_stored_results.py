"""Stored results open whole, and those of the release resume.

In `format-1/`, the release stored the folders in `kinds/`. `job` and `script` are from a version before it.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.runner import resuming
from orchestrator.spec import point
from orchestrator.spec.hardware import Hardware
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from tests.fake_executor import FakeExecutor, run_on

EARLIER = ["job", "script"]
RELEASED = ["kinds/job", "kinds/script"]


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "project"))


def executor_like(folder):
    """Return an executor with the hardware that the folder was measured on."""
    [node] = json.loads((folder / "environment.json").read_text())["nodes"]
    hardware = Hardware(**{field: node[field] for field in Hardware.__dataclass_fields__.keys() & node})
    return FakeExecutor(cpus=2, hardware=hardware)


def sweep_of(folder):
    """Write the folder's sweep beside it, without the line that says where it then stood."""
    path = folder.with_suffix(".yaml")
    path.write_text((folder / "sweep.yaml").read_text().partition("\n")[2])
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def speedups(document):
    return {point["point_id"]: point["speedup"] for curve in document["curves"] for point in curve["points"]}


@pytest.mark.parametrize("name", [*EARLIER, *RELEASED, "kinds/rehearsed", "kinds/tuned"])
def test_it_opens_whole(project, name):
    results = orchestrator.load(project / name)
    for table, opened in {
        "steps": results.steps,
        "whole_run": results.tables.whole_runs,
        **vars(results.tables),
    }.items():
        path = project / name / f"{table}.parquet"
        if path.exists():
            stored = pd.read_parquet(path)
            pd.testing.assert_frame_equal(opened[stored.columns], stored)


@pytest.mark.parametrize("name", EARLIER)
def test_an_earlier_folder_gives_the_same_speedups(project, name):
    stored = json.loads((project / name / "summary.json").read_text())
    assert speedups(orchestrator.load(project / name).summary().to_json()) == pytest.approx(speedups(stored))


@pytest.mark.parametrize("name", EARLIER)
def test_an_earlier_folder_is_not_resumed_and_stays_as_it_is(project, name):
    folder = project / name
    before = contents(folder)
    with pytest.raises(orchestrator.InputError, match="cannot be resumed: a version from before") as raised:
        run_on(executor_like(folder), project / f"{name}.yaml", folder)
    assert "made-up" not in str(raised.value)  # The script's line was stored with a key in it.
    assert contents(folder) == before


@pytest.mark.parametrize("name", RELEASED)
def test_it_resumes_without_measuring_anything_again(project, name):
    folder = project / name
    executor = executor_like(folder)
    before = pd.read_parquet(folder / "trials.parquet")
    after = run_on(executor, sweep_of(folder), folder)
    assert executor.ran == []
    pd.testing.assert_frame_equal(after[before.columns], before, check_dtype=False)


@pytest.mark.parametrize("name", RELEASED)
def test_added_repeats_join_its_curves(project, name):
    folder = project / name
    run_on(executor_like(folder), sweep_of(folder), folder, "repeats=4")
    for curve in orchestrator.load(folder).summary().curves:
        assert [point.repeats for point in curve.measured] == [4, 4]


def test_points_with_keys_that_cannot_be_guessed_keep_the_ids_that_the_release_gave_them(project):
    line = f"train.py --wandb-key {'0a1b' * 10} --api-key hunter2"
    sweep = read_sweep({"script": line, "workers": 1, "cpus_per_worker": 1, "base_dir": project})
    assert [point.id for point in expand(sweep, FakeExecutor().nodes())] == ["214c55f69514"]


def test_a_folder_whose_hashes_held_a_weak_password_still_resumes(tmp_path, monkeypatch):
    """The release hashed a password under a name such as `db_pass` as it stood. Its points now have other ids."""
    (tmp_path / "train.py").touch()
    (tmp_path / "db.yaml").write_text("db_pass: hunter2")
    line = "train.py db.yaml --db-pass hunter2"
    sweep = {"script": line, "workers": [1, 2], "repeats": 2, "base_dir": tmp_path}
    with monkeypatch.context() as as_released:
        for module in (point, resuming):
            as_released.setattr(module, "redact_evident", str)
        run_on(FakeExecutor(), sweep, tmp_path / "out")
    trials = run_on(FakeExecutor(), sweep, tmp_path / "out")
    assert set(trials["status"]) == {"ok"}
    [curve] = orchestrator.load(tmp_path / "out").summary().curves
    assert [point.workers for point in curve.measured] == [1, 2]
    assert curve.measured[1].speedup == pytest.approx(2)
