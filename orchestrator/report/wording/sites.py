"""Notes on what a line of source does. Each is a clause that follows `train.py:41`."""

from orchestrator.quantities import counted, duration, figure, size
from orchestrator.report.wording import Wording, word
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.note import Note

_BUILDS = {
    "loader_start": "builds a loader whose workers start anew each epoch; persistent_workers=True keeps them",
    "validation": "sets up the validation pass",
    "checkpoint": "sets up checkpoints, during which all ranks wait",
    "input": "builds the loader that training waits for",
    "dispatch": "has rank 0 load every rank's batches; with dispatch_batches=False each loads its own",
    "backward": "wraps the model in DDP, whose settings decide how gradients and buffers are synced",
}
_STAGES = {
    "sampler": "chooses batches in the sampler, which holds up training for {}",
    "storage": "waits for data without computing, as on a disk, a link or a lock, which holds up training for {}",
    "decoding": "decodes data, which holds up training for {}",
    "collating": "collates batches, which holds up training for {}",
    "buffers": "has DDP broadcast the model's buffers for {}",
    "compiling": "traces or compiles again after the warm-up, for {}",
    "replicas_in_turn": "runs the replicas eagerly, one after another, for {}",
}


def _overhead(time_s: float, ideal_s: float | None, inside: str | None) -> str:
    clause = f"spends {duration(time_s)} a step outside the passes and the update"
    if inside:
        clause += f", most of it in {inside}"
    if ideal_s is not None and time_s > 1.25 * ideal_s:
        clause += f", where perfect scaling allows {duration(ideal_s)}"
    return clause


def _grows(name: str, factor: float, workers: int, gathers: bool, used_at: str | None, repeated: bool) -> str:
    makes = "makes" if used_at else "reads"
    if gathers:
        makes = "gathers from all ranks, which makes"
    clause = f"{makes} `{name}` {figure(factor)} times as large for each sample as on {counted(workers, 'worker')}"
    work = f"work in {used_at}" if used_at else "work"
    if repeated:
        return f"{clause}, and every rank then repeats the same {work}"
    return f"{clause}, so the {work} grows with the ranks"


def _runs_more(factor: float, workers: int) -> str:
    return (
        f"runs {figure(factor)} times as often for each sample as on {counted(workers, 'worker')}, "
        "so the work grows with the ranks"
    )


def _slower_backward(time_s: float, bare_s: float) -> str:
    return (
        f"runs the backward pass for {duration(time_s)} a step, of which the bare gradient sync is {duration(bare_s)}"
    )


def _mostly_waits(collectives: str, time_s: float, bare_s: float) -> str:
    return (
        f"{collectives}. That takes {duration(bare_s)} by itself, and the rest of its {duration(time_s)} is most "
        "likely a wait for other ranks"
    )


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
    "stage": lambda stage, time_s: _STAGES[stage].format(f"{duration(time_s)} a step"),
    "overhead": _overhead,
    "on_one_rank": "{what}; the others wait for rank {rank}",
    "in_turns": "{what}; the ranks do so in different steps, and wait for each other",
    "grows": _grows,
    "runs_more": _runs_more,
    "tight_loop": lambda runs, time_s: (
        f"runs {runs:,} times a step, in a Python loop of short rounds that takes {duration(time_s)}"
    ),
    "calls_loop": lambda at, time_s: f"calls the Python loop at {at}, which takes {duration(time_s)} a step",
    "same_update": lambda time_s: (
        f"is in an optimizer that computes the same update on every rank, for {duration(time_s)} a step"
    ),
    "trainer": "runs a trainer that {what}",
    "and": "{first}; it {second}",
    "slower_backward": _slower_backward,
    "mostly_waits": _mostly_waits,
    "no_sync": _no_sync,
    "gradients": _gradients,
    "calls": _calls,
    "collectives": _collectives,
    "uneven_batches": _uneven_batches,
    "builds": lambda role: _BUILDS[role],
    "threads": "gives the ranks more compute threads in all than there are cores",
}
