"""Predictions in the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.words import duration, figure
from orchestrator.backends import BACKENDS
from orchestrator.report.terminal import show_grid, standard_output
from orchestrator.report.text import Grid
from orchestrator.results.schema import FORMAT_VERSION


def document(predictions: Sequence[Prediction], warnings: Sequence[str], goal: Goal) -> dict[str, Any]:
    entries = [asdict(one) | _priced(one, goal) for one in predictions]
    return {"format_version": FORMAT_VERSION, "warnings": list(warnings), "predictions": entries}


def show(predictions: Sequence[Prediction], goal: Goal, noun: str = "worker") -> None:
    console = standard_output()
    shown = labels.varying(one.key for one in predictions) | {"workload", "model", "basis", *labels.BATCHES}
    for title, curve in groupby(predictions, key=lambda one: labels.label(one.key, shown)):
        if title:
            console.print(Text(title, "bold"))
        show_grid(console, Grid.of([row(one, goal, noun) for one in curve]))
        console.print()
    for reason in dict.fromkeys(one.reason for one in predictions if one.reason):
        console.print(Text(labels.plain(f"unknown: {reason}"), "yellow"))
    for note in dict.fromkeys(note for one in predictions for note in one.notes):
        console.print(Text(labels.plain(note), "dim"))
    if goal.samples:
        console.print(Text("Time and cost leave out start-up, checkpoints and validation.", "dim"))


def row(one: Prediction, goal: Goal, noun: str) -> dict[str, object]:
    """Its cells, in the terminal and on the page."""
    time_s, cost = _priced(one, goal).values()
    return {
        f"{noun}s": f"{one.workers:,}",
        "on nodes": f"{one.nodes:,}" if one.nodes and noun != "node" else None,
        "batch": one.batch_per_worker and f"{round(one.batch_per_worker, 1):g}",
        "throughput": labels.rate(one.samples_per_s, one.unit),
        "80% interval": one.low and one.high and f"{figure(one.low, 3)} to {figure(one.high, 3)}",
        "speed-up": one.speedup and labels.times(one.speedup),
        "time": time_s and duration(time_s),
        "cost": cost and labels.money(cost),
        "basis": one.basis.replace("_", " "),
    }


def _priced(one: Prediction, goal: Goal) -> dict[str, Any]:
    backend = BACKENDS.get(one.key.get("backend", ""))
    options = {name.removeprefix("options."): value for name, value in one.key.items() if "options." in name}
    servers = backend.servers(one.workers, options) if backend and goal.price_per_hour else 0
    priced = goal.priced(one.samples_per_s, one.workers + servers)
    return {"time_s": priced["time_s"], "cost": priced["cost"]}
