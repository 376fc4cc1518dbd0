import pytest

from orchestrator.analysis.advice import Goal, advise
from orchestrator.diagnosis.summarize import summarize
from orchestrator.errors import InputError
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note
from tests.report.sweeps import frame, trial

# 360,000 samples take 1 h, 0.55 h, 0.33 h and 0.4 h.
CURVE = [trial(1, 100), trial(2, 180), trial(4, 300), trial(8, 250)]


def advice(rows, **goal):
    return advise(summarize(Tables(frame(rows))), Goal.parse(**goal))


def test_time_and_cost_include_start_up_and_servers():
    (job,) = advice([trial(2, 100, setup_s=1000, warmup_s=800, servers=1)], samples=180_000, price_per_hour=2)
    assert (job.best.time_s, job.best.worker_hours, job.best.cost) == pytest.approx((3600, 3, 6))


def test_the_frontier_leaves_out_what_is_slower_and_dearer():
    (job,) = advice(CURVE, samples=360_000)
    assert [one.workers for one in job.frontier] == [4, 2, 1]


@pytest.mark.parametrize(("deadline", "workers"), [(None, 1), ("1h", 1), ("59m", 2), ("25m", 4), ("10m", None)])
def test_the_cheapest_that_meets_the_deadline(deadline, workers):
    (job,) = advice(CURVE, samples=360_000, price_per_hour=1, deadline=deadline)
    assert (job.cheapest and job.cheapest.workers) == workers


def test_of_equal_costs_the_quicker_is_the_cheapest():
    (job,) = advice([trial(1, 100), trial(3, 300)], samples=1e6)
    assert job.cheapest.workers == 3


def test_start_up_decides_a_short_job():
    rows = [trial(1, 100, setup_s=1), trial(2, 200, setup_s=60)]
    assert [advice(rows, samples=samples)[0].best.workers for samples in (1e3, 1e6)] == [1, 2]


def test_the_best_is_over_backends_and_batches_within_the_limit():
    rows = [*CURVE, trial(1, 150, 256), trial(2, 290, 256), trial(4, 560, 256)]
    rows += [trial(1, 170, backend="tf-multiworker"), trial(2, 330, backend="tf-multiworker")]
    (free,), (bounded,), (small,) = (advice(rows, max_global_batch=limit) for limit in (None, 512, 32))
    assert (free.best.workers, free.best.global_batch) == (4, 1024)
    assert (bounded.best.workers, bounded.best.key["backend"]) == (2, "tf-multiworker")
    assert Note("advice.larger_batch") in free.notes
    assert Note("advice.larger_batch") not in small.notes
    assert advice(rows, max_global_batch=8)[0].best is None


def test_an_unproven_gain_is_not_the_best():
    rows = [trial(1, 100, repeat=repeat) for repeat in range(3)]
    rows += [trial(2, rate, repeat=repeat) for repeat, rate in enumerate((80, 170, 400))]
    (job,) = advice(rows)
    assert (job.configurations[0].workers, job.best.workers) == (2, 1)


def test_a_deadline_inside_the_interval_is_flagged():
    rows = [trial(1, 100, repeat=repeat) for repeat in range(3)]
    rows += [trial(2, rate, repeat=repeat) for repeat, rate in enumerate((170, 180, 190))]
    close, roomy = (advice(rows, samples=180_000, deadline=time)[0].notes for time in (1020, 1500))
    assert Note("advice.near_deadline") in close
    assert Note("advice.near_deadline") not in roomy


@pytest.mark.parametrize("setting", ["workload", "model_size", "params.depth", "model", "hardware"])
def test_unlike_jobs_are_never_alternatives(setting):
    jobs = advice([trial(1, 10, **{setting: "large"}), trial(1, 1000, **{setting: "small"})])
    assert {job.job[setting]: job.best.samples_per_s for job in jobs} == pytest.approx({"large": 10, "small": 1000})


@pytest.mark.parametrize(
    ("goal", "named"),
    [
        ({"samples": 0}, "--samples"),
        ({"samples": float("nan")}, "--samples"),
        ({"samples": 1, "price_per_hour": -1}, "--price-per-hour"),
        ({"samples": 1, "deadline": "soon"}, "--deadline"),
        ({"deadline": "1h"}, "Add --samples"),
        ({"max_global_batch": 0}, "--max-global-batch"),
    ],
)
def test_a_bad_goal_names_its_flag(goal, named):
    with pytest.raises(InputError, match=named):
        Goal.parse(**goal)


def test_a_sure_but_inefficient_gain_is_not_the_best():
    (job,) = advice([trial(1, 100), trial(4, 200)])
    assert (job.configurations[0].workers, job.best.workers) == (4, 1)
