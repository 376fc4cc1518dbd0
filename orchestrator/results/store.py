"""Reads a results folder into tables, and writes one as a sweep's trials finish."""

import gzip
import json
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import pandas as pd
import pyarrow as pa
import yaml
from pydantic import TypeAdapter

from orchestrator.errors import InputError
from orchestrator.results import blame, parquet
from orchestrator.results.folder import Folder
from orchestrator.results.observed import CurveRows, relabel
from orchestrator.results.parquet import Row, StepParts, TableFile
from orchestrator.results.redacting import MESSAGES, redacted
from orchestrator.results.rows import TrialRow, trial_id
from orchestrator.results.schema import SWEPT_PREFIXES
from orchestrator.results.tables import Tables, empty
from orchestrator.secrets import redact, redact_json, redact_lines, shown
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.line_count import LineCount
from orchestrator.spec.note import Word
from orchestrator.spec.point import Point
from orchestrator.spec.profile import SiteRow, WholeRunRow
from orchestrator.spec.result import LinkRow, WindowRow
from orchestrator.spec.setting import SettingsSeen
from orchestrator.spec.site import Site

SWEEP, ENVIRONMENT = "sweep.yaml", "environment.json"
_SETTINGS_FILE = "settings/{}.json"
_SETTINGS_SEEN = TypeAdapter(SettingsSeen)
TYPED_BY_USER = ("workload", *SWEPT_PREFIXES)


def holds_results(folder: Folder) -> bool:
    return folder.exists("trials.parquet")


