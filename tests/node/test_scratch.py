"""No process or folder outlives the next run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from orchestrator.node.scratch import LOCK, Scratch

OWNER = """
import os, subprocess
from orchestrator.node.scratch import Scratch
scratch = Scratch()
daemon = subprocess.Popen(["sleep", "60"], env=os.environ | scratch.env, start_new_session=True)
print(scratch.path, daemon.pid, flush=True)
input()
"""


def test_what_a_killed_run_left_goes_and_what_a_living_one_holds_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "so-somebody-elses").mkdir()
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        folder, pid = owner.stdout.readline().decode().split()
        daemon = psutil.Process(int(pid))
        Scratch().close()
        assert Path(folder).is_dir() and daemon.is_running()
        owner.kill()
    Scratch().close()
    assert not psutil.wait_procs([daemon], timeout=20)[1] or daemon.status() == psutil.STATUS_ZOMBIE
    assert [path.name for path in tmp_path.iterdir()] == ["so-somebody-elses"]


def test_another_machines_scratch_on_a_shared_disk_stays_though_its_lock_is_granted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "so-theirs").mkdir()
    (tmp_path / "so-theirs" / LOCK).write_text("another-node")
    Scratch().close()
    assert (tmp_path / "so-theirs").is_dir()
