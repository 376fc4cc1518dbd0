"""Fills the tables that a sweep gets from a point's profile: the whole run, the sites and the call tree."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError
from orchestrator.recording import format, pricing
from orchestrator.recording.runs import Run
from orchestrator.results.blame import site_row, stack_row
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.note import Word
from orchestrator.spec.profile import CONTEXT_LINES, SiteRow
from orchestrator.spec.site import Site
from orchestrator.traces.verdict import analyze

Row = dict[str, Any]
LEAST_SHARE = 0.01
_OTHER_STACKS = (Frame("(rarer stacks)", "", 0, True),)


@dataclass
class Profiled:
    whole_runs: list[Row] = field(default_factory=list)
    sites: list[Row] = field(default_factory=list)
    stacks: list[Row] = field(default_factory=list)
    blamed: list[Row] = field(default_factory=list)


def profiled(runs_by_point: Mapping[str, Sequence[Run]], word: Word) -> Profiled:
    """Return each point's rows. Its recurring work is that of all its runs, and its lines are the longest run's."""
    rows = Profiled()
    for point_id, runs in runs_by_point.items():
        priced = [run for run in runs if run.price.totals]
        if not priced:
            continue
        key = {"point_id": point_id}
        longest = max(priced, key=lambda run: run.steps)
        rows.whole_runs.append(key | _whole_run(pricing.total([run.price for run in priced])))
        rows.sites += [key | row._asdict() for row in _sites(longest)]
        rows.stacks += [stack_row(point_id, stack) for stack in _stacks(longest)]
        rows.blamed += [site_row(point_id, site, word) for site in _traced_sites(longest)]
    return rows


def _whole_run(price: pricing.Price) -> Row:
    steady_s = price.a_step("steady_s")
    return {
        "watched_steps": price.totals["steps"],
        "watched_s": price.totals["whole_s"],
        "settled_steps": 0,
        "uneven": False,
        "step_time_s": steady_s,
        "recurring_s": price.a_step("whole_s") - steady_s,
        "epoch_steps": price.period("epoch"),
    } | {f"{cause.part}_s": price.a_step(cause.name) for cause in RECURRING}


def _sites(run: Run) -> list[SiteRow]:
    """List the costly lines of the rank that the others wait for, or else of the first, and the source around them."""
    works, source = run.samples.whole, run.samples.source
    slowest = max((slow for slow in run.slow_ranks if slow.rank in works), key=lambda slow: slow.late_s, default=None)
    lines = dict(works[slowest.rank if slowest else min(works)].lines) if works else {}
    if run.main.about.get("gpu"):
        lines = _as_on_device(lines, run.price.a_step("wait_s"))
    lines |= run.recurring_lines()

    least_s = LEAST_SHARE * run.price.a_step("whole_s")
    rows = []
    for (place, kind), seconds in lines.items():
        if seconds > least_s:
            stage = run.samples.row((place, kind)).stage
            late_rank = slowest.rank if slowest and place == (slowest.file, slowest.line) else None
            rows.append(SiteRow(*place, source.get(place, ""), kind, seconds, stage=stage, late_rank=late_rank))
    rows += _rows_without_time(run)
    nearby = {(row.file, row.line + offset) for row in rows for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    rows += [SiteRow(*place, source[place], "context") for place in sorted(nearby & source.keys())]
    libraries = {row.file for row in run.samples.rows if row.library}
    return [row._replace(library=row.file in libraries) for row in rows]


def _rows_without_time(run: Run) -> list[SiteRow]:
    """Return rows for the lines at which DDP syncs, and for the one that built the training loader."""
    about, source = run.main.about, run.samples.source
    rows = []
    for file, line, calls in about.get("syncs", ()):
        size_bytes = calls * (about.get("gradient_bytes") or 0)
        rows.append(SiteRow(file, line, source.get((file, line), ""), "collective", 0, "DDP", calls, size_bytes))
    if "loader" in about:
        file, line = about["loader"]["at"]
        settings = about["loader"]["settings"]
        row = SiteRow(file, line, source.get((file, line), ""), "setting")
        rows += [row._replace(operation="input", facts=json.dumps(settings)), row._replace(operation="repeated_data")]
        if settings["num_workers"] and not settings["persistent_workers"]:
            rows.append(row._replace(operation="loader_start"))
    return rows


def _as_on_device(lines: dict[Any, float], wait_s: float) -> dict[Any, float]:
    """Keep only the lines that load data, as far as the GPU waited for them.

    The host runs ahead, so its other samples fall on whichever line next waits for the GPU. Traces tell those apart.
    """
    loading = {line: seconds for line, seconds in lines.items() if line[1] == "input"}
    scale = min(1, wait_s / max(loading.values(), default=1))
    return {line: seconds * scale for line, seconds in loading.items()}


def _stacks(run: Run) -> list[Stack]:
    """Return rank 0's call tree. What its list of paths leaves out of each phase is one more path."""
    tree = run.samples.tree
    if not tree:
        return []
    scale = run.price.a_step("steady_s") / sum(tree["phases"].values())
    frames = [Frame(*frame) for frame in tree["frames"]]
    left_s = dict(tree["phases"])
    stacks = []
    for path, phase, seconds in tree["paths"]:
        stacks.append(Stack(tuple(frames[index] for index in path), phase, seconds * scale))
        left_s[phase] -= seconds
    return stacks + [
        Stack(_OTHER_STACKS, phase, seconds * scale) for phase, seconds in left_s.items() if seconds > 1e-6
    ]


def _traced_sites(run: Run) -> list[Site]:
    """Return the sites in the run's latest traces that can be read."""
    for first_step, _ in sorted(run.main.about["traced"], reverse=True):
        folders = [format.traces_in(folder, run.main.start.processes, first_step) for folder in run.folders]
        paths = sorted(path for folder in folders for path in folder.glob("rank*"))
        if paths:
            with contextlib.suppress(InputError):
                return list(analyze(paths).sites)
    return []
