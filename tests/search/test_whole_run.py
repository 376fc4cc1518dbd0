"""Searches follow the verdict that the report shows, which is the whole run's."""

from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from orchestrator.search.layouts import best_layout
from tests.search.simulated_runner import SimulatedRunner, points


def job(steady, whole_run, noise):
    """A step takes 1 s on one worker. Two have these speed-ups."""
    recurring_s = 2 / whole_run - 2 / steady
    return SimulatedRunner(
        lambda point: point.batch_per_worker * (steady if point.workers == 2 else 1),
        noise=noise,
        recurring_s=lambda point: recurring_s if point.workers == 2 else 0,
    )


def rounds(runner, search=grid):
    return 1 + max(request.repeat for request in runner.run(search, points(), None))


def test_an_open_verdict_of_the_whole_run_is_repeated_though_the_steady_steps_are_faster():
    assert rounds(job(steady=1.9, whole_run=1.25, noise=0.08)) > 3


def test_a_clear_verdict_of_the_whole_run_is_not_repeated_though_that_of_the_steady_steps_is_open():
    assert rounds(job(steady=1.0, whole_run=0.5, noise=0.08)) == 3


def test_a_verdict_that_only_the_error_of_recurring_work_keeps_open_is_not_repeated():
    for search in (grid, adaptive):
        assert rounds(job(steady=1.8, whole_run=1.03, noise=0.002), search) == 3


def test_the_adaptive_search_brackets_the_break_even_of_the_whole_run():
    # A sample takes 1 s. Two workers add 11 s of sync, and 80 s between steps: they break even at 11, or at 91.
    runner = SimulatedRunner(
        lambda point: point.global_batch / (point.batch_per_worker + 11 * (point.workers - 1)),
        noise=0.005,
        recurring_s=lambda point: 80 * (point.workers - 1),
    )
    requests = runner.run(adaptive, points(batches=(4, 8, 16, 32, 64, 128, 256, 512)), None)
    assert {request.point.batch_per_worker for request in requests if request.repeat == 2} == {64, 128}


def test_the_layouts_that_are_repeated_are_the_fastest_over_the_whole_run():
    # Steady throughput grows with the batch, but from 7 on a long pause follows every step.
    runner = SimulatedRunner(
        lambda point: 100 + point.batch_per_worker,
        recurring_s=lambda point: 10 if point.batch_per_worker >= 7 else 0,
    )
    layouts = points(workers=(2,), batches=range(1, 10))
    runner.run(grid, layouts, 1)
    assert {request.point.batch_per_worker for request in runner.run(best_layout, layouts, 2)} == {5, 6}
