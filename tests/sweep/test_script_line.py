import shlex

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.cli.sweep_options import SweepFlags
from orchestrator.errors import InputError
from orchestrator.spec.point import Point
from orchestrator.sweep.script_line import script_argv


def test_values_are_filled_in_after_splitting_and_other_braces_stay():
    point = Point("train.py", "torch-ddp", "cpu", "weak", 2, 1, 16, 32, params={"note": "a b; {workers}", "lr": 0.001})
    line = """train.py --batch={batch_per_worker} -g {global_batch} {note} {params.lr} '{"a": 1}' {other}"""
    assert script_argv(line, point) == [
        "train.py", "--batch=16", "-g", "32", "a b; {workers}", "0.001", '{"a": 1}', "{other}"
    ]  # fmt: skip


def test_a_script_from_the_command_line_keeps_its_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    words = ["train.py", "--title", "it's a, b", "-b", "{batch_per_worker}"]
    sweep = SweepFlags(words, settings=["repeats=2"], batch_per_worker="8,16").sweep()
    assert shlex.split(sweep.script) == words
    assert (sweep.name, sweep.batch_per_worker, sweep.repeats) == ("train", (8, 16), 2)


def test_a_scripts_flag_without_the_two_dashes_is_answered():
    with pytest.raises(InputError, match="put -- before the script"):
        CliRunner().invoke(app, ["run", "--workers", "1,2", "train.py", "--batch-size=32"], catch_exceptions=False)
    assert "No such option" in CliRunner().invoke(app, ["run", "--worker", "2", "train.py"]).output
