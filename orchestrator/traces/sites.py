"""Gathers the ranks' costs and kernels by line where the trace has stacks, and by operator where not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orchestrator.secrets import redact
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site
from orchestrator.traces.answer import Kernels
from orchestrator.traces.frames import Frame
from orchestrator.traces.host import Origin
from orchestrator.traces.ranks import Rank

LEAST_SHARE = 0.01
_LONGEST_NAME = 200
_SITE_KINDS = {"communication": "sync"}


class _Place(NamedTuple):
    """A line, or else an operator and the label around it."""

    frame: Frame | None
    operator: str = ""
    label: str = ""


def sites(ranks: Sequence[Rank], most: int) -> tuple[Site, ...]:
    """Return the places that cost the mean of these ranks most. Waiting has none: its cause is on another rank."""
    seconds: dict[tuple[str, _Place], dict[Origin, float]] = defaultdict(lambda: defaultdict(float))
    syncs: dict[_Place, float] = defaultdict(float)
    for rank in ranks:
        for cause, origin, time_s in rank.costs.itertuples(index=False):
            if cause not in ("", "straggler"):
                seconds[cause, _place(cause, origin)][origin] += time_s / len(ranks)
        for origin, calls in rank.timeline.syncs.items():
            syncs[_place("host_sync", origin)] += calls / (rank.timeline.steps.count or 1) / len(ranks)

    step_s = sum(rank.timeline.step_s for rank in ranks) / len(ranks)
    per = "a step" if ranks[0].timeline.steps.count else "in the trace"
    found = []
    for (cause, place), by_origin in sorted(seconds.items(), key=lambda entry: -sum(entry[1].values()))[:most]:
        time_s = sum(by_origin.values())
        if time_s >= LEAST_SHARE * step_s:
            origin = max(by_origin, key=by_origin.__getitem__)
            found.append(site(cause, origin, time_s, syncs[place] if cause == "host_sync" else None, per))
    return tuple(found)


def site(cause: str, origin: Origin, time_s: float, calls: float | None, per: str = "a step") -> Site:
    """Make the site of a cost. `calls` counts its host syncs, and `per` says what both figures are for."""
    frame = origin.frame
    operator = "" if frame and cause == "launch" else _shown(origin.operator)
    what = Note(
        "trace.site",
        cause=cause,
        operator=operator,
        label="" if frame or cause in ("launch", "input") else _shown(origin.label),
        function=_shown(frame.function) if frame and not origin.exact else "",
        placed=frame is not None,
        time_s=time_s,
        calls=calls,
        per=per,
    )
    return Site(
        file=_shown(frame.file) if frame else None,
        line=frame.line if frame else None,
        code="" if frame else operator,
        lost_s=time_s if cause == "communication" else 0.0,
        what=what,
        time_s=time_s,
        kind=_SITE_KINDS.get(cause, cause),
        source="trace",
        saves_s=time_s,
        fix=Note("trace.fix", cause=cause, operator=operator),
    )


def kernels_by_operator(ranks: Sequence[Rank], most: int | None) -> tuple[Kernels, ...]:
    """Return the operators whose kernels take longest. A kernel with none, as in a CUDA graph, stands for itself."""
    return _kernels(ranks, lambda origin, kernel: _Place(None, origin.operator or kernel.removeprefix("void ")), most)


def kernels_by_line(ranks: Sequence[Rank], most: int) -> tuple[Kernels, ...]:
    """Return the lines of the user's whose kernels take longest."""
    return _kernels(ranks, lambda origin, _: _Place(origin.frame) if origin.frame else None, most)


def _kernels(
    ranks: Sequence[Rank], place_of: Callable[[Origin, str], _Place | None], most: int | None
) -> tuple[Kernels, ...]:
    seconds: dict[_Place, Counter[str]] = defaultdict(Counter)
    calls: dict[_Place, float] = defaultdict(float)
    for rank in ranks:
        weight = 1 / (rank.timeline.steps.count or 1) / len(ranks)
        for origin, kernel, time_s, count in rank.timeline.kernels.itertuples(index=False):
            if place := place_of(origin, kernel):
                seconds[place][kernel] += time_s * weight
                calls[place] += count * weight
    found = []
    for place in sorted(seconds, key=lambda place: -seconds[place].total())[:most]:
        file, line = (_shown(place.frame.file), place.frame.line) if place.frame else (None, None)
        [(costliest, _)] = seconds[place].most_common(1)
        operator = _shown(place.operator) or None
        found.append(Kernels(operator, file, line, seconds[place].total(), calls[place], _shown(costliest)))
    return tuple(found)


def _place(cause: str, origin: Origin) -> _Place:
    """Return what tells one site of a cause from another. Within a whole function, that is the operator."""
    if origin.frame:
        return _Place(origin.frame, "" if origin.exact or cause == "launch" else origin.operator)
    return _Place(None, origin.operator, "" if cause in ("launch", "input") else origin.label)


def _shown(name: str) -> str:
    return redact(name[: 10 * _LONGEST_NAME])[:_LONGEST_NAME]
