"""Finds the lines of the user's source that a point loses its time in, from the stack samples of its profile."""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from orchestrator.analysis.answers import CurvePoint, WholeRun
from orchestrator.analysis.whole_run import StoredProfile
from orchestrator.diagnosis.repeated_data import repeats_data
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

LEAST_LOSS = 0.02
"""The share of a step that a line must lose against perfect scaling to be named."""
LEAST_WASTE = 0.1
"""A line is also named if it spends over this share of a step on anything but training."""
_TRAINING = ("compute", "backward")
_WORK_OF_SETTING = {
    "loader_start": "loader_start",
    "validation": "validation",
    "checkpoint": "checkpoint",
    "input": "input",
    "dispatch": "input",
    "backward": "backward",
}
"""For each role that a stored setting can have, the kind of site whose time it decides."""
_WHOLE_CAUSE = ("loader_start", "dispatch")
"""The settings that alone cause the time of their kind of site, and so are listed before it."""
_ORDER_BATCHES = ("input", "order")
"""The settings that decide which samples make a batch."""

StoredSite = dict[str, Any]
"""A row of `sites.parquet`."""


class SourceLine(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class ProfiledPoint:
    """A point, with its rows of `whole_run.parquet` and `sites.parquet`."""

    point: CurvePoint
    run: WholeRun
    profile: StoredProfile
    rows: list[StoredSite]

    def shrink(self, baseline: "ProfiledPoint") -> float:
        """Return this point's samples per worker and step over the baseline's: its ideal step over the baseline's."""
        more_samples = self.run.samples_per_step / baseline.run.samples_per_step
        return more_samples * baseline.point.workers / self.point.workers

    def of_kind(self, kind: str) -> list[StoredSite]:
        return [row for row in self.rows if row["kind"] == kind]

    def seconds_by_line(self) -> dict[SourceLine, dict[str, float]]:
        """Return each line's seconds a step by kind, scaled from the profile's pace to that of all the trials."""
        scale = self.run.step_s / (self.profile.step_time_s + self.profile.recurring_s)
        by_line: dict[SourceLine, dict[str, float]] = defaultdict(dict)
        for row in self.rows:
            if cause_of_site(row["kind"]):
                by_line[_line_of(row)][row["kind"]] = row["time_s"] * scale
        return by_line


class _Precedence(IntEnum):
    """Whether a line that configures an object is listed before or after the line that spends the same seconds."""

    AFTER = -1
    PLAIN = 0
    BEFORE = 1


class _Ranked(NamedTuple):
    site: Site
    precedence: _Precedence = _Precedence.PLAIN

    def weight(self) -> tuple[float, float, int]:
        return self.site.saves_s, self.site.time_s, self.precedence


def sites(profiled: ProfiledPoint, baseline: ProfiledPoint) -> tuple[Site, ...]:
    """Return the lines of the user's source in which a point loses or wastes time, the costliest first.

    A line that is as slow on the baseline has a `lost_s` of 0. Where an object's settings are at fault, such as a
    DataLoader's, the line that built it is listed too.
    """
    ranked = _working_lines(profiled, baseline)
    for row in profiled.of_kind("setting"):
        setting = _setting(row, profiled, baseline, ranked)
        if setting:
            ranked.append(setting)
    heaviest_of_line = {(entry.site.file, entry.site.line): entry for entry in sorted(ranked, key=_Ranked.weight)}
    return tuple(entry.site for entry in sorted(heaviest_of_line.values(), key=_Ranked.weight, reverse=True))


def _line_of(row: StoredSite) -> SourceLine:
    return SourceLine(row["file"], row["line"])


def _working_lines(profiled: ProfiledPoint, baseline: ProfiledPoint) -> list[_Ranked]:
    """Return a site for each line that loses over 2% of the step against perfect scaling, or wastes over 10%."""
    code = {_line_of(row): row["code"].strip() for row in profiled.rows}
    on_baseline = baseline.seconds_by_line()
    shrink = profiled.shrink(baseline)
    ranked = []
    for line, seconds in profiled.seconds_by_line().items():
        ideal = {kind: shrink * baseline_s for kind, baseline_s in on_baseline.get(line, {}).items()}
        kind = _blamed_kind(seconds, ideal, profiled.run.step_s)
        if kind is None:
            continue
        time_s = sum(seconds.values())
        ideal_s = sum(ideal.values())
        work = _work(profiled, line, kind, time_s, ideal_s)
        lost_s = max(0.0, time_s - ideal_s)
        saves_s = max(lost_s, sum(spent_s for kind, spent_s in seconds.items() if kind not in _TRAINING))
        ranked.append(_Ranked(Site(*line, code[line], lost_s, work.what, time_s, work.kind, saves_s=saves_s)))
    return ranked


def _blamed_kind(seconds: dict[str, float], ideal: dict[str, float], step_s: float) -> str | None:
    """Return the kind of work that a line loses most in, or else wastes most in. None if neither is worth naming."""
    if sum(seconds.values()) - sum(ideal.values()) > LEAST_LOSS * step_s:
        return max(seconds, key=lambda kind: seconds[kind] - ideal.get(kind, 0))
    waste = {kind: waste_s for kind, waste_s in seconds.items() if kind not in _TRAINING}
    if sum(waste.values()) > LEAST_WASTE * step_s:
        return max(waste, key=waste.__getitem__)
    return None


class _Work(NamedTuple):
    kind: str
    what: Note


def _work(profiled: ProfiledPoint, line: SourceLine, kind: str, time_s: float, ideal_s: float) -> _Work:
    """Return a line's kind of work and a note on it, from the collectives that it calls or else its stack samples."""
    calls = [row for row in profiled.of_kind("collective") if _line_of(row) == line]
    if calls and kind in ("sync", *_TRAINING):
        return _communication(calls)
    if kind == "compute":
        return _Work(kind, Note("sites.computes", time_s=time_s, ideal_s=ideal_s))
    return _Work(kind, Note("sites.spends", kind=kind, time_s=time_s))


def _communication(calls: list[StoredSite]) -> _Work:
    """Describe a line's collective calls. Their kind is `no_sync` if DDP all-reduces several times a step."""
    first = calls[0]
    by_ddp = first["operation"] == "DDP"
    if by_ddp and first["calls"] > 1.5:
        return _Work("no_sync", Note("sites.no_sync", calls=first["calls"], total_bytes=first["bytes"]))
    notes = []
    for row in calls:
        if row["operation"] == "DDP":
            notes.append(Note("sites.gradients", total_bytes=row["bytes"]))
        else:
            notes.append(Note("sites.calls", operation=row["operation"], calls=row["calls"], total_bytes=row["bytes"]))
    return _Work("backward" if by_ddp else "sync", Note("sites.collectives", collectives=tuple(notes)))


def _setting(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint, known: list[_Ranked]) -> _Ranked | None:
    """Return a site for the line that built an object, if the object is at fault. `known` are the sites so far."""
    role = row["operation"]
    if role == "repeated_data":
        return _unsharded_loader(row, profiled, baseline)
    if role == "threads":
        return _too_many_threads(row, profiled, baseline)

    if role in _ORDER_BATCHES and profiled.profile.uneven and known:
        worst = max(known, key=_Ranked.weight).site
        if worst.kind == "compute":
            what = Note("sites.uneven_batches", role=role)
            return _Ranked(
                _site(row, worst.lost_s, what, worst.time_s, "uneven_batches", worst.saves_s), _Precedence.AFTER
            )

    working = [entry for entry in known if entry.site.kind == _WORK_OF_SETTING.get(role)]
    if not working:
        return None
    worst = max(working, key=_Ranked.weight).site
    precedence = _Precedence.BEFORE if role in _WHOLE_CAUSE else _Precedence.AFTER
    what = Note("sites.builds", role=role)
    return _Ranked(_site(row, worst.lost_s, what, worst.time_s, role, worst.saves_s), precedence)


def _unsharded_loader(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint) -> _Ranked | None:
    """Return a site for the loader that `row` builds, if the ranks repeat each other's data. Otherwise None."""
    run = profiled.run
    if not repeats_data(run):
        return None
    passes = max(1 / run.distinct_share, profiled.point.workers / baseline.point.workers)
    lost_s = run.step_s * (1 - 1 / passes)
    return _Ranked(_site(row, lost_s, Note("repeated_data.loader"), run.step_s, "repeated_data"))


def _too_many_threads(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint) -> _Ranked | None:
    """Return a site that blames the step's whole loss on the thread count, or None if the loss is 10% or less.

    Too many threads slow every line alike, so no other line stands out.
    """
    lost_s = profiled.run.step_s - profiled.shrink(baseline) * baseline.run.step_s
    if lost_s <= 5 * LEAST_LOSS * profiled.run.step_s:
        return None
    return _Ranked(_site(row, lost_s, Note("sites.threads"), lost_s, "threads"))


def _site(row: StoredSite, lost_s: float, what: Note, time_s: float, kind: str, saves_s: float = 0) -> Site:
    return Site(row["file"], row["line"], row["code"].strip(), lost_s, what, time_s, kind, saves_s=saves_s or lost_s)
