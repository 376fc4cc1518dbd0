"""Finds the table in JSON or JSON Lines."""

import json
import re
from typing import Any

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing.limits import MAX_COLUMNS, check_size
from orchestrator.importing.roles import header_score, recognise

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')  # A log's `[rank 0]` does not.


def is_json(text: str, place: str) -> bool:
    """Return whether the text starts like JSON, or is not blank and its file's name, `place`, has a JSON suffix."""
    if _STARTS_AS_JSON.match(text):
        return True
    return bool(text.strip()) and place.lower().endswith((".json", ".jsonl"))


def read_json(text: str, place: str) -> pd.DataFrame:
    """Return the table that JSON or JSON Lines text holds, or raise InputError. `place` names it in messages."""
    document = _parse(text, place)
    if isinstance(document, dict) and {"format_version", "curves"} <= set(document):
        raise InputError(f"{place}: this is a summary, not timings. Give the results folder or the table behind it.")
    try:
        return _table_in(document)
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            f'{place}: this JSON is not a table. Write a list of rows, like [{{"gpus": 1, "img/s": 210}}, ...].'
        ) from None


def _parse(text: str, place: str, first_line: int = 1) -> Any:
    """Return the one document that the text holds or, for JSON Lines, the list of them."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        is_json_lines = error.msg == "Extra data" and "\n" in text  # The json module has no code for this.
        if not is_json_lines:
            line = first_line + error.lineno - 1
            raise InputError(f"{place}, line {line}: not valid JSON: {error.msg}. Mend it there.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{place}: not a JSON table: {error}") from None
    check_size(place, rows=text.count("\n") - 1)
    return [_parse(row, place, line) for line, row in enumerate(text.split("\n"), 1) if row.strip()]


def _table_in(document: Any) -> pd.DataFrame:
    """Return the table in a document, or raise TypeError or ValueError if it holds none."""
    if isinstance(document, dict):
        return _table_in_object(document)
    if not isinstance(document, list):
        raise TypeError
    if all(isinstance(row, dict) for row in document):
        return pd.json_normalize(document, max_level=3).rename(columns=_without_wrapper)
    if all(isinstance(row, list) for row in document):
        header, *rows = document
        return pd.DataFrame(rows, columns=header)
    raise TypeError


def _table_in_object(document: dict[str, Any]) -> pd.DataFrame:
    """Read pandas' `split` form, one run's record, lists of records under keys, or columns or rows by name."""
    if {"columns", "data"} <= set(document):
        return pd.DataFrame(document["data"], columns=document["columns"])

    record = {key: value for key, value in document.items() if not isinstance(value, list)}
    if _holds_timing(record):
        return _table_in([record])

    lists = [value for value in document.values() if isinstance(value, list) and value]
    record_lists = [value for value in lists if isinstance(value[0], dict)]
    if len(record_lists) == 1:
        return _table_in(record_lists[0])
    if record_lists:
        named_records = []
        for key, records in document.items():
            named_records += [{"name": key, **record} for record in records]
        return _table_in(named_records)

    frame = pd.DataFrame(document)
    inner_keys = [str(label) for label in frame.index[:MAX_COLUMNS]]
    if header_score(inner_keys) > header_score(list(document)):  # The outer keys name rows, and not columns.
        return frame.T
    return frame


def _holds_timing(record: dict[str, Any]) -> bool:
    """Return whether a time or a rate stands at the top of an object, or right under a wrapper such as `metrics`."""
    names = map(_without_wrapper, pd.json_normalize(record, max_level=1))
    return any("." not in name and recognise(name).role == "measure" for name in names)


def _without_wrapper(path: str) -> str:
    """Shorten `config.gpus` to `gpus`. `params.depth` stays, because the product's own tables name it so."""
    return re.sub(r"^(config|args|settings|metrics|results?|summary)\.", "", path)
