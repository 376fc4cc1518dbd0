"""What the analysis is given: the tables of one sweep, or of somebody's timings."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from orchestrator.results import schema
from orchestrator.spec.note import Note
from orchestrator.spec.record import RecordedRun


def empty(table: str) -> pd.DataFrame:
    """Return a table with the schema's columns and no rows."""
    return pd.DataFrame(columns=[column.name for column in schema.TABLES[table]])


def with_none(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table whose missing values are None, whatever their columns' types."""
    return table.astype(object).where(table.notna(), None)


@dataclass(frozen=True)
class Tables:
    """Holds one results folder, or one table of timings, as DataFrames with the columns of `schema`.

    For timings from elsewhere, `trials` has every column of the schema too, null where unknown. Any column beyond
    those is a setting, like `params.depth`: it tells curves apart.
    """

    trials: pd.DataFrame
    diagnostics: pd.DataFrame = field(default_factory=lambda: empty("diagnostics"))
    fixes: pd.DataFrame = field(default_factory=lambda: empty("fixes"))
    links: pd.DataFrame = field(default_factory=lambda: empty("links"))
    name: str = "timings"
    output: str | None = None
    """The results folder, if there is one."""
    environment: dict[str, Any] = field(default_factory=dict)
    """`environment.json`: `{"job": {"workload", "code"}, "nodes": [{"address", **Hardware}, ...]}`."""
    warnings: tuple[Note, ...] = ()
    """What the reader had to assume or leave out."""
    worker_noun: str = "worker"
    """What `workers` counts: `node` for a table that gives nodes and no GPUs."""
    whole_runs: pd.DataFrame = field(default_factory=lambda: empty("whole_run"))
    sites: pd.DataFrame = field(default_factory=lambda: empty("sites"))
    blamed: pd.DataFrame = field(default_factory=lambda: empty("blamed"))
    stacks: pd.DataFrame = field(default_factory=lambda: empty("stacks"))
    line_counts: pd.DataFrame = field(default_factory=lambda: empty("line_counts"))
    other_readings: dict[str, "Tables"] = field(default_factory=dict)
    """Where timings may well mean something else: every reading, by the flags that choose it. The first is this."""
    records: tuple[RecordedRun, ...] | None = None
    """One for each trial, if the tables were read from records."""
