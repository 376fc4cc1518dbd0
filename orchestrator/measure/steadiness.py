"""Notices a timed window that does not stand for the whole run."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from orchestrator.measure.pauses import pauses, without
from orchestrator.spec.note import Note
from orchestrator.spec.report import Step, Timing

FIRST_STEPS = 2  # They hold tracing and lazy set-up, which are no pause.
SHORTEST_S = 0.9  # Any machine's speed wanders within less.
CLEAN_DRIFT, NOISY_DRIFT = 1.04, 1.1


def unsteady_warnings(warmup: Sequence[Step], timed: Timing, paused: set[int]) -> list[Note]:
    """Warn if training paused, in the window or the warm-up, or if its step time kept rising or falling."""
    warnings = []
    steps = without(timed, paused).steps
    paused_in_warmup = len(warmup) > FIRST_STEPS + 1 and pauses([[*warmup[FIRST_STEPS:], *steps]])
    if paused or paused_in_warmup:
        warnings.append(Note("trial.pauses_left_out"))
    if _drifts([step.time_s for step in steps]):
        warnings.append(Note("trial.drifting"))
    return warnings


def _drifts(times_s: Sequence[float]) -> bool:
    """Return whether the times change steadily in one direction, and not as they do on a noisy machine.

    The window is cut into thirds, ordered from fast to slow. Each third's upper quartile must lie below the next one's
    lower quartile, and the medians of the outer two must differ enough: less will do if no two thirds overlap at all.
    """
    size = len(times_s) // 3
    if size < 4 or sum(times_s) <= SHORTEST_S:
        return False
    thirds = [sorted(times_s[start : start + size]) for start in (0, size, 2 * size)]
    if statistics.median(thirds[0]) >= statistics.median(thirds[2]):
        thirds.reverse()
    neighbours = list(pairwise(thirds))
    if not all(faster[size * 3 // 4] < slower[size // 4] for faster, slower in neighbours):
        return False
    disjoint = all(faster[-1] < slower[0] for faster, slower in neighbours)
    least_ratio = CLEAN_DRIFT if disjoint else NOISY_DRIFT
    return statistics.median(thirds[2]) > least_ratio * statistics.median(thirds[0])
