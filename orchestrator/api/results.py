"""The results of a sweep, or somebody's timings, and the questions that they answer."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from orchestrator.analysis.advice import Advice, Goal, Prices, advise
from orchestrator.analysis.answers import MIN_EFFICIENCY
from orchestrator.diagnosis.summarize import summarize
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.recording.format import records_in
from orchestrator.report import frames
from orchestrator.report.document import WordedSummary
from orchestrator.report.wording import word, worded
from orchestrator.results.folder import Folder
from orchestrator.results.store import SWEEP, holds_results, read_environment, read_steps, read_tables
from orchestrator.results.tables import Tables, empty
from orchestrator.secrets import remember_files
from orchestrator.traces.files import trace_files

if TYPE_CHECKING:
    from orchestrator.api.traces import TraceResults


class Results:
    """Shows its verdict and charts in a notebook. `output` is the results folder, if there is one."""

    def __init__(self, tables: Tables, folder: Folder | None = None, goal: Goal | None = None) -> None:
        self.tables = tables
        self.folder = folder
        self.output = tables.output
        self.goal = goal or Goal()
        """The job's size, prices and deadline, if the call that made these results was given them."""
        self._summaries: dict[float, WordedSummary] = {}

    @property
    def trials(self) -> pd.DataFrame:
        """The table of trials, with one row for each."""
        return self.tables.trials

    @cached_property
    def steps(self) -> pd.DataFrame:
        """The table with a row for each trial, rank and step, read when first asked for. Timings have none."""
        return read_steps(self.folder) if self.folder else empty("steps")

    def summary(self, min_efficiency: float = MIN_EFFICIENCY) -> WordedSummary:
        """Return every curve, break-even and warning. Its `to_json()` has the fields of `analyze --json`."""
        if min_efficiency not in self._summaries:
            self._summaries[min_efficiency] = WordedSummary.of(summarize(self.tables, min_efficiency))
        return self._summaries[min_efficiency]

    def scaling(self, min_efficiency: float = MIN_EFFICIENCY) -> pd.DataFrame:
        """Return a row for each point: throughput, speed-up with its interval, efficiency and verdict."""
        return frames.scaling(self.summary(min_efficiency))

    def break_even(self) -> pd.DataFrame:
        """Return where speed-up crosses 1: along workers, batch and model size."""
        return frames.break_even(self.summary())

    def causes(self) -> pd.DataFrame:
        """Return the seconds that a step loses against perfect scaling: a row for each cause of each point."""
        return frames.causes(self.summary())

    def whole_run(self) -> pd.DataFrame:
        """Return each watched point's rate and speed-up with all that recurs, and each part's share."""
        return frames.whole_run(self.summary())

    def sites(self) -> pd.DataFrame:
        """Return the lines of your source that each point loses time in, the costliest first."""
        return frames.sites(self.summary())

    def best_layouts(self) -> pd.DataFrame:
        """Return, for each job and worker count, the fastest point that fitted and those that tie."""
        return frames.best_layouts(self.summary())

    def advice(
        self,
        samples: float | None = None,
        price_per_hour: Prices = None,
        deadline: str | float | None = None,
        max_global_batch: int | None = None,
        min_efficiency: float = MIN_EFFICIENCY,
    ) -> tuple[Advice, ...]:
        """Return each job's best configuration and, with `samples`, the time and cost of each."""
        goal = Goal.parse(samples, price_per_hour, deadline, max_global_batch)
        return worded(advise(self.summary(min_efficiency), self.goal if goal == Goal() else goal))

    def predict(
        self,
        workers: int | Sequence[int] | None = None,
        *,
        nodes: int | Sequence[int] | None = None,
        batch_per_worker: int | Sequence[int] | None = None,
        at: pd.DataFrame | None = None,
        link: str | None = None,
    ) -> pd.DataFrame:
        """Predict throughput where nothing was measured: a row a point, with its 80% interval and basis."""
        from orchestrator.analysis.prediction import predict

        predictions = predict(
            self.tables, workers=workers, nodes=nodes, batch_per_worker=batch_per_worker, at=at, link=link
        )
        rows = []
        for prediction in worded(predictions):
            figures = asdict(prediction)
            settings = figures.pop("key")
            rows.append(settings | figures)
        return pd.DataFrame(rows)

    def chart(self, name: str | None = None) -> Any:
        """Return a figure of the report as an Altair chart: the first, or one named as its file in `charts/`."""
        from orchestrator.report.charts import figures

        try:
            drawn = {figure.name: figure for figure in figures(self.tables, self.summary(), self.goal)}
        except ModuleNotFoundError as error:
            raise OrchestratorError(f"A chart needs {error.name}, which is not installed.") from None
        name = name or next(iter(drawn), "speedup")
        if name not in drawn:
            raise InputError(f"These results have no chart {name!r}. They have: {', '.join(drawn) or 'none'}.")
        return drawn[name].chart()

    def __repr__(self) -> str:
        place = f" in {self.output}" if self.output else ""
        return f"<Results of {self.tables.name}: {len(self.trials):,} trials{place}>"

    def _repr_html_(self) -> str:
        from orchestrator.report.page import notebook_view

        return notebook_view(self.tables, self.summary(), self.goal)


