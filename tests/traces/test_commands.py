"""`analyze`, `compare` and `load` on traces, as users call them."""

import json

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.errors import InputError
from tests.traces.made_up import MS, data_parallel, trained, write_all

HOSTILE = "<script>alert(1)</script>\x1b[2J hf_" + "aB3dE6gH9" * 4


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def with_loader(path, loading_us):
    def step(process):
        process.load(loading_us, **{"Call stack": "train.py(42): main"})
        process.kernel(10 * MS, operator=HOSTILE)
        process.item()

    return trained(step).write(path)


def test_the_verdict_has_a_sentence_the_line_its_gain_and_the_next_step(tmp_path):
    printed = command("analyze", with_loader(tmp_path / "trace.json", 30 * MS))
    assert "the largest cost is data loading, at 75% of the time; up to 4.00x" in printed.stdout.splitlines()[0]
    assert "at train.py:42, give the DataLoader workers" in printed.stdout
    assert "\x1b[2J" not in printed.stdout
    assert "aB3dE6gH9" not in printed.stdout


def test_the_json_is_the_python_twins(tmp_path):
    write_all(data_parallel(lambda process, rank, _: process.kernel((10 + 5 * rank) * MS), ranks=2), tmp_path)
    document = json.loads(command("analyze", tmp_path, "--json").stdout)
    results = orchestrator.load(tmp_path)
    assert document == results.summary().to_json()
    assert (document["trace"]["cause"], document["trace"]["straggler"]) == ("straggler", 1)
    assert list(document["trace"]["ranks"][0]["idle_by"]) == ["data", "host_sync", "launch", "other"]
    assert "with_stack=True" in " ".join(document["warnings"])
    assert list(results.ranks()["rank"]) == [0, 1]
    assert results.causes()["cause"][0] == "straggler"
    assert results.kernels()["operator"][0] == "aten::mm"


def test_the_report_draws_the_timeline_and_escapes_names(tmp_path):
    command("analyze", with_loader(tmp_path / "trace.json", 30 * MS), "--report", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "<svg" in html
    assert "idle: data" in html
    assert "<script" not in html


def test_compare_says_what_changed_and_can_gate(tmp_path):
    slow, fast = with_loader(tmp_path / "slow.json", 30 * MS), with_loader(tmp_path / "fast.json", 0)
    assert "The largest change is in data loading" in command("compare", slow, fast).stdout
    changed = orchestrator.load(slow).compare(orchestrator.load(fast))["trace"]
    assert (changed["verdict"], changed["ratio"]) == ("faster", pytest.approx(4, rel=0.01))
    assert (changed["sites"][0]["name"], changed["sites"][0]["after_s"]) == ("train.py:42 (input)", 0)
    assert command("compare", fast, slow, "--fail-below", 0.9).exit_code == 1
    assert json.loads(command("compare", fast, fast, "--json").stdout)["trace"]["verdict"] == "inconclusive"


def test_what_a_trace_cannot_answer_is_refused(tmp_path):
    trace = with_loader(tmp_path / "trace.json", MS)
    (tmp_path / "timings.csv").write_text("workers,samples_per_s\n1,10\n2,19\n")
    for words in (["compare", trace, tmp_path / "timings.csv"], ["predict", trace, "--workers", 8]):
        with pytest.raises(InputError, match="trace"):
            command(*words)
