"""From how each process of a trial ended to the trial's result."""

import re
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.report import Status
from orchestrator.trial import hangs
from orchestrator.trial.trial import Outcome, R_co, Trial

_MOST_PLACES = 5
_ECHO = re.compile(
    r"connection (reset|closed|refused)|socket closed|broken ?pipe|EOFError|UnavailableError|collective ops is aborted"
    r"|remote process exited|read error|failed to recv",
    re.IGNORECASE,
)


def combine(trial: Trial[R_co], outcomes: Sequence[Outcome]) -> R_co:
    """Return a trial's result from its processes' outcomes: the task's if all ranks are `ok`, else the likeliest error.

    Logs, disturbances and the guard's notes are added in either case.
    """
    ranks = [outcome for outcome in outcomes if not outcome.process.serves]
    ranks.sort(key=lambda rank: rank.process.rank)
    if all(rank.report.status == "ok" for rank in ranks):
        result = trial.task.combine(trial, ranks)
    else:
        result = trial.task.failed(_failure(trial, outcomes), outcomes)

    reports = [outcome.report for outcome in outcomes]
    return replace(
        result,
        log="".join(_headed_log(outcome) for outcome in outcomes if outcome.log),
        disturbance=_disturbance(outcomes),
        start_again=next((report.start_again for report in reports if report.start_again), None),
        held_back=tuple(dict.fromkeys(note for report in reports for note in report.held_back)),
        read=frozenset(path for report in reports for path in report.read),
        secrets=tuple({secret for report in reports for secret in report.secrets}),
    )


def is_echo(message: str) -> bool:
    """Return whether an error message, such as `connection reset`, only shows that another rank has died."""
    return bool(_ECHO.search(message))


def _failure(trial: Trial[R_co], outcomes: Sequence[Outcome]) -> R_co:
    failed = [outcome for outcome in outcomes if outcome.report.status != "ok"]
    culprit = min(failed, key=_innocence)
    stuck = {one.process.rank: one for one in failed if one.stuck_at and not one.process.serves}
    whereabouts = ""
    if culprit.report.status == "timeout" and len(stuck) > 1:
        groups = hangs.grouped({rank: hangs.Position(one.stuck_at, one.stopped) for rank, one in stuck.items()})
        whereabouts = _whereabouts(groups)
        if groups[0].awaited and not culprit.process.serves:
            culprit = stuck[groups[0].ranks[0]]

    status: Status = culprit.report.status or "failed"
    error = culprit.report.error or "was stopped"
    if whereabouts:
        first_line, line_break, rest = error.partition("\n")
        error = f"{first_line.removesuffix('.')}. {whereabouts}{line_break}{rest}"
    named = ""
    if len(outcomes) > 1 and status != "skipped":
        named = f"{culprit.process.name} on {culprit.process.node}: "
    return trial.task.result_type(status, named + error, culprit=named, cannot_rehearse=culprit.report.cannot_rehearse)


def _whereabouts(groups: Sequence[hangs.Group[str | None]]) -> str:
    """Say where the ranks were when a trial's time was up, and for which of them the others waited."""
    places = [f"{hangs.named(group.ranks)} {group.position.place}" for group in groups[:_MOST_PLACES]]
    said = f"At that time: {'; '.join(places)}."
    awaited = [rank for group in groups if group.awaited for rank in group.ranks]
    return f"{said} The others waited for {hangs.named(awaited)}." if awaited else said


def _innocence(outcome: Outcome) -> tuple[bool, bool, bool, float]:
    """Return a sort key that puts first the process most likely to have caused the trial's failure.

    It prefers in turn: one that reported a failure, not caused by another rank, out of memory, and the earliest.
    """
    report = outcome.report
    follows_another = outcome.stopped or is_echo((report.error or "").partition("\n")[0])
    return report.status is None, follows_another, report.status != "oom", report.failed_at


def _headed_log(outcome: Outcome) -> str:
    return f"--- {outcome.process.name} on {outcome.process.node}\n{outcome.log}\n"


def _disturbance(outcomes: Sequence[Outcome]) -> tuple[Disturbance, ...]:
    """Return the distinct disturbances, named by node if there are several, by rising share of the trial's time."""
    disturbances = set()
    for outcome in outcomes:
        where = f", node {outcome.process.node}" if outcome.process.nodes > 1 else ""
        disturbances |= {replace(seen, extent=seen.extent + where) for seen in outcome.disturbance}
    return tuple(sorted(disturbances, key=lambda seen: (seen.share, str(seen))))
