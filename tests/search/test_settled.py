"""A curve stops once its advice is settled, and that advice is as good as if it had gone on."""

import numpy as np
import pytest

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.ratios import Ratio
from orchestrator.analysis.scaling import scaling
from orchestrator.analysis.settled import is_settled
from orchestrator.search import rounds
from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from tests.search.simulated_runner import SimulatedRunner, points


def point(workers, low, high):
    ratio = Ratio((low * high) ** 0.5, low, high)
    figures = {"speedup": ratio.value, "speedup_low": low, "speedup_high": high, "efficiency": ratio.value / workers}
    return CurvePoint(workers, 1, None, verdict=ratio.verdict, **figures)


@pytest.mark.parametrize(
    ("intervals", "settled"),
    [
        ({2: (0.8, 1.3)}, True),
        ({2: (0.8, 1.5)}, False),
        ({2: (1.3, 1.6)}, False),
        ({2: (1.5, 1.9), 4: (0.9, 2.7)}, True),
        ({2: (1.3, 1.9), 4: (0.9, 1.1)}, False),
        ({2: (1.3, 1.9), 4: (3.0, 3.6)}, True),
        ({3: (2.6, 3.1), 4: (2.9, 3.6)}, False),
    ],
)
def test_advice_is_settled_if_it_is_the_same_all_over_the_intervals(intervals, settled):
    assert is_settled([point(workers, *ends) for workers, ends in intervals.items()], 0.7) is settled


def job(speedup, noise=0.03, seed=0):
    return SimulatedRunner(lambda point: 100.0 * (speedup if point.workers == 2 else 1), noise, 0.01, seed)


@pytest.mark.parametrize("search", [grid, adaptive])
def test_a_speedup_of_one_stops_at_the_first_look(search):
    runner = job(1.0)
    assert len(runner.run(search, points(), None)) == 6
    [curve] = scaling(runner.trials())
    assert (curve.points[1].verdict, curve.recommended_workers) == ("inconclusive", 1)
    assert runner.run(search, points(), None) == []


def test_repeats_that_were_asked_for_are_kept():
    assert len(job(1.0).run(grid, points(), 8)) == 16


@pytest.mark.parametrize("axis", [{"batches": (8, 16)}, {"sizes": (1, 2)}])
def test_a_sweep_that_asks_for_a_break_even_goes_on(axis):
    assert len(job(1.0).run(grid, points(**axis), None)) > 12


def outcomes(speedup, noise, cases=150):
    """The mean count of trials, the share of right advice, and the share of intervals that hold the truth."""
    found = []
    for seed in range(cases):
        runner = job(speedup, noise, seed)
        trials = len(runner.run(grid, points(), None))
        [curve] = scaling(runner.trials())
        two = curve.points[1]
        is_right = curve.recommended_workers == (2 if speedup >= 1.4 else 1)
        found.append((trials, is_right, two.speedup_low < speedup < two.speedup_high))
    return np.mean(found, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(("speedup", "noise"), [(1.0, 0.05), (1.0, 0.1), (1.25, 0.1), (1.5, 0.1), (1.5, 0.2)])
def test_stopping_early_leaves_the_advice_as_right_and_the_intervals_as_true(speedup, noise, monkeypatch):
    trials, right, held = outcomes(speedup, noise)
    monkeypatch.setattr(rounds, "is_settled", lambda *_: False)
    all_trials, right_after_all, _ = outcomes(speedup, noise)
    print(f"{trials:.1f} trials for {all_trials:.1f}, {right:.1%} right for {right_after_all:.1%}, {held:.1%} held")
    assert held >= 0.93
    assert right >= right_after_all - 0.01
    assert trials <= (0.6 if speedup == 1 else 1) * all_trials
