"""Parquet tables that grow, and can be read whole at any moment."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.errors import InputError
from orchestrator.results.folder import Folder
from orchestrator.results.schema import FORMAT_VERSION, TABLES
from orchestrator.spec.result import StepRow

Row = Mapping[str, Any]

ROWS_PER_PART = 50_000
_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "text": pa.string(),
    "time": pa.timestamp("us", tz="UTC"),
}


def read(folder: Folder, name: str) -> pa.Table:
    """Read one Parquet file, and refuse it unless this release or an earlier one wrote it."""
    try:
        table = pq.ParquetFile(pa.BufferReader(folder.read(name))).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{folder}: {name} cannot be read as Parquet: {error}") from None
    if "format_version" not in table.column_names:
        raise InputError(f"{folder}: {name} was not written by this tool. To read it as timings, give it another name.")
    version = pc.max(table["format_version"]).as_py() or 0
    if version > FORMAT_VERSION:
        raise InputError(f"{folder}: {name} has format {version}, from a newer release. Upgrade scaling-orchestrator.")
    return table


def to_arrow(kind: str, rows: Sequence[Row]) -> pa.Table:
    """Build the Arrow table `kind`, such as "trials", from rows. Extra keys become columns after the settings."""
    types = {column.name: _TYPES.get(column.type) for column in TABLES[kind]}
    swept_names = sorted(set().union(*rows) - set(types))
    names = list(types)
    after_settings = names.index("format_version")
    names[after_settings:after_settings] = swept_names

    arrays = {}
    for name in names:
        values = [row.get(name) for row in rows]
        if name == "format_version":
            values = [FORMAT_VERSION] * len(rows)
        arrays[name] = pa.array(values, types[name]) if types.get(name) else _swept_array(values)
    return pa.table(arrays)


def _swept_array(values: list[Any]) -> pa.Array:
    """Return an array of the narrowest type that holds all these values: integer, boolean, float, or else text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int} and all(abs(value or 0) < 2**63 for value in values):
        return pa.array(values, pa.int64())
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    if kinds in ({float}, {int, float}):
        return pa.array(values, pa.float64())
    return pa.array([_as_text(value) for value in values], pa.string())


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    # A 0 stored earlier may have been widened to 0.0, and must read as the 0 of a later repeat does.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value)


def _write(folder: Folder, name: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    folder.write(name, sink.getvalue().to_pybytes())


class TableFile:
    """A table that is kept in one Parquet file, which each change replaces whole."""

    def __init__(self, folder: Folder, kind: str) -> None:
        self._folder = folder
        self._kind = kind
        self._name = f"{kind}.parquet"
        self._table = read(folder, self._name) if folder.exists(self._name) else to_arrow(kind, [])

    def rows(self) -> list[dict[str, Any]]:
        return list(self._table.to_pylist())

    def append(self, rows: Sequence[Row]) -> None:
        """Add rows. The stored ones are converted again only if a column is new, or has to take a wider type."""
        added = to_arrow(self._kind, rows)
        schema = self._table.schema
        filled = [name for name in added.column_names if added[name].null_count < len(added)]
        for name in filled:
            if name not in schema.names or schema.field(name).type != added[name].type:
                self.rewrite([*self.rows(), *rows])
                return
        columns = [added[field.name] if field.name in filled else pa.nulls(len(added), field.type) for field in schema]
        self._replace(pa.concat_tables([self._table, pa.table(columns, schema=schema)]).combine_chunks())

    def rewrite(self, rows: Sequence[Row]) -> None:
        self._replace(to_arrow(self._kind, rows))

    def remove(self, unwanted: Callable[[Row], bool]) -> None:
        keep = [not unwanted(row) for row in self.rows()]
        if not all(keep):
            self._replace(self._table.filter(pa.array(keep)))

    def _replace(self, table: pa.Table) -> None:
        _write(self._folder, self._name, table)
        self._table = table


class StepParts:
    """Writes `steps.parquet`, a folder of parts that pandas opens as one table. Only the last part changes."""

    NAME = "steps.parquet"

    def __init__(self, folder: Folder, trial_ids: set[str]) -> None:
        self._folder = folder
        parts = self.parts(folder)
        self._number = max(0, len(parts) - 1)
        last = read(folder, parts[-1]) if parts else to_arrow("steps", [])
        # Steps are written before their trial's row, so a kill in between leaves steps of no trial.
        self._last = last.filter(pc.is_in(last["trial_id"], pa.array(trial_ids, pa.string())))
        if not parts or len(self._last) < len(last):
            self._save()

    @classmethod
    def parts(cls, folder: Folder) -> list[str]:
        return [f"{cls.NAME}/{name}" for name in folder.names(cls.NAME)]

    def append(self, trial_id: str, steps: Sequence[StepRow]) -> None:
        """Add a trial's steps to the last part, or to a new one if that is full, and write the part."""
        values = dict(zip(StepRow._fields, zip(*steps, strict=True), strict=True))
        values["format_version"] = (FORMAT_VERSION,) * len(steps)
        values["trial_id"] = (trial_id,) * len(steps)
        added = pa.table(values, schema=self._last.schema)
        if len(self._last) >= ROWS_PER_PART:
            self._number += 1
            self._last = added
        else:
            self._last = pa.concat_tables([self._last, added]).combine_chunks()
        self._save()

    def _save(self) -> None:
        _write(self._folder, f"{self.NAME}/part-{self._number:06}.parquet", self._last)
