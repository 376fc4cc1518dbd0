"""Pricing a watch, on steps whose times are made up."""

import pytest

from orchestrator.measure.pauses import pauses
from orchestrator.profiling.pricing import price
from orchestrator.spec.profile import ProfiledStep, RankProfile
from orchestrator.spec.report import Step

STEP_S = 0.02
WORK, EXTRA = ("train.py", 5), ("train.py", 9)


def watched(count, extra, kind="compute", epoch=None, **found):
    """`extra(n)` is what step n spends on another line."""
    steps = []
    for n in range(count):
        lines = {(WORK, "compute"): STEP_S} | ({(EXTRA, kind): extra(n)} if extra(n) else {})
        aside = {"validation": {"validation_s": extra(n)}, "input": {"wait_s": extra(n)}}.get(kind, {})
        new_epoch = bool(epoch) and n % epoch == 0
        steps.append(ProfiledStep(STEP_S + extra(n), samples=8, new_epoch=new_epoch, lines=lines, **aside))
    return RankProfile(steps, source={WORK: "work()", EXTRA: "extra()"}, **found)


def every(period, seconds):
    return lambda n: seconds * (n > 0 and n % period == 0)


@pytest.mark.parametrize("count", [130, 149, 151, 400])
def test_a_pause_is_put_back_at_its_period_wherever_the_watch_ends(count):
    row, sites = price([watched(count, every(50, 2))])
    assert (row.step_time_s, row.other_s, row.recurring_s) == pytest.approx((STEP_S, 2 / 50, 2 / 50))
    assert [(site.line, site.time_s) for site in sites if site.kind == "pause"] == [(9, pytest.approx(2 / 50))]


@pytest.mark.parametrize(
    ("kind", "part"), [("checkpoint", "checkpoint_s"), ("validation", "validation_s"), ("input", "loader_start_s")]
)
def test_work_at_the_end_of_a_shortened_epoch_is_spread_over_the_true_one(kind, part):
    row, _ = price([watched(100, every(40, 1), kind, epoch=40, epoch_steps=1000)])
    assert (getattr(row, part), row.recurring_s, row.step_time_s) == pytest.approx((1 / 1000, 1 / 1000, STEP_S))


def test_a_declared_period_stands_for_the_one_that_was_watched():
    row, _ = price([watched(100, every(30, 1), "checkpoint", periods={"checkpoint": 500})])
    assert row.recurring_s == pytest.approx(1 / 500)


def test_work_that_happened_once_at_the_start_does_not_recur():
    assert price([watched(400, lambda n: 3.0 * (n == 10))])[0].recurring_s == pytest.approx(0)


def test_a_long_warm_up_is_measured_and_left_out():
    row, _ = price([watched(300, lambda n: 0.08 * (n < 40))])
    assert 40 <= row.settled_steps <= 55
    assert (row.step_time_s, row.drift) == (pytest.approx(STEP_S), None)


def test_a_step_that_keeps_growing_is_a_drift():
    assert price([watched(300, lambda n: 0.0002 * n)])[0].drift == pytest.approx(7 / 3, rel=0.05)


def test_waiting_is_charged_to_what_the_late_rank_was_doing():
    waiting, late = watched(50, lambda n: 0.03, "sync"), watched(50, lambda n: 0.03, "input")
    kinds = {site.kind for site in price([waiting, late])[1] if site.line == 9 and site.time_s}
    assert kinds == {"input"}


def test_bursts_from_slow_loader_workers_are_not_pauses():
    assert not pauses([[Step(STEP_S + (n % 8 == 0), float(n % 8 == 0), 8) for n in range(40)]])
    assert pauses([[Step(STEP_S + (n % 8 == 0), 0, 8) for n in range(40)]]) == {0, 8, 16, 24, 32}


@pytest.mark.parametrize("epoch", [None, 8])
@pytest.mark.parametrize("count", [60, 65])
def test_generation_is_part_of_the_step_and_is_not_added_to_it_again(count, epoch):
    rank = watched(count, lambda n: 0.8 * (n % 8 == 0), epoch=epoch)
    for step in rank.steps[::8]:
        step.generation_s = 0.8
    row, _ = price([rank])
    assert (row.step_time_s, row.recurring_s, row.uneven) == (pytest.approx(STEP_S + 0.1), pytest.approx(0), False)


def test_a_line_that_few_short_steps_have_a_sample_of_is_no_pause():
    steps = [ProfiledStep(0.002, lines={(WORK, "compute"): 0.008} if n % 4 == 0 else {}) for n in range(200)]
    _, sites = price([RankProfile(steps, source={WORK: "work()"})])
    assert [site.kind for site in sites if site.time_s] == ["compute"]
