"""A point's profile as the analysis reads it, and the rule that all points of a curve are priced for the same work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from orchestrator.analysis.answers import Curve
from orchestrator.results.tables import with_none
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.note import Note
from orchestrator.spec.recurring import Unseen, Work, unseen_from, work_from

RECURRING_ERROR = 0.1
"""The relative error of recurring work in a row that does not list its pieces."""
PERIODS_TO_SEE = 2.2
"""Work that only its gaps give a period to must be seen twice."""
LEAST_SHARE = 0.01
"""Work that takes less of a step may be priced at one point and missed at another."""


@dataclass(frozen=True)
class Doubt:
    """Work that may be part of a point's run, and that its figures leave out."""

    most_s: float
    """The most that it would add to a step."""
    note: Note


@dataclass(frozen=True)
class StoredProfile:
    """A point's row of `whole_run.parquet`. Its times are seconds a step."""

    steps: int
    step_time_s: float
    recurring_s: float
    recurring_by_cause: dict[str, float]
    uneven: bool
    """Whether the steps differ much in length."""
    drift: float | None
    epoch_steps: float | None
    checkpoint_bytes: int | None
    work: tuple[Work, ...] | None = None
    """The pieces of the recurring work, if the row lists them."""
    unseen: tuple[Unseen, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    stalls_s: float | None = None
    """What its few longest steps add to `step_time_s`, if the row says."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "StoredProfile":
        steps = row["watched_steps"]
        work = work_from(row["work"]) if row.get("work") else None
        once = [piece for piece in work or () if piece.basis == "once"]
        return cls(
            steps=steps,
            step_time_s=row["step_time_s"],
            recurring_s=row["recurring_s"],
            recurring_by_cause={cause.name: row.get(f"{cause.part}_s") or 0.0 for cause in RECURRING},
            uneven=bool(row.get("uneven")),
            drift=row.get("drift"),
            epoch_steps=row.get("epoch_steps"),
            checkpoint_bytes=row.get("checkpoint_bytes"),
            work=work,
            stalls_s=row.get("stalls_s"),
            unseen=unseen_from(row.get("unseen")),
            doubts=tuple(Doubt(piece.step_s, Note("unseen.once", work=_told(piece), steps=steps)) for piece in once),
        )

    def error_s(self, cause: str | None = None) -> float:
        """Return half the width of the 95% interval of the recurring work, or of that of one cause."""
        if self.work is None:
            return RECURRING_ERROR * max(0.0, self.recurring_by_cause[cause] if cause else self.recurring_s)
        return math.hypot(*(piece.error_s for piece in self.work if cause in (None, piece.kind)))

    @property
    def unpriced(self) -> tuple[Note, ...]:
        """A note for each piece of work that is known, or suspected, and that the figures leave out."""
        never = [Note("unseen.never_ran", **branch._asdict(), steps=self.steps) for branch in self.unseen]
        return tuple(dict.fromkeys([*never, *(doubt.note for doubt in self.doubts)]))

    def has_missed(self, piece: Work, other: "StoredProfile") -> bool:
        """Return whether this profile did not look far enough to price a piece of another's work."""
        if self.work is None or piece.step_s <= LEAST_SHARE * other.step_time_s:
            return False
        if piece.basis == "once":
            return self.steps < piece.period and not self._has("once", piece.kind)
        if any(branch[:2] == (piece.file, piece.line) for branch in self.unseen):
            return True
        if piece.basis == "gaps":
            seen_as_often = self._has("gaps", piece.kind) or self._has("epoch", piece.kind)
            return not seen_as_often and (self.steps < PERIODS_TO_SEE * piece.period or self._has("once", piece.kind))
        return piece.basis == "epoch" and not any(mine.basis == "epoch" for mine in self.work)

    def steps_to_see(self, other: "StoredProfile", more_workers: float) -> list[float]:
        """Return the steps that would reach each piece of the other's work that this profile has missed.

        The other point has `more_workers` times as many workers, and its epochs may be that much shorter.
        """
        missed = [piece for piece in other.work or () if self.has_missed(piece, other)]
        periods = [piece.period for piece in missed if piece.basis == "gaps"]
        periods += [piece.period * max(1.0, more_workers) for piece in missed if piece.basis == "epoch"]
        return [PERIODS_TO_SEE * period for period in periods]

    def _has(self, basis: str, kind: str) -> bool:
        least_s = LEAST_SHARE * self.step_time_s
        return any(mine[:2] == (kind, basis) and mine.step_s > least_s / 2 for mine in self.work or ())


def stored_profiles(whole_runs: pd.DataFrame) -> dict[str, StoredProfile]:
    """Return the profiles of a `whole_run` table, by point id."""
    return {row["point_id"]: StoredProfile.from_row(row) for row in with_none(whole_runs).to_dict("records")}


def priced_alike(profiles: Mapping[str, StoredProfile], curves: Sequence[Curve]) -> dict[str, StoredProfile]:
    """Return the profiles, less the work that any other point of the same curve has missed.

    A point that alone pays for its validation would look slower than it is. Such work becomes a doubt at every point.
    """
    alike = dict(profiles)
    for curve in curves if profiles else ():
        ids = {point.point_id: point.workers for point in curve.measured if point.point_id in profiles}
        for point_id, workers in ids.items():
            profile = profiles[str(point_id)]
            for piece in profile.work or ():
                missing = [str(other) for other in ids if other != point_id]
                missing = [other for other in missing if profiles[other].has_missed(piece, profile)]
                note = Note("unseen.at_one_point", work=_told(piece), workers=workers)
                for other in missing:
                    # It may take as long there, or as large a share of the run.
                    most_s = piece.step_s * max(1.0, profiles[other].step_time_s / profile.step_time_s)
                    alike[other] = _with_doubt(alike[other], Doubt(most_s, note))
                if missing and piece.basis != "once":
                    alike[str(point_id)] = _with_doubt(_without(alike[str(point_id)], piece), Doubt(piece.step_s, note))
    return alike


def _without(profile: StoredProfile, piece: Work) -> StoredProfile:
    by_cause = profile.recurring_by_cause
    return replace(
        profile,
        recurring_s=profile.recurring_s - piece.step_s,
        recurring_by_cause=by_cause | {piece.kind: max(0.0, by_cause[piece.kind] - piece.step_s)},
        work=tuple(other for other in profile.work or () if other is not piece),
    )


def _with_doubt(profile: StoredProfile, doubt: Doubt) -> StoredProfile:
    """Add a doubt, unless another point has raised a larger one about the same line or kind of work."""

    def subject(one: Doubt) -> tuple[Any, ...]:
        return tuple(one.note["work"][name] for name in ("kind", "file", "line"))

    same = [other for other in profile.doubts if subject(other) == subject(doubt)]
    others = [other for other in profile.doubts if other not in same]
    return replace(profile, doubts=(*others, max([*same, doubt], key=lambda one: one.most_s)))


def _told(piece: Work) -> Note:
    return Note("unseen.work", kind=piece.kind, seconds=piece.seconds, file=piece.file, line=piece.line)
