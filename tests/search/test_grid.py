from collections import Counter
from itertools import groupby

import pytest

from orchestrator.analysis.scaling import scaling
from orchestrator.search.grid import grid
from orchestrator.search.rounds import expected_trials, looks
from tests.search.simulated_runner import SimulatedRunner, points


def perfect(point):
    return 100.0 * point.workers


def rounds(requests):
    """Runs of adjacent requests that share a curve and a round."""
    runs = groupby(requests, key=lambda request: (request.point.curve_id, request.repeat))
    return [(repeat, sorted(request.point.workers for request in run)) for (_, repeat), run in runs]


def test_rounds_are_shuffled_by_the_seed_and_keep_a_curve_together():
    sweep = points((1, 2, 4), (8, 16, 32))
    first, again, other = (SimulatedRunner(perfect).run(grid, sweep, 3, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert rounds(first) == [(repeat, [1, 2, 4]) for repeat in range(3) for _ in range(3)]
    assert expected_trials(sweep, 3, "grid") == (27, 27)
    assert (looks(3), looks(None)) == (1, 3)


@pytest.mark.parametrize("repeats", [1, 3, None])
def test_a_sweep_cut_short_anywhere_resumes_to_the_same_trials(repeats):
    sweep = points((1, 2, 4), (8, 16))

    def engine():
        return SimulatedRunner(lambda point: 100.0 * point.workers ** (point.batch_per_worker / 8 - 1), noise=0.03)

    whole = engine().run(grid, sweep, repeats)
    for cut in range(0, len(whole) + 1, 1 if repeats else 5):
        resumed = engine()
        assert resumed.run(grid, sweep, repeats, limit=cut) + resumed.run(grid, sweep, repeats) == whole


@pytest.mark.parametrize("repeats", [1, 3])
def test_an_added_point_gets_fresh_rounds_beside_the_baseline(repeats):
    engine = SimulatedRunner(perfect)
    engine.run(grid, points((1, 2)), repeats)
    assert rounds(engine.run(grid, points((1, 2, 4)), repeats)) == [(repeats + n, [1, 4]) for n in range(repeats)]
    assert engine.run(grid, points((1, 2, 4)), repeats) == []


def test_an_added_baseline_is_measured_beside_every_point():
    engine = SimulatedRunner(perfect)
    engine.run(grid, points((2, 4)), 2)
    assert rounds(engine.run(grid, points((1, 2, 4)), 2)) == [(2, [1, 2, 4]), (3, [1, 2, 4])]


@pytest.mark.parametrize("status", ["failed", "timeout", "oom"])
@pytest.mark.parametrize("broken", [1, 4])
def test_a_point_that_does_not_run_is_not_repeated(status, broken):
    engine = SimulatedRunner(lambda point: status if point.workers == broken else perfect(point))
    made = engine.run(grid, points((1, 2, 4)), None)
    assert Counter(request.point.workers for request in made) == {1: 3, 2: 3, 4: 3} | {broken: 1}


@pytest.mark.parametrize("cut", [None, 4])
def test_out_of_memory_skips_larger_batches_of_the_same_point_only(cut):
    engine = SimulatedRunner(lambda p: "oom" if p.workers == 2 and p.batch_per_worker >= 16 else perfect(p))
    for limit in (cut, None):
        engine.run(grid, points((1, 2), (64, 8, 32, 16)), 2, limit=limit)
    skipped = [request for request in engine.requests if request.skip]
    assert [(request.point.workers, request.point.batch_per_worker) for request in skipped] == [(2, 32), (2, 64)]
    assert "16 per worker" in skipped[0].skip


def test_dropping_skipped_rows_costs_no_trial():
    engine, sweep = SimulatedRunner(lambda p: "oom" if p.workers == 2 else perfect(p)), points((1, 2), (8, 16))
    skipped = [request for request in engine.run(grid, sweep, 2) if request.skip]
    del engine.rows[skipped[0].point.id, 0]
    assert engine.run(grid, sweep, 2) == skipped


def verdicts_under_noise(gain, cases):
    engine = SimulatedRunner(lambda point: 100.0 * (gain if point.workers == 2 else 1), noise=0.1, drift=0.01)
    made = engine.run(grid, points(sizes=range(cases)), None)
    assert set(Counter(request.point.id for request in made).values()) == {3, 6, 12}
    return Counter(curve.points[1].verdict for curve in scaling(engine.trials()))


@pytest.mark.slow
def test_adaptive_repeats_find_a_small_gain():
    found = verdicts_under_noise(1.2, 200)
    assert found["faster"] >= 0.85 * 200
    assert found["slower"] == 0


@pytest.mark.slow
def test_adaptive_repeats_rarely_find_a_gain_that_is_not_there():
    found = verdicts_under_noise(1.0, 200)
    assert found["faster"] + found["slower"] <= 0.07 * 200
