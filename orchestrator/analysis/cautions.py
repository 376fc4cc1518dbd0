"""Every reason to read the verdicts with care, each given once."""

from collections import defaultdict

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import CurveRows, numbers, succeeded, texts
from orchestrator.results.stored_notes import distinct_messages, disturbers, gist, lines_of, note_of
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

DISTURBED = "caution.disturbed"
RETAKEN = "caution.retaken"
_FAILURE_CODES = {"oom": "caution.out_of_memory", "timeout": "caution.timed_out", "skipped": "caution.skipped"}


class Disturbed:
    """Knows which trials stayed disturbed, and which were measured again and were then calm."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self._ok = succeeded(trials)
        self._disturbances = texts(trials, "disturbance")
        self._is_disturbed = self._ok & self._disturbances.astype(bool)
        self._is_retaken = self._ok & ~self._is_disturbed & (numbers(trials, "retakes") > 0)

    def notes(self, rows: np.ndarray) -> list[Note]:
        """Return notes that count the disturbed trials, and those that were measured again, among these row numbers."""
        notes = []
        disturbed = rows[self._is_disturbed[rows]]
        if disturbed.size:
            trials = int(self._ok[rows].sum())
            causes = disturbers(self._disturbances[disturbed])
            notes.append(Note("caution.disturbed", disturbed=len(disturbed), trials=trials, causes=causes))
        retaken = int(self._is_retaken[rows].sum())
        if retaken:
            notes.append(Note("caution.retaken", trials=retaken))
        return notes


def cautions(tables: Tables, rows: list[CurveRows], curves: list[Curve]) -> tuple[Note, ...]:
    """Gather the warnings and remarks of a summary: the reader's, the trials' and the curves'."""
    trials = tables.trials
    notes = [*tables.warnings]
    left_out = len(trials) - sum(len(curve_rows.rows) for curve_rows in rows)
    if left_out:
        notes.append(Note("caution.no_worker_count", rows=left_out))
    notes += _failures(tables, rows, curves)
    notes += [note for note in Disturbed(trials).notes(np.arange(len(trials))) if note.code == DISTURBED]
    notes += _stored_with_trials(trials)
    notes += _assumed_by_rehearsal(trials)
    notes += _about_curves(trials, rows, curves)
    return tuple(dict.fromkeys(notes))


def _stored_with_trials(trials: pd.DataFrame) -> list[Note]:
    warnings = distinct_messages(texts(trials, "warnings"))
    remarks = [text for text in distinct_messages(texts(trials, "notes")) if text not in warnings]
    return [note_of(text, is_warning=True) for text in warnings] + [note_of(text) for text in remarks]


def _assumed_by_rehearsal(trials: pd.DataFrame) -> list[Note]:
    """Return one note that lists what the rehearsed trials assume, or none if there is nothing to list."""
    stored = dict.fromkeys(note_of(line) for line in lines_of(texts(trials, "assumes")))
    # The curves' labels already name the link between nodes.
    assumptions = tuple(note for note in stored if note.code != "stored.link_between_nodes")
    if not assumptions:
        return []
    if (numbers(trials, "device_s") >= 0).any():  # The answer names each GPU's links.
        general = tuple(note for note in assumptions if note.code != "stored.link_inside_nodes")
        return [Note("simulation.assumed", assumptions=general)]
    return [Note("caution.rehearsed", assumptions=assumptions)]


def _about_curves(trials: pd.DataFrame, rows: list[CurveRows], curves: list[Curve]) -> list[Note]:
    """Return each of the curves' notes once. One that does not hold for all curves names those that it holds for."""
    ok = succeeded(trials)
    hardware = texts(trials, "hardware")
    is_asynchronous = numbers(trials, "asynchronous") == 1
    labels_by_note: dict[Note, list[str]] = defaultdict(list)
    for curve_rows, curve in zip(rows, curves, strict=True):
        # Disturbance is counted over the whole sweep instead.
        notes = [note for note in curve.notes if note.code not in (DISTURBED, RETAKEN)]
        ok_rows = curve_rows.rows[ok[curve_rows.rows]]
        devices = _devices(hardware[ok_rows])
        if len(devices) > 1:
            notes.append(Note("caution.unlike_hardware", devices=devices))
        if is_asynchronous[curve_rows.rows].any():
            notes.append(Note("caution.asynchronous"))
        for note in notes:
            labels_by_note[note].append(curve.label)

    gathered = []
    for note, labels in labels_by_note.items():
        if len(labels) == len(curves):
            gathered.append(note)
        else:
            gathered.append(Note("caution.on_some_curves", note=note, labels=tuple(labels)))
    return gathered


def _devices(hardware_cells: np.ndarray) -> tuple[str, ...]:
    """Return the kinds of device in cells such as `A100 + T4`."""
    devices: set[str] = set()
    for cell in set(hardware_cells):
        if cell:
            devices.update(str(cell).split(" + "))
    return tuple(sorted(devices))


def _failures(tables: Tables, rows: list[CurveRows], curves: list[Curve]) -> list[Note]:
    """Return one note for each cause of failure, however many points it struck."""
    failed = ~succeeded(tables.trials)
    statuses = texts(tables.trials, "status")
    errors = texts(tables.trials, "error")
    places_by_cause: dict[tuple[str, str], list[Note]] = defaultdict(list)
    for curve_rows, curve in zip(rows, curves, strict=True):
        if not failed[curve_rows.rows].any():
            continue
        for point, point_rows in zip(curve.points, curve_rows.rows_by_point(), strict=True):
            failed_rows = point_rows[failed[point_rows]]
            place = _place(curve, point, tables.worker_noun, len(failed_rows), len(point_rows))
            causes = [(_FAILURE_CODES.get(statuses[row], "caution.failed"), gist(errors[row])) for row in failed_rows]
            for cause in dict.fromkeys(causes):
                places_by_cause[cause].append(place)
    return [Note(code, places=tuple(places), why=why) for (code, why), places in places_by_cause.items()]


def _place(curve: Curve, point: CurvePoint, noun: str, failed: int, trials: int) -> Note:
    place = Note("caution.point", label=curve.label, workers=point.workers, nodes=point.nodes, noun=noun)
    if point.repeats:
        return Note("caution.some_trials", point=place, failed=failed, trials=trials)
    return place
