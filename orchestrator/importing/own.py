"""Reads a table of trials that this product wrote, or an export of it. Its columns are known, so nothing is guessed."""

import re

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing.sources import as_sheet
from orchestrator.results import schema
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

_OWN_COLUMNS = {"trial_id", "scaling", "workers", "status", "samples_per_s"}
"""A table that has all of these columns is taken to have been written by this product."""
_TYPES = {column.name: column.type for column in schema.TRIALS}
_DTYPES = {"int": "Int64", "float": "float64", "bool": "boolean", "time": "datetime64[us, UTC]"}
_UNNAMED = re.compile("$|Unnamed")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_CONVERSION_ERRORS = (ValueError, TypeError, KeyError, OverflowError)


def is_own(table: Sheet | pd.DataFrame) -> bool:
    """Return whether the table has the columns of this product's `trials.parquet`, in any case, with no name twice."""
    names = table.header if isinstance(table, Sheet) else table.columns
    are_distinct = len(set(names)) == len(names)
    return are_distinct and {str(name).lower() for name in names} >= _OWN_COLUMNS


def own_trials(table: Sheet | pd.DataFrame, place: str) -> tuple[pd.DataFrame, list[Note]]:
    """Convert an exported table of trials to the schema's columns and types, and return it with its notes.

    Columns that somebody added are dropped, with a note, unless they label whole curves.
    """
    if isinstance(table, pd.DataFrame) and _has_types(table):
        trials = table.reset_index(drop=True)
    else:
        trials = _from_text(as_sheet(table, place))
    if "format_version" in trials and (trials["format_version"].dropna() > schema.FORMAT_VERSION).any():
        raise InputError(f"{place}: written by a newer version of scaling-orchestrator. Upgrade to read it.")

    added = [name for name in trials.columns if name not in _TYPES and not str(name).startswith(schema.SWEPT_PREFIXES)]
    left_out = [name for name in added if not _labels_curves(trials, name)]
    named = tuple(name for name in left_out if not _UNNAMED.match(str(name)))
    notes = [Note("timings.not_of_trials", columns=named)] if named else []
    return with_all_columns(trials.drop(columns=left_out)), notes


def _labels_curves(trials: pd.DataFrame, name: str) -> bool:
    """Return whether an added column labels whole curves, as where sweeps were joined.

    An exported index, or a figure that somebody worked out, would cut every curve into single points.
    """
    if _UNNAMED.match(str(name)) or pd.api.types.is_float_dtype(trials[name]):
        return False
    worker_counts = trials["workers"].groupby(trials[name].astype(str), dropna=False).nunique()
    needed_for_curve = min(2, trials["workers"].nunique())
    return len(worker_counts) < len(trials) and worker_counts.min() >= needed_for_curve


def with_all_columns(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the trials with every column of the schema, empty where it was missing, and then the other settings."""
    missing = {}
    for name, kind in _TYPES.items():
        if name not in trials:
            missing[name] = pd.Series(None, trials.index, dtype=_DTYPES.get(kind, object))
    whole = pd.concat([trials, pd.DataFrame(missing, index=trials.index)], axis=1)
    other_settings = [name for name in trials.columns if name not in _TYPES]
    return whole[[*_TYPES, *other_settings]]


def _has_types(frame: pd.DataFrame) -> bool:
    """Return whether the frame has the schema's spelling of the names, and numbers wherever the schema has them."""
    if not set(frame.columns) >= _OWN_COLUMNS:
        return False
    numeric = [name for name in frame.columns if _TYPES.get(name) in ("int", "float")]
    return all(pd.api.types.is_numeric_dtype(frame[name]) or frame[name].isna().all() for name in numeric)


def _from_text(sheet: Sheet) -> pd.DataFrame:
    columns = {}
    for title, cells in zip(sheet.header, sheet.columns, strict=True):
        name = title.lower() if title.lower() in _TYPES else title
        if name in _TYPES:
            try:
                columns[name] = _as_type(cells, _TYPES[name], sheet)
            except _CONVERSION_ERRORS:
                raise InputError(
                    f"{sheet.name}: column '{title}' should hold only {_TYPES[name]} values. Export the trials again."
                ) from None
        elif name.startswith("env."):
            columns[name] = _as_type(cells, "text", sheet)
        else:
            columns[name] = _as_likeliest_type(cells, sheet)
    return pd.DataFrame(columns)


def _as_type(cells: list[str], kind: str, sheet: Sheet) -> pd.Series:
    """Convert cells to one of the schema's types. A blank is a missing value."""
    if kind == "text":
        return pd.Series([cell or None for cell in cells], dtype=object)
    if kind == "time":
        return pd.to_datetime(pd.Series(cells), utc=True, errors="coerce", format="ISO8601")
    if kind == "bool":
        return pd.Series([_BOOLEANS[cell.lower()] if cell else None for cell in cells], dtype="boolean")
    numbers = {cell: sheet.number(cell) for cell in set(cells) if cell}
    floats = pd.Series([numbers.get(cell) for cell in cells], dtype="float64")
    return floats.astype("Int64") if kind == "int" else floats


def _as_likeliest_type(cells: list[str], sheet: Sheet) -> pd.Series:
    """Convert the cells of a swept setting, which the schema does not know, to booleans, numbers or text."""
    if {cell.lower() for cell in cells} <= {"true", "false", ""}:
        return _as_type(cells, "bool", sheet)
    try:
        numbers = _as_type(cells, "float", sheet)
        are_whole = (numbers.dropna() % 1 == 0).all()
        return numbers.astype("Int64") if are_whole else numbers
    except _CONVERSION_ERRORS:
        return _as_type(cells, "text", sheet)
