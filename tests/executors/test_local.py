"""`--no-ray`, as users type it. What needs no cluster is tested here."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.needs import require
from tests.ray_head import COMMAND, KNOWN, until, write_sweep

SECRET = "hunter2-Zx81"
TOKEN = "hf_" + "a1B2" * 8


def local(command, *arguments, **options):
    line = [*COMMAND, command, "--no-ray", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


def trials(out):
    path = out / "trials.parquet"  # Read once: given a path, pyarrow opens it twice, and a trial may end in between.
    return pd.read_parquet(io.BytesIO(path.read_bytes())) if path.exists() else pd.DataFrame()


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A job whose last rank is slow, and which cannot fit a batch over 20. Importing Ray would end any process."""
    folder = tmp_path_factory.mktemp("swept")
    (folder / "ray").mkdir()
    (folder / "ray/__init__.py").write_text("import os; os._exit(9)")
    params = {"step_ms": 60, "slow_rank_ms": 150, "largest_batch": 20, "secret": SECRET}
    keys = {"workers": [1, 2, 999], "batch_per_worker": [10, 30, 40], "params": params, "env": {"HF_TOKEN": TOKEN}}
    sweep = write_sweep(folder, **keys, repeats=3, explain=True, watch=0.5, cpus_per_worker=0.5)
    done = local("run", sweep, "--output", folder / "out", "--json", env=os.environ | {"PYTHONPATH": str(folder)})
    assert done.returncode == 0, done.stderr
    return folder / "out", done


def test_the_verdict_and_its_cause(swept):
    curve = next(c for c in json.loads(swept[1].stdout)["curves"] if c["key"]["batch_per_worker"] == 10)
    one, two = curve["points"][:2]
    assert (one["verdict"], two["verdict"], two["cause"]) == ("baseline", "slower", "straggler")
    assert two["speedup"] == pytest.approx(2 * 60 / 210, rel=0.25)
    assert curve["recommended_workers"] == 1


def test_every_point_has_its_rows(swept):
    trials = pd.read_parquet(swept[0] / "trials.parquet")
    found = trials.groupby(["batch_per_worker", "workers"])["status"].agg(list).to_dict()
    assert found == {
        **{(10, workers): ["ok"] * 3 for workers in (1, 2)},
        **{(30, workers): ["oom"] for workers in (1, 2)},
        **{(40, workers): ["skipped"] for workers in (1, 2)},
        **{(batch, 999): ["skipped"] for batch in (10, 30, 40)},
    }
    assert trials.query("workers == 999")["error"].str.contains("cannot fit 999 workers").all()
    assert trials["params.step_ms"].eq(60).all()


def test_steps_add_up_to_their_trials_and_the_link_is_stored(swept):
    out = swept[0]
    trials = pd.read_parquet(out / "trials.parquet").query("status == 'ok'").set_index("trial_id")
    samples = pd.read_parquet(out / "steps.parquet").query("~warmup").groupby("trial_id")["samples"].sum()
    expected = trials["samples_per_s"] * trials["step_time_s"] * trials["steps"]
    assert samples.to_dict() == pytest.approx(expected.to_dict())
    assert set(pd.read_parquet(out / "links.parquet")["workers"]) == {2}
    assert (out / "charts/speedup.png").read_bytes().startswith(b"\x89PNG")


def test_secrets_are_nowhere(swept):
    folder, done = swept
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = [
        pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text(errors="replace")
        for path in files
    ]
    assert any("logging in with <secret-" in text for text in texts)
    assert not any(secret in text for text in [*texts, done.stdout, done.stderr] for secret in (SECRET, TOKEN))


def test_a_job_that_cannot_run_stops_the_sweep_with_its_traceback(tmp_path):
    sweep = write_sweep(tmp_path, workload=f"{KNOWN}/torch_jobs.py:broken", batch_per_worker=[1, 2, 4, 8])
    done = local("run", sweep, "--output", tmp_path / "out")
    assert (done.returncode, len(trials(tmp_path / "out"))) == (1, 1)
    assert 'torch_jobs.py", line' in done.stderr and "KeyError: 'no such data'" in done.stderr
    assert "orchestrator/" not in done.stderr.partition("Traceback")[2].replace(str(KNOWN), "")


def test_a_dry_run_lists_the_points_and_writes_nothing(tmp_path):
    done = local("run", write_sweep(tmp_path, workers=[1, 999]), "--dry-run", cwd=tmp_path)
    assert "2 points (1 skipped), 2 trials: about" in done.stdout and "noisy" not in done.stdout
    adaptive = local("run", "sweep.yaml", "--set", "search=adaptive", "--dry-run", cwd=tmp_path)
    assert "On a noisy job the search takes more" in adaptive.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.yaml"]


def test_an_address_contradicts_it(tmp_path):
    done = local("run", write_sweep(tmp_path), "--address", "127.0.0.1:1")
    assert (done.returncode, "Keep one" in done.stderr) == (2, True)


def test_ctrl_c_and_kill_leave_nothing_behind_and_python_finishes_the_folder(tmp_path):
    sweep, out, scratch = write_sweep(tmp_path, workers=1, repeats=4, seconds=0.6), tmp_path / "out", tmp_path / "tmp"
    scratch.mkdir()
    env = os.environ | {"TMPDIR": str(scratch)}
    for sent, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = len(trials(out))
        command = [*COMMAND, "run", sweep, "--output", out, "--no-ray"]
        run = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        until(lambda n=before: len(trials(out)) > n, "a trial")
        started = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(sent)
        assert ("Traceback" in run.communicate()[1], run.returncode) == (False, status)
        assert started and not psutil.wait_procs(started, timeout=20)[1]
    kept = trials(out)["samples_per_s"].tolist()
    code = "import sys, orchestrator as o; r = o.run(sys.argv[1], output=sys.argv[2], ray=False); "
    code += "print(len(r.steps) > 3, {'ray', 'torch', 'tensorflow'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, sweep, out], env=env, capture_output=True, text=True)
    assert done.stdout == "True set()\n", done.stderr
    assert (trials(out)["repeat"].tolist(), trials(out)["samples_per_s"].tolist()[: len(kept)]) == ([0, 1, 2, 3], kept)
    assert list(scratch.glob("so-*")) == []


def test_a_trial_that_meets_a_full_temporary_disk_is_not_stored(tmp_path):
    shutil.copytree(KNOWN, tmp_path, dirs_exist_ok=True)
    (small := tmp_path / "small").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none", small]
    require(os.geteuid() == 0 and not subprocess.run(mount).returncode, "filling a disk needs root")
    try:
        sweep = write_sweep(tmp_path, workers=1, params={"fill": str(small / "filler")})
        done = local("run", sweep, "--output", tmp_path / "out", env=os.environ | {"TMPDIR": str(small)})
    finally:
        subprocess.run(["umount", small], check=True)
    assert (done.returncode, "temporary disk is full" in done.stderr) == (1, True), done.stderr
    assert len(trials(tmp_path / "out")) == 0


def test_a_jobs_loader_workers_leave_nothing_in_the_temporary_folder(tmp_path):
    sweep = write_sweep(
        tmp_path,
        workload=f"{KNOWN}/torch_jobs.py:with_loader",
        workers=[1],
        repeats=1,
        params={"step_ms": 10, "load_ms": 1},
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as temp:
        done = local("run", sweep, "--output", tmp_path / "out", env=os.environ | {"TMPDIR": temp})
        assert list(trials(tmp_path / "out")["status"]) == ["ok"], done.stderr
        assert not list(Path(temp).glob("pymp-*"))
