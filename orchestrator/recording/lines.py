"""What each rank of a start spent its steps on, by line, over the whole start and over parts of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orchestrator.recording import reading
from orchestrator.recording.format import LineRow
from orchestrator.recording.joining import Joined
from orchestrator.spec.profile import Kind, Place

Line = tuple[Place, Kind]
WAITS = ("sync", "backward")
"""The kinds of work in which a rank also waits for the others."""
NEARLY_AS_MUCH = 0.7


class Work(NamedTuple):
    """One rank's usual step, in some part of a start."""

    step_s: float
    lines: dict[Line, float]
    own_s: float
    """The time for which it works and does not wait. On a GPU, that until its first backward pass."""
    error_s: float
    """The standard error of that."""


@dataclass
class Sampled:
    whole: dict[int, Work] = field(default_factory=dict)
    """By rank, like each of the next."""
    parts: list[dict[int, Work]] = field(default_factory=list)
    between_steps: Counter[Line] = field(default_factory=Counter)
    """The most that any rank spent at each line, in all, beyond what usual steps would have."""
    source: dict[Place, str] = field(default_factory=dict)
    rows: dict[LineRow, float] = field(default_factory=dict)
    """The seconds of all ranks."""
    tree: dict[str, Any] | None = None

    def row(self, line: Line) -> LineRow:
        """Return the entry that has most of a line's time."""
        (file, number), kind = line
        rows = [row for row in self.rows if (row.file, row.line, row.kind) == (file, number, kind)]
        return max(rows, key=self.rows.__getitem__, default=LineRow(file, number, kind))

    def culprit(self, seconds: Mapping[Line, float], least_s: float) -> Line | None:
        """Return the line with the most seconds if it has `least_s`, or one that it calls and has nearly as many."""
        most_s = max(seconds.values(), default=0)
        if most_s < least_s:
            return None
        close = [line for line in seconds if seconds[line] >= NEARLY_AS_MUCH * most_s]
        return max(close, key=lambda line: (self.row(line).innermost, seconds[line]))

    def located(self, line: Line | None) -> dict[str, Any]:
        """Return the `file`, `line` and `code` of a finding."""
        if line is None:
            return {}
        place, _ = line
        return {"file": place[0], "line": place[1], "code": self.source.get(place, "").strip() or None}


def sampled(joined: Joined, parts: Sequence[range]) -> Sampled:
    """Read every rank's samples. `parts` are ranges of steps."""
    result = Sampled(parts=[{} for _ in parts])
    spans = [range(joined.warm_up, len(joined.end_s)), *parts]
    steps_s = [_usual_step_s(joined, span) for span in spans]
    for rank, path in sorted(joined.start.paths.items()):
        file = reading.read(path)
        rows = [LineRow(*row) for row in file.facts["lines"]]
        lines: list[Line] = [((row.file, row.line), row.kind) for row in rows]
        totals_s = np.bincount(file.sampled["line"], file.sampled["seconds"], minlength=len(rows)).tolist()
        for row, total_s in zip(rows, totals_s, strict=False):
            result.rows[row] = result.rows.get(row, 0) + total_s
        result.source |= {(name, number): code for name, number, code in file.facts["source"]}
        result.tree = result.tree or file.facts.get("tree")
        for span, step_s, by_rank in zip(spans, steps_s, [result.whole, *result.parts], strict=True):
            work = _work(file, lines, span, step_s, joined.plain)
            if work:
                by_rank[rank] = work
        result.between_steps |= _between_steps(file, lines, result.whole.get(rank), joined.steps.mean())
    return result


def _usual_step_s(joined: Joined, span: range) -> float:
    plain = joined.plain[span.start : span.stop]
    time_s = (joined.training_s + joined.generation_s)[span.start : span.stop]
    return float(time_s[plain].sum() / max(joined.steps[span.start : span.stop][plain].sum(), 1))


def _work(file: reading.RankFile, lines: list[Line], span: range, step_s: float, plain: np.ndarray) -> Work | None:
    """Share `step_s` among the lines as the samples of the windows in `span` do. Return None if there are none."""
    first, count = file.windows["first_step"], file.windows["steps"]
    inside = (first >= span.start) & (first + count <= span.stop)
    if not file.windows["samples"][inside].any():
        inside = (first + count / 2 >= span.start) & (first + count / 2 < span.stop)
    windows = file.windows[inside]
    sampled_s = float(windows["sampled_s"].sum())
    if not sampled_s:
        return None
    seconds = _by_line(file.sampled[inside[file.window_of] & file.sampled["plain"]], lines)
    a_step = {line: line_s * step_s / sampled_s for line, line_s in seconds.items()}

    steps = file.steps[span.start : min(span.stop, len(plain))]
    timed = steps[plain[span.start : span.start + len(steps)] & (steps["lead_s"] > 0)]
    if file.facts.get("gpu") and len(timed):
        lead_s = timed["lead_s"].astype(float) / timed["steps"]
        return Work(step_s, a_step, float(lead_s.mean()), float(lead_s.std() / np.sqrt(len(lead_s))))
    share = 1 - float(windows["waiting_s"].sum()) / sampled_s
    variance = max(share * (1 - share), 0.05) / windows["samples"].sum()
    return Work(step_s, a_step, share * step_s, step_s * float(np.sqrt(variance)))


def _between_steps(file: reading.RankFile, lines: list[Line], usual: Work | None, steps_a_row: float) -> Counter[Line]:
    """Return the seconds of each line in the steps that were not plain, less what so many plain steps take."""
    steps = steps_a_row * float((file.windows["steps"] - file.windows["plain_steps"]).sum())
    excess: Counter[Line] = Counter()
    for line, seconds in _by_line(file.sampled[~file.sampled["plain"]], lines).items():
        usual_s = steps * usual.lines.get(line, 0) if usual else 0
        if seconds > 2 * usual_s:
            excess[line] = seconds - usual_s  # type: ignore[assignment]
    return excess


def _by_line(rows: np.ndarray, lines: list[Line]) -> dict[Line, float]:
    totals = np.bincount(rows["line"], rows["seconds"], minlength=len(lines)).tolist()
    by_line: dict[Line, float] = {}
    for line, seconds in zip(lines, totals, strict=False):
        if seconds:
            by_line[line] = by_line.get(line, 0) + seconds
    return by_line


def growth(before: Mapping[Line, float], after: Mapping[Line, float], with_waits: bool) -> dict[Line, float]:
    """Return by how much each line's time is greater in `after`."""
    return {line: after[line] - before.get(line, 0) for line in after if with_waits or line[1] not in WAITS}
