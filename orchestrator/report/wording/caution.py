"""Reasons to read a summary's verdicts with care."""

from collections.abc import Sequence
from functools import partial

from orchestrator.quantities import counted, placed
from orchestrator.report.wording import Wording, word
from orchestrator.spec.note import Note

_PLACES_NAMED = 3


def _disturbed(disturbed: int, trials: int, causes: Sequence[str]) -> str:
    return (
        f"The machine was disturbed in {disturbed:,} of {counted(trials, 'trial')}, by {' and '.join(causes)}. "
        "That can move a verdict, or leave it inconclusive."
    )


def _unlike_hardware(devices: Sequence[str]) -> str:
    return f"Unlike hardware in one curve ({', '.join(devices)}): its speed-ups also compare the devices."


def _rehearsed(assumptions: Sequence[Note]) -> str:
    return f"Rehearsed on one device, not measured. {' '.join(map(word, assumptions))}"


def _failure(outcome: str, places: Sequence[Note], why: str) -> str:
    if why:
        return f"{outcome} ({_first_few(places)}): {why}"
    return f"{outcome} ({_first_few(places)})."


def _point(label: str, workers: int, nodes: int | None, noun: str) -> str:
    if label:
        return f"{label}, {placed(workers, nodes, noun)}"
    return placed(workers, nodes, noun)


def _first_few(places: Sequence[Note | str]) -> str:
    names = [word(place) or "the curve with no settings" for place in places[:_PLACES_NAMED]]
    if len(places) > _PLACES_NAMED:
        names.append(f"and {len(places) - _PLACES_NAMED:,} more")
    return "; ".join(names)


WARNINGS: dict[str, Wording] = {
    "disturbed": _disturbed,
    "no_worker_count": lambda rows: f"Left out for want of a worker count: {counted(rows, 'row')}.",
    "unlike_hardware": _unlike_hardware,
    "asynchronous": (
        "Updates are asynchronous: workers train on stale weights, so a sample may teach less than under a "
        "synchronous backend. Efficiency does not count the parameter servers."
    ),
    "on_some_curves": lambda note, labels: f"{note} ({_first_few(labels)})",
    "failed": partial(_failure, "Failed"),
    "out_of_memory": partial(_failure, "Out of memory"),
    "timed_out": partial(_failure, "Timed out"),
}
REMARKS: dict[str, Wording] = {
    "retaken": lambda trials: f"Measured again: {counted(trials, 'disturbed trial')}.",
    "rehearsed": _rehearsed,
    "skipped": partial(_failure, "Skipped"),
    # These two are parts of the notes on failures.
    "point": _point,
    "some_trials": "{point}, in {failed} of {trials} trials",
}
