"""Charges a whole run's time to lines of the user's source, as the rows of `sites.parquet`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from orchestrator.measure.pauses import MOST_PAUSES
from orchestrator.profiling.timeline import JointStep, Timeline
from orchestrator.spec.profile import Kind, Lines, Place, ProfiledStep, RankProfile, SiteRow

Weights = dict[int, float]
"""By the index of a step: the seconds that one second of its recurring work adds to every step of the run."""

LATE_S, LATE_SHARE = 0.008, 0.1  # A rank is late if it works longer than rank 0 by more than both.
LEAST_SHARE = 0.01  # A line with less of a step is not kept.
CONTEXT_LINES = 2


def site_rows(
    ranks: Sequence[RankProfile], timeline: Timeline, weights: Mapping[Kind, Weights], whole_s: float
) -> list[SiteRow]:
    """List the costly lines, the collectives, the settings at fault, and the source around all of these."""
    source = {place: text for rank in ranks for place, text in rank.source.items()}
    lines = _with_loader_lines(_lines(timeline, weights), ranks)
    rows = []
    for (place, kind), seconds in lines.items():
        if place in source and seconds > LEAST_SHARE * whole_s:
            rows.append(SiteRow(*place, source[place], kind, seconds))
    rows += _collective_rows(ranks[0], source)
    rows += _setting_rows(ranks, source)
    nearby = {(row.file, row.line + offset) for row in rows for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    return rows + [SiteRow(*place, source[place], "context") for place in sorted(nearby & source.keys())]


def _lines(timeline: Timeline, weights: Mapping[Kind, Weights]) -> Lines:
    """Return the seconds that each line adds to an average step: in plain steps, and in those with recurring work."""
    samples_s = defaultdict(list)
    for index in timeline.plain:
        for (place, kind), seconds in _last_to_arrive(timeline.steps[index], timeline.usual_s).lines.items():
            samples_s[place, kind].append(0 if kind in weights else seconds)
    usual_lines = {key: sum(times_s) / len(timeline.plain) for key, times_s in samples_s.items()}

    lines: Lines = defaultdict(float)
    for (place, kind), times_s in samples_s.items():
        # Long work in few steps is a pause, though it was too short for its steps to be left out.
        rare = len(times_s) < MOST_PAUSES * len(timeline.plain) and fmean(times_s) > timeline.usual_s / 2
        lines[place, "pause" if rare and kind == "compute" else kind] += usual_lines[place, kind]
    for index in set().union(*weights.values()):
        step = _last_to_arrive(timeline.steps[index], timeline.usual_s)
        step_weights = {kind: of_kind[index] for kind, of_kind in weights.items() if index in of_kind}
        _charge_recurring(lines, step, step_weights, usual_lines)
    return lines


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


def _last_to_arrive(step: JointStep, usual_s: float) -> ProfiledStep:
    """Return the step as seen by the rank that worked longest outside collectives, or by rank 0 if none stands out."""
    busy_s = []
    for rank in step.ranks:
        syncing_s = sum(seconds for (_, kind), seconds in rank.lines.items() if kind in ("sync", "backward"))
        busy_s.append(rank.wall_s - syncing_s)
    if max(busy_s) - busy_s[0] > max(LATE_S, LATE_SHARE * usual_s):
        return step.ranks[busy_s.index(max(busy_s))]
    return step.ranks[0]


def _with_loader_lines(lines: Lines, ranks: Sequence[RankProfile]) -> Lines:
    """Move the wait for data to the lines that the loader's worker processes were running meanwhile, if it has any."""
    in_loaders = max((rank.in_loaders for rank in ranks), key=lambda loader_lines: sum(loader_lines.values()))
    if not in_loaders:
        return lines
    wait_s = sum(seconds for (_, kind), seconds in lines.items() if kind == "input")
    others = {(place, kind): seconds for (place, kind), seconds in lines.items() if kind != "input"}
    # A sample is charged to a line and to its caller, so the costliest line, and not the sum, is the whole.
    whole_s = max(in_loaders.values())
    return others | {key: wait_s * seconds / whole_s for key, seconds in in_loaders.items()}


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
    return [SiteRow(*place, source[place], "setting", operation=kind) for kind, place in places.items()]
