"""Faults injected into a real cluster. Finished trials stay, nothing is left behind, and the same command goes on."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import pandas as pd
import psutil
import pytest
from pyarrow import fs

import orchestrator
from tests.needs import require
from tests.ray_head import free_port, until, write_sweep

REPEATS = 4
slow = pytest.mark.slow


def trials(out):
    path = out / "trials.parquet"  # Read once: given a path, pyarrow opens it twice, and a trial may end in between.
    return pd.read_parquet(io.BytesIO(path.read_bytes())) if path.exists() else pd.DataFrame()


def assert_complete(out):
    found = pd.read_parquet(f"{out}/trials.parquet")
    expected = [(workers, repeat, "ok") for workers in (1, 2) for repeat in range(REPEATS)]
    assert sorted(zip(found["workers"], found["repeat"], found["status"], strict=True)) == expected
    steps = pd.read_parquet(f"{out}/steps.parquet")
    assert set(steps["trial_id"]) == set(found["trial_id"])
    assert not steps.duplicated(["trial_id", "rank", "step"]).any()


@pytest.fixture
def command(tmp_path):
    return ("run", write_sweep(tmp_path, repeats=REPEATS, seconds=0.6), "--output", tmp_path / "out")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_resumes(cluster, command, out):
    kept = trials(out)["samples_per_s"].tolist()
    assert 0 < len(kept) < 2 * REPEATS
    until(cluster.is_idle, "the reservation and the processes to go")
    done = cluster.orchestrator(*command)
    assert done.returncode == 0, done.stderr
    assert trials(out)["samples_per_s"].tolist()[: len(kept)] == kept
    assert_complete(out)


@slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill -9"])
def test_an_interrupted_run_goes_on(cluster, command, out, sent, status):
    run = cluster.start(*command)
    until(lambda: len(trials(out)), "the first trial")
    os.killpg(run.pid, sent)
    _, errors = run.communicate()
    assert (run.returncode, "Traceback" in errors) == (status, False), errors
    assert_resumes(cluster, command, out)


@slow
def test_so_does_one_whose_ray_driver_is_killed(cluster, command, out):
    run = cluster.start(*command)
    until(lambda: len(trials(out)), "the first trial")
    psutil.Process(run.pid).children()[0].kill()
    assert "was lost" in run.communicate()[1]
    assert_resumes(cluster, command, out)


@slow
def test_so_does_a_stopped_ray_job(cluster, command, out):
    cluster.ray("job", "submit", "--no-wait", "--submission-id", "stopped", "--", "orchestrator", *command, check=True)
    until(lambda: len(trials(out)), "the first trial")
    cluster.ray("job", "stop", "stopped", check=True)
    assert_resumes(cluster, command, out)


@slow
def test_a_trial_lost_with_its_worker_is_tried_again_and_a_second_writer_is_refused(cluster, command, out):
    run = cluster.start(*command)
    until(lambda: len(trials(out)), "the first trial")
    launcher = cluster.processes("orchestrator.node.launcher")[0]
    launcher.parent().kill()
    second = cluster.orchestrator(*command)
    assert (second.returncode, "another run is writing" in second.stderr) == (2, True)
    _, errors = run.communicate()
    assert (run.returncode, "was lost" in errors) == (0, True), errors
    assert_complete(out)


@slow
def test_trains_helpers_are_gone_and_a_killed_controller_still_gives_its_workers_back(cluster, command, out):
    run = cluster.start(*command)
    until(lambda: len(trials(out)), "the first trial")
    helpers = cluster.processes("PlacementGroupCleaner") + cluster.processes("SynchronizationActor")
    (controller,) = cluster.processes("TrainController")
    controller.kill()
    _, errors = run.communicate()
    assert not helpers
    assert (run.returncode, "was lost" in errors, "Other work holds" in errors) == (0, True, False), errors
    assert_complete(out)


@slow
def test_a_full_disk_loses_nothing(cluster, command, out):
    out.mkdir()
    mounted = (
        os.geteuid() == 0 and not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", out]).returncode
    )
    require(mounted, "filling a disk needs root")
    try:
        run = cluster.start(*command)
        until(lambda: len(trials(out)), "the first trial")
        with (out / ".ballast").open("wb", buffering=0) as ballast:
            while run.poll() is None:
                try:
                    ballast.write(bytes(4096))
                except OSError:
                    time.sleep(0.05)
        _, errors = run.communicate()
        assert (run.returncode, "No space left" in errors, "Traceback" in errors) == (1, True, False), errors
        (out / ".ballast").unlink()
        assert_resumes(cluster, command, out)
    finally:
        subprocess.run(["umount", out], check=True)


@slow
@pytest.mark.parametrize("private", [False, True])
def test_frozen_workers_are_replaced_and_none_is_left(cluster, tmp_path, out, private):
    sweep = write_sweep(tmp_path, repeats=REPEATS, seconds=0.6, timeout=10)
    run = cluster.start("run", sweep, "--output", out, "--address", "local" if private else cluster.address)
    until(lambda: len(trials(out)), "the first trial")
    frozen = (replace(cluster, pid=run.pid) if private else cluster).processes("ray::RayTrainWorker")
    for process in frozen:
        process.suspend()
    _, errors = run.communicate()
    assert (len(frozen), run.returncode, "no answer after 25 s" in errors) == (2, 0, True), errors
    assert_complete(out)
    assert not psutil.wait_procs(frozen, timeout=60)[1]


@slow
def test_a_hung_rank_costs_its_timeout_and_the_sweep_goes_on(cluster, tmp_path, out):
    sweep = write_sweep(tmp_path, params={"step_ms": 10, "fault": ["hang", "none"]}, timeout=8)
    assert cluster.orchestrator("run", sweep, "--output", out).returncode == 1
    hung = trials(out).query("status != 'ok'")
    assert (hung["status"].tolist(), len(trials(out))) == (["timeout"], 7)
    assert hung["error"].item().startswith("rank 1 on 127.0.0.1: not done after 8 s; it was in fail (plants.py")
    assert hung["trial_s"].item() < 16


@slow
def test_two_sweeps_that_each_need_the_whole_cluster_take_turns(cluster, command, tmp_path):
    runs = [cluster.start(*command[:-1], tmp_path / name) for name in "ab"]
    for run, name in zip(runs, "ab", strict=True):
        _, errors = run.communicate()
        assert run.returncode == 0, errors
        assert_complete(tmp_path / name)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """SeaweedFS on loopback. Gives the environment that leads to it."""
    require(shutil.which("weed"), "needs SeaweedFS's `weed` on PATH, as from conda-forge")
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()] + [f"-{n}.port.grpc={free_port()}" for n in ports]
    flags += ["-s3", "-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    env = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": "us-east-1"}
    env |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    def made():
        with contextlib.suppress(OSError):
            fs.S3FileSystem(endpoint_override=env["AWS_ENDPOINT_URL"], allow_bucket_creation=True).create_dir("bucket")
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(["weed", "server", f"-dir={tmp_path}", *flags], cwd=tmp_path, **quiet)
    try:
        until(made, "the S3 server")
        yield env
    finally:
        server.kill()
        server.wait()


@slow
def test_results_go_to_resume_from_and_load_from_s3(cluster, command, bucket):
    command = (*command[:-1], "s3://bucket/run")
    done = cluster.orchestrator(*command, "--set", "repeats=2", env=bucket)
    assert done.returncode == 0, done.stderr
    first = orchestrator.load("s3://bucket/run").trials["samples_per_s"].tolist()
    assert cluster.orchestrator(*command, env=bucket).returncode == 0
    assert orchestrator.load("s3://bucket/run").trials["samples_per_s"].tolist()[:4] == first
    assert_complete("s3://bucket/run")
    assert "  2 workers  " in cluster.orchestrator("analyze", "s3://bucket/run", env=bucket).stdout
