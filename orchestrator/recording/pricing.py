"""What a recorded run's steps cost, with all that recurs between them.

Nothing was cut short, so a kind of work costs its total over the steps. Only the ends need care: the first step holds
start-up, and counts as a usual one, and the work that follows the last step is part of the last period.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.recording.joining import Joined
from orchestrator.spec.causes import RECURRING

LEAST_EXCESS = 0.5
"""An epoch's first step counts as holding more work only if it takes this share of a usual step longer."""


@dataclass
class Price:
    """Totals over one start, or over several."""

    totals: Counter[str] = field(default_factory=Counter)
    """By recurring cause, and `steps`, `samples`, `tokens`, `whole_s`, `steady_s` and that one's parts."""
    times: Counter[str] = field(default_factory=Counter)
    """How often each recurring cause occurred."""
    gaps: dict[str, list[int]] = field(default_factory=dict)
    """For each recurring cause and for `epoch`, the steps from one occurrence to the next."""

    def a_step(self, name: str) -> float:
        return float(self.totals[name] / self.totals["steps"])

    def period(self, name: str) -> float | None:
        gaps = self.gaps.get(name)
        return float(np.median(gaps)) if gaps else None


def total(prices: Sequence[Price]) -> Price:
    summed = Price()
    for one in prices:
        summed.totals.update(one.totals)
        summed.times.update(one.times)
        for name, gaps in one.gaps.items():
            summed.gaps.setdefault(name, []).extend(gaps)
    return summed


def price(joined: Joined) -> Price:
    """Price one start. The result is empty if it had no step after the warm-up."""
    counted, plain = joined.counted, joined.plain
    if not counted.any():
        return Price()
    steps = joined.steps
    usual_s = joined.training_s[plain].sum() / steps[plain].sum()
    generation_s = joined.generation_s[counted].sum() / steps[counted].sum()
    work_s = _work_between_steps(joined)
    ends_s = _work_at_the_ends(joined, work_s)

    # A step that is left out is taken to have been a usual one, so that the periods stay as they were.
    all_steps = int(steps.sum())
    left_out_s = steps[~counted].sum() * (usual_s + generation_s)
    scale = all_steps / steps[counted].sum()
    totals: dict[str, float] = {
        "steps": all_steps,
        "samples": _total_count(joined.samples, counted, scale),
        "tokens": _total_count(joined.mean["tokens"] * joined.replicas, counted, scale),
        "steady_s": all_steps * (usual_s + generation_s),
        "generation_s": all_steps * generation_s,
        "straggler_s": all_steps * (joined.highest["lead_s"] - joined.mean["lead_s"])[plain].sum() / steps[plain].sum(),
        "wait_s": all_steps * joined.mean["wait_s"][plain].sum() / steps[plain].sum(),
        "whole_s": joined.time_s[counted].sum() + left_out_s + sum(ends_s.values()),
    }
    result = Price()
    steps_before = np.cumsum(steps) - steps
    for cause in RECURRING:
        each_s = work_s.get(cause.name, np.zeros(0))
        occurred = steps_before[np.flatnonzero(each_s)].tolist()
        if ends_s.get(cause.name):
            occurred = [0, *occurred] if cause.name == "loader_start" else [*occurred, all_steps]
        totals[cause.name] = each_s.sum() + ends_s.get(cause.name, 0)
        result.times[cause.name] = len(occurred)
        result.gaps[cause.name] = np.diff(occurred).tolist()
    result.gaps["epoch"] = np.diff(steps_before[joined.new_epoch]).tolist()
    result.totals.update(totals)
    return result


def _total_count(counts: np.ndarray, counted: np.ndarray, scale: float) -> float:
    """Return the samples or tokens of all steps. If the hooks missed those of a first step, estimate them."""
    return float(counts.sum() if counts[~counted].all() else counts[counted].sum() * scale)


def _work_between_steps(joined: Joined) -> dict[str, np.ndarray]:
    """Return, for each recurring cause, the seconds that it took in each counted step."""
    excess_s = np.maximum(joined.training_s - joined.usual_s, 0)
    is_long = excess_s > LEAST_EXCESS * joined.usual_s
    excess_s = np.where(joined.counted & ~joined.plain & is_long & (joined.paused | joined.new_epoch), excess_s, 0)
    extra_wait_s = joined.highest["wait_s"] - np.median(joined.highest["wait_s"][joined.plain])
    loader_start_s = np.where(joined.new_epoch, np.clip(extra_wait_s, 0, excess_s), 0)
    return {
        "validation": joined.validation_s * joined.counted,
        "checkpoint": joined.checkpoint_s * joined.counted,
        "loader_start": _unless_slight(loader_start_s, joined),
        "pause": _unless_slight(excess_s - loader_start_s, joined),
    }


def _unless_slight(seconds: np.ndarray, joined: Joined) -> np.ndarray:
    return np.where(seconds > LEAST_EXCESS * joined.usual_s, seconds, 0)


def _work_at_the_ends(joined: Joined, work_s: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the first epoch's start of the loader, and the validation, saving and pause after the last step.

    With only one epoch, the first is start-up. The others count for no more than they did between steps, since a final
    test or export may be far larger.
    """
    ends_s = {}
    first_wait_s = joined.highest["wait_s"][0] - np.median(joined.highest["wait_s"][joined.plain])
    if (joined.new_epoch & joined.counted).any() and first_wait_s > LEAST_EXCESS * joined.usual_s[-1]:
        ends_s["loader_start"] = first_wait_s
    endings = [facts["end"] for facts in joined.facts.values() if "end" in facts]
    if not endings or any(ending["failed"] for ending in endings):
        return ends_s

    # A host that was ahead of its GPU spent some of that time waiting for the last steps.
    on_gpu = joined.about.get("gpu") and "end" in joined.about
    left_s = joined.about["end"]["at_s"] - joined.end_s[-1] if on_gpu else np.inf
    for cause in ("checkpoint", "validation", "pause"):
        seconds = min(max(ending[f"{cause}_s"] for ending in endings), left_s)
        if seconds > LEAST_EXCESS * joined.usual_s[-1]:
            ends_s[cause] = min(seconds, work_s[cause].max()) if work_s[cause].any() else seconds
    return ends_s
