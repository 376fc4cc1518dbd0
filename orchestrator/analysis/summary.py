"""The record of everything that is known about one set of tables. `diagnosis/summarize.py` makes it."""

from dataclasses import dataclass

from orchestrator.analysis.answers import BestLayout, BreakEven, Curve
from orchestrator.spec.note import Note
from orchestrator.spec.record import RecordedRun


@dataclass(frozen=True)
class Summary:
    name: str
    output: str | None
    worker_noun: str
    min_efficiency: float
    warnings: tuple[Note | str, ...]
    curves: tuple[Curve, ...]
    break_even: tuple[BreakEven, ...]
    best_layouts: tuple[BestLayout, ...] = ()
    records: tuple[RecordedRun, ...] | None = None
    """None unless the tables were read from records."""
