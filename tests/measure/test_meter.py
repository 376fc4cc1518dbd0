"""The timing rules, on a clock that only the test moves."""

import itertools

import pytest

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.peers import Peers
from orchestrator.node.combine import combine
from orchestrator.spec.report import Trained
from orchestrator.trial.trial import Outcome
from tests.trials import make_trial, only_rank


class Training(Clock):
    windows = ("replay",)
    time = 0.0

    def mark(self):
        return self.time

    now = mark

    def corrected(self, timing):
        return timing

    def drain(self, step_time_s):
        self.time += 7

    def inspect(self):
        return Trained()


def run(step_times, **settings):
    process, reporter = only_rank(make_trial(**settings))
    meter, training = process.trial.task.instrument(process, reporter, None, None), Training()
    meter.begin(training, Peers(process), training)
    for seconds in step_times:
        training.time += seconds / 2 if meter.window.replay else seconds
        if not meter.step_done(10, 0.0):
            return reporter.report


def mean_s(timing):
    return timing.wall_s / len(timing.steps)


@pytest.mark.parametrize("start", [[], [30], [30, 5, 2, 1, 0.5], [1] * 5, [0.01] * 30], ids=str)
def test_only_the_steady_state_is_timed(start):
    report = run(itertools.chain(start, itertools.repeat(0.125)), seconds=2)
    assert mean_s(report.repeats[0]["train"]) == pytest.approx(0.125)
    assert 1 < report.repeats[0]["train"].wall_s < 30
    assert [step.time_s for step in report.warmup[: len(start)]] == pytest.approx(start)


@pytest.mark.parametrize(("step_s", "steps"), [(2**-7, 128), (0.5, 20), (4, 5), (64, 3)])
def test_the_default_window_follows_the_step(step_s, steps):
    assert len(run(itertools.repeat(step_s)).repeats[0]["train"].steps) == steps


def test_diagnostic_windows_stay_out_of_the_timed_one():
    report = run(itertools.repeat(0.125), seconds=2, explain=True)
    assert {name: mean_s(timing) for name, timing in report.repeats[0].items()} == {"train": 0.125, "replay": 0.0625}


@pytest.mark.parametrize(("first_step_s", "repeats"), [(1, 1), (60, 2)])
def test_a_slow_start_serves_several_repeats(first_step_s, repeats):
    settings = {"seconds": 2, "explain": True, "repeats": 2}
    report = run(itertools.chain([first_step_s], itertools.repeat(0.125)), **settings)
    assert [list(windows) for windows in report.repeats] == [["train", "replay"]] * repeats
    process, _ = only_rank(make_trial(**settings))
    result = combine(process.trial, [Outcome(process, report, "")])
    found = [(each.measured.samples_per_s, len(each.diagnostics)) for each in (result, *result.more)]
    assert found == [(80, 2)] * repeats
