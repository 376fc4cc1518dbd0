"""Predictions in the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, groupby
from typing import Any

from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal, Price
from orchestrator.analysis.answers import Prediction
from orchestrator.backends import BACKENDS
from orchestrator.quantities import duration, figure
from orchestrator.report.terminal import show_grid, standard_output
from orchestrator.report.text import Grid
from orchestrator.report.wording import distinct, worded
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.spec.note import Note

_ALWAYS_SHOWN = {"workload", "model", "basis", *labels.BATCHES}


def document(predictions: Sequence[Prediction], warnings: Sequence[Note], goal: Goal) -> dict[str, Any]:
    """Return what `predict --json` prints."""
    entries = []
    for prediction in worded(list(predictions)):
        price = _price(prediction, goal)
        entries.append(asdict(prediction) | {"time_s": price.time_s, "cost": price.cost})
    content = {"format_version": FORMAT_VERSION, "warnings": distinct(warnings), "predictions": entries}
    is_recorded = any(prediction.key.get("basis") == "recorded" for prediction in predictions)
    return content | {"basis": "recorded"} if is_recorded else content


def show(predictions: Sequence[Prediction], goal: Goal, noun: str = "worker") -> None:
    console = standard_output()
    shown = labels.varying(prediction.key for prediction in predictions) | _ALWAYS_SHOWN
    for title, curve in groupby(predictions, key=lambda prediction: labels.label(prediction.key, shown)):
        if title:
            console.print(Text(title, "bold"))
        show_grid(console, Grid.of([row(prediction, goal, noun) for prediction in curve]))
        console.print()
    for reason in distinct(prediction.reason for prediction in predictions if prediction.reason):
        console.print(Text(labels.plain(f"unknown: {reason}"), "yellow"))
    for note in distinct(chain.from_iterable(prediction.notes for prediction in predictions)):
        console.print(Text(labels.plain(note), "dim"))
    if goal.samples:
        console.print(Text("Time and cost leave out start-up, checkpoints and validation.", "dim"))


def row(prediction: Prediction, goal: Goal, noun: str) -> dict[str, object]:
    """Return a prediction's cells by their headings, for the terminal and the page."""
    price = _price(prediction, goal)
    batch = prediction.batch_per_worker
    low = prediction.low
    high = prediction.high
    return {
        f"{noun}s": f"{prediction.workers:,}",
        "on nodes": f"{prediction.nodes:,}" if prediction.nodes and noun != "node" else None,
        "batch": f"{round(batch, 1):g}" if batch else None,
        "throughput": labels.rate(prediction.samples_per_s, prediction.unit),
        "80% interval": f"{figure(low, 3)} to {figure(high, 3)}" if low and high else None,
        "speed-up": labels.times(prediction.speedup) if prediction.speedup else None,
        "time": duration(price.time_s) if price.time_s else None,
        "cost": labels.money(price.cost) if price.cost else None,
        "basis": prediction.basis.replace("_", " "),
    }


def _price(prediction: Prediction, goal: Goal) -> Price:
    """Price the predicted point, with the parameter servers that its backend would add."""
    machines = prediction.workers
    backend = BACKENDS.get(prediction.key.get("backend", ""))
    if backend and goal.price_per_hour:
        options = {name.removeprefix("options."): value for name, value in prediction.key.items() if "options." in name}
        machines += backend.servers(prediction.workers, options)
    return goal.price(prediction.samples_per_s, machines)
