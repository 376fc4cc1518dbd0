"""The wheel holds all that it needs, and the manual's examples run."""

import re
import shutil
import subprocess
import sys

import pytest

from orchestrator.measure.local import run_trial
from orchestrator.measure.node import Node
from orchestrator.measure.spec import Trial
from orchestrator.sweep.reading import read_sweep
from tests.needs import ROOT


def python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_manuals_job_trains(tmp_path):
    (tmp_path / "job.py").write_text(python_block("docs/jobs.md"))
    node = Node("127.0.0.1", tmp_path)
    try:
        outcome = run_trial(node, Trial("job.py:build", workers=2, steps=3))
    finally:
        node.close()
    assert (outcome.error, outcome.measured["samples_per_step"], outcome.measured["warnings"]) == (None, 64, None)


def test_every_ready_sweep_is_valid():
    files = sorted((ROOT / "sweeps").rglob("*.yaml"))
    assert len(files) >= 10
    for file in files:
        original = [words for line in file.read_text().splitlines() for words in re.findall(r"--set (\S+)", line)]
        assert read_sweep(file, [words for words in original if "params.data" not in words]).workload


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_digits_example_from_a_wheel_outside_the_checkout(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    shutil.copytree(ROOT / "sweeps/digits", tmp_path / "digits")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert cluster.orchestrator("init", "keras", **options).returncode == 0
    done = cluster.orchestrator("run", "digits/torch.yaml", "--output", "out", "--address", "local", **options)
    assert (done.returncode, "use 1 worker" in done.stdout or "use 2 workers" in done.stdout) == (0, True), done.stderr
    code = python_block("README.md").replace("/data/results/quickstart", "out")
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "workers" in shown.stdout
