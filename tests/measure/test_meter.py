"""The timing rules, on a clock that only the test moves."""

import itertools

import pytest

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.peers import Peers
from orchestrator.node.combine import combine
from orchestrator.spec.note import Note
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


def cycles(lengths, generation_s=1.0, saving_every=None):
    """Yield each step's time and generation. A cycle generates in its first step, after any checkpoint."""
    for number, length in enumerate(itertools.cycle(lengths), 1):
        checkpoint_s = 5 if saving_every and number % saving_every == 0 else 0
        yield 0.125 + generation_s + checkpoint_s, generation_s
        yield from [(0.125, 0)] * (length - 1)


def result_of(steps, **settings):
    process, reporter = only_rank(make_trial(**settings))
    meter, training = process.trial.task.instrument(process, reporter, None, None), Training()
    meter.begin(training, Peers(process), training)
    for seconds, generation_s in steps:
        training.time += seconds
        meter.generated(generation_s)
        if not meter.step_done(10, 0.0):
            return combine(process.trial, [Outcome(process, reporter.report, "")])


@pytest.mark.parametrize("length", [1, 2, 7, 64])
@pytest.mark.parametrize("seconds", [None, 0.2])
def test_every_window_holds_whole_cycles_of_collecting_and_learning(length, seconds):
    result = result_of(cycles([length]), seconds=seconds, explain=True)
    step_s = 0.125 + 1 / length
    assert result.measured.samples_per_s == pytest.approx(10 / step_s)
    assert [window.step_time_s for window in result.diagnostics] == pytest.approx([step_s] * 2)


def test_cycles_of_unequal_length_are_timed_whole():
    measured = result_of(cycles([7, 4, 6]), seconds=12).measured
    generations = (measured.step_time_s - 0.125) * measured.steps
    assert generations == pytest.approx(round(generations))
    assert measured.step_time_s == pytest.approx(0.125 + 3 / 17, rel=0.05)


def test_a_checkpoint_between_two_cycles_takes_no_generation_out_of_the_window():
    measured = result_of(cycles([8], saving_every=5), seconds=30).measured
    assert measured.step_time_s == pytest.approx(0.25)


@pytest.mark.parametrize(("generation_s", "warns"), [(0.5, False), (30, True)])
def test_data_that_is_generated_only_once_is_not_waited_for_without_end(generation_s, warns):
    measured = result_of(cycles([10_000], generation_s), seconds=2).measured
    assert measured.step_time_s == pytest.approx(0.125)
    assert (Note("trial.no_whole_cycle") in measured.warnings) == warns
