import json
from dataclasses import replace

import pytest

from orchestrator.api.results import Results
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.wording import worded
from orchestrator.results.tables import Tables, empty
from tests.simulate import WINDOWS, Step, frame, point, simulate


@pytest.fixture
def tables():
    return simulate(
        [point(n, batch) for batch in (16, 256) for n in (1, 2)],
        lambda p: Step(0.001 * p.batch_per_worker, communication=0.09 * (p.workers - 1)),
        windows=WINDOWS,
        gradient_bytes=1000,
    )


def types_in(value):
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {type(value)}.union(*map(types_in, inside))


def test_json_has_the_public_fields_in_plain_types(tables):
    document = Results(tables).summary().to_json()
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    assert types_in(document) <= {dict, list, str, int, float, bool, type(None)}
    small, large = document["curves"]
    assert (small["key"]["batch_per_worker"], small["recommended_workers"], large["fastest_workers"]) == (16, 1, 2)
    assert (small["points"][1]["verdict"], small["points"][1]["cause"]) == ("slower", "communication")
    assert small["points"][1]["fixes"][0]["gain"] is None
    assert document["break_even"][-1]["low"] < 90 < document["break_even"][-1]["high"]


def test_nullable_types_and_the_order_of_rows_change_nothing(tables):
    typed = replace(
        tables,
        trials=tables.trials.convert_dtypes().iloc[::-1],
        diagnostics=tables.diagnostics.convert_dtypes().iloc[::-1],
    )
    for ours, theirs in zip(summarize(tables).curves, summarize(typed).curves, strict=True):
        assert ours.key == theirs.key
        assert worded(ours.points[1].evidence) == worded(theirs.points[1].evidence)
        for our_cost, their_cost in zip(ours.points[1].costs, theirs.points[1].costs, strict=True):
            assert our_cost.high == pytest.approx(their_cost.high)


def test_frames_are_flat(tables):
    results = Results(tables)
    assert results.scaling().query("recommended")[["batch_per_worker", "workers"]].values.tolist() == [
        [16, 1],
        [256, 2],
    ]
    assert results.break_even().status.tolist() == ["never", "always", "crosses"]
    assert results.causes().query("main").cause.tolist() == ["communication"] * 2


@pytest.mark.parametrize("trials", [empty("trials"), frame([{"workers": 1, "status": "failed"}])])
def test_nothing_measured_is_no_error(trials):
    results = Results(Tables(trials))
    assert all(curve["recommended_workers"] is None for curve in results.summary().to_json()["curves"])
    assert results.causes().empty
    assert results.break_even().empty


def test_warnings_are_gathered_once_each(tables):
    trials = tables.trials.assign(warnings="The loss is not finite.\nFew steps.", notes="Few steps.", asynchronous=True)
    trials["hardware"] = ["T4" if workers == 1 else "A100 + T4" for workers in trials.workers]
    broken = (trials.batch_per_worker == 256) & (trials.workers == 2)
    trials["status"] = trials.status.mask(broken, "failed")
    trials["error"] = ["Traceback (most recent call last):\n  ...\nKeyError: 'x'" if b else None for b in broken]
    warnings = worded(summarize(replace(tables, trials=trials, warnings=("Assumed.",))).warnings)
    assert warnings[:4] == (
        "Assumed.",
        "Failed (256 per worker, 2 workers): KeyError: 'x'",
        "The loss is not finite.",
        "Few steps.",
    )
    assert warnings[4].startswith("Unlike hardware in one curve (A100, T4)")
    assert warnings[4].endswith("(16 per worker)")
    assert [text.startswith("Updates are asynchronous") for text in warnings[5:]] == [True]
