"""Which sampled lines are named, and with what saving, from stored rows that are made up. A step is 100 ms."""

import pytest

from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.wording import word
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.line_count import LineCount
from tests.diagnosis.test_sites import MAIN, at, largest, line, stored
from tests.simulate import Step

SCALES_WELL = {1: Step(0.1), 2: Step(0.1)}
IN_TRAINER = {"file": "trainer/loop.py", "library": True}


def users(number, function="main"):
    return Frame(function, "train.py", number, False)


def ddp(size_bytes=1000, **more):
    return line(9, "collective", operation="DDP", calls=1, bytes=size_bytes, **more)


def test_a_small_loss_that_no_window_confirms_is_no_site():
    assert largest(stored(SCALES_WELL, lambda n: [line(1, "compute", 0.05 + 0.005 * n)])).sites == ()


def test_a_backward_pass_that_is_slow_for_other_reasons_than_its_sync_is_no_site_and_keeps_its_cause():
    def lines(workers):
        return [line(9, "backward", 0.03 * workers), ddp()]

    two = largest(stored({1: Step(0.1), 2: Step(0.1, contention=0.03)}, lines))
    assert (two.sites, two.causes) == ((), ("contention",))


def test_a_trainers_gradient_sync_is_told_on_the_users_line():
    def lines(workers):
        backward = line(9, "backward", 0.04 * workers, **IN_TRAINER)
        return [backward, ddp(200_000, **IN_TRAINER), line(2, "setting", operation="backward")]

    [site] = largest(stored({1: Step(0.1), 2: Step(0.1, communication=0.04)}, lines)).sites
    assert (site.place, site.lost_s, site.saves_s) == ("train.py:2", pytest.approx(0.04), pytest.approx(0.04))
    assert "all-reduces 200 kB" in word(site.what)


@pytest.mark.parametrize(("stage", "order"), [("collating", [3, 5]), ("sampler", [5, 3])])
def test_a_line_that_only_calls_the_slow_one_comes_after_it_except_in_a_sampler(stage, order):
    lines = [line(5, "input", 0.05, stage=stage), line(3, "input", 0.045, stage=stage)]
    stacks = [Stack((users(5), users(3)), "data", 0.045), Stack((users(5),), "data", 0.005)]
    two = largest(stored(SCALES_WELL, lambda _: lines, stacks=lambda _: stacks))
    assert [site.line for site in two.sites] == order


@pytest.mark.parametrize(
    ("calls", "runs", "phase", "named"),
    [(1, 1024, "forward", [4, 7]), (1, 24, "forward", []), (64, 1024, "forward", []), (1, 1024, "generation", [])],
    ids=["over the samples", "over the layers", "a few rounds in many calls", "generating"],
)
def test_a_loop_of_many_short_rounds_is_named_with_its_caller(calls, runs, phase, named):
    lines = [line(3, "compute", 0.01), line(4, "compute", 0.03), line(7, "context")]
    counts = [LineCount(at(7), None, calls), LineCount(at(3), at(7), runs), LineCount(at(4), at(7), runs)]
    stacks = [Stack((users(7), users(number)), phase, 0.02) for number in (3, 4)]
    two = largest(stored(SCALES_WELL, lambda _: lines, lambda _: counts, lambda _: stacks))
    assert [(site.line, site.saves_s) for site in two.sites] == [(number, pytest.approx(0.04)) for number in named]


def with_own_optimizer(update_s):
    def stacks(workers):
        update = (MAIN, Frame("wrapper", "torch/optim/optimizer.py", 1, True), users(6, "step"))
        forward = Stack((MAIN, users(2, "Net.forward")), "forward", 0.1 - update_s[workers])
        return [forward, Stack(update, "optimizer", update_s[workers])]

    return summarize(stored(SCALES_WELL, lambda n: [line(6, "compute", update_s[n]), ddp()], stacks=stacks)).curves[0]


def test_an_update_that_every_rank_repeats_would_save_the_other_ranks_share():
    [site] = with_own_optimizer({1: 0.06, 2: 0.06}).points[1].sites
    assert (site.line, site.saves_s, site.fix.code) == (6, pytest.approx(0.03), "changes.share_update")


def test_an_update_that_the_ranks_share_is_only_told_with_its_share_and_the_model_is_not():
    curve = with_own_optimizer({1: 0.06, 2: 0.03})
    assert curve.points[1].sites == ()
    [finding] = [finding for finding in curve.findings if finding.kind == "heavy_line"]
    assert "train.py:6 holds 30% of a step" in word(finding.text)