def read_tables(folder: Folder) -> Tables:
    """Read every table but the steps, with any secret withheld. A table that the folder lacks is empty."""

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
        blamed=table("blamed"),
        stacks=table("stacks"),
        line_counts=table("line_counts"),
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
    """Writes a results folder, and keeps its trials' rows in `rows`, by id. Hold the folder's lock while using it."""

    def __init__(self, folder: Folder, word: Word) -> None:
        self.folder = folder
        self.word = word
        self._trials = TableFile(folder, "trials")
        self.rows: dict[str, dict[str, Any]] = {row["trial_id"]: row for row in self._trials.rows()}
        self._diagnostics = TableFile(folder, "diagnostics")
        self._links = TableFile(folder, "links")
        self._sites = TableFile(folder, "sites")
        self._blamed = TableFile(folder, "blamed")
        self._stacks = TableFile(folder, "stacks")
        self._line_counts = TableFile(folder, "line_counts")
        self.fixes = TableFile(folder, "fixes")
        self.experiments = TableFile(folder, "experiments")
        self.whole_runs = TableFile(folder, "whole_run")
        self.probed = {_placement_of_link(row) for row in self._links.rows()}
        """The device, library, workers and nodes of each all-reduce that has been timed."""

    def begin(self, sweep_yaml: str, environment: Mapping[str, Any]) -> None:
        """Write the sweep, the environment and the initial tables, and drop rows left over by an interrupted run."""
        self._redact_stored_rows()
        self._trials.rewrite(list(self.rows.values()))
        self._steps = StepParts(self.folder, set(self.rows))
        timed_points = {row["point_id"] for row in self.rows.values() if row["status"] == "ok"}
        self.whole_runs.remove(lambda row: row["point_id"] not in timed_points)  # The job may have changed since.
        self._blamed.remove(lambda row: row["point_id"] not in timed_points)
        self.experiments.remove(lambda row: row["fix_of"] not in timed_points)
        self._diagnostics.remove(lambda row: row["trial_id"] not in self.rows)
        self.folder.write(SWEEP, sweep_yaml.encode())
        self.describe(environment)

    def _redact_stored_rows(self) -> None:
        """Withhold the secrets that were recognised only after their rows were stored.

        Otherwise a stored setting would also differ from its mark in new rows, and split the curve in two.
        """
        sites = self._sites.rows()
        if sites:
            self._sites.rewrite(_with_code_redacted(sites))
        for row in self.rows.values():
            for name, value in row.items():
                if value and name.startswith(TYPED_BY_USER):
                    row[name] = shown(name, value)
                elif value and name in MESSAGES:
                    row[name] = redact(value)

    def describe(self, environment: Mapping[str, Any]) -> None:
        """Record what is measured, and on what, in `environment.json`."""
        self.environment = environment
        self.folder.write(ENVIRONMENT, json.dumps(environment, indent=2).encode() + b"\n")

    def row(self, point: Point, repeat: int) -> Row | None:
        """Return the stored row of a point's trial in this repeat, or None."""
        return self.rows.get(trial_id(point, repeat))

    def profile(self, point: Point) -> Row | None:
        """Return the point's row of `whole_run.parquet`, or None if it has not been profiled."""
        return next((row for row in self.whole_runs.rows() if row["point_id"] == point.id), None)

    def add(self, trials: Sequence[TrialRow]) -> None:
        """Store finished trials. Their rows are written last, so a trial that has a row has its steps too."""
        for trial in trials:
            if trial.result.steps:
                self._steps.append(trial.id, trial.result.steps)
            self.add_diagnostics(trial.id, trial.result.diagnostics)
        new_rows = {trial.id: trial.columns(self.word) for trial in trials}
        self.rows |= new_rows

        script_curves = {trial.point.curve_id: trial.point for trial in trials if trial.is_script}
        for point in script_curves.values():
            relabel(self._rows_of_curve(point))
        # Relabelling changes stored rows, and so does a stage of `tune` that is run again.
        if script_curves or any(trial.stage for trial in trials):
            self._trials.rewrite(list(self.rows.values()))
        else:
            self._trials.append(list(new_rows.values()))

    def _rows_of_curve(self, point: Point) -> CurveRows:
        """Return the rows of all points that differ from this one only in workers and nodes."""
        curve = []
        siblings: dict[tuple[int, int], Point] = {}
        for row in self.rows.values():
            size = (row["workers"], row["nodes"])
            if size not in siblings:
                siblings[size] = point.changed(workers=row["workers"], nodes=row["nodes"])
            if siblings[size].id == row["point_id"]:
                curve.append((siblings[size], row))
        return curve

    def add_diagnostics(self, trial_id: str, rows: Sequence[WindowRow]) -> None:
        if rows:
            self._diagnostics.append([row._asdict() | {"trial_id": trial_id} for row in rows])

    def add_links(self, rows: Sequence[LinkRow]) -> None:
        self._links.append([row._asdict() for row in rows])

    def add_profile(self, point: Point, whole_run: WholeRunRow, sites: Sequence[SiteRow]) -> None:
        """Store a point's whole-run figures, and its lines of source, in place of any earlier ones."""
        key = {"point_id": point.id}
        self._sites.remove(lambda row: row["point_id"] == point.id)
        self._sites.append(_with_code_redacted([row._asdict() | key for row in sites]))
        self.whole_runs.remove(lambda row: row["point_id"] == point.id)
        self.whole_runs.append([whole_run._asdict() | key | {"unseen": redact_json(whole_run.unseen or "[]")}])

    def add_settings(self, point: Point, seen: SettingsSeen) -> None:
        """Store the settings that a point's profile saw, for the experiments that follow its trials."""
        name = _SETTINGS_FILE.format(point.id)
        if seen.settings or (seen.core_use and seen.core_use.loader.file):
            self.folder.write(name, redact_json(_SETTINGS_SEEN.dump_json(seen, indent=2).decode()).encode())
        elif self.folder.exists(name):
            self.folder.delete(name)

    def settings(self, point: Point) -> SettingsSeen:
        name = _SETTINGS_FILE.format(point.id)
        if not self.folder.exists(name):
            return SettingsSeen()
        return _SETTINGS_SEEN.validate_json(self.folder.read(name))

    def add_stacks(self, point_id: str, stacks: Sequence[Stack]) -> None:
        """Store a point's call tree, in place of any earlier one."""
        self._stacks.remove(lambda row: row["point_id"] == point_id)
        if stacks:
            self._stacks.append([blame.stack_row(point_id, stack) for stack in stacks])

    def add_line_counts(self, point_id: str, counts: Sequence[LineCount]) -> None:
        """Store a point's census, in place of any earlier one."""
        self._line_counts.remove(lambda row: row["point_id"] == point_id)
        if counts:
            self._line_counts.append([blame.count_row(point_id, count) for count in counts])

    def add_sites(self, point_id: str, sites: Sequence[Site]) -> None:
        """Store finished sites, such as an experiment's. Each replaces an earlier finding of the same thing."""
        rows = [blame.site_row(point_id, site, self.word) for site in sites]
        identity = itemgetter("point_id", "file", "line", "code", "kind", "source")
        replaced = set(map(identity, rows))
        self._blamed.remove(lambda row: identity(row) in replaced)
        if rows:
            self._blamed.append(rows)

    def add_trace(self, name: str, trace: str | None) -> None:
        if trace:
            self.folder.write(name, gzip.compress(redact_json(trace).encode()))

    def forget(self, unwanted: Callable[[Row], bool]) -> None:
        """Remove the unsuccessful trials for which `unwanted(row)` is true, so that they run again. Logs stay."""
        self._trials.remove(lambda row: row["status"] != "ok" and unwanted(row))
        self.rows = {row["trial_id"]: row for row in self._trials.rows()}

    def log(self, name: str, text: str) -> None:
        """Append text, without its secrets, to `logs/<name>.log`."""
        if text:
            path = f"logs/{name}.log"
            earlier = self.folder.read(path) if self.folder.exists(path) else b""
            self.folder.write(path, earlier + redact(text).encode(errors="replace"))


def _placement_of_link(row: Row) -> tuple[str, str, int, int]:
    library = str(row["transport"]).partition(" (")[0]  # As in `nccl (NVLink, TCP)`.
    return row["device"], library, row["workers"], row["nodes"]


def _with_code_redacted(sites: Sequence[Row]) -> list[Row]:
    lines = redact_lines([site["code"] for site in sites])
    return [{**site, "code": line} for site, line in zip(sites, lines, strict=True)]
