"""The two tasks that a node runs for itself, before a trial of the sweep's."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from orchestrator.spec.launch import Launch
from orchestrator.spec.report import Report
from orchestrator.spec.result import Result
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.sessions import session_class
from orchestrator.trial.trial import Process, Task, Trial

_FOLLOWER = "orchestrator.probe.launch_line"


@dataclass
class LaunchReport(Report):
    """The training process that a launch line led to."""

    launch: Launch | None = None


@dataclass(frozen=True)
class FollowLineTask(Task[Result]):
    """Run a script's launch line until it would train, to learn what process it starts."""

    result_type = Result

    def new_report(self) -> Report:
        return LaunchReport()

    def modules(self) -> list[str]:
        return [_FOLLOWER]

    def describe_timeout(self, trial: Trial[Any], stuck_at: str, last_output: str) -> str:
        return f"the line started no training within {trial.resources.timeout_s:g} s.{last_output}"

    def run(self, process: Process, reporter: Reporter) -> None:
        resolve_name(f"{_FOLLOWER}:follow")(process, reporter)


@dataclass(frozen=True)
class TouchGpuTask(Task[Result]):
    """Test whether a forked child can allocate on the GPU. It cannot if an import started CUDA in the launcher."""

    result_type = Result

    def run(self, process: Process, reporter: Reporter) -> None:
        session_class(process.trial.target).touch_gpu()
        reporter.report.status = "ok"
        reporter.save()
