"""The short trace that completes a watch on GPUs: host syncs, launches, and the device's time by line."""

import linecache
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator.backends import framework_of
from orchestrator.errors import InputError
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.tasks import TrainingTask
from orchestrator.profiling.line_marks import LineMarks
from orchestrator.profiling.task import why_not_profiled
from orchestrator.secrets import Listing
from orchestrator.spec.profile import LONGEST_LINE
from orchestrator.spec.report import Report, Timing
from orchestrator.spec.result import Result
from orchestrator.spec.site import Site
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Target
from orchestrator.trial.trial import Outcome, Process, Trial

WARM_UP_STEPS = 4
TRACED_S = 1.0
FEWEST_STEPS, MOST_STEPS = 3, 8


@dataclass
class _DeviceReport(Report):
    sites: list[Site] = field(default_factory=list)
    has_kernels: bool = False


@dataclass(frozen=True)
class DeviceResult(Result):
    """The sites of the rank whose host idles its GPU most, since the others wait for that one."""

    sites: list[Site] = field(default_factory=list)
    has_kernels: bool = False
    """If the profiler recorded none, the sites rest on the device's clock and torch's report of syncs."""


@dataclass(frozen=True)
class DeviceTask(TrainingTask[DeviceResult]):
    """Trace a few steps with each line of the user's marked, in processes of their own."""

    step_s: float
    """The steady step, as it was measured without tracing."""
    warm_up_steps: int = 0

    result_type = DeviceResult

    def new_report(self) -> Report:
        return _DeviceReport()

    def obstacle(self, target: Target) -> str | None:
        return why_not_profiled(target)

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        return _LineTracer(process, reporter, self, folder)

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> DeviceResult:
        report = max((rank.report for rank in ranks), key=lambda report: sum(site.saves_s for site in report.sites))
        return DeviceResult("ok", sites=report.sites, has_kernels=report.has_kernels)


class _LineTracer(Instrument):
    def __init__(self, process: Process, reporter: Reporter, task: DeviceTask, folder: Path) -> None:
        super().__init__(process, reporter)
        self._task = task
        self._folder = folder

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        raise InputError("the script ended before it was traced. Give it more epochs or steps.")

    def _protocol(self) -> Generator[None, None, None]:
        framework = framework_of(self._trial.target.backend)
        assert framework.tracer and framework.marks
        traced = resolve_name(framework.tracer)
        yield from self._steps(max(WARM_UP_STEPS, self._task.warm_up_steps))
        marks = resolve_name(framework.marks)()
        lines = LineMarks(marks, self._folder)
        with traced(gpu=True) as trace:
            self._peers.gather()  # The profiler takes its time to start, and not the same on each rank.
            with lines.following():
                for _ in range(max(FEWEST_STEPS, min(MOST_STEPS, round(TRACED_S / self._task.step_s)))):
                    yield
                    lines.step_ended()

        from orchestrator.traces.watched import watched_sites  # It needs pandas, which training does not.

        path = self._reporter.folder / "trace.json"
        path.write_text(trace.getvalue())
        report: _DeviceReport = self._reporter.report
        sites, report.has_kernels = watched_sites(path, marks.stamps(), self._task.step_s)
        report.sites = [self._with_code(site) for site in sites]
        report.status = "ok"
        self._reporter.save()
        self._peers.gather()

    def _with_code(self, site: Site) -> Site:
        source = linecache.getlines(str(self._folder / site.file)) if site.file else []
        if not site.line or site.line > len(source):
            return site
        return replace(site, code=Listing("".join(source)).line(site.line).strip()[:LONGEST_LINE])