class RecordedResults(Results):
    """The results of one record or several. The report is kept in the folder of a lone one."""

    def __init__(self, tables: Tables, locations: Sequence[str]) -> None:
        super().__init__(tables, Folder(locations[0]) if len(locations) == 1 else None)
        self._locations = locations

    @cached_property
    def steps(self) -> pd.DataFrame:
        from orchestrator.recording.tables import read_steps

        return read_steps(self._locations, self.trials)


def load(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | pd.DataFrame,
    *,
    batch_is: Literal["per-worker", "global"] | None = None,
    epoch_is: Literal["dataset", "steps"] | None = None,
    columns: Mapping[str, str] | None = None,
) -> "Results | TraceResults":
    """Open a results folder or its URI, records, timings (a file, a list or a folder of them, or `-`), or a DataFrame.

    A PyTorch profiler's trace, or a folder with one for each rank, gives [results of its own](traces.md#in-python).

    The keywords say how to read a table of timings, as `--batch-is`, `--epoch-is` and `--column` do. Where one is
    needed and missing, the InputError names it.
    """
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    records = _records(source)
    if records:
        from orchestrator.recording.tables import read_records

        return RecordedResults(read_records(records, word), records)
    folder = _results_folder(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    if folder:
        remember_files(_job_files(folder))
        return Results(read_tables(folder), folder)
    sources = source if isinstance(source, list | tuple) else [source]
    paths = [each for each in sources if isinstance(each, str | os.PathLike)]
    traces = trace_files(paths)
    from orchestrator.importing import Ambiguous, read_timings

    read = partial(read_timings, source, batch_is=batch_is, epoch_is=epoch_is, columns=columns or {})
    if not traces:
        return Results(read())
    try:  # A folder with the timings of several worker counts is read for those, whatever traces lie among them.
        tables = read() if any(Path(path).expanduser().is_dir() for path in paths) else None
        if tables and tables.trials["workers"].nunique() > 1:
            return Results(tables)
    except Ambiguous:
        raise
    except InputError:
        pass
    from orchestrator.api.traces import TraceResults
    from orchestrator.traces.verdict import analyze

    return TraceResults(analyze(traces))


def _records(source: Any) -> list[str]:
    """Return the records that a source names, each by its own folder or by one that holds only records."""
    given = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(location, str | os.PathLike) for location in given):
        return []
    found = {os.fspath(location): records_in(os.fspath(location)) for location in given}
    others = [location for location, records in found.items() if not records]
    if others and len(others) < len(found):
        raise InputError(f"{others[0]}: is no record, and records are read only with other records.")
    return [record for records in found.values() for record in records]


def _job_files(folder: Folder) -> list[Path]:
    """Return the paths of the job's source and settings files, as recorded in a results folder.

    Reading those files reveals secrets that cannot be recognised from a stored line alone.
    """
    job = read_environment(folder).get("job", {})
    names = [*job.get("code", ()), *job.get("settings", ())]
    if not names:
        return []
    from orchestrator.sweep.model import ORIGIN_COMMENT

    try:
        first_line = folder.read(SWEEP).decode().partition("\n")[0]
        base_dir = Path(json.loads(first_line.removeprefix(ORIGIN_COMMENT)))
    except (OSError, ValueError, TypeError):
        return []
    return [base_dir / name for name in names]


def _results_folder(location: str) -> Folder | None:
    """Return the results folder that `location` names, itself or by its `trials.parquet`.

    Return None if it may name timings instead, and raise if it can be neither.
    """
    if location == "-":
        return None
    parent, name = os.path.split(location)
    if name == "trials.parquet":
        folder = Folder(parent or ".")
        if folder.exists(SWEEP) and holds_results(folder):
            return folder

    folder = Folder(location)
    is_local = folder.local_path is not None
    if folder.local_path and not folder.local_path.is_dir():
        return None
    if holds_results(folder):
        return folder
    if not is_local and "." in name:  # The URI of a file.
        return None

    inner_results = [entry for entry in folder.names() if holds_results(Folder(f"{location.rstrip('/')}/{entry}"))]
    if inner_results:
        way_out = f"Name one of those inside, such as {inner_results[-1]}"
    elif is_local:  # It may hold a log or a table for each run.
        return None
    else:
        way_out = "Give the folder that `run` printed"
    raise InputError(f"{location}: holds no trials.parquet. {way_out}, or a table of timings.")
