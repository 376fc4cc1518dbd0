"""Notes on what a line of the user's source does. Each is a clause that follows `train.py:41`."""

from orchestrator.quantities import duration, figure, size
from orchestrator.report.wording import Wording, word
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.note import Note

_BUILDS = {
    "loader_start": "builds a loader whose workers start anew each epoch; persistent_workers=True keeps them",
    "validation": "sets up a validation pass that added workers do not shorten",
    "checkpoint": "sets up checkpoints, during which all ranks wait",
    "input": "builds the loader that training waits for",
    "dispatch": "has rank 0 load every rank's batches; with dispatch_batches=False each loads its own",
    "backward": "wraps the model in DDP, whose settings decide how gradients and buffers are synced",
}


def _spends(kind: str, time_s: float) -> str:
    time = f"{duration(time_s)} a step"
    if kind == "backward":
        return f"runs the backward pass, with any gradient sync, for {time}"
    cause = cause_of_site(kind)
    assert cause, "Only a kind that has a cause becomes a site."
    return WORDS[cause.name].line_does.format(time)


def _computes(time_s: float, ideal_s: float) -> str:
    computes = _spends("compute", time_s)
    return f"{computes} on the rank that the others wait for, where perfect scaling allows {duration(ideal_s)}"


def _no_sync(calls: float, total_bytes: float) -> str:
    return f"all-reduces {size(total_bytes / calls)} on each of {calls:.0f} micro-batches"


def _gradients(total_bytes: float) -> str:
    return f"all-reduces {size(total_bytes)} of gradients a step"


def _calls(operation: str, calls: float, total_bytes: float) -> str:
    if calls > 1.05:
        often = f"{figure(calls)} times a step"
    elif calls >= 0.95:
        often = "once a step"
    else:
        often = f"every {figure(1 / calls)} steps"
    if total_bytes:
        return f"calls {operation} {often}, on {size(total_bytes / calls)} each"
    return f"calls {operation} {often}"


def _collectives(collectives: tuple[Note, ...]) -> str:
    return "; ".join(map(word, collectives))


def _uneven_batches(role: str) -> str:
    does = "builds a loader whose" if role == "input" else "orders the data, whose"
    return f"{does} batches take unequal time, so each step waits for the rank with the longest"


REMARKS: dict[str, Wording] = {
    "spends": _spends,
    "computes": _computes,
    "no_sync": _no_sync,
    "gradients": _gradients,
    "calls": _calls,
    "collectives": _collectives,
    "uneven_batches": _uneven_batches,
    "builds": lambda role: _BUILDS[role],
    "threads": "gives the ranks more compute threads in all than there are cores",
}
