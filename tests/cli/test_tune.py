"""From `run` to the `tune` line that it names, on Ray, to a patch that applies."""

import json
import shlex
import subprocess

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.executors.ray.jobs.on_cluster import SUBMITTED
from tests.needs import ROOT
from tests.ray_head import COMMAND

SCRIPT = """import time
import torch
from torch.utils.data import DataLoader

model = torch.nn.Linear(4, 1)
loader = DataLoader(torch.randn(64, 4), 8, num_workers=1,
                    worker_init_fn=lambda _: time.sleep(0.4))  # opens an index
opt = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
for epoch in range(1000):
    for x in loader:
        model(x).mean().backward()
        time.sleep(0.03)
        opt.step()
"""


@pytest.mark.slow
def test_the_line_that_run_names_gives_a_patch_with_its_gain(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--address", cluster.address, "--workers=1", "--set=repeats=1", "--set=watch=1", "--set=cpus_per_worker=1"]
    line = shlex.split(cluster.orchestrator("run", *flags, "--", "train.py", cwd=tmp_path).stderr.splitlines()[-1])
    assert line == [
        "orchestrator",
        "tune",
        "--workers",
        "1",
        *flags[:2],
        "--set",
        "cpus_per_worker=1",
        "--",
        "train.py",
    ]
    done = cluster.orchestrator("tune", "--json", "--budget=150s", "--set=watch=1", *line[2:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    tuned = json.loads(done.stdout)
    assert [(each["name"], each["file"], each["line"]) for each in tuned["changes"]] == [
        ("persistent_workers", "train.py", 6)
    ]
    assert tuned["gain"] == pytest.approx((0.24 + 0.4) / 0.24, rel=0.3)
    assert (tmp_path / "train.py").read_text() == SCRIPT
    subprocess.run(["patch", "-p1", "-i", tuned["patch"]], cwd=tmp_path, check=True)
    assert (tmp_path / "train.py").read_text() == SCRIPT.replace("(0.4))", "(0.4), persistent_workers=True)")


def test_an_unknown_allowance_is_named_before_anything_starts(tmp_path):
    line = [*COMMAND, "tune", "--allow", "numerics,speed", "--set", "workload=mlp"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("--allow speed: expected"), [*tmp_path.iterdir()]) == (2, True, [])


@pytest.mark.parametrize("submitted", [False, True])
def test_a_submitted_sweep_names_no_tune_line_since_its_file_is_gone(monkeypatch, submitted):
    kinds = ROOT / "tests/compatibility/format-1/kinds"
    monkeypatch.chdir(kinds)
    monkeypatch.setattr("orchestrator.api.running.run", lambda *_, **__: orchestrator.load(kinds / "script"))
    done = CliRunner().invoke(app, ["run", "--", "train.py"], env={SUBMITTED: "1" if submitted else None})
    assert done.exit_code == 0, done.output
    assert ("orchestrator tune" in done.stderr) is not submitted
