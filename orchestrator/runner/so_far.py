"""Tells the answer so far, while a sweep goes on."""

from collections.abc import Sequence

from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve
from orchestrator.analysis.settled import is_settled
from orchestrator.analysis.unseen import COULD_CHANGE
from orchestrator.results.parquet import Row
from orchestrator.results.store import Store
from orchestrator.runner.progress import Progress
from orchestrator.search.rounds import LOOKS, expected_trials, judged_curves
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point


class SoFar:
    """Speaks after the first round and at each look, so that a sweep of any size spends only a few lines on it."""

    def __init__(self, points: Sequence[Point], search: str, store: Store, progress: Progress) -> None:
        self._points = {point.id: point for point in points}
        self._store = store
        self._progress = progress
        round_size, _ = expected_trials(points, 1, search)
        stored = len(self._rows())
        self._other_trials = len(store.rows) - stored
        self._due = [rounds * round_size for rounds in (1, *LOOKS) if rounds * round_size > stored]
        """The counts of trials at which to speak."""

    def tell(self) -> None:
        """Say what the stored trials show, if that is due and some curve has a speed-up."""
        trials = len(self._store.rows) - self._other_trials
        if not self._due or trials < self._due[0]:
            return
        curves = judged_curves(self._rows(), self._points.values(), self._store)
        compared = [curve for curve in curves if len(curve.measured) > 1]
        # A start that serves several repeats can bring that many trials before any speed-up.
        if compared or trials >= LOOKS[0] * len(self._points):
            self._due = [count for count in self._due if count > trials]
        if compared:
            answer = _of_one(compared[0]) if len(curves) == 1 else _of_many(compared)
            basis = compared[0].measured[-1].basis
            self._progress.say(Note("progress.so_far", trials=trials, basis=basis, answer=answer))

    def _rows(self) -> list[Row]:
        return [row for row in self._store.rows.values() if row["point_id"] in self._points]


def _is_sure(curve: Curve) -> bool:
    return is_settled(curve.points, MIN_EFFICIENCY) and not any(note.code == COULD_CHANGE for note in curve.notes)


def _of_one(curve: Curve) -> Note:
    largest = curve.measured[-1]
    return Note(
        "progress.curve_so_far",
        use=curve.recommended.scale if curve.recommended and _is_sure(curve) else None,
        largest=largest.scale,
        speedup=largest.speedup,
        low=largest.speedup_low,
        high=largest.speedup_high,
    )


def _of_many(curves: Sequence[Curve]) -> Note:
    sure = [curve for curve in curves if _is_sure(curve)]
    paying = sum(curve.recommended is not curve.baseline for curve in sure)
    return Note("progress.curves_so_far", paying=paying, not_paying=len(sure) - paying, unsure=len(curves) - len(sure))
