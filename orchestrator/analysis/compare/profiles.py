"""What the two runs' profiles add to a comparison: the line that got slower, and work between steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from orchestrator.analysis.compare.matches import Match
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

_WORTH_TELLING = 0.1
"""The share by which a step, or a ratio, must change to be reported."""


@dataclass(frozen=True)
class SlowerLine:
    """A line of the user's that takes longer. Times are for a step, with recurring work spread over its period."""

    workers: int
    file: str
    line: int
    code: str
    before_s: float
    after_s: float


class _WholeRunRatio(NamedTuple):
    workers: int
    steady: float
    """The ratio of the steady steps' throughputs."""
    factor: float
    """The whole run's ratio is the steady one times this."""


def recurring_work(before: Tables, after: Tables, matches: list[Match]) -> list[Note]:
    """Return a warning if counting validation, checkpoints and pauses would change a point's ratio by 10% or more.

    It names only the point where the change is largest.
    """
    old_slowdowns = _slowdowns(before)
    new_slowdowns = _slowdowns(after)
    ratios = []
    for match in matches:
        old = old_slowdowns.get(match.before.point_id, 0)
        new = new_slowdowns.get(match.after.point_id, 0)
        if match.ratio and old > 0 and new > 0:
            ratios.append(_WholeRunRatio(match.after.workers, match.ratio.value, old / new))
    worst = max(ratios, key=lambda ratio: abs(math.log(ratio.factor)), default=None)
    if worst is None or 1 / (1 + _WORTH_TELLING) < worst.factor < 1 + _WORTH_TELLING:
        return []
    note = Note(
        "compare.whole_run_differs",
        workers=worst.workers,
        noun=after.worker_noun,
        steady=worst.steady,
        whole_run=worst.steady * worst.factor,
    )
    return [note]


def _slowdowns(tables: Tables) -> dict[str | None, float]:
    """Return, by point id, how many times longer the whole run takes than its steps alone."""
    runs = tables.whole_runs
    return dict(zip(runs["point_id"], 1 + runs["recurring_s"] / runs["step_time_s"], strict=True))


def slower_lines(before: Tables, after: Tables, matches: list[Match]) -> tuple[SlowerLine, ...]:
    """Return, for each matched point, the line of source whose time grew most, if by more than a tenth of a step."""
    lines = []
    for match in matches:
        old_sites = before.sites[before.sites["point_id"] == match.before.point_id]
        new_sites = after.sites[after.sites["point_id"] == match.after.point_id]
        line = _grown_most(old_sites, new_sites, match.after.workers)
        if line:
            lines.append(line)
    return tuple(lines)


def _grown_most(old_sites: pd.DataFrame, new_sites: pd.DataFrame, workers: int) -> SlowerLine | None:
    if old_sites.empty or new_sites.empty:
        return None
    old_times = _time_by_line(old_sites)
    new_times = _time_by_line(new_sites)
    file, code = new_times.sub(old_times, fill_value=0).idxmax()
    before_s = float(old_times.get((file, code), 0))
    after_s = float(new_times.get((file, code), 0))
    if after_s - before_s <= _WORTH_TELLING * old_times.sum():
        return None
    # The same text can stand on several lines. The costliest of them is named.
    same_text = new_sites[(new_sites["file"] == file) & (new_sites["code"].str.strip() == code)]
    line = int(same_text["line"].iloc[same_text["time_s"].argmax()])
    return SlowerLine(workers, file, line, code, before_s, after_s)


def _time_by_line(sites: pd.DataFrame) -> pd.Series:
    """Sum the time by file and line text. Line numbers will not do, since edits move lines."""
    return sites.groupby([sites["file"], sites["code"].str.strip()])["time_s"].sum()
