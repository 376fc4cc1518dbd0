"""From the ranks' profiles to what a step costs over a whole run.

A profile cuts epochs short, makes rare branches run, and has trainers validate and save sooner, so that it sees such
work within seconds. Pricing undoes that: it finds each true period, and `recurrence.py` spreads the work over it.
"""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median

from orchestrator.profiling.branches import LEAST_PERIOD
from orchestrator.profiling.recurrence import Priced, Rhythm, price_kind
from orchestrator.profiling.sites import site_rows
from orchestrator.profiling.timeline import FIRST_STEPS, JointStep, Timeline
from orchestrator.spec.profile import Kind, RankProfile, SiteRow, WholeRunRow
from orchestrator.spec.recurring import Branch, Unseen, Work, as_json

FEWEST_STEPS = 2 * FIRST_STEPS + 2
IN_EVERY_WINDOW = 20
"""Light work with no longer a period than this is in every timed window, as a part of the usual step."""
LEAST_SHARE = 0.005
"""What happened once is not kept if it could add less than this share of a step."""


def price(ranks: Sequence[RankProfile], timed: range | None = None) -> tuple[WholeRunRow | None, list[SiteRow]]:
    """Return a point's row of `whole_run.parquet` and its sites, or nothing if too few steps were seen.

    `timed` has the indices of the steps that the point's trials time, if those are known.
    """
    if min(len(rank.steps) for rank in ranks) < FEWEST_STEPS:
        return None, []
    branches = _joined(ranks)
    of_branches = _rhythms_of_branches(ranks, branches)
    timeline = Timeline(ranks, marked={step for rhythm in of_branches for step in rhythm.steps})
    periods = ranks[0].periods | {
        kind: epochs * (timeline.epoch_steps or 1) for kind, epochs in ranks[0].periods_in_epochs.items()
    }
    priced = _priced_by_kind(timeline, of_branches, periods)
    work = [piece for of_kind in priced.values() for piece in _placed(of_kind, timeline)]
    costs_s = {kind: _cost_s(of_kind.work) for kind, of_kind in priced.items()}
    whole_s = timeline.usual_s + timeline.generation_s + sum(costs_s.values())

    hastened = {index for index, step in enumerate(timeline.steps) if periods and step.validates_or_saves}
    recurs = {step for of_kind in priced.values() for step in of_kind.weights}
    timed_s = _timed_step_s(timeline, recurs - timeline.forced - hastened, timed)
    row = WholeRunRow(
        watched_steps=timeline.count,
        watched_s=sum(step.wall_s for step in timeline.steps[: timeline.count]),
        settled_steps=timeline.settled,
        drift=timeline.drift,
        uneven=timeline.uneven and not timeline.cycles,  # Cutting an epoch may cut a cycle, and so lengthen its steps.
        step_time_s=timed_s,
        recurring_s=whole_s - timed_s,
        validation_s=costs_s["validation"],
        checkpoint_s=costs_s["checkpoint"],
        loader_start_s=costs_s["loader_start"],
        other_s=costs_s["pause"],
        epoch_steps=timeline.epoch_steps if timeline.has_loader_epochs else None,
        checkpoint_bytes=max(rank.checkpoint_bytes for rank in ranks) or None,
        work=as_json([piece for piece in work if _is_worth_keeping(piece, whole_s)]),
        unseen=as_json(_unseen(branches)),
        stalls_s=timeline.stalls_s,
    )
    weights = {kind: of_kind.weights for kind, of_kind in priced.items()}
    return row, site_rows(ranks, timeline, weights, whole_s)


def _joined(ranks: Sequence[RankProfile]) -> list[Branch]:
    """Return each branch once: as the rank saw it on which it ran most. Some are reached by one rank alone."""
    by_test: dict[tuple[str, int, str, int | None], Branch] = {}
    for branch in (branch for rank in ranks for branch in rank.branches):
        key = (branch.file, branch.line, branch.test, branch.modulus)
        if key not in by_test or len(branch.due) > len(by_test[key].due):
            by_test[key] = branch
    return list(by_test.values())


