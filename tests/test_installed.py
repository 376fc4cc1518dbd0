"""The wheel holds all that it needs."""

import shutil
import subprocess
import sys

import pytest

from tests.needs import ROOT
from tests.test_manual import python_block


@pytest.mark.slow
def test_the_digits_example_from_a_wheel_outside_the_checkout(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    shutil.copytree(ROOT / "sweeps/digits", tmp_path / "digits")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert cluster.orchestrator("init", "keras", **options).returncode == 0
    done = cluster.orchestrator("run", "digits/torch.yaml", "--output", "out", "--address", "local", **options)
    assert (done.returncode, "use 1 worker" in done.stdout or "use 2 workers" in done.stdout) == (0, True), done.stderr
    code = python_block("README.md").replace("results/quickstart", "out")
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "workers" in shown.stdout
