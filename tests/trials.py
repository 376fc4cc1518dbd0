"""Trials from one flat list of settings, which is how tests and benchmarks vary them."""

from dataclasses import fields

from orchestrator.measure.tasks import CheckTask, TimeTask
from orchestrator.simulated_gpu.gpus import simulated_type
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.resources import Resources
from orchestrator.trial.target import Job, Script
from orchestrator.trial.trial import Process, Trial


def make_trial(task=None, **settings):
    """With `words` the target is a script. Unless a task is given it is timed, or with `steps` checked."""

    def part(kind):
        return kind(**{field.name: settings.pop(field.name) for field in fields(kind) if field.name in settings})

    target = part(Script if "words" in settings else Job)
    settings.setdefault("simulated", settings.get("device") == "gpu" and bool(simulated_type()))
    resources = part(Resources)
    task = task or part(CheckTask if "steps" in settings else TimeTask)
    settings.pop("seconds", None)  # Fixtures give it to every trial.
    assert not settings, f"no part of the trial has {settings}"
    return Trial(target, resources, task)


def only_rank(trial, folder=None):
    """A process of the trial, and a reporter that saves nothing, to drive an instrument in this process."""
    reporter = Reporter(folder, trial.task.new_report())
    reporter.save = lambda: None
    return Process(trial, "rank 0", "node", {}), reporter
