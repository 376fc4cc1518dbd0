"""A program written against a released version keeps working."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import interface

HERE = Path(__file__).parent
RELEASED = (HERE / "released.txt").read_text().splitlines()


def test_flags_columns_and_python_names_are_all_still_there():
    now = {*interface.flags(), *interface.columns(), *interface.python_names()}
    assert [line for line in RELEASED if not line.startswith("json ") and line not in now] == []


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("run", "analyze job"),  # The same document.
        ("dry_run", "run job.yaml --dry-run --no-ray"),
        ("doctor", "doctor --no-ray"),
        ("predict", "predict job --workers 4"),
        ("compare", "compare job job"),
    ],
)
def test_json_fields_are_all_still_there(name, command, tmp_path):
    folder = shutil.copytree(HERE / "format-1", tmp_path / "project")
    words = [sys.executable, "-m", "orchestrator", *command.split(), "--json"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    now = set(interface.json_fields(name, json.loads(done.stdout)))
    promised = [line for line in RELEASED if line.startswith(f"json {name}.")]
    assert len(promised) > 5
    assert [line for line in promised if line not in now] == []
