"""The verdict on a profiler's trace, for Python's users."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.report import trace_comparison, traces
from orchestrator.report.wording import worded
from orchestrator.traces.answer import TraceAnswer
from orchestrator.traces.compare import compare


@dataclass(frozen=True)
class TraceSummary(TraceAnswer):
    """A trace's verdict, with a sentence for each note."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `analyze --json` as plain Python values."""
        return traces.document(self)


class TraceResults:
    """What `load` returns for a profiler's trace. It shows its verdict and timeline in a notebook."""

    def __init__(self, answer: TraceAnswer) -> None:
        self.answer = answer

    def summary(self) -> TraceSummary:
        """Return the cause, the straggler, and each rank's figures. Its `to_json()` is that of `analyze --json`."""
        return TraceSummary(**vars(worded(replace(self.answer, timelines=()))))

    def ranks(self) -> pd.DataFrame:
        """Return a row for each rank: compute, exposed communication, copies, waiting, and idle time by cause."""
        return pd.json_normalize(self.summary().to_json()["trace"]["ranks"]).drop(columns=["kernels", "sites"])

    def causes(self) -> pd.DataFrame:
        """Return what each cause takes of a step, and the most that removing it could gain."""
        return pd.DataFrame(map(asdict, self.answer.costs))

    def sites(self) -> pd.DataFrame:
        """Return the lines or operators to change, the costliest first."""
        return pd.DataFrame(map(vars, self.summary().sites))

    def kernels(self) -> pd.DataFrame:
        """Return the operators whose kernels take longest."""
        return pd.DataFrame(map(asdict, self.answer.kernels))

    def compare(self, after: "TraceResults") -> dict[str, Any]:
        """Return what changed from this trace to another, with the fields of `compare --json`."""
        if not isinstance(after, TraceResults):
            raise InputError("A trace can be compared only with another trace, as `load` returns it.")
        return trace_comparison.document(compare(self.answer, after.answer))

    def chart(self) -> Any:
        """Return the ranks on one timeline, as an Altair chart."""
        try:
            from orchestrator.report.charts.trace import timeline
        except ModuleNotFoundError as error:
            raise OrchestratorError(f"A chart needs {error.name}, which is not installed.") from None
        return timeline(self.answer).chart()

    def __repr__(self) -> str:
        return f"<Trace of {traces.glance(self.answer).sentence}>"

    def _repr_html_(self) -> str:
        return traces.page(self.answer, "notebook.html")
