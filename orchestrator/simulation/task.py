"""The task that times training on a priced GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from orchestrator.measure.instrument import Instrument
from orchestrator.measure.meter import TimeReport
from orchestrator.measure.tasks import TimeTask
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report
from orchestrator.spec.result import TimeResult
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Outcome, Process, Trial

_METER = "orchestrator.simulation.rank.meter:PricedMeter"  # It imports torch, so only a rank may import it.


class Shares(NamedTuple):
    """Of a step. The host works beside the device, so they need not add up to one."""

    device: float
    host: float
    link: float
    """In which the device only waited for a collective."""


@dataclass
class PricedReport(TimeReport):
    shares: Shares | None = None
    device_error: float | None = None
    unpriced: Sequence[str] = ()
    reserved_memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class PricedTask(TimeTask):
    """Time steady training in simulated time."""

    def new_report(self) -> Report:
        return PricedReport()

    def modules(self) -> list[str]:
        return [_METER]

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        meter: Instrument = resolve_name(_METER)(process, reporter, self.seconds)
        return meter

    def _result_of(self, trial: Trial[Any], ranks: Sequence[Outcome], repeat: int) -> TimeResult:
        result = super()._result_of(trial, ranks, repeat)
        report: PricedReport = ranks[0].report
        measured = result.measured
        assert measured and report.shares
        unpriced = [Note("simulation.unpriced", operators=tuple(report.unpriced))] if report.unpriced else []
        measured = replace(
            measured,
            device_s=report.shares.device * measured.step_time_s,
            host_s=report.shares.host * measured.step_time_s,
            exposed_link_s=report.shares.link * measured.step_time_s,
            device_error=report.device_error,
            reserved_memory_bytes=report.reserved_memory_bytes,
            warnings=(*measured.warnings, *unpriced),
            setup_s=None,  # They are this machine's, with hollow weights and no kernel compiled.
            warmup_s=None,
            loss=None,
        )
        return replace(result, measured=measured)

    def _warns_if_unsteady(self, trial: Trial[Any]) -> bool:
        return False
