"""Adds to a rehearsed step the time that real ranks would wait for the slowest of them.

Rank 0's own steps show how much a step varies. The other ranks' steps are taken to be independent draws from those,
so a step of N ranks lasts as long as the longest of N draws. What recurs with a fixed period, such as logging in
every fifth step, happens on all ranks at once, and makes nobody wait.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from orchestrator.spec.result import TimeResult, WindowRow

Timed = TypeVar("Timed", bound=TimeResult)

_LEFT_BY_A_PERIOD = 0.25
"""Steps have a period if it leaves less than this share of their variance unexplained."""
_LONGEST_PERIOD = 100


class Wait(NamedTuple):
    """The seconds that a step waits for its slowest rank, and by how many that may be off."""

    seconds: float
    error_s: float


def wait_for_slowest(step_times_s: Sequence[float], replicas: int) -> Wait:
    """Estimate the wait in a step of so many replicas, from one rank's consecutive step times.

    The longest step may be a stall of this machine. So it counts only towards the error.
    """
    deviations = np.sort(_without_period(np.array(step_times_s)))
    if replicas < 2 or len(deviations) < 3:
        return Wait(0.0, 0.0)
    seconds = _longest_of(np.minimum(deviations, deviations[-2]), replicas)
    with_longest_s = _longest_of(deviations, replicas)
    return Wait(seconds, math.hypot(seconds / 2, with_longest_s - seconds))


def with_waiting(result: Timed) -> Timed:
    """Return a rehearsed trial, and each of its further repeats, slowed by the wait for the slowest rank."""
    measured = result.measured
    if not measured:
        return result
    wait = wait_for_slowest([step.step_time_s for step in result.steps if not step.warmup], measured.replicas or 1)
    step_s = measured.step_time_s + wait.seconds
    slowdown = step_s / measured.step_time_s
    measured = replace(
        measured,
        step_time_s=step_s,
        samples_per_s=measured.samples_per_s / slowdown,
        tokens_per_s=measured.tokens_per_s and measured.tokens_per_s / slowdown,
        link_error=math.hypot((measured.link_error or 0) / slowdown, math.log1p(wait.error_s / step_s)),
    )
    windows = [_window_with(row, wait.seconds) for row in result.diagnostics]
    return replace(result, measured=measured, diagnostics=windows, more=[with_waiting(each) for each in result.more])


def _window_with(row: WindowRow, wait_s: float) -> WindowRow:
    """Add the wait to a diagnostic window. Ranks that do not sync keep their own pace, but have a slowest one."""
    if row.window == "solo":
        return row
    row = row._replace(slowest_step_time_s=row.slowest_step_time_s + wait_s)
    return row if row.window.startswith("apart") else row._replace(step_time_s=row.step_time_s + wait_s)


def _longest_of(ascending: np.ndarray, draws: int) -> float:
    """Return by how much the largest of so many draws from these values exceeds their mean, on average."""
    chance_of_none_above = (np.arange(len(ascending) + 1) / len(ascending)) ** draws
    return max(0.0, float(np.diff(chance_of_none_above) @ ascending - ascending.mean()))


def _without_period(times_s: np.ndarray) -> np.ndarray:
    """Return each step's deviation from the mean of its place in the shortest period, or else the times as they are."""
    count = len(times_s)
    for period in range(2, min(count // 3, _LONGEST_PERIOD) + 1):
        place = np.arange(count) % period
        deviations = times_s - (np.bincount(place, times_s) / np.bincount(place))[place]
        if deviations @ deviations / (count - period) < _LEFT_BY_A_PERIOD * times_s.var(ddof=1):
            return np.asarray(deviations)
    return times_s
