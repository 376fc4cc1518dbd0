"""Stops a sweep whose job cannot run at all, rather than letting every point fail in turn."""

import re
from collections.abc import Sequence
from typing import NoReturn

from orchestrator.errors import OrchestratorError
from orchestrator.results.folder import Folder
from orchestrator.results.rows import TrialRow
from orchestrator.spec.point import Point
from orchestrator.spec.result import Result
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.trials import target_at

BROKEN = ("failed", "timeout")
_ABOUT_WORKERS = re.compile(r"world|rank|process|worker|gpu|device|distrib|mesh|shard|parallel|divi", re.IGNORECASE)


def second_chance(sweep: Sweep, failed: TrialRow, points: Sequence[Point]) -> Point | None:
    """Return the point least like the failed one, to try before giving up, or None if it could show nothing new.

    A script is slow to start, so it gets a second start only with other arguments, or if its error is about workers.
    """
    settings = failed.point.columns().items()

    def unlikeness(point: Point) -> tuple[int, int]:
        return sum(setting not in settings for setting in point.columns().items()), -point.workers

    other = max(points, key=unlikeness)
    if other is failed.point:
        return None
    if sweep.script and _same_command(sweep, failed.point, other):
        error_without_paths = re.sub(r'File ".*', "", failed.result.error or "")
        return other if _ABOUT_WORKERS.search(error_without_paths) else None
    return other


def fail_alike(one: Result, other: Result) -> bool:
    """Return whether two trials broke with the same first line of error, but for the rank and any figures."""
    return one.status in BROKEN and other.status in BROKEN and _signature(one) == _signature(other)


def _signature(result: Result) -> str:
    first_line = (result.error or "").removeprefix(result.culprit).partition("\n")[0]
    return re.sub(r"\d+", "", first_line)


def give_up(failed: TrialRow, folder: Folder) -> NoReturn:
    """Raise `OrchestratorError` with the trial's error and its log's path, which ends the sweep."""
    headline, _, details = failed.shown_error.partition("\n")
    message = headline.rpartition(": ")[2][:80]
    shown = details if "Traceback" in details and message in details else f"{headline}\n{details}".strip()
    log = f"{folder}/logs/{failed.id}.log"
    raise OrchestratorError(f"The job cannot run, so the sweep stops here.\n{shown}\nIts output is in {log}")


def _same_command(sweep: Sweep, one: Point, other: Point) -> bool:
    same_line = target_at(sweep, one).launch_line == target_at(sweep, other).launch_line
    return same_line and one.env == other.env and one.backend == other.backend
