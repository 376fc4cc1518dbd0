"""A watch's short trace names host syncs and launches, though the profiler sees no kernel here."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

from benchmarks.gpu import faults
from orchestrator.node.node import Node

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture(scope="module")
def node():
    with contextlib.closing(Node()) as node:
        yield node


@pytest.mark.parametrize("fault", faults.WATCHED)
def test_each_fault_gets_its_cause_and_line(node, fault):
    cause, code = faults.watched(node, fault)
    assert cause in faults.CAUSES[fault]
    assert code.endswith(f"# {fault}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("sync_in_a_loop", "host_sync"), ("tiny_kernels", "launch"), ("none", "none")]
)
def test_a_run_says_so(tmp_path, fault, cause):
    shutil.copy(faults.SCRIPT, tmp_path)
    quick = ["--set", "seconds=0.5", "--set", "repeats=1", "--set", "watch=2"]
    line = [sys.executable, "-m", "orchestrator", "run", "--json", "--no-ray", "--gpus", "1", *quick]
    done = subprocess.run([*line, "--", "python", "faults.py", fault], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The profiler recorded no kernels" in done.stderr
    [point] = json.loads(done.stdout)["curves"][0]["points"]
    assert point["cause"] == cause
    assert point["sites"][0]["code"].endswith(f"# {fault}")
    assert "loss.item()" not in [site["code"] for site in point["sites"]]
