"""`orchestrator run` on a real Ray cluster, as users type it."""

import subprocess

import pandas as pd
import psutil
import pytest

from tests.ray_head import COMMAND, KNOWN, until, write_sweep


def test_it_joins_the_running_cluster_finishes_a_local_folder_and_leaves_the_cluster_idle(cluster, tmp_path):
    """The job sleeps 200 ms a step, so each worker does just under 50 samples/s under either executor."""
    run = ("run", write_sweep(tmp_path, params={"step_ms": 200}), "--output", tmp_path / "out")
    assert cluster.orchestrator(*run, "--no-ray", "--set", "repeats=1").returncode == 0
    done = cluster.orchestrator(*run)
    assert done.returncode == 0, done.stderr
    assert f"Using the Ray cluster at {cluster.address} (left by ray start)" in done.stderr
    assert "Resuming after 2 trials" in done.stderr
    assert not any(noise in done.stderr for noise in ("INFO", "pid=", "Tune", "raylet"))
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert (trials["samples_per_s"] / trials["workers"]).tolist() == pytest.approx([47] * 4, rel=0.15)
    until(cluster.is_idle, "the cluster to be idle")


@pytest.mark.slow
def test_ray_job_submit_then_pandas(cluster, tmp_path):
    write_sweep(tmp_path, workload="mlp", backend=["torch-ddp", "tf-multiworker"], params=None, repeats=1)
    job = ("orchestrator", "run", "sweep.yaml", "--output", tmp_path / "out")
    done = cluster.ray("job", "submit", "--working-dir", ".", "--", *job, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[4/4]" in done.stdout
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert trials["status"].tolist() == ["ok"] * 4
    assert trials["parameters"].nunique() == 1


@pytest.mark.slow
def test_a_dry_run_asks_the_cluster(cluster, tmp_path):
    done = cluster.orchestrator("run", write_sweep(tmp_path, workers=[1, 2, 4]), "--dry-run", cwd=tmp_path)
    assert "3 points (1 skipped), 4 trials: about" in done.stdout and cluster.address in done.stderr


@pytest.mark.slow
def test_a_dry_run_knows_the_memory_of_the_clusters_nodes(cluster, tmp_path):
    settings = ["--set=workload=transformer", "--workers=1", "--batch-per-worker=max", "--model-size=32"]
    done = cluster.orchestrator("run", *settings, "--dry-run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "1 point" in done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.slow
def test_a_private_ray_keeps_to_loopback_gives_trials_their_home_and_ends(cluster, tmp_path):
    sweep = write_sweep(tmp_path, workload=f"{KNOWN}/torch_jobs.py:tells_its_environment", workers=1, seconds=1)
    env = {name: value for name, value in cluster.env.items() if not name.startswith(("RAY_", "ORCHESTRATOR"))}
    env |= {"HOME": str(tmp_path), "RAY_TMPDIR": str(tmp_path)}
    run = subprocess.Popen([*COMMAND, "run", sweep], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True)
    assert run.stderr.readline() == "Using a private Ray on this machine.\n"
    until(lambda: list(tmp_path.glob("results/sweep-*/logs/*-0.log")), "the first trial")
    started = {process.pid: process for process in psutil.Process(run.pid).children(recursive=True)}
    hosts = {each.laddr.ip for each in psutil.net_connections() if each.pid in started}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert hosts
    run.communicate()
    assert run.returncode == 0
    assert not psutil.wait_procs(started.values(), timeout=20)[1]
    assert f"HOME {tmp_path} " in next(tmp_path.glob("results/sweep-*/logs/*-0.log")).read_text()


@pytest.mark.parametrize(
    ("address", "env", "message"),
    [
        ("127.0.0.1:1", {}, "Nothing answers at 127.0.0.1:1"),
        ("http://127.0.0.1:8265", {}, "orchestrator submit"),
        (None, {"HOME": "/nonexistent"}, "authentication token"),
        pytest.param(None, {"RAY_AUTH_TOKEN": "0" * 64}, "authentication token", marks=pytest.mark.slow),
    ],
    ids=["wrong address", "jobs address", "no token", "wrong token"],
)
def test_a_cluster_that_cannot_be_used_gets_one_message(cluster, tmp_path, address, env, message):
    done = cluster.orchestrator(
        "run", write_sweep(tmp_path), "--address", address or cluster.address, env=env, cwd=tmp_path
    )
    assert (done.returncode, message in done.stderr.splitlines()[-1]) == (2, True), done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_another_ray_version_is_named(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import ray; ray.__version__ = '2.0.0'")
    done = cluster.orchestrator("doctor", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "and this is Ray 2.0.0 on Python" in done.stderr) == (2, True), done.stderr
