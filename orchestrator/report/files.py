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
from orchestrator.analysis.summary import Summary, summarize
from orchestrator.report import pictures
from orchestrator.report.charts import NAMES, figures
from orchestrator.report.document import document, dumps
from orchestrator.results.folder import Folder
from orchestrator.results.tables import Tables


def write_report(tables: Tables, folder: Folder, summary: Summary | None = None, goal: Goal | None = None) -> None:
    """Write `summary.json`, `report.html` and `charts/*.png`."""
    from orchestrator.report.page import page

    summary, goal = summary or summarize(tables), goal or Goal()
    drawn = pictures.draw(lambda: figures(tables, summary, goal), as_png=True)
    folder.write("report.html", page(tables, summary, goal, drawn).encode())
    drawn.store(folder, NAMES)
    # Last, since `refresh` takes it as the sign that the rest is up to date.
    folder.write("summary.json", dumps(document(summary, goal)).encode() + b"\n")


def refresh(tables: Tables, summary: Summary, folder: Folder, goal: Goal) -> bool:
    """Write them only if they are missing or say something else, and tell whether they were written."""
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
    """The page alone, for `--report`. Predictions are listed and drawn first, apart from the measurements."""
    from orchestrator.report.page import page

    goal = goal or Goal()
    drawn = pictures.draw(lambda: figures(tables, summary, goal, predictions))
    html = page(tables, summary, goal, drawn, predictions)
    parent, name = os.path.split(path)
    Folder(parent or ".").write(name, html.encode())
    print(f"Report: {path}", file=sys.stderr)


def write_readings(why: str, readings: Mapping[str, Tables], path: str, min_efficiency: float, goal: Goal) -> None:
    """The page for a table that can be read in several ways: each reading makes curves of its own."""
    trials = pd.concat([one.trials.assign(reading=f"with {flag}") for flag, one in readings.items()], ignore_index=True)
    warnings = (why, *(warning for one in readings.values() for warning in one.warnings))
    tables = replace(next(iter(readings.values())), trials=trials, warnings=warnings)
    write_page(tables, summarize(tables, min_efficiency), path, goal)
