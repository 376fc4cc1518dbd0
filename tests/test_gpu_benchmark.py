"""`python -m benchmarks.gpu` records whatever becomes of a part, and goes on."""

import json
import sys

import psutil
import pytest

from benchmarks.gpu import __main__ as benchmark
from tests.ray_head import until

ONE_GPU = """
from types import SimpleNamespace
from orchestrator.node import hardware
hardware.describe = lambda: SimpleNamespace(gpus=["a GPU"])
"""
RUN = "from benchmarks.gpu.part import judged\ndef run(folder):\n    "


@pytest.fixture
def run_part(tmp_path, monkeypatch):
    """A function that runs a part with this body, on a machine that claims a GPU."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "sitecustomize.py").write_text(ONE_GPU)

    def run(body, limit_s=120):
        (tmp_path / "made_up.py").write_text(RUN + body)
        return benchmark.run_part("made_up", limit_s)

    return run


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("return judged({'ratio': 1}, [])", "ok"),
        ("return judged({'ratio': 2}, ['ratio'])", "wrong"),
        ("import a_missing_package", "lacking"),
        ("raise ValueError('planted')", "failed"),
    ],
)
def test_how_a_part_ended_is_recorded(run_part, body, status):
    record = run_part(body)
    assert record["status"] == status
    if status == "failed":
        assert "planted" in record["log"]


@pytest.mark.slow
def test_a_part_that_hangs_is_stopped_with_what_it_started(run_part):
    start = "import subprocess; child = subprocess.Popen(['sleep', '600'], start_new_session=True)"
    record = run_part(f"{start}; print(child.pid); child.wait()", limit_s=15)
    assert record["status"] == "out of time"
    child = int(record["log"])
    until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", "the child's end", 20)


def test_parts_follow_one_that_failed_and_the_file_says_simulated(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "simulated_type", lambda: "H100")
    monkeypatch.setattr(benchmark, "run_part", lambda *_: {"status": "failed", "seconds": 1, "why": "planted"})
    monkeypatch.setattr(sys, "argv", ["gpu", "--output", str(tmp_path / "gpu.json")])
    with pytest.raises(SystemExit, match="1"):
        benchmark.main()
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["basis"] == "simulated"
    assert list(report["parts"]) == list(benchmark.PARTS)
