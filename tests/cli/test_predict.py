import json

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.errors import InputError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{model},{n},32,{rate * n}" for model, rate in (("[red]a", 100), ("b", 10)) for n in (1, 2, 4)]
    (tmp_path / "timings.csv").write_text("\n".join(["model,gpus,batch per gpu,img/s", *rows]))

    def run(*arguments, points=None):
        if points:
            (tmp_path / "points.csv").write_text(points)
            arguments += ("--at", "points.csv")
        return CliRunner().invoke(app, ["predict", "timings.csv", *arguments], catch_exceptions=False).stdout

    return run


def test_points_are_read_under_the_usual_names(run):
    printed = run("--json", points="Model;GPU count;Nodes;img/s\nb;4;;1\n[red]a;8;;1\nb;8;2;1\n")
    found = json.loads(printed)["predictions"]
    assert [one["basis"] for one in found] == ["measured", "extrapolated", "unknown"]
    assert [one["samples_per_s"] for one in found] == [40, pytest.approx(800, rel=0.03), None]


def test_the_terminal_shows_names_as_text_with_time_and_cost(run):
    lines = run("--workers", "4", "--samples", "3.6e6", "--price-per-hour", "2").splitlines()
    assert "[red]a" in lines[0]
    assert lines[2].split()[-4:] == ["2.5", "h", "20.00", "measured"]


@pytest.mark.parametrize(("backend", "cost"), [("tf-multiworker", "20.00"), ("tf-parameter-server", "25.00")])
def test_a_parameter_server_is_paid_for_like_a_worker(run, tmp_path, backend, cost):
    rows = [f"{backend},{n},32,{100 * n}" for n in (1, 2, 4)]
    (tmp_path / "timings.csv").write_text("\n".join(["backend,gpus,batch per gpu,img/s", *rows]))
    printed = run("--workers", "4", "--samples", "3.6e6", "--price-per-hour", "2")
    assert printed.splitlines()[2].split()[-4:] == ["2.5", "h", cost, "measured"]


@pytest.mark.parametrize(
    ("arguments", "points", "message"),
    [
        (["--workers", "8,x"], None, "--workers 8,x"),
        ([], "gpus,model\n2,b\n0,b\n", "points.csv, line 3"),
        ([], "gpus,model\n2,b\n,b\n", "points.csv, line 3"),
        ([], "batch,model\n2,b\n", "no column counts workers"),
    ],
)
def test_bad_points_are_refused_by_place(run, arguments, points, message):
    with pytest.raises(InputError, match=message):
        run(*arguments, points=points)
