"""`submit` and `fetch` against two real nodes that have neither the user's files nor this package."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from tests.lab import lab
from tests.needs import ROOT

slow = pytest.mark.slow

SECRET = "s3cret-of-the-submit-test"
JOB = """
import os
from pathlib import Path

import numpy as np

from orchestrator import KerasJob, TorchJob


def batches(ctx):
    width = int(Path(__file__).with_name("data").joinpath("width.txt").read_text())
    print("logging in with", os.environ.get("HF_TOKEN"))
    random = np.random.default_rng(ctx.rank)
    return [tuple(random.random((2, ctx.batch_per_worker, width), dtype="float32")) for _ in range(8)]


def build(ctx):
    import torch

    return TorchJob(torch.nn.Linear(4, 4), batches(ctx), lambda model, batch: (model(batch[0]) - batch[1]).abs().mean())


def twin(ctx):
    import keras

    return KerasJob(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), batches(ctx), "mae")
"""
SWEEP = (
    f"workload: job.py:build\nworkers: [1, 2]\nrepeats: 1\nseconds: 0.3\nexplain: false\nenv: {{HF_TOKEN: {SECRET}}}"
)


@pytest.fixture(scope="module")
def cluster():
    with lab(nodes=2, cpus=1, bare=True) as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in {"job.py": JOB, "sweep.yaml": SWEEP, "data/width.txt": "4", ".gitignore": "data/"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def command(cluster, project):
    def command(name, *arguments, status=0):
        done = cluster.orchestrator(name, "--address", cluster.address, *arguments, cwd=project)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return command


def trials(folder):
    table = pd.read_parquet(folder / "trials.parquet").set_index("trial_id")
    assert table.index.is_unique
    return table


@slow
def test_the_nodes_are_blind(cluster, project):
    cluster.write(0, "/tmp/only-here", "")
    for node, path in ((1, "/tmp/only-here"), (0, project / "job.py"), (1, ROOT / "pyproject.toml")):
        assert cluster.exec(node, "test", "-e", path, check=False).returncode == 1
    assert "No module named" in cluster.exec(1, "python", "-c", "import orchestrator", check=False).stderr


@pytest.mark.parametrize(
    ("function", "backend"), [("build", "torch-ddp"), pytest.param("twin", "tf-multiworker", marks=slow)]
)
def test_a_users_job_runs_across_nodes_and_its_results_arrive(cluster, project, command, function, backend):
    done = command("submit", "sweep.yaml", "--set", f"workload=job.py:{function}", "--output", "out", "--json")
    assert json.loads(done.stdout)["output"] == "out"
    rows = trials(project / "out")[["backend", "workers", "nodes", "status"]].sort_values("workers")
    assert rows.to_numpy().tolist() == [[backend, 1, 1, "ok"], [backend, 2, 2, "ok"]]
    files = [path for path in (project / "out").rglob("*") if path.is_file()]
    assert {"report.html", "summary.json", "sweep.yaml"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in done.stderr
    assert cluster.exec(0, "sh", "-c", "ls /tmp/ray/session_latest/logs/*.zip", check=False).stdout == ""


@slow
def test_ctrl_c_brings_back_what_finished_and_the_same_command_resumes(cluster, project, command):
    arguments = ["sweep.yaml", "--workers", "1", "--set", "repeats=4", "--set", "seconds=3", "--output", "out"]
    start = [sys.executable, "-m", "orchestrator", "submit", "--address", cluster.address, *arguments]
    with subprocess.Popen(start, cwd=project, env=cluster.env, stderr=subprocess.PIPE, text=True) as submit:
        job_id = submit.stderr.readline().split()[2]
        assert "still measuring" in command("submit", *arguments, status=2).stderr
        steps = f"ls orchestrator-results/{job_id}/logs/*-0.log"
        while cluster.exec(0, "sh", "-c", steps, check=False).returncode and submit.poll() is None:
            time.sleep(0.5)
        time.sleep(1)
        submit.send_signal(signal.SIGINT)
        said = submit.stderr.read()
    assert submit.returncode == 130, said
    before = trials(project / "out")
    assert 1 <= len(before) < 4

    cluster.exec(0, "rm", "-r", "orchestrator-results")  # As on a new cluster.
    command("submit", *arguments)
    after = trials(project / "out")
    assert sorted(after["repeat"]) == [0, 1, 2, 3]
    assert after.loc[before.index, "samples_per_s"].equals(before["samples_per_s"])
    assert set(pd.read_parquet(project / "out/steps.parquet")["trial_id"]) == set(after.index)


@slow
def test_fetch_finds_the_results_of_a_plain_ray_job(cluster, project, command):
    runtime_env = json.dumps({"py_modules": [str(ROOT / "orchestrator")]})
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", cluster.address]
    submit += ["--submission-id", "plain", "--working-dir", ".", "--runtime-env-json", runtime_env, "--"]
    run = "python -m orchestrator run sweep.yaml --set workload=mlp --workers 1 --output relative"
    subprocess.run([*submit, *run.split()], cwd=project, env=cluster.env, check=True)
    assert command("fetch", "plain").stdout == "results/relative\n"
    assert list(trials(project / "results/relative")["status"]) == ["ok"]
    assert command("fetch", "plain").stdout == "results/relative-2\n"
    assert "holds other files" in command("fetch", "plain", "--output", "data", status=2).stderr
    assert "has no job" in command("fetch", "never-submitted", status=2).stderr


@slow
def test_the_jobs_exit_status_is_passed_on(project, command):
    refused = command("submit", "sweep.yaml", "--set", "workload=on.no.node:build", "--output", "out", status=2)
    assert "no module 'on.no.node'" in refused.stderr
    assert not (project / "out").exists()


@slow
def test_a_missing_token_is_one_message(cluster, project):
    env = {name: value for name, value in cluster.env.items() if "TOKEN" not in name} | {"HOME": str(project)}
    refused = cluster.orchestrator("fetch", "any", "--address", cluster.address, env=env)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "token" in refused.stderr
