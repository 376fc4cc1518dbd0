"""The JSON of `run --json`, `analyze --json` and `summary.json`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from orchestrator.analysis.advice import Advice, Goal, advise
from orchestrator.analysis.summary import Summary
from orchestrator.results.schema import FORMAT_VERSION


def document(summary: Summary, goal: Goal | None = None) -> dict[str, Any]:
    goal = goal or Goal()
    return summary.to_json() | {"goal": asdict(goal), "advice": [_advice(one, goal) for one in advise(summary, goal)]}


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


def _advice(advice: Advice, goal: Goal) -> dict[str, Any]:
    return {
        "job": advice.job,
        "unit": advice.unit,
        "best": advice.best and vars(advice.best),
        "cheapest": advice.cheapest and vars(advice.cheapest),
        "frontier": [vars(one) for one in advice.frontier],
        # Without the job's size these would only repeat the curves.
        "configurations": [vars(one) for one in advice.configurations] if goal.samples else [],
        "notes": list(advice.notes),
    }
