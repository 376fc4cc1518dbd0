"""One result from the ranks' reports, on steps whose times are made up."""

import random

import pytest

from orchestrator.measure.meter import TimeReport
from orchestrator.node.combine import combine
from orchestrator.spec.report import Step, Timing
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
