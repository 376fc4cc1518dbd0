"""A Ray Train script may hand its workers all its variables, and so the plan of its own guard."""

import os
import subprocess
import sys

from orchestrator.guard.entry import STARTUP
from orchestrator.guard.plan import CHOICE, CONFINES_ITSELF, PLAN, Plan
from tests.needs import ROOT

WORKER = """
import subprocess, sys
from pathlib import Path
from orchestrator.guard.entry import confine
confine(Path(sys.argv[1]), Path(sys.argv[1]), in_ray_worker=True)
subprocess.run([sys.executable, "-c", "import socket; assert socket.getaddrinfo.__wrapped__"], check=True)
"""


def test_a_worker_that_inherits_a_plan_is_hooked_once_and_so_are_its_children(tmp_path, monkeypatch):
    monkeypatch.setenv(PLAN, "")  # so that it is put back afterwards
    Plan("none", tmp_path, tmp_path, [tmp_path]).publish()
    env = os.environ | {"PYTHONPATH": f"{STARTUP}:{ROOT}", CHOICE: "none", CONFINES_ITSELF: "1"}
    ended = subprocess.run([sys.executable, "-c", WORKER, tmp_path], env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
