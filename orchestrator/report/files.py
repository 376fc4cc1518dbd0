"""The files that are derived from the tables. Altair is imported only when something is drawn."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report import pictures
from orchestrator.report.charts import NAMES, figures
from orchestrator.report.document import document, dumps
from orchestrator.results.folder import Folder
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note


def write_report(tables: Tables, folder: Folder, summary: Summary | None = None, goal: Goal | None = None) -> None:
    """Write `summary.json`, `report.html` and `charts/*.png`."""
    from orchestrator.report.page import page

    summary = summary or summarize(tables)
    goal = goal or Goal()
    drawn = pictures.draw(lambda: figures(tables, summary, goal), as_png=True)
    folder.write("report.html", page(tables, summary, goal, drawn).encode())
    drawn.store(folder, NAMES)
    # Last, since `refresh` takes it as the sign that the rest is up to date.
    folder.write("summary.json", dumps(document(summary, goal)).encode() + b"\n")


def refresh(tables: Tables, summary: Summary, folder: Folder, goal: Goal) -> bool:
    """Write the report's files if they are missing or out of date, and return whether they were written."""
    if folder.exists("tune.json"):  # Its report is that of `tune`.
        return False
    drawn = folder.names("charts") or not any(curve.measured for curve in summary.curves)
    if drawn and folder.exists("report.html") and folder.exists("summary.json"):
        with suppress(ValueError, TypeError, OSError):
            # The same folder has many names.
            if json.loads(folder.read("summary.json")) | {"output": summary.output} == document(summary, goal):
                return False
    write_report(tables, folder, summary, goal)
    return True


def write_page(
    tables: Tables, summary: Summary, path: str, goal: Goal | None = None, predictions: Sequence[Prediction] = ()
) -> None:
    """Write the page alone, for `--report`. Predictions are listed and drawn first, apart from the measurements."""
    from orchestrator.report.page import page

    goal = goal or Goal()
    drawn = pictures.draw(lambda: figures(tables, summary, goal, predictions))
    html = page(tables, summary, goal, drawn, predictions)
    parent, name = os.path.split(path)
    Folder(parent or ".").write(name, html.encode())
    print(f"Report: {path}", file=sys.stderr)


def write_readings(
    why: Note | str, readings: Mapping[str, Tables], path: str, min_efficiency: float, goal: Goal
) -> None:
    """Write one HTML page to `path` for an ambiguous table, with separate curves for each way to read it.

    `readings` is keyed by the flags that choose one, and `why` becomes the first warning.
    """
    frames = []
    warnings = [why if isinstance(why, Note) else Note("stored.warning", text=why)]
    for flag, reading in readings.items():
        frames.append(reading.trials.assign(reading=f"with {flag}"))
        warnings += reading.warnings
    first = next(iter(readings.values()))
    tables = replace(first, trials=pd.concat(frames, ignore_index=True), warnings=tuple(warnings))
    write_page(tables, summarize(tables, min_efficiency), path, goal)
