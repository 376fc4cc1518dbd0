"""The JSON of `run --json`, `analyze --json` and `summary.json`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.analysis.advice import Goal, advise
from orchestrator.analysis.summary import Summary
from orchestrator.report.wording import worded
from orchestrator.results.schema import FORMAT_VERSION


def document(summary: Summary, goal: Goal | None = None) -> dict[str, Any]:
    goal = goal or Goal()
    # Without the job's size the configurations would only repeat the curves.
    advice = [one if goal.samples else replace(one, configurations=()) for one in advise(summary, goal)]
    return worded(summary).to_json() | to_jsonable_python({"goal": goal, "advice": worded(advice)})


def ambiguous_document(why: str, readings: Mapping[str, Summary], goal: Goal | None = None) -> dict[str, Any]:
    """No verdict of its own, but a whole document under each flag that would settle the matter."""
    return {
        "format_version": FORMAT_VERSION,
        "output": None,
        "warnings": [why],
        "curves": [],
        "break_even": [],
        "advice": [],
        "readings": {flag: document(summary, goal) for flag, summary in readings.items()},
    }


def dumps(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False)
