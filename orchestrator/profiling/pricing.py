"""From the ranks' profiles to what a step costs over a whole run.

A profile cuts epochs short, and makes trainers validate and save sooner, so that it sees such work within seconds.
Pricing undoes that. Each step that holds recurring work gets a weight: the seconds that one second of that work adds
to every step of the real run, which is one over its true period, shared among the times that it was seen. A kind of
work then costs the weighted sum of its times.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from orchestrator.profiling.sites import Weights, site_rows
from orchestrator.profiling.timeline import FIRST_STEPS, JointStep, Timeline
from orchestrator.spec.profile import Kind, RankProfile, SiteRow, WholeRunRow

FEWEST_STEPS = 2 * FIRST_STEPS + 2


def price(ranks: Sequence[RankProfile]) -> tuple[WholeRunRow | None, list[SiteRow]]:
    """Return a point's row of `whole_run.parquet` and its sites, or nothing if too few steps were seen."""
    if min(len(rank.steps) for rank in ranks) < FEWEST_STEPS:
        return None, []
    timeline = Timeline(ranks)
    periods = ranks[0].periods
    weights = _weights_by_kind(timeline, periods)
    costs_s = _recurring_costs_s(timeline, weights)
    whole_s = timeline.usual_s + sum(costs_s.values())
    timed_s = _timed_step_s(timeline, _brought_forward(weights, periods))
    row = WholeRunRow(
        watched_steps=timeline.count,
        watched_s=sum(step.wall_s for step in timeline.steps[: timeline.count]),
        settled_steps=timeline.settled,
        drift=timeline.drift,
        uneven=timeline.uneven,
        step_time_s=timed_s,
        recurring_s=whole_s - timed_s,
        validation_s=costs_s["validation"],
        checkpoint_s=costs_s["checkpoint"],
        loader_start_s=costs_s["loader_start"],
        other_s=costs_s["pause"],
        epoch_steps=timeline.epoch_steps,
        checkpoint_bytes=max(rank.checkpoint_bytes for rank in ranks) or None,
    )
    return row, site_rows(ranks, timeline, weights, whole_s)


def _weights_by_kind(timeline: Timeline, periods: Mapping[Kind, int]) -> dict[Kind, Weights]:
    """Return, for each kind of recurring work, the weight of each step that holds it, as the module describes.

    `periods` are the steps between validations or checkpoints that a trainer has declared.
    """
    validating = [index for index, step in enumerate(timeline.steps) if step.validation_s > 0]
    saving = [index for index, step in enumerate(timeline.steps) if step.checkpoint_s]
    weights: dict[Kind, Weights] = {
        "validation": _without_first(_weights(timeline, validating, periods.get("validation"))),
        "checkpoint": _without_first(_weights(timeline, saving, periods.get("checkpoint"))),
        "loader_start": _weights(timeline, timeline.epoch_starts),
    }
    plain = set(timeline.plain)
    paused = sorted(timeline.paused - _brought_forward(weights, periods) - plain)
    epoch_starts = [index for index in timeline.epoch_starts if index not in plain]
    weights["pause"] = _weights(timeline, paused) | _weights(timeline, epoch_starts)
    return weights


def _weights(timeline: Timeline, occurrences: Sequence[int], declared_period: int | None = None) -> Weights:
    """Return a weight for each step in `occurrences` after the warm-up: 1 / (the work's period x the times seen).

    The period is the declared one, if there is one. Otherwise work at the start of an epoch recurs with every true
    epoch, and other work as often as it was seen to.
    """
    first_counted = max(FIRST_STEPS, timeline.settled)
    at_epochs = [index for index in occurrences if index in timeline.epoch_starts]
    between_epochs = [index for index in occurrences if index >= first_counted and index not in at_epochs]
    if declared_period:
        counted = at_epochs + between_epochs
        return {index: 1 / declared_period / len(counted) for index in counted}
    weights = {index: 1 / (timeline.epoch_steps or 1) / len(timeline.epoch_starts) for index in at_epochs}
    return weights | dict.fromkeys(between_epochs, _observed_weight(between_epochs, timeline.count))


def _observed_weight(occurrences: Sequence[int], step_count: int) -> float:
    """Return 1 / (period x times seen) for work seen at these step indices, with the period read from their gaps.

    Return 0 if the work stopped recurring early in the `step_count` steps.
    """
    if not occurrences:
        return 0.0
    seen = len(occurrences)
    period = (occurrences[-1] - occurrences[0]) / (seen - 1) if seen > 1 else occurrences[0]
    if step_count - occurrences[-1] > max(2.2 * period, step_count / 2):  # Work that has stopped was part of the start.
        return 0.0
    shortest_period = step_count / (seen + 1)  # With any shorter one, it would have been seen more often.
    return 1 / max(period, shortest_period) / seen


def _without_first(weights: Weights) -> Weights:
    """Return the weights with the first step's moved to the last. The first also traces, imports and starts loaders."""
    if len(weights) < 2:
        return weights
    first, last = min(weights), max(weights)
    return weights | {first: 0.0, last: weights[first] + weights[last]}


def _brought_forward(weights: Mapping[Kind, Weights], periods: Mapping[Kind, int]) -> set[int]:
    """Return the steps in which a trainer validated or saved only because the profile made it."""
    return {index for kind in periods for index in weights[kind]}


def _recurring_costs_s(timeline: Timeline, weights: Mapping[Kind, Weights]) -> dict[Kind, float]:
    """Return the seconds that each kind of recurring work adds to every step."""

    def weighted_sum(step_weights: Weights, cost_s: Callable[[JointStep], float]) -> float:
        return max(0.0, sum(weight * cost_s(timeline.steps[index]) for index, weight in step_weights.items()))

    def whole_validation_s(step: JointStep) -> float:
        return step.validation_s + max(rank.left_out_s for rank in step.ranks)

    def excess_s(step: JointStep) -> float:
        return step.training_s - timeline.usual_s

    def loader_restart_s(step: JointStep) -> float:
        extra_wait_s = max(rank.wait_s for rank in step.ranks) - timeline.usual_wait_s
        return max(0.0, min(extra_wait_s, excess_s(step)))

    restarts = {index: weight for index, weight in weights["loader_start"].items() if index not in timeline.plain}
    loader_start_s = weighted_sum(restarts, loader_restart_s)
    return {
        "validation": weighted_sum(weights["validation"], whole_validation_s),
        "checkpoint": weighted_sum(weights["checkpoint"], lambda step: step.checkpoint_s),
        "loader_start": loader_start_s,
        "pause": max(0.0, weighted_sum(weights["pause"], excess_s) - loader_start_s),
    }


def _timed_step_s(timeline: Timeline, brought_forward: set[int]) -> float:
    """Return the step time that a timed trial would measure.

    That holds any recurring work which is too short to count as a pause, and which must not be added to it again.
    """
    not_timed = timeline.paused | brought_forward
    if timeline.epochs_were_cut:
        not_timed |= set(timeline.epoch_starts)
    timed = [index for index in timeline.later if index >= timeline.settled and index not in not_timed]
    steps = [timeline.steps[index] for index in timed or timeline.plain]
    return fmean(step.wall_s - step.stopped_clock_s for step in steps)
