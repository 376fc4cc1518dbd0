"""Checks for mistakes that involve several keys of a sweep, or the sweep and its job."""

import importlib.util
import math
from itertools import product
from pathlib import Path
from typing import Any

from orchestrator import workloads
from orchestrator.backends import BACKENDS, framework_of
from orchestrator.errors import InputError
from orchestrator.frameworks import TORCH, Framework
from orchestrator.spec.point import GROUPS
from orchestrator.sweep.job_source import job_file, job_framework
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_checks import check_script
from orchestrator.sweep.script_line import script_file
from orchestrator.sweep.values import Key, SweepError

MAX_TRIALS = 100_000
_FEWEST_REPEATS = 3


def resolve(sweep: Sweep, *, remote: bool = False) -> Sweep:
    """Check the sweep, and return it with a job's default backend filled in. A mistake raises SweepError.

    A `remote` sweep runs elsewhere, so modules and absolute paths that are not here are left to be checked there.
    """
    _check_size(sweep)
    files_are_here = not (remote and _needs_files_of_the_cluster(sweep))
    if not remote:
        _check_transformers(sweep)
    _check_layouts(sweep)
    if files_are_here and sweep.script:
        check_script(sweep)
    elif files_are_here:
        sweep = sweep.model_copy(update={"backend": _resolve_backends(sweep)})
        for name in filter(workloads.built_in, sweep.workload):
            _check_built_in(sweep, name)
    if sweep.backend:
        _check_options(sweep)
    _check_batches(sweep)
    if sweep.seconds and sweep.seconds >= sweep.timeout:
        raise SweepError(
            f"seconds: no trial of {sweep.seconds:g} s can end within the timeout of {sweep.timeout:g} s. "
            "Raise timeout.",
            "seconds",
        )
    if sweep.accelerator_type and sweep.device == ("cpu",):
        raise SweepError("accelerator_type picks a kind of GPU, but device is cpu. Remove one.", "accelerator_type")
    return sweep


def _needs_files_of_the_cluster(sweep: Sweep) -> bool:
    """Return whether the sweep names a module, or an absolute path, that this machine lacks."""
    paths = list(sweep.params.get("data", ()))
    if sweep.script:
        paths.append(script_file(sweep.script, sweep.base_dir))
    for workload in sweep.workload:
        if workloads.built_in(workload):
            paths.append(workloads.hf_source(workload))
        elif ":" in workload and job_file(workload, sweep.base_dir) is None:
            if ".py:" not in workload:
                return True
            paths.append(workload)
    absolute = [Path(path) for path in map(str, paths) if path.startswith(("/", "~"))]
    return not all(path.expanduser().exists() for path in absolute)


def _check_size(sweep: Sweep) -> None:
    """Refuse a sweep of too many trials, and name its longest list."""
    lengths: dict[Key, int] = {(key,): len(value) for key, value in sweep if isinstance(value, tuple)}
    for group in GROUPS:
        for name, values in getattr(sweep, group).items():
            lengths[group, name] = len(values)

    # The two batch keys count as one list, under the name of the longer.
    per_worker = lengths.pop(("batch_per_worker",))
    overall = lengths.pop(("global_batch",))
    batch_key = "batch_per_worker" if per_worker >= overall else "global_batch"
    if "auto" in sweep.grad_accumulation:
        lengths[batch_key,] = per_worker * overall
    else:
        lengths[batch_key,] = per_worker + overall
    lengths["repeats",] = sweep.repeats or _FEWEST_REPEATS

    trials = math.prod(length or 1 for length in lengths.values())
    if trials > MAX_TRIALS:
        longest = max(lengths, key=lengths.__getitem__)
        count = f"{trials:,}" if trials < 10**15 else "countless"
        raise SweepError(
            f"this sweep has {count} trials, and the most is {MAX_TRIALS:,}. Every list multiplies the others: "
            f"start by cutting {'.'.join(longest)}, at {lengths[longest]:,}.",
            *longest,
        )


def _resolve_backends(sweep: Sweep) -> tuple[str, ...]:
    """Return the sweep's backends if they suit its jobs. If it gives none, return the default of each framework."""
    frameworks = {job: _needed_framework(job, sweep.base_dir) for job in sweep.workload}
    if not sweep.backend:
        defaults = {(framework or TORCH).default_backend for framework in frameworks.values()}
        return tuple(sorted(defaults, reverse=True))
    trainable = {name for backend in sweep.backend for name in framework_of(backend).trains}
    for job, framework in frameworks.items():
        if framework and framework.job_class not in trainable:
            raise SweepError(
                f"backend: {job} builds a {framework.job_class}, which {sweep.backend[0]} cannot train. "
                f"Use {framework.default_backend}.",
                "backend",
            )
    return sweep.backend


