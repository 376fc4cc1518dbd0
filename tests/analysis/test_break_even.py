import numpy as np
import pytest

from orchestrator.analysis.break_even import break_even
from orchestrator.analysis.scaling import scaling
from orchestrator.report.wording import word
from tests.simulate import Step, frame, point, simulate


def along(axis, speedups, spread=0.0, **columns):
    """Two workers against one at each value of `axis`. A `spread` makes three repeats; one number, or one a value."""
    rows = [
        {axis: value, "workers": workers, "samples_per_s": rate * (1 + sign * by), "scaling": "weak"}
        | {name: values[index] for name, values in columns.items()}
        for index, ((value, speedup), by) in enumerate(
            zip(speedups.items(), np.broadcast_to(spread, len(speedups)), strict=True)
        )
        for workers, rate in ((1, 100), (2, 100 * speedup))
        for sign in ((-1, 0, 1) if by else (0,))
    ]
    return [entry for entry in break_even(scaling(frame(rows))) if entry.axis == axis]


def test_a_known_batch_is_recovered_under_drift_and_noise():
    # Two workers break even where the all-reduce takes as long as the compute: at 90 samples.
    points = [point(n, batch, params={"case": c}) for c in range(200) for batch in (16, 64, 256) for n in (1, 2)]
    tables = simulate(
        points,
        lambda p: Step(0.01 + 0.001 * p.batch_per_worker, communication=0.1 * (p.workers > 1)),
        noise=0.03,
    )
    found = [entry for entry in break_even(scaling(tables.trials)) if entry.axis == "batch_per_worker"]
    crossing = [entry for entry in found if entry.status == "crosses"]
    assert len(found) == 200
    assert len(crossing) >= 190
    assert {(entry.workers, entry.faster_side) for entry in crossing} == {(2, "above")}
    assert np.median([entry.value for entry in crossing]) == pytest.approx(90, rel=0.05)
    assert np.mean([entry.low <= 90 <= entry.high for entry in crossing]) >= 0.95
    assert np.median([entry.high / entry.low for entry in crossing]) < 2


def test_a_model_can_grow_past_break_even():
    (entry,) = along("model_size", {size: 2 / (1 + size / 500) for size in (128, 256, 1024)}, spread=0.01)
    assert (entry.status, entry.faster_side, entry.between) == ("crosses", "below", (256, 1024))
    assert entry.low < entry.value == pytest.approx(500)
    assert entry.value < entry.high < 700


@pytest.mark.parametrize(
    ("speedups", "spread", "status"),
    [
        ((1.2, 1.8), 0, "always"),
        ((0.4, 0.9), 0, "never"),
        ((0.4, 1.02), 0, "never"),
        ((0.4, 1.1), (0.01, 0.3), "inconclusive"),
        ((0.9, 1.1), 0.3, "inconclusive"),
    ],
)
def test_nothing_is_invented_without_a_crossing(speedups, spread, status):
    (entry,) = along("batch_per_worker", dict(zip((32, 256), speedups, strict=True)), spread)
    assert (entry.status, entry.value, entry.low, entry.high, entry.faster_side) == (status, None, None, None, None)


def test_an_inconclusive_value_lies_inside_the_interval():
    (entry,) = along("batch_per_worker", {16: 0.5, 64: 1.1, 256: 1.6}, spread=(0.01, 0.2, 0.01))
    assert 16 < entry.low < entry.value < 64 < entry.high < 256


def test_a_bound_that_the_data_do_not_set_is_null():
    (entry,) = along("batch_per_worker", {32: 1.01, 256: 1.6}, spread=0.01)
    assert (entry.status, entry.value, entry.low) == ("crosses", 32, None)
    assert "at most" in word(entry.text)


def test_a_line_that_crosses_twice_has_two_entries():
    rising, falling = along("model_size", {1: 0.5, 2: 1.5, 4: 1.5, 8: 0.5})
    assert (rising.faster_side, falling.faster_side) == ("above", "below")
    assert 1 < rising.value < 2 < 4 < falling.value < 8
    assert rising.low is rising.high is None


def test_named_sizes_are_ordered_by_parameters_or_not_at_all():
    speedups = {"large": 1.5, "medium": 0.8, "tiny": 0.5}
    (entry,) = along("model_size", speedups, parameters=[900, 300, 10])
    assert (entry.status, entry.faster_side, entry.value) == ("crosses", "above", None)
    assert entry.between == ("medium", "large")
    (entry,) = along("model_size", speedups)
    assert entry.status == "inconclusive"
    assert "faster at model size large" in word(entry.text)


def test_along_workers_the_baseline_is_no_crossing():
    def entries(rates):
        return break_even(scaling(frame([{"workers": n, "samples_per_s": rate} for n, rate in rates.items()])))

    assert [entry.status for entry in entries({1: 10, 2: 15, 4: 20})] == ["always"]
    assert [entry.status for entry in entries({1: 10, 2: 8})] == ["never"]
    assert entries({1: 10}) == []
    (entry,) = entries({1: 10, 2: 15, 4: 20, 16: 5})
    assert (entry.axis, entry.faster_side, entry.value) == ("workers", "below", pytest.approx(8))


def test_speedups_over_unlike_baselines_are_not_joined():
    rows = [(32, 1, 10), (32, 4, 5), (256, 2, 10), (256, 4, 19)]
    trials = frame([dict(zip(("batch_per_worker", "workers", "samples_per_s"), row, strict=True)) for row in rows])
    assert {entry.axis for entry in break_even(scaling(trials))} == {"workers"}


def test_along_workers_each_count_is_taken_at_its_best_placement():
    rows = [
        {"workers": n, "nodes": nodes, "samples_per_s": rate} for n, nodes, rate in ((1, 1, 10), (2, 1, 18), (2, 2, 5))
    ]
    assert [entry.status for entry in break_even(scaling(frame(rows)))] == ["always"]


def test_an_interval_that_reaches_perfect_scaling_still_leaves_room_below_the_value():
    rates = {(16, 1): (100, 100, 100), (16, 2): (49, 50, 51), (2048, 1): (100, 100, 100), (2048, 2): (160, 175, 190)}
    rows = [
        {"batch_per_worker": batch, "workers": workers, "samples_per_s": rate, "scaling": "weak"}
        for (batch, workers), own in rates.items()
        for rate in own
    ]
    (entry,) = (each for each in break_even(scaling(frame(rows))) if each.axis == "batch_per_worker")
    assert entry.low < 0.8 * entry.value < entry.high
