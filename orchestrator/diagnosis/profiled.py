"""A point with all that its profile stored."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestrator.analysis.answers import CurvePoint, WholeRun
from orchestrator.analysis.stored_profile import StoredProfile
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.line_count import LineCount, Place

StoredSite = dict[str, Any]
"""A row of `sites.parquet`, with None for what is unknown."""


def place_of(row: StoredSite) -> Place:
    return row["file"], row["line"]


@dataclass(frozen=True)
class ProfiledPoint:
    """A point, with its rows of `whole_run.parquet`, `sites.parquet`, `stacks.parquet` and `line_counts.parquet`."""

    point: CurvePoint
    run: WholeRun
    profile: StoredProfile
    rows: list[StoredSite]
    stacks: list[Stack] = field(default_factory=list)
    counts: dict[Place, LineCount] = field(default_factory=dict)
    on_gpu: bool = False

    def shrink(self, baseline: "ProfiledPoint") -> float:
        """Return this point's samples per worker and step over the baseline's: its ideal step over the baseline's."""
        more_samples = self.run.samples_per_step / baseline.run.samples_per_step
        return more_samples * baseline.point.workers / self.point.workers

    def of_kind(self, kind: str) -> list[StoredSite]:
        return [row for row in self.rows if row["kind"] == kind]

    def row(self, place: Place, kind: str) -> StoredSite:
        """Return the row for one kind of work on a line, or an empty one."""
        return next((row for row in self.of_kind(kind) if place_of(row) == place), {})

    def code(self, place: Place) -> str:
        return next((row["code"].strip() for row in self.rows if place_of(row) == place), "")

    def is_library(self, file: str | None) -> bool:
        return any(row["file"] == file and row.get("library") for row in self.rows)

    def has_setting(self, role: str) -> bool:
        return any(row["operation"] == role for row in self.of_kind("setting"))

    @cached_property
    def loader(self) -> dict[str, Any]:
        """The settings of the training loader, as far as they are known."""
        return next((json.loads(row["facts"]) for row in self.of_kind("setting") if row.get("facts")), {})

    @cached_property
    def seconds_by_line(self) -> dict[Place, dict[str, float]]:
        """Each line's seconds a step by kind, scaled from the profile's pace to that of all the trials.

        Work between steps was timed by the profile alone. It keeps its seconds, up to those of its cause in the table.
        """
        in_table_s = self.profile.recurring_by_cause if self.profile.work is not None else {}
        scale = self.run.step_s / (self.profile.step_time_s + self.profile.recurring_s)
        if in_table_s:
            scale = (self.run.step_s - self.profile.recurring_s) / self.profile.step_time_s
        by_line: dict[Place, dict[str, float]] = defaultdict(dict)
        for row in self.rows:
            if row["kind"] in in_table_s and row["kind"] != "pause":  # Light pauses are part of the steady step.
                by_line[place_of(row)][row["kind"]] = min(row["time_s"], in_table_s[row["kind"]])
            elif row["kind"] in in_table_s:
                by_line[place_of(row)][row["kind"]] = row["time_s"]
            elif cause_of_site(row["kind"]):
                by_line[place_of(row)][row["kind"]] = row["time_s"] * scale
        return dict(by_line)

    def ideal_seconds(self, place: Place, baseline: "ProfiledPoint") -> dict[str, float]:
        """Return a line's seconds by kind under perfect scaling."""
        shrink = self.shrink(baseline)
        return {kind: shrink * seconds for kind, seconds in baseline.seconds_by_line.get(place, {}).items()}

    def lost_s(self, place: Place, baseline: "ProfiledPoint") -> float:
        ideal_s = sum(self.ideal_seconds(place, baseline).values())
        return max(0.0, sum(self.seconds_by_line.get(place, {}).values()) - ideal_s)
