"""A sweep on a machine that is disturbed in some of its trials, which then take twice as long."""

import itertools
import time
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.errors import OrchestratorError
from orchestrator.report import terminal
from orchestrator.runner import retakes
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.result import TimeResult
from tests.fake_executor import FakeExecutor, Listener, run_on, timed

SWEEP = {"workload": "mlp", "workers": [1, 2], "batch_per_worker": 10, "repeats": 10, "explain": False}
BUSY = Disturbance("other processes on the cores", 0.5, "1.0 of 2 cores")


@pytest.fixture(autouse=True)
def noticing(monkeypatch):
    monkeypatch.delenv(retakes.CHOICE)


def machine(is_disturbed, then=None):
    calls = itertools.count()

    def answer(trial):
        if then and (call := next(calls)) == 1:
            return then(trial)
        busy = is_disturbed(call if then else next(calls), trial)
        return replace(timed(trial, 0.2), disturbance=(BUSY,)) if busy else timed(trial)

    return FakeExecutor(answer)


def verdict(folder, capsys):
    terminal.show(summary := orchestrator.load(folder).summary())
    glance = capsys.readouterr().out
    assert ("though the machine was disturbed" in glance) == bool(summary.warnings) != ("measured again" in glance)
    terminal.show(summary, verbose=True)
    return summary, capsys.readouterr().out


def test_a_passing_disturbance_is_measured_again_and_leaves_the_answer_right(tmp_path, capsys):
    trials = run_on(executor := machine(lambda call, _: call in (5, 6, 15)), SWEEP, tmp_path)
    assert (len(trials), len(executor.ran), trials.retakes.sum(), trials.disturbance.count()) == (20, 23, 3, 0)
    summary, said = verdict(tmp_path, capsys)
    assert (summary.curves[0].points[1].speedup_low, summary.warnings) == (pytest.approx(2), ())
    assert "Measured again: 2 disturbed trials." in said


def test_an_always_busy_machine_costs_two_retakes_and_the_verdict_says_so(tmp_path, capsys):
    trials = run_on(executor := machine(lambda *_: True), SWEEP, tmp_path, said=(progress := Listener()))
    assert (len(trials), len(executor.ran), trials.warnings.count()) == (20, 22, 0)
    assert set(trials.disturbance) == {"other processes on the cores (1.0 of 2 cores)"}
    assert len(progress.coded("progress.retakes_in_vain")) == 1
    summary, said = verdict(tmp_path, capsys)
    [warning] = summary.warnings
    assert warning.startswith("The machine was disturbed in 20 of 20 trials, by other processes on the cores.")
    assert said.splitlines()[1].strip() == warning


@pytest.mark.parametrize(
    ("is_disturbed", "most"), [(lambda call, _: call % 2 == 0, 30), (lambda _, trial: trial.resources.workers == 2, 23)]
)
def test_retakes_are_bounded(tmp_path, is_disturbed, most):
    run_on(executor := machine(is_disturbed), SWEEP, tmp_path)
    assert 20 < len(executor.ran) <= most


def test_many_curves_say_which_were_disturbed(tmp_path, capsys):
    sweep = SWEEP | {"batch_per_worker": list(range(1, 9)), "repeats": 2}
    run_on(machine(lambda _, trial: trial.target.batch_per_worker == 3), sweep, tmp_path)
    lines = verdict(tmp_path, capsys)[1].splitlines()
    assert "The machine was disturbed in 1 of them" in lines[0]
    assert [line.split()[0] for line in lines if "disturbed machine" in line] == ["3"]


def stopped(trial):
    raise OrchestratorError("the disk is full")


@pytest.mark.parametrize(
    "retake",
    [
        lambda trial: TimeResult("failed", "by chance"),
        lambda trial: replace(timed(trial, 0.01), disturbance=(replace(BUSY, share=0.9),)),
        lambda trial: time.sleep(3),  # past the budget
        stopped,
    ],
)
def test_a_worse_retake_loses_nothing(tmp_path, retake):
    sweep = SWEEP | {"workers": 1, "repeats": 1, "budget": 2}
    trials = run_on(executor := machine(lambda *_: True, retake), sweep, tmp_path)
    assert (len(executor.ran), trials.status.tolist(), trials.step_time_s.tolist()) == (2, ["ok"], [0.2])


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv(retakes.CHOICE, "ignore")
    trials = run_on(executor := machine(lambda *_: True), SWEEP, tmp_path)
    assert (len(executor.ran), trials.disturbance.count()) == (20, 0)