def _rhythms_of_branches(ranks: Sequence[RankProfile], branches: Sequence[Branch]) -> list[Rhythm]:
    """Return a rhythm for each counter that came due, unless its work is light and frequent."""
    steps = [JointStep(steps) for steps in zip(*(rank.steps for rank in ranks), strict=False)]
    usual_s = median(step.wall_s for step in steps)
    has_ending = all(rank.after_last for rank in ranks)
    rhythms = []
    for branch in branches:
        due = [index for index in branch.due if FIRST_STEPS <= index < len(steps)]
        if not due and has_ending and len(steps) in branch.due:
            due = [len(steps)]
        if not due or not branch.period or branch.period < LEAST_PERIOD:
            continue
        if branch.period <= IN_EVERY_WINDOW and not branch.per_epoch:
            seen = [steps[index] for index in due if index < len(steps)]
            heavy = [step for step in seen if step.validates_or_saves or step.wall_s > 1.5 * usual_s]
            if len(heavy) <= len(seen) / 2:
                continue
        rhythms.append(Rhythm("epoch" if branch.per_epoch else "branch", branch.period, due, branch.file, branch.line))
    return rhythms


def _priced_by_kind(
    timeline: Timeline, of_branches: Sequence[Rhythm], periods: Mapping[Kind, float]
) -> dict[Kind, Priced]:
    """Price each kind of recurring work. `periods` are those that a trainer has declared for some kinds."""
    of_epochs = [Rhythm("epoch", timeline.epoch_steps, timeline.epoch_starts)] if timeline.epoch_steps else []
    in_branches = {step for rhythm in of_branches for step in rhythm.steps} | timeline.forced
    in_rhythms = in_branches.union(timeline.epoch_starts)
    first_counted = max(FIRST_STEPS, timeline.settled)
    seconds = _seconds_by_kind(timeline)

    def priced(kind: Kind, rhythms: Sequence[Rhythm], loose: Collection[int]) -> Priced:
        beside_epochs = _beside_epoch_starts(timeline, loose)
        counted = {step for step in loose if step >= first_counted}.difference(*(one.steps for one in beside_epochs))
        return price_kind(kind, seconds[kind], [*rhythms, *beside_epochs], counted, timeline.count, timeline.usual_s)

    by_kind = {}
    hastened: set[int] = set()
    for kind in ("validation", "checkpoint"):
        holding = {step for step, spent_s in seconds[kind].items() if spent_s and step >= FIRST_STEPS}
        if kind in periods:
            declared = Rhythm("declared", periods[kind], sorted(holding - in_branches or holding))
            by_kind[kind] = priced(kind, [*of_branches, declared], ())
            hastened.update(declared.steps)
        else:
            by_kind[kind] = priced(kind, [*of_epochs, *of_branches], holding - in_rhythms)
    by_kind["loader_start"] = priced("loader_start", of_epochs, ())
    by_kind["pause"] = priced("pause", [*of_epochs, *of_branches], timeline.paused - in_rhythms - hastened)
    return by_kind


def _beside_epoch_starts(timeline: Timeline, loose: Collection[int]) -> list[Rhythm]:
    """Return rhythms for work that came with the first or last batch of every cut epoch. Its gaps would mislead."""
    rhythms = []
    for offset in (-1, 1) if timeline.epochs_were_cut else ():
        steps = [start + offset for start in timeline.epoch_starts if start + offset < timeline.count]
        if steps and timeline.epoch_steps and all(step in loose for step in steps):
            rhythms.append(Rhythm("epoch", timeline.epoch_steps, steps))
    return rhythms


