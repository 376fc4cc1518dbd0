"""Tells whether work that could not be priced could change a curve's advice."""

from collections.abc import Callable, Sequence

from orchestrator.analysis.answers import CurvePoint, WholeRun, is_efficient
from orchestrator.spec.note import Note

COULD_CHANGE = "unseen.could_change"
LEAST_SHARE = 0.05
MOST_PERCENT = 50
"""Work of unknown cost is taken to be at most this much of the baseline's run."""

_Growth = Callable[[float, float], float]
_GROWTHS: tuple[_Growth, ...] = (
    lambda samples, workers: samples / workers,  # The workers share it.
    lambda samples, workers: 1.0,  # One rank does it every so many steps.
    lambda samples, workers: samples,  # One rank does it every so many epochs.
)
"""The work's seconds a step over the baseline's, from the same ratios of a step's samples and of the workers."""


def could_change(
    points: Sequence[CurvePoint], doubts_s: Sequence[float], has_unknown_cost: bool, min_efficiency: float
) -> list[Note]:
    """Return a warning if unpriced work could change which of these points to use. The first is the baseline.

    `doubts_s` is the most that work of known cost could add to each point's step.
    """
    runs = [point.whole_run for point in points if point.whole_run]
    unseen = list(dict.fromkeys(note for run in runs for note in run.unseen))
    if len(points) < 2 or not unseen:
        return []
    others = len({_subject(note) for note in unseen}) - 1
    as_priced = _choice(points, runs, [0.0] * len(points), min_efficiency)

    for index, doubt_s in enumerate(doubts_s):
        added_s = [doubt_s if other == index else 0.0 for other in range(len(points))]
        if _choice(points, runs, added_s, min_efficiency) != as_priced:
            return [Note("unseen.could_change", first=runs[index].unseen[-1], others=others, share=None)]

    sizes = [
        (run.samples_per_step / runs[0].samples_per_step, point.workers / points[0].workers)
        for point, run in zip(points, runs, strict=True)
    ]
    for percent in range(1, MOST_PERCENT + 1) if has_unknown_cost else ():
        on_baseline_s = runs[0].step_s * percent / (100 - percent)
        for growth in _GROWTHS:
            if _choice(points, runs, [on_baseline_s * growth(*size) for size in sizes], min_efficiency) != as_priced:
                first = next(note for note in unseen if note.code == "unseen.never_ran")
                return [Note("unseen.could_change", first=first, others=others, share=percent / 100)]
    return []


def not_watched(points: Sequence[CurvePoint]) -> list[Note]:
    """Return a warning if a point has no profile, on a curve whose others spend much of their run between steps."""
    lacking = [point for point in points if point.repeats and not point.whole_run]
    share = max(1 - point.whole_run.share["steps"] for point in points if point.whole_run)
    if not lacking or share < LEAST_SHARE:
        return []
    first = Note("unseen.not_watched", workers=lacking[0].workers, share=share)
    return [Note("unseen.could_change", first=first, others=0, share=None)]


def _subject(note: Note) -> object:
    """Return what a note is about. Each point says of the same branch for how many steps it did not run."""
    return (note["file"], note["line"]) if note.code == "unseen.never_ran" else note


def _choice(
    points: Sequence[CurvePoint], runs: Sequence[WholeRun], added_s: Sequence[float], min_efficiency: float
) -> int:
    """Return the index of the fastest point that is efficient enough, with these seconds added to each one's step."""
    slowdowns = [1 + extra_s / run.step_s for run, extra_s in zip(runs, added_s, strict=True)]
    speedups = {}
    for index, point in enumerate(points):
        change = slowdowns[0] / slowdowns[index]
        if not index or is_efficient((point.efficiency or 0) * change, min_efficiency):
            speedups[index] = (point.speedup or 0) * change
    return max(speedups, key=speedups.__getitem__)
