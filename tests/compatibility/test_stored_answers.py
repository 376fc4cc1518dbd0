"""`format-1/kinds/` holds a folder of each kind, less its pictures and logs, and what its release answered for it."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app

KINDS = Path(__file__).parent / "format-1/kinds"

NUDGED = {
    "script": {
        "/curves/0/points/0/sites/0": 1.0001,
        "/curves/0/points/1/sites/0": 1.0001,
        "/curves/0/points/1/sites/3": 0.9999,
    },
    "rehearsed": {"/curves/0/points/0/sites/0": 1.0001, "/curves/0/points/1/sites/0": 1.0001},
}
"""That release multiplied the seconds of these sites, to put a setting before or after the line that does its work."""


def leaves(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()}
    return {path: value}


@pytest.mark.parametrize("kind", ["script", "job", "rehearsed", "tuned"])
def test_analyze_answers_as_the_release_did(kind, tmp_path, monkeypatch):
    shutil.copytree(KINDS / kind, tmp_path / kind)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.report.files.refresh", lambda *_: False)  # Drawing takes seconds.
    done = CliRunner().invoke(app, ["analyze", kind, "--json"], catch_exceptions=False)
    then, now = leaves(json.loads((KINDS / f"{kind}.json").read_text())), leaves(json.loads(done.stdout))
    assert len(then) > 100
    for path in now:
        if path.endswith("/advice"):  # That release left out the condition under which a remedy is right.
            now[path] = now[path].partition(" This is right only if ")[0]
    for site, factor in NUDGED.get(kind, {}).items():
        then[f"{site}/lost_s"] /= factor
        then[f"{site}/time_s"] /= factor
    for path, value in then.items():
        assert now[path] == (pytest.approx(value, rel=1e-6) if isinstance(value, float) else value), path
