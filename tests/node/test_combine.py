"""One result from the ranks' reports, on steps whose times are made up."""

import random

import pytest

from orchestrator.node.combine import combine
from orchestrator.spec.report import Ending, Report, Step, Timing
from orchestrator.trial.trial import Process, Trial


def warnings(times):
    trial = Trial(explain=False)
    timing = Timing([Step(each, 0, 8) for each in times], sum(times))
    report = Report("ok", windows={"train": timing})
    return combine(trial, [Ending(Process(trial, "rank 0", "node", {}), report, "")]).measured.warnings or ""


@pytest.mark.parametrize("each_step", [-0.0005, 0.0005, 0.002])
def test_a_step_time_that_keeps_changing_is_named(each_step):
    assert "still changing" in warnings([0.1 + each_step * n for n in range(20)])


def test_noise_is_hardly_ever_taken_for_a_change():
    noise = random.Random(0)
    assert sum(bool(warnings([noise.gauss(0.1, 0.005) for _ in range(20)])) for _ in range(200)) <= 2
