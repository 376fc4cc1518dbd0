"""Puts the steps of one start's ranks side by side. It reads one rank at a time, so memory does not grow with them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.measure.pauses import PAUSE_S, PAUSE_STEPS
from orchestrator.recording import reading
from orchestrator.recording.starts import Start

NEARBY_STEPS = 31
MOST_WARM_UP_STEPS = 10
WARM_UP = 1.5
"""The steps at the start that take longer than this many usual ones are part of starting up."""
_SUMMED = ("samples", "tokens", "wait_s", "lead_s")
_HIGHEST = ("validation_s", "checkpoint_s", "generation_s", "wait_s", "lead_s", "new_epoch")
_BULKY_FACTS = ("lines", "source", "tree")


@dataclass(frozen=True, eq=False)
class Joined:
    """One start. Its arrays have an entry for each step, whose length is that of the rank with the most steps."""

    start: Start
    facts: dict[int, dict[str, Any]]
    """By rank. `rows` is how many steps its file holds."""
    reference: int
    end_s: np.ndarray
    steps: np.ndarray
    mean: dict[str, np.ndarray]
    highest: dict[str, np.ndarray]

    @property
    def about(self) -> dict[str, Any]:
        return self.facts[self.reference]

    @cached_property
    def time_s(self) -> np.ndarray:
        return np.asarray(np.diff(self.end_s, prepend=self.about.get("first_pass_s", 0.0)))

    @cached_property
    def samples(self) -> np.ndarray:
        """Of all ranks together. Ranks that split one model see the same batch."""
        return np.asarray(self.mean["samples"] * self.replicas)

    @property
    def replicas(self) -> float:
        return float(
            self.start.processes / self.about.get("tensor_parallel", 1) / self.about.get("pipeline_parallel", 1)
        )

    @cached_property
    def checkpoint_s(self) -> np.ndarray:
        """Samples can overshoot, so it is no more than the step took beyond the quicker ones nearby."""
        quick_s = _nearby(self.time_s, 0.25)
        beyond_s = np.maximum(self.time_s - quick_s, 0)
        saves_always = (self.highest["checkpoint_s"] > 0).mean() > 0.5 if len(quick_s) else False
        return np.asarray(np.minimum(self.highest["checkpoint_s"], self.time_s if saves_always else beyond_s))

    @cached_property
    def validation_s(self) -> np.ndarray:
        """A checkpoint that is saved after validation, before training goes on, is not part of it."""
        return np.asarray(np.maximum(np.minimum(self.highest["validation_s"], self.time_s) - self.checkpoint_s, 0))

    @cached_property
    def generation_s(self) -> np.ndarray:
        return np.asarray(np.minimum(self.highest["generation_s"], self.time_s - self.validation_s - self.checkpoint_s))

    @cached_property
    def training_s(self) -> np.ndarray:
        return np.asarray(self.time_s - self.validation_s - self.checkpoint_s - self.generation_s)

    @cached_property
    def usual_s(self) -> np.ndarray:
        """The median of the steps nearby, so that a run that slows down is not taken for one long pause."""
        return _nearby(self.training_s, 0.5)

    @cached_property
    def warm_up(self) -> int:
        """How many steps it took to get up to speed. The first always counts."""
        count = min(1, len(self.end_s))
        usual_s = np.median(self.training_s[1:100]) if len(self.end_s) > 1 else 0
        while count < min(MOST_WARM_UP_STEPS, len(self.end_s) // 2) and self.training_s[count] > WARM_UP * usual_s:
            count += 1
        return count

    @cached_property
    def counted(self) -> np.ndarray:
        """A mask of the steps after the warm-up that no trace slowed. Of collecting and learning, whole cycles."""
        counted = np.arange(len(self.end_s)) >= self.warm_up
        cycle_starts = np.flatnonzero(counted & (self.generation_s > 0))
        if len(cycle_starts) > 1:
            counted[: cycle_starts[0]] = False
            counted[cycle_starts[-1] :] = False
        for facts in self.facts.values():
            for first, last in facts["traced"]:
                counted[first:last] = False
        return counted

    @cached_property
    def paused(self) -> np.ndarray:
        """A mask of the steps that took far longer than usual, by the rule of `measure.pauses`."""
        excess_s = self.training_s - self.usual_s - np.where(self.new_epoch, 0, self.highest["wait_s"])
        return np.asarray(excess_s > np.maximum(PAUSE_S, PAUSE_STEPS * self.usual_s))

    @property
    def new_epoch(self) -> np.ndarray:
        return np.asarray(self.highest["new_epoch"] > 0)

    @cached_property
    def plain(self) -> np.ndarray:
        """A mask of the counted steps that hold only training. If few do, the other work is part of a usual step."""
        unpaused = self.counted & ~self.paused
        plain = unpaused & ~self.new_epoch & (self.validation_s == 0) & (self.checkpoint_s == 0)
        if plain.sum() >= self.counted.sum() / 4:
            return np.asarray(plain)
        return np.asarray(unpaused if unpaused.any() else self.counted)

    def time_of_day(self, since_start_s: Any) -> Any:
        """Convert the reference rank's times to those of `time.time`."""
        return self.about["started_at"] + since_start_s


def join(start: Start) -> Joined:
    facts = {}
    longest = np.zeros(0, reading.STEP)
    reference = min(start.paths)
    sums = {name: np.zeros(0) for name in (*_SUMMED, "ranks")}
    highest = {name: np.zeros(0) for name in _HIGHEST}
    for rank in sorted(start.paths):
        file = reading.read(start.paths[rank])
        steps = file.steps
        facts[rank] = {name: value for name, value in file.facts.items() if name not in _BULKY_FACTS}
        facts[rank]["rows"] = len(steps)
        if len(steps) > len(longest):
            longest, reference = steps, rank
            for columns in (sums, highest):
                for name, column in columns.items():
                    columns[name] = np.pad(column, (0, len(steps) - len(column)))
        sums["ranks"][: len(steps)] += 1
        for name in _SUMMED:
            sums[name][: len(steps)] += steps[name]
        for name in _HIGHEST:
            np.maximum(highest[name][: len(steps)], steps[name], out=highest[name][: len(steps)])
    mean = {name: sums[name] / sums["ranks"] for name in _SUMMED}
    return Joined(start, facts, reference, longest["end_s"].copy(), longest["steps"].astype(int), mean, highest)


def _nearby(values: np.ndarray, quantile: float) -> np.ndarray:
    nearby = pd.Series(values).rolling(NEARBY_STEPS, center=True, min_periods=1)
    return np.asarray(nearby.quantile(quantile, interpolation="lower").to_numpy())
