"""From a point's diagnostic windows to a ladder of step times, each rung with one more cost than the one below."""

from collections import Counter
from dataclasses import dataclass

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
"""From the bottom, with the cost that each adds. `median` and `slowest` are ranks of `apart_replay`."""


@dataclass(frozen=True, eq=False)
class Window:
    """One window of one trial. The arrays go by rank."""

    ranks: np.ndarray
    nodes: np.ndarray
    step_s: np.ndarray
    wait_s: np.ndarray
    slowest_s: float


@dataclass(frozen=True, eq=False)
class Ladder:
    """The trials of one point that ran the same windows. Every array has one entry, or row, for each."""

    rounds: np.ndarray
    rungs: dict[str, np.ndarray]
    """Those of `RUNGS` that are known, in order. Without `replay`, the others include input."""
    windows: dict[str, list[Window]]

    def by_rank(self, window: str, field: str = "step_s") -> np.ndarray:
        return np.array([getattr(trial, field) for trial in self.windows[window]])

    @property
    def diagnosed(self) -> bool:
        return any(name != "train" for name in self.windows)

    def input_by_rank(self) -> np.ndarray | None:
        """What real data adds to each rank's step when no rank waits for another."""
        if "apart" not in self.windows:
            return None
        if "apart_replay" in self.windows and self.by_rank("apart").shape == self.by_rank("apart_replay").shape:
            return np.asarray(self.by_rank("apart") - self.by_rank("apart_replay"))
        waits = self.by_rank("apart", "wait_s")
        return None if np.isnan(waits).any() else waits


def read(diagnostics: pd.DataFrame) -> dict[str, dict[str, Window]]:
    """By trial, then by window."""
    trial, window, node = (texts(diagnostics, name) for name in ("trial_id", "window", "node"))
    step, wait = numbers(diagnostics, "step_time_s"), numbers(diagnostics, "data_wait_s")
    rank, slowest = np.nan_to_num(numbers(diagnostics, "rank")), numbers(diagnostics, "slowest_step_time_s")
    longest, rows = np.fmax(slowest, step), np.flatnonzero(step > 0)
    rows = rows[np.argsort(rank[rows], kind="stable")]
    found: dict[str, dict[str, Window]] = {}
    for at in pd.Series(rows).groupby([trial[rows], window[rows]]).indices.values():
        own = rows[at]
        made = Window(rank[own].astype(int), node[own], step[own], wait[own], float(longest[own].max()))
        found.setdefault(trial[own[0]], {})[window[own[0]]] = made
    return found


def ladder(trials: list[dict[str, Window]], rounds: np.ndarray, step_s: np.ndarray, wait_s: np.ndarray) -> Ladder:
    """A trial that lacks a window which most of the others have is left out."""
    shapes = [frozenset((name, len(w.ranks)) for name, w in trial.items() if name != "train") for trial in trials]
    counts = Counter(shapes)
    usual = max(counts, key=lambda shape: (bool(shape), min(counts[shape], 2), len(shape), counts[shape]))
    kept = [index for index, shape in enumerate(shapes) if shape >= usual]
    windows = {name: [trials[index][name] for index in kept] for name, _ in usual}
    step_s, wait_s = step_s[kept], wait_s[kept]
    made = Ladder(rounds[kept], {}, windows)

    input_s = made.input_by_rank()
    rungs = {"train": step_s}
    if "replay" in windows:
        rungs["replay"] = made.by_rank("replay").max(axis=1)
    elif input_s is not None:
        rungs["replay"] = step_s - input_s.max(axis=1)
    elif not np.isnan(wait_s).any():
        rungs["replay"] = step_s - np.minimum(wait_s, step_s)

    if source := next((name for name in ("apart_replay", "apart") if name in windows), None):
        steps, slowest = made.by_rank(source), made.by_rank(source, "slowest_s")
        if source == "apart" and "replay" in rungs:
            spent = (step_s - rungs["replay"])[:, None] if input_s is None else input_s
            steps, slowest = steps - spent, slowest - spent.max(axis=1)
        if source == "apart" or "replay" in rungs:
            rungs["median"] = low_median(steps)
            if steps.shape[1] > 1:
                rungs["slowest"] = slowest
    if "solo" in windows and "replay" in rungs:
        rungs["solo"] = made.by_rank("solo")[:, 0]
    return Ladder(made.rounds, {name: rungs[name] for name in RUNGS if name in rungs}, windows)


def low_median(by_rank: np.ndarray) -> np.ndarray:
    """Of two ranks the lower, so that one straggler does not pass for contention."""
    return np.sort(by_rank, axis=-1)[..., (by_rank.shape[-1] - 1) // 2]
