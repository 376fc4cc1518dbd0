"""Every reason to read the verdicts with care, each said once."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Curve
from orchestrator.analysis.curves import CurveRows, numbers, succeeded, texts
from orchestrator.analysis.words import counted, placed
from orchestrator.results.tables import Note, Tables

_PLACES_NAMED = 3
_OUTCOMES = {"oom": "Out of memory", "timeout": "Timed out", "skipped": "Skipped"}
DISTURBED, RETAKEN = "The machine was disturbed", "Measured again"
"""How the two notes on disturbance begin."""


class Disturbed:
    def __init__(self, trials: pd.DataFrame) -> None:
        self._ok, self._by = succeeded(trials), texts(trials, "disturbance")
        self._marked = self._ok & self._by.astype(bool)
        self._mended = self._ok & ~self._marked & (numbers(trials, "retakes") > 0)

    def notes(self, rows: np.ndarray) -> Iterator[str]:
        if (marked := rows[self._marked[rows]]).size:
            kinds = sorted({line.partition(" (")[0] for text in self._by[marked] for line in str(text).splitlines()})
            yield (
                f"{DISTURBED} in {len(marked):,} of {counted(int(self._ok[rows].sum()), 'trial')}, by "
                f"{' and '.join(kinds)}. That can move a verdict, or leave it inconclusive."
            )
        if mended := int(self._mended[rows].sum()):
            yield f"{RETAKEN} until the machine was quiet: {counted(mended, 'disturbed trial')}."


def cautions(tables: Tables, rows: list[CurveRows], curves: list[Curve]) -> tuple[str, ...]:
    trials = tables.trials
    found = [*tables.warnings]
    if left_out := len(trials) - sum(len(curve.rows) for curve in rows):
        found.append(f"Left out for want of a worker count: {counted(left_out, 'row')}.")
    found += _failures(tables, rows, curves)
    disturbed = Disturbed(trials)
    found += [note for note in disturbed.notes(np.arange(len(trials))) if note.startswith(DISTURBED)]
    for column, kind in (("warnings", str), ("notes", Note)):
        lines = [
            line.strip() for text in dict.fromkeys(texts(trials, column)) if text for line in str(text).splitlines()
        ]
        found += map(
            kind, {re.sub(r"[\d.,]+", "", line): line for line in lines}.values()
        )  # once, whatever its figures

    assumed = [line for text in dict.fromkeys(texts(trials, "assumes")) if text for line in str(text).splitlines()]
    if assumed := [
        line for line in dict.fromkeys(assumed) if not line.startswith("Nodes are joined")
    ]:  # Labels say that.
        found.append(Note(f"Rehearsed on one device, not measured. {' '.join(assumed)}"))

    ok, hardware, asynchronous = succeeded(trials), texts(trials, "hardware"), numbers(trials, "asynchronous") == 1
    about: dict[str, list[str]] = defaultdict(list)
    for own, curve in zip(rows, curves, strict=True):
        notes = [note for note in curve.notes if not note.startswith((DISTURBED, RETAKEN))]
        used = {text for text in hardware[own.rows[ok[own.rows]]] if text}
        kinds = sorted({kind for text in used for kind in str(text).split(" + ")})
        if len(kinds) > 1:
            notes.append(f"Unlike hardware in one curve ({', '.join(kinds)}): its speed-ups also compare the devices.")
        if asynchronous[own.rows].any():
            notes.append(
                "Updates are asynchronous: workers train on stale weights, so a sample may teach less than under a "
                "synchronous backend. Efficiency does not count the parameter servers."
            )
        for note in notes:
            about[note].append(curve.label)
    found += [note if len(labels) == len(curves) else f"{note} ({_some(labels)})" for note, labels in about.items()]
    return tuple(dict.fromkeys(filter(None, found)))


def _failures(tables: Tables, rows: list[CurveRows], curves: list[Curve]) -> Iterator[str]:
    """One line for each cause, however many points it struck."""
    failed = ~succeeded(tables.trials)
    status, error = texts(tables.trials, "status"), texts(tables.trials, "error")
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for own, curve in zip(rows, curves, strict=True):
        if not failed[own.rows].any():
            continue
        for point, point_rows in zip(curve.points, own.rows_by_point(), strict=True):
            bad = point_rows[failed[point_rows]]
            place = ", ".join(filter(None, [curve.label, placed(point.workers, point.nodes, tables.worker_noun)]))
            if point.repeats:
                place += f", in {len(bad)} of {len(point_rows)} trials"
            for cause in dict.fromkeys((_OUTCOMES.get(status[row], "Failed"), gist(error[row])) for row in bad):
                places[cause].append(place)
    for (outcome, why), struck in places.items():
        kind = Note if outcome == _OUTCOMES["skipped"] else str
        yield kind(f"{outcome} ({_some(struck)})" + (f": {why}" if why else "."))


def gist(error: str | None) -> str:
    """A traceback ends with its cause; any other message starts with it."""
    lines = [line.strip() for line in str(error or "").splitlines() if line.strip()]
    return "" if not lines else lines[-1] if "Traceback (most recent call last)" in lines[0] else lines[0]


def _some(places: list[str]) -> str:
    more = len(places) - _PLACES_NAMED
    return "; ".join(place or "the curve with no settings" for place in places[:_PLACES_NAMED]) + (
        f"; and {more:,} more" if more > 0 else ""
    )
