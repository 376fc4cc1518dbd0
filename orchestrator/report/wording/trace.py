"""Notes on a profiler's trace: its sites and their fixes, what its counts show, and what it lacks."""

from orchestrator.quantities import counted, duration, figure
from orchestrator.report.wording import Wording

_SCHEDULE = "schedule=torch.profiler.schedule(wait=5, warmup=2, active=5, repeat=1)"
_ACTIVITIES = "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
_DOES = {
    "input": "loads data while training waits, for {time}",
    "host_sync": "makes the host wait for the GPU{often}, which then idles for {time}",
    "launch": "launches kernels more slowly than the GPU runs them, which idles it for {time}",
    "pause": "keeps the host busy while the GPU idles, for {time}",
    "copy": "copies memory while nothing computes, for {time}",
    "communication": "communicates while nothing computes, for {time}",
}
_FIXES = {
    "input": "prepare batches ahead of the training loop, and run `orchestrator tune` to see what holds the loader up",
    "host_sync": "keep the values on the GPU, and read them in one call every so many steps",
    "launch": 'launch fewer kernels, with torch.compile(mode="reduce-overhead") or a fused optimizer, or larger ones, '
    "with a larger batch",
    "pause": "take this work out of the step, do it less often, or give it to another process",
    "copy": "avoid the copy, or make it on a side stream with non_blocking=True",
    "communication": "send less (16-bit gradients) or less often (no_sync), or overlap it with compute",
}
_SEND_LESS = "send less (16-bit tensors), or start it earlier so that it overlaps with compute"
_FIXES_BY_OPERATOR = (
    ("input", "_SingleProcess", "give the DataLoader workers: num_workers=4, pin_memory=True"),
    ("host_sync", "Free", "remove torch.cuda.empty_cache() from the loop; if there is none, memory is nearly full"),
    ("host_sync", "empty_cache", "remove torch.cuda.empty_cache() from the loop"),
    ("host_sync", "ynchronize", "remove the synchronize() from the loop; time with CUDA events instead"),
    ("host_sync", "aten::to", "copy from pinned memory with non_blocking=True, and read results back less often"),
    ("host_sync", "aten::copy_", "copy from pinned memory with non_blocking=True, and read results back less often"),
    ("host_sync", "aten::nonzero", "keep shapes independent of the data: use torch.where, or multiply by the mask"),
    ("host_sync", "aten::index", "keep shapes independent of the data: use torch.where, or multiply by the mask"),
    (
        "pause",
        "Malloc",
        "let torch keep its memory: no empty_cache(), and PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ),
    ("copy", "Device -> Device", "copy less within the GPU: look for needless clone(), contiguous() and copy_() calls"),
    ("communication", "all_to_all", _SEND_LESS),
    ("communication", "alltoall", _SEND_LESS),
    ("communication", "all_gather", _SEND_LESS),
    ("communication", "allgather", _SEND_LESS),
    ("copy", "Pageable -> Device", "pin the batches (pin_memory=True), and copy them with non_blocking=True"),
)


def brief(seconds: float) -> str:
    """Format a duration that may be a few microseconds."""
    return f"{figure(seconds * 1e6)} µs" if 0 < seconds < 1e-4 else duration(seconds)


def _site(
    cause: str, operator: str, label: str, function: str, placed: bool, time_s: float, calls: float | None, per: str
) -> str:
    often = ""
    if calls:
        often = f" once {per}" if calls == 1 else f" {figure(calls, 3)} times {per}"
    does = _DOES[cause].format(time=f"{brief(time_s)} {per}", often=often)
    if placed:
        details = ", ".join(filter(None, [function and f"somewhere in {function}", operator]))
        return f"({details}) {does}" if details else does
    subject = operator or "Code outside any operator"
    return f"{subject} in {label} {does}" if label else f"{subject} {does}"


def _launch_bound(time_s: float, here_s: float | None) -> str:
    idles = f"more slowly than the GPU runs them, which idles it for {brief(time_s)} a step"
    if here_s is None:
        return f"The step launches kernels {idles}"
    return f"and other lines launch kernels {idles} ({brief(here_s)} of it at this line)"


def _fix(cause: str, operator: str) -> str:
    fitting = (fix for its_cause, part, fix in _FIXES_BY_OPERATOR if its_cause == cause and part in operator)
    return next(fitting, _FIXES[cause])


def _in_steps(calls: int, steps: int | None) -> str:
    return f" in {counted(steps, 'step')} ({figure(calls / steps, 3)} a step)" if steps else ""


def _many_items(calls: int, steps: int | None, waiting: int, syncs: int) -> str:
    said = f"item() is called {calls:,} times{_in_steps(calls, steps)}."
    if waiting >= 0.9 * calls:
        return f"{said} Each is a host sync."
    which = f"{waiting:,} of these calls are host syncs, and the others" if waiting else "None is a host sync: they"
    in_all = f" With those of other operators, there are {syncs:,} host syncs." if syncs > waiting else ""
    return f"{said} {which} read CPU tensors, which costs only the host's time.{in_all}"


def _unexplained(share: float, graphs: int) -> str:
    said = f"For {share:.0%} of the time the GPU shows no work, though the host had queued some."
    if graphs:
        return f"{said} The trace has {graphs:,} launches of CUDA graphs, whose kernels an older profiler can miss."
    return f"{said} It may wait for another device, or be shared with another process."


def _many_collectives(noun: str, calls: int, steps: int | None, median_s: float) -> str:
    said = f"There are {counted(calls, noun)}{_in_steps(calls, steps)}, and the median takes {brief(median_s)}."
    if median_s > 2e-4:
        return said
    return f"{said} Each pays for a launch and for latency: join them into a few large ones, as DDP's buckets do."


def _allocates(calls: int, steps: int | None) -> str:
    return (
        f"The driver allocates memory {calls:,} times{_in_steps(calls, steps)}, which a steady loop never needs: look "
        "for empty_cache(), or for shapes that keep changing."
    )


def _kernels(calls: int, steps: int | None, mean_s: float) -> str:
    return f"The GPU runs {counted(calls, 'kernel')}{_in_steps(calls, steps)}, of {brief(mean_s)} on average."


def _one_rank(rank: int, world_size: int | None) -> str:
    return (
        f"This is only rank {rank}{f' of {world_size}' if world_size else ''}, so communication includes any waiting "
        "for a later rank. To tell the two apart, export a trace on every rank into one folder, and give that."
    )


def _unmatched(ranks: tuple[int, ...]) -> str:
    named = ", ".join(map(str, ranks[:8])) + (" and others" if len(ranks) > 8 else "")
    return (
        f"Too few collectives of rank {named} end together with another rank's, so waiting is not told from transfer "
        "there. Check that the files are of the same steps of one run."
    )


def _overhead(stacks: bool) -> str:
    return (
        f"The profiler itself slows the host{', and more so with stacks' if stacks else ''}, so an untraced run idles "
        "less. Set this step time beside your own."
    )


def _unlike(differences: tuple[tuple[str, object, object], ...]) -> str:
    listed = "; ".join(f"{name}: {before} before, {after} after" for name, before, after in differences)
    return f"The two traces are not alike ({listed}), so their steps may differ for that reason alone."


def _idles(cause: str, time_s: float, step_s: float) -> str:
    why = "after host syncs" if cause == "host_sync" else "because the host launches its kernels too slowly"
    return f"The GPU idles for {brief(time_s)} of a {duration(step_s)} step {why}."


def _cheap_syncs(syncs: tuple[tuple[str, float], ...]) -> str:
    listed = ", ".join(f"{place} ({brief(idle_s)})" for place, idle_s in syncs)
    return f"These host syncs cost little, since the GPU idles only so long after them in a step: {listed}."


WARNINGS: dict[str, Wording] = {
    "clocked": "The profiler recorded no kernels, so host syncs and idle time were found from the GPU's clock and "
    "torch's own report of syncs.",
    "no_kernels": f"The trace holds no kernels, so nothing is known of the GPU. Profile with {_ACTIVITIES}; if you "
    "did, the profiler could not use CUPTI on that machine.",
    "on_cpu": "The trace holds no kernels, so it is read as training on CPUs, and its figures are the host's. If the "
    f"job uses a GPU, profile with {_ACTIVITIES}.",
    "no_operators": f"The trace holds no operators, so data loading cannot be seen in it. Profile with {_ACTIVITIES}.",
    "one_step": f"The trace holds one step, which may have been warming up. To record later ones, pass {_SCHEDULE}.",
    "unmatched": _unmatched,
    "unlike": _unlike,
    "no_steps_to_compare": f"Both traces must mark their steps to be compared. Pass {_SCHEDULE}, and call the "
    "profiler's step() after each.",
}

REMARKS: dict[str, Wording] = {
    "site": _site,
    "fix": _fix,
    "idles": _idles,
    "cheap_syncs": _cheap_syncs,
    "found": lambda place, what, fix: f"{place} {what}. To mend it, {fix}.".strip(),
    "failed": lambda workers, error: (
        f"The short trace on {counted(workers, 'GPU')} failed, so host syncs and launches are not known there: {error}"
    ),
    "launch_bound": _launch_bound,
    "device_time": lambda time_s: f"launches kernels that take {brief(time_s)} a step",
    "many_items": _many_items,
    "many_collectives": _many_collectives,
    "unexplained": _unexplained,
    "allocates": _allocates,
    "kernels": _kernels,
    "one_rank": _one_rank,
    "overhead": _overhead,
    "some_ranks": "These are {ranks} of {world_size} ranks. Waiting for one of the others counts as transfer.",
    "no_stacks": "The trace has no Python stacks, so sites are operators. Profile with with_stack=True to get lines.",
    "functions_only": "This profiler records functions, not lines, so a site's line only identifies its function. "
    "`orchestrator run` gives the line itself.",
    "no_steps": f"The trace marks no steps, so times are for all of it. Pass {_SCHEDULE}, and call the profiler's "
    "step() after each.",
    "warm_up": "The first step was still warming up. It counts in each rank's figures, but not in the verdict. "
    f"{_SCHEDULE} skips it.",
    "earlier_cycles": "Each worker's last trace was read, such as {example}, and {left_out} earlier ones were not.",
}
