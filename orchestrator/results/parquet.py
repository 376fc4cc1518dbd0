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
    try:
        table = pq.ParquetFile(pa.BufferReader(folder.read(name))).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{folder}: {name} cannot be read as Parquet: {error}") from None
    if "format_version" not in table.column_names:
        raise InputError(f"{folder}: {name} was not written by this tool. To read it as timings, give it another name.")
    if (version := pc.max(table["format_version"]).as_py() or 0) > FORMAT_VERSION:
        raise InputError(f"{folder}: {name} has format {version}, from a newer release. Upgrade scaling-orchestrator.")
    return table


def to_arrow(kind: str, rows: Sequence[Row]) -> pa.Table:
    """The schema's columns, and after its settings those that the user swept."""
    types = {column.name: _TYPES.get(column.type) for column in TABLES[kind]}
    swept = sorted({name for row in rows for name in row} - set(types))
    names = list(types)
    names[names.index("format_version") : names.index("format_version")] = swept
    columns = {name: [row.get(name) for row in rows] for name in names}
    columns["format_version"] = [FORMAT_VERSION] * len(rows)
    return pa.table({n: pa.array(v, types[n]) if types.get(n) else _swept(v) for n, v in columns.items()})


def _swept(values: list[Any]) -> pa.Array:
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int} and all(abs(value or 0) < 2**63 for value in values):
        return pa.array(values, pa.int64())
    if kinds in ({bool}, {float}, {int, float}):
        return pa.array(values, pa.bool_() if kinds == {bool} else pa.float64())
    # A 0 stored earlier may have been widened to 0.0, and must read as the 0 of a later repeat does.
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values], pa.string())


def _write(folder: Folder, name: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    folder.write(name, sink.getvalue().to_pybytes())


class TableFile:
    """One file, replaced whole at each change."""

    def __init__(self, folder: Folder, kind: str) -> None:
        self._folder, self._kind, self._name = folder, kind, f"{kind}.parquet"
        self._table = read(folder, self._name) if folder.exists(self._name) else to_arrow(kind, [])

    def rows(self) -> list[dict[str, Any]]:
        return list(self._table.to_pylist())

    def append(self, rows: Sequence[Row]) -> None:
        added = to_arrow(self._kind, rows)
        known = self._table.schema
        given = [name for name in added.column_names if added[name].null_count < len(added)]
        if all(name in known.names and known.field(name).type == added[name].type for name in given):
            columns = [added[f.name] if f.name in given else pa.nulls(len(added), f.type) for f in known]
            self._replace(pa.concat_tables([self._table, pa.table(columns, schema=known)]).combine_chunks())
        else:  # a new swept column, or a value that widens one's type
            self.rewrite([*self.rows(), *rows])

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
    """`steps.parquet`: a folder of parts, which pandas opens as one table. Only the last part is ever rewritten."""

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
        values = dict(zip(StepRow._fields, zip(*steps, strict=True), strict=True))
        values |= {"format_version": (FORMAT_VERSION,) * len(steps), "trial_id": (trial_id,) * len(steps)}
        added = pa.table(values, schema=self._last.schema)
        if len(self._last) >= ROWS_PER_PART:
            self._number, self._last = self._number + 1, added
        else:
            self._last = pa.concat_tables([self._last, added]).combine_chunks()
        self._save()

    def _save(self) -> None:
        _write(self._folder, f"{self.NAME}/part-{self._number:06}.parquet", self._last)
