"""The steps by which a launcher is confined."""

import os
import subprocess
import sys

from orchestrator.guard.plan import CHOICE
from tests.needs import require

# `tempfile` tries a folder in this way. Here a step of `confine` does it, as a library that it calls might.
CONFINE = """
import contextlib, sys, tempfile
from pathlib import Path
from orchestrator.guard import caches, entry
from orchestrator.guard.trial import TrialGuard

project, scratch = map(Path, sys.argv[1:])

def try_the_folder(plan):
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=project) as file:
        file.write(b"blat")

caches.prepare = try_the_folder
TrialGuard(scratch, scratch / "caches")
print(entry.confine(scratch, scratch / "caches").kind)
"""


def test_a_file_that_is_made_while_the_guard_is_set_up_can_be_removed(tmp_path):
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    project.mkdir()
    scratch.mkdir()
    command = [sys.executable, "-c", CONFINE, project, scratch]
    done = subprocess.run(command, env=os.environ | {CHOICE: "landlock"}, capture_output=True, text=True, check=True)
    require(done.stdout.strip() == "landlock", "this kernel has no Landlock")
    assert list(project.iterdir()) == []
