import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import ROOT


@pytest.fixture
def start(tmp_path):
    """Give a function that starts a line in `tmp_path`, recorded into `record` unless told otherwise."""
    started = []

    def start(*line, recorded=True, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
        prefix = [sys.executable, "-m", "orchestrator", "record", "--output", "record", "--"] if recorded else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*prefix, *map(str, line)]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes))
        return started[-1]

    yield start
    for job in started:
        job.kill()
        job.wait()


@pytest.fixture
def run(start):
    """As `start`, but the function waits for the line's end."""

    def run(*line, status=0, given="", **options):
        job = start(*line, **options)
        out, err = job.communicate(given, timeout=240)
        assert job.returncode == status, err
        return subprocess.CompletedProcess(job.args, job.returncode, out, err)

    return run
