"""Who is charged for a wait, on steps whose samples are made up."""

import pytest

from orchestrator.profiling.anatomy import lines_of
from orchestrator.profiling.pricing import price
from orchestrator.profiling.sites import step_stacks
from orchestrator.profiling.stacks import NOWHERE
from orchestrator.spec.call_tree import Frame
from orchestrator.spec.profile import ProfiledStep, RankProfile, Sample

SOURCE = {("train.py", line): "work()" for line in range(1, 10)} | {("train.py", 10): "loss.item()"}


def spends(line, milliseconds, kind="compute", stage=None, busy=1):
    """Return a sample for each millisecond."""
    place = ("train.py", line) if line else NOWHERE
    phase = {"input": "data", "compute": "forward"}.get(kind, kind)
    return [Sample(((place, kind),), stage, (Frame("main", *place, False),), phase, 1e-3, busy * 1e-3)] * milliseconds


def rank(*steps, **found):
    """Return a rank that takes these steps in turn."""
    taken = [steps[n % len(steps)] for n in range(43)]
    profiled = [ProfiledStep(len(step) / 1000, lines=lines_of(step), stack_samples=step) for step in taken]
    return RankProfile(profiled, source=SOURCE, **found)


def rows(*ranks):
    return {row.line: row for row in price(ranks)[1] if row.time_s}


def milliseconds(*ranks):
    return {line: round(row.time_s * 1000) for line, row in rows(*ranks).items()}


def test_each_collective_keeps_its_bare_time_when_another_rank_is_late_for_each():
    first = rank(spends(1, 30) + spends(2, 2, "sync") + spends(3, 10) + spends(4, 43, "sync"))
    second = rank(spends(1, 10) + spends(2, 22, "sync") + spends(3, 50) + spends(4, 3, "sync"))
    assert milliseconds(first, second) == {1: 30, 2: 2, 3: 50, 4: 3}
    assert {line: row.late_rank for line, row in rows(first, second).items()} == {1: 0, 2: None, 3: 1, 4: None}
    assert sum(stack.time_s for stack in step_stacks([first, second])) == pytest.approx(0.085)


def test_ranks_that_are_late_in_turn_for_one_line_do_not_make_its_collective_slow():
    long = spends(1, 30) + spends(2, 2, "sync")
    short = spends(1, 10) + spends(2, 22, "sync")
    assert milliseconds(rank(long + short), rank(short + long)) == {1: 60, 2: 4}


def test_ranks_that_work_in_different_steps_are_said_to_take_turns():
    tidying = spends(1, 20) + spends(2, 15) + spends(3, 2, "sync")
    waiting = spends(1, 20) + spends(3, 17, "sync")
    found = rows(rank(tidying, waiting), rank(waiting, tidying))
    assert (found[2].in_turns, found[2].late_rank, found[1].in_turns) == (True, None, False)


def test_a_slow_collective_keeps_its_time():
    assert milliseconds(*[rank(spends(1, 10) + spends(2, 40, "sync"))] * 3) == {1: 10, 2: 40}


def test_a_host_that_waits_for_its_device_is_waiting_for_the_late_rank():
    early = rank(spends(1, 10) + spends(10, 45))
    late = rank(spends(2, 40, "input") + spends(1, 10) + spends(10, 5))
    assert milliseconds(early, late) == {2: 40, 1: 10, 10: 5}


@pytest.mark.parametrize(("busy", "stage"), [(0.9, "decoding"), (0.1, "storage")])
def test_the_wait_for_loader_workers_goes_to_their_lines_and_the_samplers_time_does_not(busy, stage):
    step = spends(1, 20, "input", "sampler") + spends(2, 40, "input", "workers") + spends(3, 10)
    in_loaders = spends(4, 50, "input", "fetching", busy) + spends(5, 25, "input", "collating")
    in_loaders += spends(0, 25, "input", "fetching", busy)  # in a library's data set
    found = rows(rank(step, in_loaders=in_loaders))
    assert {line: (round(row.time_s * 1000), row.stage) for line, row in found.items()} == {
        1: (20, "sampler"),
        2: (10, stage),
        3: (10, None),
        4: (20, stage),
        5: (10, "collating"),
    }
