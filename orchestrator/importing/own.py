"""The product's own trials table, or an export of it, which needs no guessing."""

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing.sources import as_sheet
from orchestrator.results import schema
from orchestrator.spreadsheet import Sheet

_TELLING = {"trial_id", "scaling", "workers", "status", "samples_per_s"}
_DTYPES = {"int": "Int64", "float": "float64", "bool": "boolean", "time": "datetime64[us, UTC]"}
_TYPES = {column.name: column.type for column in schema.TRIALS}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def is_own(table: Sheet | pd.DataFrame) -> bool:
    names = table.header if isinstance(table, Sheet) else table.columns
    return {str(name).lower() for name in names} >= _TELLING and len(set(names)) == len(names)


def own_trials(table: Sheet | pd.DataFrame, name: str) -> tuple[pd.DataFrame, list[str]]:
    """The trials, and warnings."""
    if isinstance(table, pd.DataFrame) and _has_types(table):
        trials = table.reset_index(drop=True)
    else:
        trials = _from_text(as_sheet(table, name))
    if "format_version" in trials and (trials["format_version"].dropna() > schema.FORMAT_VERSION).any():
        raise InputError(f"{name}: written by a newer version of scaling-orchestrator. Upgrade to read it.")
    added = [c for c in trials.columns if c not in _TYPES and not str(c).startswith(schema.SWEPT_PREFIXES)]
    added = [column for column in added if not _labels_curves(trials, column)]
    named = [f"'{column}'" for column in added if column and not str(column).startswith("Unnamed")]
    warnings = [f"Left out {', '.join(named)}: no part of a table of trials."] if named else []
    return complete(trials.drop(columns=added)), warnings


def _labels_curves(trials: pd.DataFrame, column: str) -> bool:
    """True of a label added to joined sweeps. An exported index, or a figure worked out, would split every curve."""
    counts = trials["workers"].groupby(trials[column].astype(str), dropna=False).nunique()
    is_figure = pd.api.types.is_float_dtype(trials[column]) or not column or str(column).startswith("Unnamed")
    return not is_figure and len(counts) < len(trials) and counts.min() >= min(2, trials["workers"].nunique())


def complete(trials: pd.DataFrame) -> pd.DataFrame:
    """Every column of the schema, in its type, and then the other settings."""
    absent = [name for name in _TYPES if name not in trials]
    missing = {name: pd.Series(None, trials.index, dtype=_DTYPES.get(_TYPES[name], object)) for name in absent}
    whole = pd.concat([trials, pd.DataFrame(missing, index=trials.index)], axis=1)
    return whole[[*_TYPES, *(name for name in trials.columns if name not in _TYPES)]]


def _has_types(frame: pd.DataFrame) -> bool:
    numeric = [name for name in frame.columns if _TYPES.get(name) in ("int", "float") and frame[name].notna().any()]
    return set(frame.columns) >= _TELLING and all(pd.api.types.is_numeric_dtype(frame[name]) for name in numeric)


def _from_text(sheet: Sheet) -> pd.DataFrame:
    columns = {}
    for title, cells in zip(sheet.header, sheet.columns, strict=True):
        name = title.lower() if title.lower() in _TYPES else title
        kind = _TYPES.get(name, "text" if name.startswith("env.") else "swept")
        try:
            columns[name] = _typed(cells, kind, sheet)
        except (ValueError, TypeError, KeyError, OverflowError):
            if kind == "swept":
                columns[name] = _typed(cells, "text", sheet)
                continue
            raise InputError(
                f"{sheet.name}: column '{title}' should hold only {kind} values. Export the trials again."
            ) from None
    return pd.DataFrame(columns)


def _typed(cells: list[str], kind: str, sheet: Sheet) -> pd.Series:
    distinct = set(cells) - {""}
    if kind == "text":
        return pd.Series([cell or None for cell in cells], dtype=object)
    if kind == "time":
        return pd.to_datetime(pd.Series(cells), utc=True, errors="coerce", format="ISO8601")
    if kind == "bool" or (kind == "swept" and {cell.lower() for cell in distinct} <= {"true", "false"}):
        return pd.Series([_BOOLEANS[cell.lower()] if cell else None for cell in cells], dtype="boolean")
    values = {cell: sheet.number(cell) for cell in distinct}
    whole = kind == "int" or (kind == "swept" and all(value.is_integer() for value in values.values()))
    return pd.Series([values.get(cell) for cell in cells], dtype="float64").astype("Int64" if whole else "float64")
