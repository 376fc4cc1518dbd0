"""Charges a whole run's time to lines of source, as the rows of `sites.parquet`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from orchestrator.measure.pauses import MOST_PAUSES
from orchestrator.profiling.anatomy import Anatomy, lines_of
from orchestrator.profiling.recurrence import Weights
from orchestrator.profiling.stacks import INTERVAL_S
from orchestrator.profiling.timeline import JointStep, Timeline
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.line_count import leading_to
from orchestrator.spec.profile import CONTEXT_LINES, Kind, Lines, Place, ProfiledStep, RankProfile, SiteRow

LEAST_SHARE = 0.01  # A line with less of a step is not kept.


def site_rows(
    ranks: Sequence[RankProfile], timeline: Timeline, weights: Mapping[Kind, Weights], whole_s: float
) -> list[SiteRow]:
    """List the costly lines, the collectives, the settings at fault, and the source around all of these."""
    source = {place: text for rank in ranks for place, text in rank.source.items()}
    libraries = set().union(*(rank.libraries for rank in ranks))
    anatomy = Anatomy(ranks, timeline)
    rows = []
    for (place, kind), seconds in _lines(anatomy, timeline, weights).items():
        if place in source and seconds > LEAST_SHARE * whole_s:
            late_rank, in_turns = anatomy.lateness(place)
            row = SiteRow(*place, source[place], kind, seconds, stage=anatomy.stage(place, kind))
            rows.append(row._replace(late_rank=late_rank, in_turns=in_turns))
    origins = leading_to(ranks[0].counts, [(row.file, row.line) for row in rows])
    rows += _collective_rows(ranks[0], source)
    rows += _setting_rows(ranks, source)
    places = {(row.file, row.line) for row in rows} | {count.place for count in origins}
    nearby = {(file, line + offset) for file, line in places for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    rows += [SiteRow(*place, source[place], "context") for place in sorted(nearby & source.keys())]
    return [row._replace(library=row.file in libraries) for row in rows]


def step_stacks(ranks: Sequence[RankProfile]) -> list[Stack]:
    """Return the call tree of an average plain step."""
    return Anatomy(ranks, Timeline(ranks)).stacks()


def _lines(anatomy: Anatomy, timeline: Timeline, weights: Mapping[Kind, Weights]) -> Lines:
    """Return the seconds that each line adds to an average step: in plain steps, and in those with recurring work."""
    samples_s = defaultdict(list)
    for step_lines in anatomy.lines_by_step:
        for (place, kind), seconds in step_lines.items():
            samples_s[place, kind].append(0 if kind in weights else seconds)
    usual_lines = {key: sum(times_s) / len(timeline.plain) for key, times_s in samples_s.items()}

    # Where steps are shorter than a sample or two, every line is seen in few of them, for a whole sample.
    long_s = max((timeline.usual_s + timeline.generation_s) / 2, 3 * INTERVAL_S)
    lines: Lines = defaultdict(float)
    for (place, kind), times_s in samples_s.items():
        # Long work in few steps is a pause, though it was too short for its steps to be left out.
        rare = len(times_s) < MOST_PAUSES * len(timeline.plain) and fmean(times_s) > long_s
        lines[place, "pause" if rare and kind == "compute" else kind] += usual_lines[place, kind]
    for index in set().union(*weights.values()):
        step = timeline.steps[index].ranks[anatomy.last_rank(timeline.steps[index])]
        step_weights = {kind: of_kind[index] for kind, of_kind in weights.items() if index in of_kind}
        _charge_recurring(lines, step, step_weights, usual_lines)
    if not anatomy.samples:
        return lines
    # Generation comes in few steps, and is no pause.
    generating = lines_of(sample for sample in anatomy.samples if sample.phase == "generation")
    for (place, kind), seconds in lines_of(anatomy.samples).items():
        if (place, kind) in generating and kind == "compute":
            lines.pop((place, "pause"), None)
            lines[place, kind] = seconds
    # Only the samples tell what the loader's workers were running while training waited for them.
    loading = {line: seconds for line, seconds in lines_of(anatomy.samples).items() if line[1] == "input"}
    return {line: seconds for line, seconds in lines.items() if line[1] != "input"} | loading


def _charge_recurring(lines: Lines, step: ProfiledStep, weights: Mapping[Kind, float], usual_lines: Lines) -> None:
    """Add one step's validation, checkpoint and pause times to `lines`, each multiplied by its kind's weight.

    Any other line counts as a pause by what it took beyond its usual time, if it took more than twice that.
    """
    for (place, kind), seconds in step.lines.items():
        if kind == "validation":  # The pass was cut short, so its lines are stretched to the whole of it.
            stretch = 1 + step.left_out_s / max(JointStep([step]).validation_s, 1e-9)
            lines[place, kind] += seconds * stretch * weights.get(kind, 0)
        elif kind == "checkpoint":
            lines[place, kind] += seconds * weights.get(kind, 0)
        elif seconds > 2 * usual_lines.get((place, kind), 0):
            excess_s = seconds - usual_lines.get((place, kind), 0)
            restarts_loader = kind == "input" and "loader_start" in weights
            lines[place, "loader_start" if restarts_loader else "pause"] += excess_s * weights.get("pause", 0)


def _collective_rows(rank: RankProfile, source: Mapping[Place, str]) -> list[SiteRow]:
    """Return a row for each line that ran a collective more than once, with its calls and bytes per step."""
    steps = len(rank.steps) - 1
    rows = []
    for (place, operation), (calls, size_bytes) in rank.collectives.items():
        if place in source and calls > 1:
            rows.append(SiteRow(*place, source[place], "collective", 0, operation, calls / steps, size_bytes / steps))
    return rows


def _setting_rows(ranks: Sequence[RankProfile], source: Mapping[Place, str]) -> list[SiteRow]:
    """Give, for each kind of cost, the line that built the object at fault. The lowest rank that knows one decides."""
    places: dict[str, Place] = {}
    for rank in reversed(ranks):
        places |= {kind: place for kind, place in rank.settings.items() if place in source}
    facts = {"input": json.dumps(ranks[0].loader)} if ranks[0].loader else {}
    return [
        SiteRow(*place, source[place], "setting", operation=kind, facts=facts.get(kind))
        for kind, place in places.items()
    ]