def _seconds_by_kind(timeline: Timeline) -> dict[Kind, dict[int, float]]:
    """Return the seconds that each step spent on each kind of recurring work. A plain step has no excess."""
    seconds: dict[Kind, dict[int, float]] = {"validation": {}, "checkpoint": {}, "loader_start": {}, "pause": {}}
    plain, epoch_starts = set(timeline.plain), set(timeline.epoch_starts)
    for index, step in enumerate(timeline.steps):
        if step.validation_s:
            seconds["validation"][index] = step.validation_s + max(rank.left_out_s for rank in step.ranks)
        seconds["checkpoint"][index] = step.checkpoint_s
        if index in plain:
            continue
        excess_s = step.training_s - timeline.usual_s
        extra_wait_s = max(rank.wait_s for rank in step.ranks) - timeline.usual_wait_s
        restart_s = max(0.0, min(extra_wait_s, excess_s)) if index in epoch_starts else 0.0
        seconds["loader_start"][index] = restart_s
        seconds["pause"][index] = excess_s - restart_s
    return seconds


def _cost_s(work: Sequence[Work]) -> float:
    return max(0.0, sum(piece.step_s for piece in work if piece.basis != "once"))


def _placed(priced: Priced, timeline: Timeline) -> list[Work]:
    """Return the work, and give what no branch holds the line that took longest over it."""
    placed = []
    for piece, index in zip(priced.work, priced.steps_of, strict=True):
        if piece.basis in ("once", "gaps"):
            kinds = ("compute", "input") if piece.kind in ("pause", "loader_start") else (piece.kind,)
            lines = [line for rank in timeline.steps[index].ranks for line in rank.lines.items()]
            spent = [(spent_s, place) for (place, kind), spent_s in lines if kind in kinds and place[0]]
            if spent and max(spent)[0] > min(piece.seconds, timeline.steps[index].wall_s) / 2:
                file, line = max(spent)[1]
                piece = piece._replace(file=file, line=line)
        placed.append(piece)
    return placed


def _is_worth_keeping(piece: Work, whole_s: float) -> bool:
    """Return whether to store a piece of work. A rhythm's pause always is, since it shows that the rhythm was seen."""
    if piece.basis == "once":
        return piece.step_s > LEAST_SHARE * whole_s
    return piece.kind == "pause" or bool(piece.seconds)


def _unseen(branches: Sequence[Branch]) -> list[Unseen]:
    """List the branches that hold work and did not run. A counter's runs in the first steps tell nothing."""
    unseen = []
    for branch in branches:
        if branch.form == "counter":
            missed = (branch.period or 0) >= LEAST_PERIOD and max(branch.due, default=0) < FIRST_STEPS
        else:
            missed = not branch.due
        if missed:
            unseen.append(Unseen(branch.file, branch.line, branch.form, branch.test, branch.spared))
    return list(dict.fromkeys(unseen))


def _timed_step_s(timeline: Timeline, recurs: Collection[int], timed: range | None) -> float:
    """Return the step time that a timed trial would measure. `recurs` are the steps whose work it could meet.

    That holds any recurring work which is too short to count as a pause, and which must not be added to it again. How
    much depends on where its window falls, so the same steps are taken here.
    """
    not_timed = set(timeline.paused)
    if timeline.epochs_were_cut:
        not_timed.update(timeline.epoch_starts)
    first = max(FIRST_STEPS, timeline.settled)
    window = range(first, timeline.count)
    if timed and max(first, timed.start) + len(timed) <= timeline.count:
        window = range(max(first, timed.start), max(first, timed.start) + len(timed))

    plain = set(timeline.plain)
    held_s = []
    for index in window:
        step = timeline.steps[index]
        if index in not_timed and index in recurs:
            continue
        usual_s = step.training_s if index in plain else timeline.usual_s
        held_s.append(step.wall_s - step.stopped_clock_s - step.generation_s - usual_s if index in recurs else 0.0)
    return timeline.usual_s + timeline.generation_s + fmean(held_s or [0.0])
