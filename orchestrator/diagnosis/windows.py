"""Turns a point's diagnostic windows into a ladder of step times, each rung with one more cost than the one below.

A trial times its steps in several windows, each with something taken away:

- `replay` feeds a stored batch, so there is no data loading.
- `apart` turns gradient sync off, so each rank runs at its own pace.
- `apart_replay` does both.
- `solo` runs one rank while the others rest.

The gap between two neighbouring rungs is the cost of what the upper one adds.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from orchestrator.analysis.curves import numbers, texts

RUNGS = {
    "solo": "compute",
    "median": "contention",
    "slowest": "straggler",
    "replay": "communication",
    "train": "input",
}
"""From the bottom, with the cause that each adds. `median` and `slowest` are ranks of `apart_replay`."""


@dataclass(frozen=True, eq=False)
class WindowTimes:
    """One window of one trial. The arrays go by rank."""

    ranks: np.ndarray
    nodes: np.ndarray
    step_s: np.ndarray
    wait_s: np.ndarray
    slowest_s: float
    """The mean step if each had waited for its slowest rank."""


TrialWindows = dict[str, WindowTimes]
_Shape = frozenset[tuple[str, int]]
"""The diagnostic windows that a trial has, each with its number of ranks."""


@dataclass(frozen=True, eq=False)
class Ladder:
    """One point's step times as costs are added one at a time (`RUNGS`), and the windows that they come from.

    Every array has one entry, or row, for each trial. Only trials that ran the same windows are included.
    """

    rounds: np.ndarray
    rungs: dict[str, np.ndarray]
    """Those of `RUNGS` that are known, in order. Without `replay`, the others include input."""
    windows: dict[str, list[WindowTimes]]

    def by_rank(self, window: str, field: Literal["step_s", "wait_s", "slowest_s"] = "step_s") -> np.ndarray:
        """Return one field of a window, with a row for each trial."""
        return np.array([getattr(trial, field) for trial in self.windows[window]])

    @property
    def diagnosed(self) -> bool:
        return any(name != "train" for name in self.windows)

    def input_by_rank(self) -> np.ndarray | None:
        """Return what real data adds to each rank's step when no rank waits for another, or None if unknown."""
        if "apart" not in self.windows:
            return None
        with_data = self.by_rank("apart")
        if "apart_replay" in self.windows:
            without_data = self.by_rank("apart_replay")
            if with_data.shape == without_data.shape:
                return np.asarray(with_data - without_data)
        waits = self.by_rank("apart", "wait_s")
        return None if np.isnan(waits).any() else waits


def read(diagnostics: pd.DataFrame) -> dict[str, TrialWindows]:
    """Return the windows of a `diagnostics` table, by trial id."""
    trial = texts(diagnostics, "trial_id")
    window = texts(diagnostics, "window")
    node = texts(diagnostics, "node")
    rank = np.nan_to_num(numbers(diagnostics, "rank"))
    step_s = numbers(diagnostics, "step_time_s")
    wait_s = numbers(diagnostics, "data_wait_s")
    slowest_s = np.fmax(numbers(diagnostics, "slowest_step_time_s"), step_s)

    timed = np.flatnonzero(step_s > 0)
    timed = timed[np.argsort(rank[timed], kind="stable")]
    by_trial: dict[str, TrialWindows] = {}
    for positions in pd.Series(timed).groupby([trial[timed], window[timed]]).indices.values():
        rows = timed[positions]
        times = WindowTimes(rank[rows].astype(int), node[rows], step_s[rows], wait_s[rows], slowest_s[rows].max())
        by_trial.setdefault(trial[rows[0]], {})[window[rows[0]]] = times
    return by_trial


def ladder(trials: list[TrialWindows], rounds: np.ndarray, step_s: np.ndarray, wait_s: np.ndarray) -> Ladder:
    """Build a point's ladder from its trials. A trial that lacks a window which the others have is left out."""
    shapes = [_shape(trial) for trial in trials]
    usual = _usual_shape(shapes)
    kept = [index for index, shape in enumerate(shapes) if shape >= usual]
    windows = {}
    for name, _ in usual:
        windows[name] = [trials[index][name] for index in kept]
    bare = Ladder(rounds[kept], {}, windows)
    return Ladder(bare.rounds, _rungs(bare, step_s[kept], wait_s[kept]), windows)


def low_median(by_rank: np.ndarray) -> np.ndarray:
    """Return the median over the ranks. Of two it is the lower, so that a straggler does not pass for contention."""
    return np.sort(by_rank, axis=-1)[..., (by_rank.shape[-1] - 1) // 2]


def _shape(trial: TrialWindows) -> _Shape:
    return frozenset((name, len(times.ranks)) for name, times in trial.items() if name != "train")


def _usual_shape(shapes: list[_Shape]) -> _Shape:
    """Choose the set of windows that trials must have to be kept: the largest, preferring one that two trials have."""
    counts = Counter(shapes)
    return max(counts, key=lambda shape: (bool(shape), min(counts[shape], 2), len(shape), counts[shape]))


def _rungs(bare: Ladder, step_s: np.ndarray, wait_s: np.ndarray) -> dict[str, np.ndarray]:
    """Return each trial's step time for every entry of `RUNGS` that the windows of `bare` can give, in that order."""
    rungs = {"train": step_s}
    replay_s = _without_input(bare, step_s, wait_s)
    if replay_s is not None:
        rungs["replay"] = replay_s
        if "solo" in bare.windows:
            rungs["solo"] = bare.by_rank("solo")[:, 0]
    rungs |= _without_sync(bare, step_s, replay_s)
    return {name: rungs[name] for name in RUNGS if name in rungs}


def _without_input(bare: Ladder, step_s: np.ndarray, wait_s: np.ndarray) -> np.ndarray | None:
    """Return each trial's step time without data loading (the `replay` rung), or None if that is unknown.

    It is as timed if batches could be replayed, and otherwise the step less its data loading.
    """
    if "replay" in bare.windows:
        return np.asarray(bare.by_rank("replay").max(axis=1))
    input_s = bare.input_by_rank()
    if input_s is not None:
        return np.asarray(step_s - input_s.max(axis=1))
    if np.isnan(wait_s).any():
        return None
    return np.asarray(step_s - np.minimum(wait_s, step_s))


def _without_sync(bare: Ladder, step_s: np.ndarray, replay_s: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the `median` and the `slowest` rank's step times with gradient sync off, as far as they were timed.

    Data loading is taken out of them, unless `replay_s` is None.
    """
    window = "apart_replay" if "apart_replay" in bare.windows else "apart"
    if window not in bare.windows or (window == "apart_replay" and replay_s is None):
        return {}
    rank_s = bare.by_rank(window)
    slowest_s = bare.by_rank(window, "slowest_s")
    if window == "apart" and replay_s is not None:
        input_s = bare.input_by_rank()
        if input_s is None:
            input_s = (step_s - replay_s)[:, None]
        rank_s = rank_s - input_s
        slowest_s = slowest_s - input_s.max(axis=1)
    waits_for_none = np.allclose(slowest_s, rank_s[:, 0], rtol=1e-3)  # A rehearsed rank has imagined ones to wait for.
    if rank_s.shape[1] == 1 and waits_for_none:
        return {"median": low_median(rank_s)}
    return {"median": low_median(rank_s), "slowest": slowest_s}
