import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.errors import InputError
from orchestrator.report.renderer import RENDERER
from tests.report.sweeps import store, sweep

RATES = "gpus,batch per gpu,img/s\n1,32,100\n2,32,180\n4,32,240\n"
EPOCHS = "gpus,global batch,time per epoch\n1,8,7m\n2,16,14m\n4,32,18m\n"


def analyze(*arguments, table=None):
    result = CliRunner().invoke(app, ["analyze", *map(str, arguments)], input=table, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def speedups(document):
    return [round(point["speedup"], 2) for point in document["curves"][0]["points"]]


def test_json_is_alone_on_standard_output_and_follows_the_flags():
    flags = ["--min-efficiency", 0.5, "--samples", 648_000, "--price-per-hour", 3, "--deadline", "61m"]
    result = analyze("-", "--json", *flags, table=RATES)
    document = json.loads(result.stdout)
    assert speedups(document) == [1, 1.8, 2.4]
    assert document["curves"][0]["recommended_workers"] == 4
    assert document["advice"][0]["cheapest"]["cost"] == pytest.approx(6)
    assert "Single timings" in result.stderr


def test_an_ambiguous_table_gives_both_readings_and_no_verdict(tmp_path):
    document = json.loads(analyze("-", "--json", table=EPOCHS).stdout)
    assert document["curves"] == []
    assert "--epoch-is" in document["warnings"][0]
    assert {flag: speedups(reading) for flag, reading in document["readings"].items()} == {
        "--epoch-is dataset": [1, 0.5, 0.39],
        "--epoch-is steps": [1, 1, 1.56],
    }
    printed = analyze("-", "--report", tmp_path / "both.html", table=EPOCHS).stdout
    for text in (printed, (tmp_path / "both.html").read_text()):
        assert all(part in text for part in ("--epoch-is dataset", "0.39x", "--epoch-is steps", "1.56x"))
    assert speedups(json.loads(analyze("-", "--json", "--epoch-is", "steps", table=EPOCHS).stdout)) == [1, 1, 1.56]


def test_a_column_can_be_named():
    result = analyze("-", "--json", "--column", "boxes=workers", table="boxes,img/s\n1,10\n2,15\n")
    assert speedups(json.loads(result.stdout)) == [1, 1.5]


def test_a_small_table_needs_no_drawing_library_cluster_or_framework():
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "analyze", "-"]
    done = subprocess.run(command, input=RATES, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "use 2 workers" in done.stdout
    assert "pandas" in imported
    assert not imported & {"altair", "vl_convert", "ray", "torch", "tensorflow", "scipy.stats"}


def test_derived_files_are_made_again_only_when_missing_or_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(RENDERER, "svg", lambda _: '<svg width="9" height="9"></svg>')
    folder = store(sweep(), tmp_path / "results")
    trials = (folder / "trials.parquet").read_bytes()
    printed = json.loads(analyze(folder, "--json", "--samples", 1e6).stdout)
    assert json.loads((folder / "summary.json").read_text()) == printed
    assert (folder / "charts/time-and-cost.png").read_bytes().startswith(b"\x89PNG")
    assert "again" not in analyze(folder, "--samples", 1e6).stderr
    folder = folder.rename(tmp_path / "moved")
    assert "again" not in analyze(folder, "--samples", 1e6).stderr
    (folder / "report.html").unlink()
    assert "again" in analyze(folder, "--samples", 1e6).stderr

    (folder / "charts/mine.png").write_text("the user's")
    assert "again" in analyze(folder).stderr
    assert not (folder / "charts/time-and-cost.png").exists()
    assert (folder / "charts/mine.png").exists()
    assert (folder / "trials.parquet").read_bytes() == trials


@pytest.mark.parametrize(
    "flags", [("--report", "timings.csv"), ("--min-efficiency", "70"), ("--column", "boxes"), ("--deadline", "1h")]
)
def test_a_bad_flag_is_named(flags):
    with pytest.raises(InputError, match=flags[0]):
        analyze("-", *flags, table=RATES)
