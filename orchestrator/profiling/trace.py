"""The task that takes PyTorch's own trace of a few steps, for `--trace`."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator.backends import framework_of
from orchestrator.errors import InputError
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.tasks import TrainingTask
from orchestrator.profiling.task import why_not_profiled
from orchestrator.spec.report import Report, Timing
from orchestrator.spec.result import Result
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Target
from orchestrator.trial.trial import Outcome, Process, Trial

WARM_UP_STEPS = 7
TRACED_STEPS = 5


@dataclass
class _TraceReport(Report):
    trace: str = "{}"


@dataclass(frozen=True)
class TraceResult(Result):
    """All ranks' events on one timeline, as the JSON of a Chrome trace."""

    trace: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class TraceTask(TrainingTask[TraceResult]):
    """Trace a few steps with `torch.profiler`."""

    warm_up_steps: int = 0
    """The length of the job's own warm-up, where a profile has found a long one."""

    result_type = TraceResult

    def new_report(self) -> Report:
        return _TraceReport()

    def obstacle(self, target: Target) -> str | None:
        return why_not_profiled(target)

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        return _Tracer(process, reporter, self.warm_up_steps + WARM_UP_STEPS)

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> TraceResult:
        return TraceResult("ok", trace=one_timeline([rank.report.trace for rank in ranks]))


class _Tracer(Instrument):
    def __init__(self, process: Process, reporter: Reporter, warm_up_steps: int) -> None:
        super().__init__(process, reporter)
        self._warm_up_steps = warm_up_steps

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        raise InputError("the script ended before it was traced. Give it more epochs or steps.")

    def _protocol(self) -> Generator[None, None, None]:
        tracer = framework_of(self._trial.target.backend).tracer
        assert tracer
        traced = resolve_name(tracer)
        yield from self._steps(self._warm_up_steps)
        self._peers.gather()
        with traced(self._trial.resources.on_gpu) as trace:
            yield from self._steps(TRACED_STEPS)
        report: _TraceReport = self._reporter.report
        report.trace = trace.getvalue()
        report.status = "ok"
        self._reporter.save()
        self._peers.gather()


def one_timeline(rank_traces: Sequence[str]) -> str:
    """Merge the ranks' traces into one, in which each rank's processes have numbers and names of their own."""
    traces = [json.loads(trace) for trace in rank_traces]
    start_ns = min(trace.get("baseTimeNanoseconds", 0) for trace in traces)
    events = []
    pids: dict[tuple[int, object], int] = {}
    for rank, trace in enumerate(traces):
        offset_us = (trace.get("baseTimeNanoseconds", 0) - start_ns) / 1000
        for event in trace.get("traceEvents", ()):
            event["pid"] = pids.setdefault((rank, event.get("pid")), len(pids) + 1)
            event["ts"] = event.get("ts", 0) + offset_us
            if "id" in event:  # A flow with the same id would join two ranks' events.
                event["id"] = f"{rank}-{event['id']}"
            if event.get("name") != "process_name":
                events.append(event)
    for (rank, _), pid in pids.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}"}})
    return json.dumps({"traceEvents": events})
