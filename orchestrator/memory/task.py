"""The task that estimates the memory of many points in one process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from orchestrator.spec.footprint import Footprint, NoFootprint
from orchestrator.spec.report import Report
from orchestrator.spec.result import Result
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Job
from orchestrator.trial.trial import Outcome, Process, Task, Trial

_ESTIMATOR = "orchestrator.memory.estimator:Estimator"  # It imports torch, so only a rank may import it.


@dataclass(frozen=True)
class SizedJob:
    """A job on so many workers, whose memory is wanted."""

    job: Job
    workers: int
    fill_bytes: int | None = None
    """If it is given, the estimate is for the largest batch that fits in this, and not for the job's own."""
    on_gpu: bool = False
    """Whether the job would run on GPUs. The estimate itself needs none."""
    capability: tuple[int, int] | None = None
    """That of those GPUs, if they are not this machine's."""


@dataclass
class _MemoryReport(Report):
    footprints: list[Footprint | NoFootprint] = field(default_factory=list)


@dataclass(frozen=True)
class MemoryResult(Result):
    """An estimate, or the reason that there is none, for each of the task's configurations."""

    footprints: list[Footprint | NoFootprint] = field(default_factory=list)


@dataclass(frozen=True)
class MemoryTask(Task[MemoryResult]):
    """Estimate each configuration on fake tensors. All must be of the trial's own workload."""

    configurations: tuple[SizedJob, ...]

    result_type = MemoryResult

    def new_report(self) -> Report:
        return _MemoryReport()

    def modules(self) -> list[str]:
        return [_ESTIMATOR]

    def run(self, process: Process, reporter: Reporter) -> None:
        estimator = resolve_name(_ESTIMATOR)(process)
        reporter.report.footprints = [estimator.footprint(configuration) for configuration in self.configurations]
        reporter.report.status = "ok"
        reporter.save()

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> MemoryResult:
        return MemoryResult("ok", footprints=ranks[0].report.footprints)
