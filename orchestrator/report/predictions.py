"""Predictions in the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rich.table import Table
from rich.text import Text

from orchestrator.analysis.advice import Goal
from orchestrator.analysis.prediction import Prediction
from orchestrator.analysis.words import duration, figure
from orchestrator.report import labels
from orchestrator.report.terminal import standard_output
from orchestrator.results.schema import FORMAT_VERSION


def document(predictions: Sequence[Prediction], warnings: Sequence[str], goal: Goal) -> dict[str, Any]:
    entries = [asdict(one) | {"time_s": _time_s(one, goal), "cost": _cost(one, goal)} for one in predictions]
    return {"format_version": FORMAT_VERSION, "warnings": list(warnings), "predictions": entries}


def show(predictions: Sequence[Prediction], goal: Goal, noun: str = "worker") -> None:
    console = standard_output()
    shown = labels.varying(one.key for one in predictions) | {"workload", "model", *labels.BATCHES}
    for title, curve in groupby(predictions, key=lambda one: labels.label(one.key, shown)):
        if title:
            console.print(Text(title, "bold"))
        console.print(_table(list(curve), goal, noun))
        console.print()
    for reason in dict.fromkeys(one.reason for one in predictions if one.reason):
        console.print(Text(labels.plain(f"unknown: {reason}"), "yellow"))
    for note in dict.fromkeys(note for one in predictions for note in one.notes):
        console.print(Text(labels.plain(note), "dim"))
    if goal.samples:
        console.print(Text("Time and cost leave out start-up, checkpoints and validation.", "dim"))


def _table(curve: list[Prediction], goal: Goal, noun: str) -> Table:
    columns = {
        f"{noun}s": [f"{one.workers:,}" for one in curve],
        "on nodes": [f"{one.nodes:,}" if one.nodes and noun != "node" else "" for one in curve],
        "batch": [f"{round(one.batch_per_worker, 1):g}" if one.batch_per_worker else "" for one in curve],
        labels.plain(f"{curve[0].unit}/s"): [
            figure(one.samples_per_s, 3) if one.samples_per_s else "" for one in curve
        ],
        "80% interval": [f"{figure(p.low, 3)} to {figure(p.high, 3)}" if p.low and p.high else "" for p in curve],
        "time": [duration(time_s) if (time_s := _time_s(one, goal)) else "" for one in curve],
        "cost": [labels.money(cost) if (cost := _cost(one, goal)) else "" for one in curve],
        "basis": [one.basis.replace("_", " ") for one in curve],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for name in columns:
        table.add_column(Text(name), justify="left" if name == "basis" else "right", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    return table


def _time_s(prediction: Prediction, goal: Goal) -> float | None:
    return goal.samples / prediction.samples_per_s if goal.samples and prediction.samples_per_s else None


def _cost(prediction: Prediction, goal: Goal) -> float | None:
    time_s = _time_s(prediction, goal)
    return time_s / 3600 * prediction.workers * goal.price_per_hour if time_s and goal.price_per_hour else None
