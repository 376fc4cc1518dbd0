"""Two real nodes that cannot see each other's files."""

import json
import shutil
import subprocess

import pandas as pd
import pytest

from tests.lab import lab
from tests.ray_head import COMMAND, KNOWN, until, write_sweep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with lab(nodes=2, cpus=1) as started:
        yield started


def test_the_users_folder_reaches_the_other_node_under_a_plain_run(nodes):
    for name in ("plants.py", "torch_jobs.py"):
        nodes.write(0, f"jobs/{name}", (KNOWN / name).read_text())
    nodes.write(0, "sweeps/sweep.yaml", "workload: ../jobs/torch_jobs.py:planted\nrepeats: 1\nseconds: 0.1\n")
    done = nodes.exec(0, "orchestrator", "run", "sweeps/sweep.yaml", "--json")
    points = json.loads(done.stdout)["curves"][0]["points"]
    assert [(point["workers"], point["nodes"], point["status"]) for point in points] == [(1, 1, "ok"), (2, 2, "ok")]


def test_both_frameworks_through_submit_with_a_fault_on_the_far_node(nodes, tmp_path):
    shutil.copytree(KNOWN, tmp_path, dirs_exist_ok=True)
    jobs = {"workload": "keras_jobs.py:portable", "backend": ["torch-ddp", "tf-multiworker", "tf-parameter-server"]}
    write_sweep(tmp_path, **jobs, nodes=2, repeats=1, cpus_per_worker=0.5, params=None)
    done = nodes.orchestrator("submit", "--address", nodes.address, "sweep.yaml", "--output", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    spread = pd.read_parquet(tmp_path / "out/trials.parquet").query("workers == 2")
    assert spread["status"].tolist() == ["ok"] * 3
    assert set(spread["placement"]) == {f"{nodes.ip(0)}:1, {nodes.ip(1)}:1"}
    assert len(json.loads((tmp_path / "out/environment.json").read_text())["nodes"]) == 2

    faults = {"workload": "torch_jobs.py:planted", "params": {"step_ms": 10, "fault": ["raise", "hang"]}}
    write_sweep(tmp_path, **faults, repeats=1, timeout=8)
    done = nodes.orchestrator("submit", "--address", nodes.address, "sweep.yaml", "--output", "bad", cwd=tmp_path)
    errors = pd.read_parquet(tmp_path / "bad/trials.parquet").query("workers == 2").set_index("status")["error"]
    assert errors["failed"].startswith(f"rank 1 on {nodes.ip(1)}: ValueError: planted")
    assert errors["timeout"].startswith(f"rank 1 on {nodes.ip(1)}: not done after 8 s; it was in fail")


def test_a_lost_node_is_replaced_by_a_spare_one(tmp_path):
    shutil.copytree(KNOWN, tmp_path, dirs_exist_ok=True)
    write_sweep(tmp_path, workload="torch_jobs.py:planted", repeats=5, seconds=1)
    with lab(nodes=3, cpus=1) as nodes:
        command = [*COMMAND, "submit", "--address", nodes.address, "sweep.yaml", "--output", "out"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        run = subprocess.Popen(command, cwd=tmp_path, env=nodes.env, **pipes)
        until(lambda: "[3/10]" in run.stdout.readline() or run.poll() is not None, "the third trial")
        nodes.kill(1)
        output, _ = run.communicate()
        assert (run.returncode, "was lost" in output) == (0, True), output
        for node in (0, 2):
            until(lambda n=node: nodes.exec(n, "pgrep", "-f", "orchestrator[.]node", check=False).returncode, "quiet")
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert sorted(zip(trials["workers"], trials["repeat"], trials["status"], strict=True)) == [
        (workers, repeat, "ok") for workers in (1, 2) for repeat in range(5)
    ]
    assert set(trials.query("workers == 2")["placement"]) == {f"{nodes.ip(0)}:1, {nodes.ip(n)}:1" for n in (1, 2)}
