"""Finds waste in the user's own Python that passes for training, and scales too well to show as a loss."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.diagnosis.growth import callers
from orchestrator.diagnosis.profiled import ProfiledPoint
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.line_count import Place
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

_HEAVY = 0.2
"""The share of a step from which such work is named."""
_MANY_ROUNDS = 200
"""A model's loop over its layers has fewer rounds than this."""
_SHORT_ROUND_S = 2e-4
"""In a round shorter than this, the interpreter and the calls cost more than the arithmetic."""
_NOT_SPLIT = 0.85
"""Work that keeps this much of its time on more workers is not split among them."""


def heavy_work(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[Site]:
    """Yield sites for tight loops, and for an update that every rank repeats. Each line comes before its caller."""
    if not profiled.on_gpu:  # There the host's time may hide behind the device, and a trace decides.
        yield from _tight_loops(profiled, baseline)
        yield from _repeated_update(profiled, baseline)


def _tight_loops(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[Site]:
    """Yield the costliest line of each loop of many short rounds, and the user's line that calls for the loop."""
    generating = {place for stack in profiled.stacks if stack.phase == "generation" for place in _users_lines(stack)}
    by_caller: dict[Place | None, list[Place]] = defaultdict(list)
    for place, seconds in profiled.seconds_by_line.items():
        count = profiled.counts.get(place)
        if not count or "compute" not in seconds or place in generating or profiled.is_library(place[0]):
            continue
        looping = next((line for line in (place, *callers(profiled, place)) if _loops(profiled, line)), None)
        if looping and seconds["compute"] / count.runs < _SHORT_ROUND_S:
            by_caller[profiled.counts[looping].caller].append(place)

    for caller, places in by_caller.items():
        lines = [place for place in places if set(places).isdisjoint(callers(profiled, place))]
        times_s = {place: profiled.seconds_by_line[place]["compute"] for place in lines}
        time_s = sum(times_s.values())
        if time_s <= _HEAVY * profiled.run.step_s:
            continue
        worst = max(times_s, key=times_s.__getitem__)
        lost_s = min(time_s, sum(profiled.lost_s(place, baseline) for place in lines))
        told = {worst: Note("sites.tight_loop", runs=profiled.counts[worst].runs, time_s=time_s)}
        if caller and profiled.code(caller) and not profiled.is_library(caller[0]):
            told.setdefault(caller, Note("sites.calls_loop", at="{}:{}".format(*worst), time_s=time_s))
        fix = Note("changes.vectorize")
        for place, what in told.items():
            yield Site(*place, profiled.code(place), lost_s, what, time_s, "compute", saves_s=time_s, fix=fix)


def _loops(profiled: ProfiledPoint, place: Place) -> bool:
    """Return whether a line runs many times for each run of the line that calls it."""
    count = profiled.counts.get(place)
    if count is None:
        return False
    caller = profiled.counts.get(count.caller) if count.caller else None
    return count.runs >= _MANY_ROUNDS * (max(1, caller.runs) if caller else 1)


def _repeated_update(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[Site]:
    """Yield the costliest line of the user's own optimizer, if every rank updates all the weights.

    DDP gives all ranks the same weights and gradients, so an update that takes as long as on fewer is the same work.
    """
    workers = profiled.point.workers
    if workers <= baseline.point.workers or all(row["operation"] != "DDP" for row in profiled.of_kind("collective")):
        return
    by_line = _update_by_line(profiled)
    time_s = sum(by_line.values())
    baseline_s = sum(_update_by_line(baseline).values())
    if time_s <= _HEAVY * profiled.run.step_s or time_s < _NOT_SPLIT * baseline_s:
        return
    place = max(by_line, key=by_line.__getitem__)
    ideal_s = profiled.shrink(baseline) * baseline_s
    what, fix = Note("sites.same_update", time_s=time_s), Note("changes.share_update")
    lost_s, saves_s = max(0.0, time_s - ideal_s), time_s * (1 - 1 / workers)
    yield Site(*place, profiled.code(place), lost_s, what, time_s, "compute", saves_s=saves_s, fix=fix)


def _update_by_line(profiled: ProfiledPoint) -> dict[Place, float]:
    """Return the seconds under each outermost line of the user's that an optimizer's step runs."""
    scale = (profiled.point.step_time_s or 0) / (sum(stack.time_s for stack in profiled.stacks) or 1)
    seconds: dict[Place, float] = defaultdict(float)
    for stack in profiled.stacks:
        steps = [index for index, frame in enumerate(stack.frames) if frame.file.startswith("torch/optim/")]
        if stack.phase == "optimizer" and steps:
            for place in _users_lines(stack._replace(frames=stack.frames[steps[0] :]))[:1]:
                seconds[place] += stack.time_s * scale
    return seconds


def _users_lines(stack: Stack) -> Sequence[Place]:
    return [(frame.file, frame.line) for frame in stack.frames if not frame.library]
