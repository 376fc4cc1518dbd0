"""The threads of a script's ranks."""

import pytest

from orchestrator.measure.tasks import TimeTask
from orchestrator.node.environment import inherited_variables, launcher_variables
from orchestrator.spec.launch import THREAD_VARIABLES, Launch
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.trials import trial_of

PLAIN = Launch(("train.py",))
TORCHRUN = Launch(("train.py",), ranked=True, by_torchrun=True)
DEEPSPEED = Launch(("train.py",), ranked=True)
ACCELERATE = Launch(("train.py",), {"OMP_NUM_THREADS": "4"}, ranked=True, by_torchrun=True)


@pytest.mark.parametrize(
    ("launch", "keys", "shell", "limit"),
    [
        (TORCHRUN, {}, None, "1"),
        (TORCHRUN, {"workers": 1}, None, None),
        (TORCHRUN, {}, "6", "6"),
        (TORCHRUN, {"cpus_per_worker": 12}, "6", "12"),
        (TORCHRUN, {"device": "cpu", "workers": 1}, None, None),
        (TORCHRUN, {"device": "cpu"}, None, "1"),
        (TORCHRUN, {"device": "cpu", "workers": 1, "cpus_per_worker": 1}, "6", "1"),
        (DEEPSPEED, {}, None, None),
        (ACCELERATE, {}, None, "4"),
        (PLAIN, {}, None, "1"),
    ],
)
def test_a_rank_has_its_launchers_threads(tmp_path, monkeypatch, launch, keys, shell, limit):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if shell:
        monkeypatch.setenv("OMP_NUM_THREADS", shell)
    (tmp_path / "train.py").write_text("import torch")
    sweep = read_sweep({"script": "train.py", "base_dir": tmp_path, "workers": 2} | keys)
    [point] = expand(sweep, [ClusterNode("a", "10.0.0.1", 96, 8)])
    trial = trial_of(sweep, point, TimeTask())

    monkeypatch.setenv("OMP_NUM_THREADS", "99")  # as Ray sets it in the worker that starts the launcher
    variables = inherited_variables() | launcher_variables(trial, launch, tmp_path)
    assert variables.get("OMP_NUM_THREADS") == limit


@pytest.mark.parametrize(("source", "limit"), [("import os\n{}\nimport torch", "3"), ("import os, torch\n{}", None)])
def test_a_scripts_own_thread_limit_holds_if_it_comes_before_torch(tmp_path, monkeypatch, source, limit):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "train.py").write_text(source.format("os.environ['OMP_NUM_THREADS'] = '3'"))
    sweep = read_sweep({"script": "train.py", "base_dir": tmp_path, "workers": 1})
    [point] = expand(sweep, [ClusterNode("a", "10.0.0.1", 96, 0)])
    assert launcher_variables(trial_of(sweep, point, TimeTask()), PLAIN, tmp_path).get("OMP_NUM_THREADS") == limit


def test_the_thread_limit_that_ray_gives_a_job_is_not_taken_for_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "train.py").write_text("import torch")
    sweep = read_sweep({"script": "train.py", "base_dir": tmp_path, "workers": 1})
    [point] = expand(sweep, [ClusterNode("a", "10.0.0.1", 96, 8)])

    variables = inherited_variables() | launcher_variables(trial_of(sweep, point, TimeTask()), PLAIN, tmp_path)
    assert "OMP_NUM_THREADS" not in variables
