"""Reading and writing a results folder."""

import gzip
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import yaml

from orchestrator.errors import InputError
from orchestrator.results import parquet
from orchestrator.results.folder import Folder
from orchestrator.results.observed import relabel
from orchestrator.results.parquet import Row, StepParts, TableFile
from orchestrator.results.redacting import MESSAGES, redacted
from orchestrator.results.rows import TrialRow, trial_id
from orchestrator.results.schema import SWEPT_PREFIXES
from orchestrator.results.tables import Tables, empty
from orchestrator.secrets import redact, redact_json, redact_lines, shown
from orchestrator.spec.point import Point
from orchestrator.spec.profile import SiteRow, WholeRunRow
from orchestrator.spec.result import LinkRow, WindowRow

SWEEP, ENVIRONMENT = "sweep.yaml", "environment.json"
TYPED_BY_USER = ("workload", *SWEPT_PREFIXES)


def holds_results(folder: Folder) -> bool:
    return folder.exists("trials.parquet")


def read_tables(folder: Folder) -> Tables:
    def table(kind: str) -> pd.DataFrame:
        name = f"{kind}.parquet"
        return parquet.read(folder, name).to_pandas() if folder.exists(name) else empty(kind)

    try:
        name = str(yaml.safe_load(folder.read(SWEEP))["name"])
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        name = "sweep"
    tables = Tables(
        table("trials").fillna({"basis": "measured"}),
        table("diagnostics"),
        table("fixes"),
        table("links"),
        name,
        str(folder),
        read_environment(folder),
        whole_runs=table("whole_run"),
        sites=table("sites"),
    )
    return redacted(tables)


def read_steps(folder: Folder) -> pd.DataFrame:
    parts = [parquet.read(folder, name) for name in StepParts.parts(folder)]
    return pa.concat_tables(parts).to_pandas() if parts else empty("steps")


def read_environment(folder: Folder) -> dict[str, Any]:
    if not folder.exists(ENVIRONMENT):
        return {}
    try:
        return dict(json.loads(folder.read(ENVIRONMENT)))
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{folder}: {ENVIRONMENT} cannot be read: {error}") from None


class Store:
    """The writer of a folder. Hold the folder's lock while using it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._trials = TableFile(folder, "trials")
        self.rows: dict[str, dict[str, Any]] = {row["trial_id"]: row for row in self._trials.rows()}
        self._diagnostics = TableFile(folder, "diagnostics")
        self.fixes, self._links = TableFile(folder, "fixes"), TableFile(folder, "links")
        self.whole_runs, self._sites = TableFile(folder, "whole_run"), TableFile(folder, "sites")
        self.probed = {
            (row["device"], str(row["transport"]).partition(" (")[0], row["workers"], row["nodes"])
            for row in self._links.rows()
        }
        """The placements whose link has been measured."""

    def begin(self, sweep_yaml: str, environment: Mapping[str, Any]) -> None:
        """The first write. From here on both tables open in pandas."""
        if sites := self._sites.rows():
            self._sites.rewrite(_with_code_redacted(sites))
        for row in self.rows.values():
            row["basis"] = row.get("basis") or "measured"
            # An earlier release knew fewer kinds of secret. Curves must not split on one.
            row |= {name: shown(name, value) for name, value in row.items() if value and name.startswith(TYPED_BY_USER)}
            row |= {name: redact(row[name]) for name in MESSAGES if row.get(name)}
        self._trials.rewrite(list(self.rows.values()))
        self._steps = StepParts(self.folder, set(self.rows))
        timed = {row["point_id"] for row in self.rows.values() if row["status"] == "ok"}
        self.whole_runs.remove(lambda row: row["point_id"] not in timed)  # The job may have changed since.
        self._diagnostics.remove(lambda row: row["trial_id"] not in self.rows)
        self.folder.write(SWEEP, sweep_yaml.encode())
        self.describe(environment)

    def describe(self, environment: Mapping[str, Any]) -> None:
        self.environment = environment
        self.folder.write(ENVIRONMENT, json.dumps(environment, indent=2).encode() + b"\n")

    def row(self, point: Point, repeat: int) -> Row | None:
        return self.rows.get(trial_id(point, repeat))

    def add(self, trials: Sequence[TrialRow]) -> None:
        """Their rows go last: a trial is stored once its row is."""
        for trial in trials:
            if trial.result.steps:
                self._steps.append(trial.id, trial.result.steps)
            self.add_diagnostics(trial.id, trial.result.diagnostics)
        rows = {trial.id: trial.columns() for trial in trials}
        self.rows |= rows
        scripts = {trial.point.curve_id: trial.point for trial in trials if trial.is_script}
        for point in scripts.values():
            places = {(row["workers"], row["nodes"]) for row in self.rows.values()}
            curve = {each.id: each for each in (point.changed(workers=n, nodes=nodes) for n, nodes in places)}
            relabel([(curve[row["point_id"]], row) for row in self.rows.values() if row["point_id"] in curve])
        if scripts or any(trial.stage for trial in trials):  # A survey may be taken again.
            self._trials.rewrite(list(self.rows.values()))
        else:
            self._trials.append(list(rows.values()))

    def add_diagnostics(self, trial_id: str, rows: Sequence[WindowRow]) -> None:
        if rows:
            self._diagnostics.append([row._asdict() | {"trial_id": trial_id} for row in rows])

    def add_links(self, rows: Sequence[LinkRow]) -> None:
        self._links.append([row._asdict() for row in rows])

    def add_profile(self, point: Point, whole_run: WholeRunRow, sites: Sequence[SiteRow]) -> None:
        key = {"point_id": point.id}
        self._sites.remove(lambda row: row["point_id"] == point.id)
        self._sites.append(_with_code_redacted([row._asdict() | key for row in sites]))
        self.whole_runs.append([whole_run._asdict() | key])

    def add_trace(self, name: str, trace: str | None) -> None:
        if trace:
            self.folder.write(name, gzip.compress(redact_json(trace).encode()))

    def forget(self, unwanted: Callable[[Row], bool]) -> None:
        """Make way for trials to be tried again. A measurement is never removed, and the logs stay."""
        self._trials.remove(lambda row: row["status"] != "ok" and unwanted(row))
        self.rows = {row["trial_id"]: row for row in self._trials.rows()}

    def log(self, name: str, text: str) -> None:
        if text:
            path = f"logs/{name}.log"
            earlier = self.folder.read(path) if self.folder.exists(path) else b""
            self.folder.write(path, earlier + redact(text).encode(errors="replace"))


def _with_code_redacted(sites: Sequence[Row]) -> list[Row]:
    lines = redact_lines([site["code"] for site in sites])
    return [{**site, "code": line} for site, line in zip(sites, lines, strict=True)]
