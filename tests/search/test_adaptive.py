import pandas as pd
import pytest

from benchmarks.adaptive_simulated import compare
from orchestrator.analysis.break_even import break_even
from orchestrator.analysis.scaling import scaling
from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from orchestrator.search.rounds import expected_trials
from tests.search.simulated_runner import SimulatedRunner, points

BATCHES = (4, 8, 16, 32, 64, 128, 256, 512)


def breaks_even_at(batch):
    """Under weak scaling, on any number of workers."""
    return lambda point: point.global_batch / (point.batch_per_worker + batch * (point.workers - 1))


def along(engine, axis):
    return [entry for entry in break_even(scaling(engine.trials())) if entry.axis == axis]


@pytest.mark.parametrize("repeats", [None, 1, 4])
@pytest.mark.parametrize("true", [5.5, 45, 350])
def test_it_brackets_a_known_break_even(true, repeats):
    engine, sweep = SimulatedRunner(breaks_even_at(true), noise=0.01), points((1, 2), BATCHES)
    made = engine.run(adaptive, sweep, repeats)
    (found,) = along(engine, "batch_per_worker")
    assert (found.status, found.faster_side) == ("crosses", "above")
    assert found.value == pytest.approx(true, rel=0.1)
    assert repeats == 1 or found.low < true < found.high
    fewest, most = expected_trials(sweep, repeats, "adaptive")
    assert fewest <= len(made) <= most
    assert len(made) <= 0.65 * len(sweep) * (repeats or 3)


@pytest.mark.parametrize(("true", "status"), [(1, "always"), (2000, "never")])
def test_no_crossing_is_said_only_of_the_whole_range(true, status):
    engine = SimulatedRunner(breaks_even_at(true), noise=0.01)
    engine.run(adaptive, points((1, 2), BATCHES), None)
    (found,) = along(engine, "batch_per_worker")
    assert (found.status, found.measured[0], found.measured[-1]) == (status, 4, 512)


def test_it_searches_along_model_size_where_gains_end():
    engine = SimulatedRunner(lambda point: point.workers / (1 + (point.workers - 1) * point.model_size / 45), 0.01)
    made = engine.run(adaptive, points((1, 2), sizes=BATCHES), None)
    (found,) = along(engine, "model_size")
    assert (found.faster_side, found.between) == ("below", (32, 64))
    assert len(made) <= 24


def test_it_searches_along_the_global_batch():
    engine = SimulatedRunner(breaks_even_at(45), noise=0.01)
    engine.run(adaptive, points((1, 2), BATCHES, scaling="strong"), None)
    assert along(engine, "global_batch")[0].between == (64, 128)


@pytest.mark.parametrize("workers", [(1,), (1, 2, 4)])
@pytest.mark.parametrize("largest", [0, 4, 64, 256])
def test_it_finds_the_largest_batch_that_fits(largest, workers):
    job = breaks_even_at(11)
    engine = SimulatedRunner(lambda point: "oom" if point.batch_per_worker > largest else job(point), noise=0.01)
    engine.run(adaptive, points(workers, BATCHES), None)
    for _, trials in engine.trials().groupby("workers"):
        fit, too_large = (trials["batch_per_worker"][trials["status"] == status] for status in ("ok", "oom"))
        assert (max(fit, default=0), min(too_large)) == (largest, max(2 * largest, 4))
        assert len(too_large) <= 4


@pytest.mark.parametrize("workers", [1, 2])
def test_it_goes_round_a_point_that_fails(workers):
    job = breaks_even_at(45)
    engine = SimulatedRunner(lambda p: "failed" if (p.workers, p.batch_per_worker) == (workers, 32) else job(p), 0.01)
    engine.run(adaptive, points((1, 2), BATCHES), None)
    assert along(engine, "batch_per_worker")[0].between == (16, 64)


def test_repeats_stop_only_at_a_look_and_always_beside_the_baseline():
    engine = SimulatedRunner(breaks_even_at(45), noise=0.15, seed=1)
    engine.run(adaptive, points((1, 2, 4), BATCHES), None)
    trials = engine.trials()
    counts = set(trials[trials["workers"] > 1].groupby("point_id").size())
    assert {6} <= counts <= {1, 3, 6, 12}
    assert (trials.groupby(["batch_per_worker", "repeat"])["workers"].min() == 1).all()


def test_it_resumes_from_any_cut():
    sweep = points((1, 2, 4), BATCHES)
    whole = len(SimulatedRunner(breaks_even_at(45), noise=0.01).run(adaptive, sweep, None))
    for cut in range(1, whole + 1, 2):
        engine = SimulatedRunner(breaks_even_at(45), noise=0.01)
        for limit in (cut, None):
            engine.run(adaptive, sweep, None, limit=limit)
        assert [entry.between for entry in along(engine, "batch_per_worker")] == [(32, 64)] * 2
        assert len(engine.rows) <= whole + 3
        assert engine.run(adaptive, sweep, None) == []


def test_a_finished_grid_leaves_it_nothing_to_do():
    engine, sweep = SimulatedRunner(breaks_even_at(45), noise=0.01), points((1, 2), BATCHES)
    engine.run(grid, sweep, None)
    assert engine.run(adaptive, sweep, None) == []


def test_cut_short_it_has_a_rough_answer_for_every_line():
    engine = SimulatedRunner(breaks_even_at(45), noise=0.01)
    engine.run(adaptive, points((1, 2, 4, 8), BATCHES, (1, 2, 4, 8)), None, limit=48)
    assert [entry.between for entry in along(engine, "batch_per_worker")] == [(32, 128)] * 12


def test_on_noisy_jobs_it_agrees_with_the_grid_for_half_the_trials():
    scores = pd.DataFrame([compare(seed, noise=0.05) for seed in range(3)])
    assert scores["agrees with the grid"].mean() >= 0.9
    assert scores["trials, of the grid's"].max() <= 0.5
