import json
from dataclasses import replace

import pytest

from orchestrator.analysis.advice import Goal
from orchestrator.analysis.prediction import predict
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.charts import NAMES, figures
from orchestrator.results.tables import Tables
from tests.report.sweeps import frame, sweep, trial


def drawn(tables, goal=None, predictions=()):
    return {figure.name: figure for figure in figures(tables, summarize(tables), goal or Goal(), predictions)}


def marks(figure, kind, panel=0):
    """The rows of each layer with this kind of mark."""
    spec = figure.draw(figure.subjects[panel]).to_dict()
    layers = [layer for layer in spec["layer"] if layer["mark"]["type"] == kind]
    sources = [layer.get("data", spec.get("data")) for layer in layers]
    return [json.loads(data.get("values") or spec["datasets"][data["name"]]) for data in sources]


def test_every_figure_is_valid_vega_lite():
    tables = sweep(batches=(32, 512), backends=("torch-ddp", "tf-multiworker"), gpu_utilization="[0.9, 0.1]")
    every = drawn(tables, Goal(1e6, 1, 60), predict(tables, workers=[4]))
    assert set(every) == {*NAMES, "predictions"} - {"whole-run", "layouts", "timeline"}  # Those need more tables.
    for figure in every.values():
        assert replace(figure, most=1).chart().to_dict(validate=True)["concat"]


def test_the_frontier_parts_the_faster_cells_from_the_slower():
    # Two workers gain where compute exceeds the 10 ms all-reduce: all but the smallest batch of the smallest model.
    (edges,) = marks(drawn(sweep(batches=(32, 512), sizes=(256, 2048)))["break-even"], "rule")
    assert edges == [{"x": 0.5, "x2": 0.5, "y": -0.5, "y2": 0.5}, {"x": -0.5, "x2": 0.5, "y": 0.5, "y2": 0.5}]


def test_the_waterfall_climbs_from_the_ideal_step_to_the_measured():
    (bars,) = marks(drawn(sweep())["lost-time"], "bar")
    ideal, *causes, measured = bars
    sync = next(bar for bar in causes if bar["name"] == "gradient sync")
    assert ideal["end"] == pytest.approx(4.2, rel=0.05)
    assert sync["end"] - sync["start"] == pytest.approx(10, rel=0.05)
    assert causes[-1]["end"] == pytest.approx(measured["end"])


def test_the_node_boundary_and_spread_placements_are_marked():
    figure = drawn(sweep(places=((1, 1), (2, 1), (2, 2), (8, 2))))["speedup"]
    (points,) = marks(figure, "point")
    assert [point["placement"].split()[0] for point in points] == ["packed", "packed", "spread", "packed"]
    assert [{"workers": 4}] in marks(figure, "rule")


def test_weak_and_strong_panels_of_one_job_are_neighbours():
    rows = [
        trial(workers, 100 * workers, model_size=size, scaling=scaling) | held
        for scaling, held in (("strong", {"global_batch": 64}), ("weak", {}))
        for size in range(20)
        for workers in (1, 2)
    ]
    figure = drawn(Tables(frame(rows)))["speedup"]
    shown = [(group[0].key["model_size"], group[0].scaling) for group in figure.subjects[: figure.most]]
    assert shown == [(size, scaling) for size in (0, 10, 19) for scaling in ("weak", "strong")]
    assert figure.left_out == "6 of 40 panels are drawn."


def test_a_rank_that_waits_stands_out():
    tables = sweep()
    tables.diagnostics.loc[tables.diagnostics["rank"] == 1, "data_wait_s"] = 0.003
    (bars,) = marks(drawn(tables)["ranks"], "bar")
    assert {bar["rank"]: bar["ms"] for bar in bars if bar["part"] == "waiting for data"} == pytest.approx({0: 0, 1: 3})


def test_predictions_are_drawn_apart_from_measurements():
    tables = sweep(places=((1, 1), (2, 1), (4, 1)))
    (dots,) = marks(drawn(tables, predictions=predict(tables, workers=[3]))["predictions"], "point")
    assert {dot["workers"]: dot["kind"] == "measured" for dot in dots} == {1: True, 2: True, 3: False, 4: True}
