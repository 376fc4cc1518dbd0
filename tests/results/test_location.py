import json
import re
from pathlib import Path

import pytest

from orchestrator.results.location import lasting_output, output_of


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "job/1"}}))
    return tmp_path


def test_outside_a_job_the_output_is_as_given_or_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert lasting_output("out", "demo") == "out"
    first = lasting_output(None, "demo")
    assert re.fullmatch(r"results/demo-\d{8}-\d{6}", first)
    Path(first).mkdir(parents=True)
    assert lasting_output(None, "demo") != first


@pytest.mark.parametrize("output", ["a/b", "../a/b", "/tmp/ray/s/runtime_resources/working_dir_files/_ray_pkg_1/a/b"])
def test_in_a_job_nothing_goes_to_the_folder_that_ray_deletes(home, output, capsys):
    assert lasting_output(output, "demo") == output_of("job/1") == str(home / "orchestrator-results/a/b")
    assert str(home / "orchestrator-results/a/b") in capsys.readouterr().err


def test_in_a_job_a_lasting_output_is_kept(home):
    assert Path(lasting_output(None, "demo")).parent == home / "orchestrator-results"
    for output in ("/data/out", "s3://bucket/out"):
        assert lasting_output(output, "demo") == output_of("job/1") == output
    assert output_of("job/2") is None
