"""A program that follows the released manual keeps working. `derive_promises.py` lists what that manual shows."""

import dataclasses
import functools
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import orchestrator
from orchestrator.backends import OPTIONS
from orchestrator.cli.main import app
from orchestrator.results import schema
from tests.compatibility.derive_promises import PROMISES
from tests.fake_executor import FakeExecutor, run_on
from tests.fake_tuning import Script, tune_on


def promised(kind):
    lines = [line.removeprefix(f"{kind} ") for line in PROMISES.read_text().splitlines() if line.startswith(f"{kind} ")]
    assert lines
    return set(lines)


def field_paths(value, parent=""):
    """Yield the path of every field in a JSON document, such as `curves.points.speedup`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield parent + key
            yield from field_paths(item, f"{parent}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from field_paths(item, parent)


def fields_printed(*lines):
    paths = set()
    for line in lines:
        done = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
        paths.update(field_paths(json.loads(done.stdout)))
    return paths


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("orchestrator.report.files.refresh", lambda *_: False)  # Drawing takes seconds.
    return folder


def test_flags():
    accepted = set()
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            accepted.update(f"{name} {flag}" for flag in parameter.opts)
    assert promised("flag") - accepted == set()


def test_sweep_keys_and_backend_options():
    assert promised("key") - set(orchestrator.Sweep.model_fields) == set()
    assert promised("option") - set(OPTIONS) == set()


def test_columns():
    stored = set()
    for table, columns in schema.TABLES.items():
        stored.update(f"{table} {column.name} {column.type}" for column in columns)
    assert promised("column") - stored == set()


def test_the_fields_of_jobs():
    for line in promised("field"):
        class_name, name = line.split()
        assert name in [field.name for field in dataclasses.fields(getattr(orchestrator, class_name))], line


@pytest.mark.parametrize("call", sorted(promised("python")))
def test_a_python_name_takes_the_same_arguments(call):
    name, parenthesis, arguments = call.partition("(")
    value = functools.reduce(getattr, name.split("."), orchestrator)
    if not parenthesis:
        return
    shown = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters.values()
    actual = [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]
    by_name = {parameter.name: parameter for parameter in actual}
    for position, parameter in enumerate(shown):
        assert by_name.pop(parameter.name).default == parameter.default
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert actual[position].name == parameter.name
            assert actual[position].kind is parameter.kind
    assert [new.name for new in by_name.values() if new.default is new.empty] == []


def test_the_json_of_analyze_run_and_rehearse(project):
    """All three print one document. No one folder fills every part of it."""
    layouts = {"workload": "mlp", "backend": ["torch-ddp", "torch-fsdp"], "workers": [1, 2], "repeats": 2}
    run_on(FakeExecutor(), layouts, project / "layouts")
    folders = ["job", "layouts", "kinds/job", "kinds/script", "kinds/rehearsed"]
    assert promised("json analyze") - fields_printed(*(f"analyze {folder}" for folder in folders)) == set()


@pytest.mark.parametrize("line", ["predict job --workers 4", "compare kinds/rehearsed kinds/script", "doctor --no-ray"])
def test_the_json_of_a_command(project, line):
    assert promised(f"json {line.split()[0]}") - fields_printed(line) == set()


def test_the_json_of_tune(tmp_path):
    tuned = tune_on(Script(), tmp_path)
    assert promised("json tune") - set(field_paths(tuned.to_json())) == set()


def test_one_trial_runs_by_the_command_that_the_manual_gave(project):
    trial = {"workload": "job.py:build", "workers": 2, "device": "cpu"}
    command = [sys.executable, "-m", "orchestrator.measure.local", json.dumps(trial | {"params": {"step_ms": 1}})]
    done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout)["status"] == "ok"