def _needed_framework(workload: str, base_dir: Path) -> Framework | None:
    """Return the one framework that the workload needs, or None if it has both or its source does not say."""
    if workload in workloads.WORKLOADS:
        return None
    if workloads.hf_source(workload):
        return TORCH
    return job_framework(workload, base_dir)


def _check_built_in(sweep: Sweep, name: str) -> None:
    """Check each size and param alone, so that a mistake is laid at its own key, and then the params together."""

    def check(key: Key, size: Any, params: dict[str, Any]) -> None:
        try:
            workloads.check(name, size, params, sweep.base_dir)
        except InputError as error:
            raise SweepError(str(error), *key) from None

    check(("workload",), None, {})
    for size in sweep.model_size:
        check(("model_size",), size, {})
    for param, values in sweep.params.items():
        for value in values:
            check(("params", param), None, {param: value})

    first_values = {param: values[0] for param, values in sweep.params.items()}
    defaults = workloads.built_in(name)
    if defaults and "label" in defaults.params:  # Only a check that is given a label reads the table's label column.
        first_values.setdefault("label", None)
    check(("params",), None, first_values)


def _check_transformers(sweep: Sweep) -> None:
    if any(map(workloads.hf_source, sweep.workload)) and not importlib.util.find_spec("transformers"):
        raise SweepError(
            "workload: hf: needs Transformers, which is not installed: pip install transformers", "workload"
        )


def _check_layouts(sweep: Sweep) -> None:
    """Refuse `batch_per_worker: max` and `tensor_parallel` where they cannot apply."""
    if "max" in sweep.batch_per_worker and "auto" in sweep.grad_accumulation:
        raise SweepError(
            "batch_per_worker: max need not divide the global batch that grad_accumulation: auto holds. List batches.",
            "batch_per_worker",
        )
    if sweep.script and sweep.tensor_parallel != (1,):
        raise SweepError(
            "tensor_parallel: a script splits its own model. Sweep its own flag through params, as in `--tp {tp}`.",
            "tensor_parallel",
        )
    if sweep.script and "max" in sweep.batch_per_worker:
        raise SweepError(
            "batch_per_worker: max needs a job, whose memory can be estimated. For a script, list batches.",
            "batch_per_worker",
        )


def _check_options(sweep: Sweep) -> None:
    """Refuse an option, or a collective, that none of the sweep's backends has."""
    backends = [BACKENDS[name] for name in sweep.backend]
    for option in sweep.options:
        if not any(option in backend.options for backend in backends):
            owners = ", ".join(name for name, backend in BACKENDS.items() if option in backend.options)
            raise SweepError(
                f"options.{option}: no backend of this sweep has it. It belongs to {owners}.", "options", option
            )

    available: list[str] = []
    for backend in backends:
        available += [collective for collective in backend.collectives if collective not in available]
    for collective in sweep.options.get("collective", ()):
        if collective not in available:
            raise SweepError(
                f"options.collective: no backend of this sweep has {collective}. Use one of: {', '.join(available)}.",
                "options",
                "collective",
            )


def _check_batches(sweep: Sweep) -> None:
    """Refuse a global batch that can be divided evenly at no point of the sweep."""
    auto_accumulation = "auto" in sweep.grad_accumulation
    if auto_accumulation and not (sweep.batch_per_worker and sweep.global_batch):
        raise SweepError(
            "grad_accumulation: auto holds both batch keys. Give batch_per_worker and global_batch.",
            "grad_accumulation",
        )
    worker_counts = (1,) if sweep.workers == "auto" else sweep.workers
    replica_counts = sorted(
        {max(1, workers // ways) for workers, ways in product(worker_counts, sweep.tensor_parallel)}
    )
    factors = _held_factors(sweep)
    for batch in sweep.global_batch:
        if any(batch % (replicas * factor) == 0 for replicas, factor in product(replica_counts, factors)):
            continue
        divisors = f"worker counts ({', '.join(map(str, replica_counts[:12]))})"
        if factors != [1]:
            divisors += " times batch_per_worker" if auto_accumulation else " times grad_accumulation"
        unit = math.lcm(*replica_counts) * factors[0]
        nearest = max(1, round(batch / unit)) * unit
        raise SweepError(
            f"global_batch: {batch} divides by none of the {divisors}. Use a multiple of {unit}, such as {nearest}.",
            "global_batch",
        )


def _held_factors(sweep: Sweep) -> list[int]:
    """List the numbers that could divide a replica's part of the global batch.

    They are the `grad_accumulation` values or, for `auto`, the `batch_per_worker` values.
    """
    factors = []
    for accumulation in sweep.grad_accumulation:
        if accumulation == "auto":
            factors += [batch for batch in sweep.batch_per_worker if batch != "max"]
        else:
            factors.append(accumulation)
    return factors
