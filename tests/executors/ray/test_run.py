"""`orchestrator run` on a real Ray cluster, as users type it."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from tests.ray_head import COMMAND, KNOWN, until, write_sweep

SECRET = "hunter2-Zx81"
TOKEN = "hf_" + "a1B2" * 8


@pytest.fixture(scope="module")
def swept(cluster, tmp_path_factory):
    """A job whose last rank is twice as slow, which cannot fit a batch over 20, on a cluster too small for 4."""
    folder = tmp_path_factory.mktemp("swept")
    shutil.copytree(KNOWN, folder / "jobs")
    sweep = write_sweep(
        folder,
        workload="jobs/torch_jobs.py:planted",
        workers=[1, 2, 4],
        batch_per_worker=[10, 30, 40],
        params={"step_ms": 60, "slow_rank_ms": 150, "largest_batch": 20, "secret": SECRET},
        env={"HF_TOKEN": TOKEN},
        repeats=3,
        seconds=0.3,
        explain=True,
    )
    done = cluster.orchestrator("run", sweep, "--output", folder / "out", "--json")
    assert done.returncode == 0, done.stderr
    return folder, done


def test_it_joins_the_running_cluster_says_so_and_leaves_it_idle(cluster, swept):
    assert f"Using the Ray cluster at {cluster.address} (left by ray start)" in swept[1].stderr
    until(cluster.is_idle, "the cluster to be idle")


def test_the_verdict_and_its_cause(swept):
    curve = next(c for c in json.loads(swept[1].stdout)["curves"] if c["key"]["batch_per_worker"] == 10)
    one, two = curve["points"][:2]
    assert (one["verdict"], two["verdict"], two["cause"]) == ("baseline", "slower", "straggler")
    assert two["speedup"] == pytest.approx(2 * 60 / 210, rel=0.25)
    assert curve["recommended_workers"] == 1


def test_every_point_has_its_rows(swept):
    trials = pd.read_parquet(swept[0] / "out/trials.parquet")
    found = trials.groupby(["batch_per_worker", "workers"])["status"].agg(list).to_dict()
    assert found == {
        **{(10, workers): ["ok"] * 3 for workers in (1, 2)},
        **{(30, workers): ["oom"] for workers in (1, 2)},
        **{(40, workers): ["skipped"] for workers in (1, 2)},
        **{(batch, 4): ["skipped"] for batch in (10, 30, 40)},
    }
    assert trials.query("workers == 4")["error"].str.contains("cannot fit 4 workers").all()
    assert trials["params.step_ms"].eq(60).all()


def test_steps_add_up_to_their_trials_and_the_link_is_stored(swept):
    out = swept[0] / "out"
    trials = pd.read_parquet(out / "trials.parquet").query("status == 'ok'").set_index("trial_id")
    samples = pd.read_parquet(out / "steps.parquet").query("~warmup").groupby("trial_id")["samples"].sum()
    expected = trials["samples_per_s"] * trials["step_time_s"] * trials["steps"]
    assert samples.to_dict() == pytest.approx(expected.to_dict())
    assert set(pd.read_parquet(out / "links.parquet")["workers"]) == {2}
    assert (out / "charts/speedup.png").read_bytes().startswith(b"\x89PNG")


def test_ray_is_silent_and_secrets_are_nowhere(swept):
    folder, done = swept
    assert not any(noise in done.stderr for noise in ("INFO", "pid=", "Tune", "raylet"))
    files = [path for path in (folder / "out").rglob("*") if path.is_file()]
    texts = [
        pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text(errors="replace")
        for path in files
    ]
    assert any("logging in with <secret-" in text for text in texts)
    assert not any(secret in text for text in [*texts, done.stdout, done.stderr] for secret in (SECRET, TOKEN))


def test_resuming_measures_only_what_was_added_and_refuses_other_code(cluster, swept, tmp_path):
    folder = shutil.copytree(swept[0], tmp_path / "copy")
    run = ("run", folder / "sweep.yaml", "--output", folder / "out", "--set", "explain=false")
    before = pd.read_parquet(folder / "out/trials.parquet").query("status == 'ok'")
    assert cluster.orchestrator(*run, "--batch-per-worker", "5,10", "--workers", "1").returncode == 0
    after = pd.read_parquet(folder / "out/trials.parquet").query("status == 'ok'")
    assert after["batch_per_worker"].tolist() == [10] * 6 + [5] * 3
    assert after["samples_per_s"].tolist()[:6] == before["samples_per_s"].tolist()

    with (folder / "jobs/plants.py").open("a") as neighbour:
        neighbour.write("FEATURES = 5\n")
    refused = cluster.orchestrator(*run)
    assert (refused.returncode, "the code has changed in jobs/plants.py" in refused.stderr) == (2, True)


def test_a_job_that_cannot_run_stops_the_sweep_with_its_traceback(cluster, tmp_path):
    sweep = write_sweep(tmp_path, workload=f"{KNOWN}/torch_jobs.py:broken", batch_per_worker=[1, 2, 4, 8])
    done = cluster.orchestrator("run", sweep, "--output", tmp_path / "out")
    assert done.returncode == 1
    assert 'torch_jobs.py", line' in done.stderr
    assert "KeyError: 'no such data'" in done.stderr
    assert "orchestrator/" not in done.stderr.partition("Traceback")[2].replace(str(KNOWN), "")
    assert len(pd.read_parquet(tmp_path / "out/trials.parquet")) == 1


def test_ray_job_submit_then_pandas(cluster, tmp_path):
    write_sweep(tmp_path, workload="mlp", backend=["torch-ddp", "tf-multiworker"], params=None, repeats=1)
    job = ("orchestrator", "run", "sweep.yaml", "--output", tmp_path / "out")
    done = cluster.ray("job", "submit", "--working-dir", ".", "--", *job, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[4/4]" in done.stdout
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert trials["status"].tolist() == ["ok"] * 4
    assert trials["parameters"].nunique() == 1


def test_gpus_are_refused_where_there_are_none(cluster, tmp_path):
    done = cluster.orchestrator("run", write_sweep(tmp_path), "--gpus", "1,2", "--output", tmp_path / "out")
    assert (done.returncode, "asks for GPUs, and this cluster has none" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_lists_the_points_and_writes_nothing(cluster, tmp_path):
    done = cluster.orchestrator("run", write_sweep(tmp_path, workers=[1, 2, 4]), "--dry-run", cwd=tmp_path)
    assert "3 points (1 skipped), 4 trials: about" in done.stdout
    assert "noisy" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.yaml"]


def test_an_adaptive_search_promises_no_limit_on_its_trials(cluster, tmp_path):
    sweep = write_sweep(tmp_path, batch_per_worker=[10, 20], search="adaptive")
    assert "On a noisy job the search takes more" in cluster.orchestrator("run", sweep, "--dry-run").stdout
    done = cluster.orchestrator("run", sweep, "--output", tmp_path / "out")
    assert done.stderr.count("to about 8 trials or, if the job is noisy, more.") == 1
    assert "up to" not in done.stderr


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


def test_the_python_interface_loads_neither_ray_nor_a_framework(cluster, tmp_path):
    code = """
import sys, orchestrator
results = orchestrator.run({"workload": "mlp", "workers": 1, "repeats": 1, "seconds": 0.1}, output=sys.argv[1])
print(results.scaling()["verdict"].tolist(), len(results.steps) > 3, {"ray", "torch", "tensorflow"} & set(sys.modules))
"""
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "out"], env=cluster.env, capture_output=True, text=True
    )
    assert done.stdout == "['baseline'] True set()\n", done.stderr


@pytest.mark.parametrize(
    ("address", "env", "message"),
    [
        ("127.0.0.1:1", {}, "Nothing answers at 127.0.0.1:1"),
        ("http://127.0.0.1:8265", {}, "orchestrator submit"),
        (None, {"HOME": "/nonexistent"}, "authentication token"),
        (None, {"RAY_AUTH_TOKEN": "0" * 64}, "authentication token"),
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


def test_another_ray_version_is_named(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import ray; ray.__version__ = '2.0.0'")
    done = cluster.orchestrator("doctor", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "and this is Ray 2.0.0 on Python" in done.stderr) == (2, True), done.stderr
