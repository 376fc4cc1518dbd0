"""Reads from a point's call tree where its step goes: by phase, and by library function."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from orchestrator.analysis.answers import CurveFinding, CurvePoint
from orchestrator.spec.call_tree import FRAMEWORKS, PHASES, Frame, Stack
from orchestrator.spec.line_count import Place
from orchestrator.spec.note import Note

_NOTABLE_OVERHEAD = 0.25
_NOTABLE_LINE = 0.25
_STEP_FUNCTIONS = ("training_step", "compute_loss")
_MODEL_FUNCTIONS = ("forward", "call")
_MOST_FUNCTIONS = 3
_LEAST_FUNCTION = 0.05


def phases(stacks: Sequence[Stack], point: CurvePoint) -> dict[str, float] | None:
    """Return the seconds of a point's steady step in each phase, or None if it has no call tree.

    DDP syncs inside the backward pass, where samples cannot see it. That part is known from the diagnostic windows.
    """
    sampled_s = sum(stack.time_s for stack in stacks)
    if not (sampled_s and point.step_time_s):
        return None
    seconds = dict.fromkeys(PHASES, 0.0)
    for stack in stacks:
        seconds[stack.phase] += stack.time_s * point.step_time_s / sampled_s
    if point.workers > 1:
        unseen_s = (point.step_breakdown_s or {}).get("communication", 0) - seconds["sync"]
        hidden_s = min(max(unseen_s, 0), seconds["backward"])
        seconds["backward"] -= hidden_s
        seconds["sync"] += hidden_s
    return seconds


def anatomy_findings(point: CurvePoint, stacks: Sequence[Stack], on_gpu: bool) -> Iterator[CurveFinding]:
    """Yield what a point's call tree shows however well it scales: overhead, and what holds much of its step."""
    if not (point.phases and point.step_time_s):
        return
    overhead = point.phases["other"] / point.step_time_s
    if overhead > _NOTABLE_OVERHEAD and not on_gpu:  # There the host may only be waiting for the device.
        yield CurveFinding("overhead", Note("findings.overhead", share=overhead, scale=point.scale), *point.scale)
    own = _own_lines(stacks)
    heaviest = max(own, key=own.__getitem__, default=None)
    if heaviest and own[heaviest] > _NOTABLE_LINE and not on_gpu:
        place = f"{heaviest.file}:{heaviest.line}"
        if all(site.place != place for site in point.sites):
            note = Note("findings.heavy_line", place=place, share=own[heaviest], scale=point.scale)
            yield CurveFinding("heavy_line", note, *point.scale)
    shares = _library_functions(stacks)
    if sum(shares.values()) > 0.5:
        largest = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_FUNCTIONS]
        named = tuple((*function, share) for function, share in largest if share >= min(_LEAST_FUNCTION, largest[0][1]))
        note = Note("findings.library_time", share=sum(shares.values()), functions=named, scale=point.scale)
        yield CurveFinding("library_time", note, *point.scale)


def called_function(stacks: Sequence[Stack], place: Place) -> str | None:
    """Return the library function in which most of a line's time is spent, if there is one."""
    seconds: dict[str | None, float] = defaultdict(float)
    for stack in stacks:
        places = [(frame.file, frame.line) for frame in stack.frames]
        if place in places:
            called = (frame for frame in stack.frames[places.index(place) + 1 :] if frame.library)
            seconds[next((f"{frame.function} of {frame.file}" for frame in called), None)] += stack.time_s
    function = max(seconds, key=seconds.__getitem__, default=None)
    return function if function and seconds[function] > sum(seconds.values()) / 2 else None


def share_under(stacks: Sequence[Stack], caller: Place, called: Place) -> float:
    """Return the share of a line's time that is spent under another line, which it calls."""
    whole_s = under_s = 0.0
    for stack in stacks:
        places = [(frame.file, frame.line) for frame in stack.frames]
        if caller in places:
            whole_s += stack.time_s
            if called != caller and called in places[places.index(caller) :]:
                under_s += stack.time_s
    return under_s / whole_s if whole_s else 0.0


def depth(stacks: Sequence[Stack], place: Place) -> int:
    """Return how many calls lead to a line on the first stack that holds it, or 0 if none does."""
    for stack in stacks:
        for index, frame in enumerate(stack.frames):
            if (frame.file, frame.line) == place:
                return index
    return 0


def _own_lines(stacks: Sequence[Stack]) -> dict[Frame, float]:
    """Return the share of the step of each line of the user's in a loss or an update, outside any model's forward."""
    whole_s = sum(stack.time_s for stack in stacks)
    shares: dict[Frame, float] = defaultdict(float)
    for stack in stacks:
        names = (frame.function.rpartition(".")[2] for frame in reversed(stack.frames))
        # A trainer's step function may itself be called by a wrapper's forward.
        in_step = list(takewhile(lambda name: name not in _STEP_FUNCTIONS, names))
        own = [frame for frame in stack.frames[len(stack.frames) - len(in_step) :] if not frame.library]
        in_model = any(name in _MODEL_FUNCTIONS for name in in_step)
        in_library = stack.phase == "optimizer" and own and own[-1] != stack.frames[-1]
        if stack.phase in ("forward", "optimizer") and own and not (in_model or in_library):
            shares[own[-1]] += stack.time_s / whole_s
    return shares


def _library_functions(stacks: Sequence[Stack]) -> dict[tuple[str, str], float]:
    """Return each library function's share of the step, with the time that it spends in the framework and in Python."""
    whole_s = sum(stack.time_s for stack in stacks)
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for stack in stacks:
        holder = next(filter(_holds_time, reversed(stack.frames)), None)
        if holder and holder.library:
            shares[holder.function.partition(".<locals>")[0], holder.file] += stack.time_s / whole_s
    return shares


def _holds_time(frame: Frame) -> bool:
    package = frame.file.partition("/")[0].removesuffix(".py")
    if not frame.library:
        return True
    return package.isidentifier() and package not in FRAMEWORKS and package not in sys.stdlib_module_names
