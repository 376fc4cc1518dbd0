"""The costs that a profile finds, beside those of the diagnostic windows."""

from dataclasses import replace

import pytest

from orchestrator.api.results import Results
from orchestrator.report.charts.causes import waterfall
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec import causes
from tests.simulate import WINDOWS, Step, frame, point, simulate


def profiled(kind="checkpoint", part="checkpoint", windows=WINDOWS):
    """A step computes for 100 ms. Two workers sync for 20 ms, and spend 60 ms where one spends 10 ms."""
    points = [point(1), point(2)]
    steps = {1: Step(0.1), 2: Step(0.1, communication=0.02)}
    tables = simulate(points, lambda at: steps[at.workers], windows=windows, noise=0, drift=0)
    runs, sites = [], []
    for at, seconds in zip(points, (0.01, 0.06), strict=True):
        run = {"point_id": at.id, "watched_steps": 200, "step_time_s": steps[at.workers].train, "recurring_s": seconds}
        run |= {"validation_s": 0, "checkpoint_s": 0, "loader_start_s": 0, "other_s": 0}
        runs.append(run | {f"{part}_s": seconds})
        line = {"point_id": at.id, "file": "train.py", "code": "..."}
        sites.append(line | {"line": 7, "kind": kind, "time_s": seconds})
        sites.append(line | {"line": 2, "kind": "setting", "operation": kind})
    return Results(replace(tables, whole_runs=frame(runs, "whole_run"), sites=frame(sites, "sites")))


def bars(results):
    """Return the start and end of each bar of the chart of lost time, in milliseconds."""
    two = results.summary().curves[0].points[1]
    return {bar["name"]: (round(bar["start"]), round(bar["end"])) for bar in waterfall(two)}


def test_the_table_of_causes_has_those_of_the_whole_run():
    table = profiled().causes().query("significant").set_index("cause")
    assert table["lost_s"].to_dict() == pytest.approx({"communication": 0.02, "checkpoint": 0.05})
    assert table["main"].to_dict() == {"communication": False, "checkpoint": True}
    assert table["source"].to_dict() == {"communication": "experiment", "checkpoint": "samples"}
    checkpoint = table.loc["checkpoint"]
    assert checkpoint["line"] == 7
    assert checkpoint["share"] == pytest.approx(0.05 / 0.18)
    assert checkpoint["lost_low_s"] < 0.05 < checkpoint["lost_high_s"]


def test_the_chart_leads_from_the_ideal_to_the_step_of_the_whole_run():
    results = profiled()
    assert "checkpoints: +50 ms" in results.chart("lost-time").to_json()
    drawn = bars(results)
    assert drawn["ideal"] == (0, 110)
    assert drawn["checkpoints"] == (130, 180)
    assert drawn["measured"] == (0, 180)


def test_without_windows_the_chart_claims_no_ideal():
    assert bars(profiled(windows=())) == {"all else": (0, 130), "checkpoints": (130, 180), "measured": (0, 180)}


@pytest.mark.parametrize(("kind", "order"), [("checkpoint", [7, 2]), ("loader_start", [2, 7])])
def test_a_setting_has_the_very_seconds_of_the_line_that_does_its_work(kind, order):
    sites = profiled(kind, part=kind).sites().query("workers == 2")
    assert sites["line"].tolist() == order
    assert sites["lost_s"].tolist() == pytest.approx([0.05, 0.05], rel=1e-9)
    assert sites["time_s"].tolist() == pytest.approx([0.06, 0.06], rel=1e-9)


def test_the_json_keeps_the_steady_figures_on_the_point_and_its_losses_add_up():
    summary = profiled().summary()
    two = summary.to_json()["curves"][0]["points"][1]
    assert two["speedup"] == pytest.approx(2 * 0.1 / 0.12)
    assert two["whole_run"]["speedup"] == pytest.approx(2 * 0.11 / 0.18)
    assert summary.curves[0].points[1].speedup == two["whole_run"]["speedup"]
    assert two["ideal_step_time_s"] + sum(two["lost_s"].values()) == pytest.approx(two["step_time_s"])


def test_every_cause_has_its_words():
    assert WORDS.keys() == causes.CAUSES.keys()
    for cause in (*causes.RECURRING, *causes.SAMPLED):
        assert WORDS[cause.name].line_does
        assert WORDS[cause.name].activity
