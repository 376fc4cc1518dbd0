"""The commands, on a user's script whose times are planted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.simulated_gpu

DEVICE_S, LOADING_S = 0.04, 0.02  # As in train.py.
QUICK = ("--set", "seconds=0.5", "--set", "repeats=1", "--set", "explain=false")
SCRIPT = ("--", "torchrun", "train.py")


@pytest.fixture
def orchestrator(tmp_path):
    """A function that runs a command beside the script, and returns its JSON."""
    shutil.copy(Path(__file__).parent / "scripts/train.py", tmp_path)

    def run(command, *arguments):
        line = [sys.executable, "-m", "orchestrator", command, "--json", *arguments]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Simulated H100, not measured" in done.stderr
        return json.loads(done.stdout)

    return run


def simulated_trials(folder):
    trials = pd.read_parquet(folder / "trials.parquet")
    assert set(trials.basis) == {"simulated"}
    assert set(trials.gpu_type) == {"H100"}
    assert "Simulated H100, not measured" in (folder / "report.html").read_text()
    return trials


def test_the_self_test_gets_every_answer_right(orchestrator):
    answers = orchestrator("doctor", "--no-ray", "--self-test")["self_test"]
    assert [answer for answer in answers if not answer["ok"]] == []
    assert "all-reduce over NCCL: mean gradient" in {answer["name"] for answer in answers}


@pytest.mark.parametrize(
    "executor", [pytest.param(["--no-ray"], id="no Ray"), pytest.param([], marks=pytest.mark.slow)]
)
def test_a_sweep_recovers_the_planted_times(orchestrator, tmp_path, executor):
    summary = orchestrator("run", *executor, "--workers", "1,2", "--output", "out", *QUICK, *SCRIPT)
    (curve,) = summary["curves"]
    assert curve["key"]["basis"] == "simulated"
    assert [point["basis"] for point in curve["points"]] == ["simulated"] * 2

    trials = simulated_trials(tmp_path / "out")
    assert list(trials.status) == ["ok"] * 2
    assert list(trials.step_time_s) == pytest.approx([DEVICE_S + LOADING_S] * 2, rel=0.25)
    assert list(trials.data_wait_s) == pytest.approx([LOADING_S] * 2, rel=0.25)


def test_a_rehearsal_adds_the_links_time(orchestrator, tmp_path):
    links = ("--link", "1gbit", "--workers-per-node", "1")
    orchestrator("rehearse", "--workers", "1,8", *links, "--output", "out", *QUICK, *SCRIPT)
    trials = simulated_trials(tmp_path / "out").set_index("workers")
    ring_s = 2 * 7 / 8 * trials.gradient_bytes[8] * 8 / 1e9
    assert trials.step_time_s[8] - trials.step_time_s[1] == pytest.approx(ring_s, rel=0.25)


@pytest.mark.slow
def test_tune_hides_the_loading(orchestrator, tmp_path):
    tuned = orchestrator("tune", "--no-ray", "--workers", "1", "--budget", "300", "--output", "out", *SCRIPT)
    assert tuned["basis"] == "simulated"
    assert tuned["gain"] == pytest.approx((DEVICE_S + LOADING_S) / DEVICE_S, rel=0.15)
    simulated_trials(tmp_path / "out")
