"""One result from the ranks' reports, on steps whose times are made up."""

import random

import pytest

from orchestrator.measure.meter import TimeReport
from orchestrator.node.combine import combine
from orchestrator.spec.report import Report, Step, Timing
from orchestrator.trial.trial import Outcome, Process
from tests.notes import codes
from tests.trials import make_trial


def warnings(times):
    trial = make_trial(explain=False)
    timing = Timing([Step(each, 0, 8) for each in times], sum(times))
    report = TimeReport("ok", repeats=[{"train": timing}])
    return codes(combine(trial, [Outcome(Process(trial, "rank 0", "node", {}), report, "")]).measured.warnings)


@pytest.mark.parametrize("each_step", [-0.0005, 0.0005, 0.002])
def test_a_step_time_that_keeps_changing_is_named(each_step):
    assert "trial.drifting" in warnings([0.1 + each_step * n for n in range(20)])


def test_noise_is_hardly_ever_taken_for_a_change():
    noise = random.Random(0)
    assert sum(bool(warnings([noise.gauss(0.1, 0.005) for _ in range(20)])) for _ in range(200)) <= 2


@pytest.mark.parametrize("others_wait_in_a_collective", [True, False])
def test_a_time_out_says_which_ranks_are_where_and_whom_they_wait_for(others_wait_in_a_collective):
    trial = make_trial(explain=False)
    outcomes = []
    for rank in range(4):
        place = "in load (data.py, line 7)" if rank == 2 else "in train (train.py, line 30)"
        report = Report("timeout", f"not done after 8 s; it was {place}")
        process = Process(trial, f"rank {rank}", "node", {}, rank=rank)
        outcomes.append(Outcome(process, report, "", others_wait_in_a_collective and rank != 2, stuck_at=place))
    assert combine(trial, outcomes).error == (
        "rank 2 on node: not done after 8 s; it was in load (data.py, line 7). At that time: rank 2 in load (data.py, "
        "line 7); ranks 0-1, 3 in train (train.py, line 30). The others waited for rank 2."
    )
