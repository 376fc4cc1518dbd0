"""Mistakes that lie between the keys of a sweep, or between a sweep and its job."""

import importlib.util
import math
from itertools import product
from pathlib import Path
from typing import Any

from orchestrator import workloads
from orchestrator.backends import BACKENDS
from orchestrator.errors import InputError
from orchestrator.spec.point import GROUPS
from orchestrator.sweep.job_source import job_file, job_framework
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_line import check_script, script_file
from orchestrator.sweep.values import Key, SweepError

MAX_TRIALS = 100_000
_FEWEST_REPEATS = 3


def resolve(sweep: Sweep, *, remote: bool = False) -> Sweep:
    """The sweep with its backend filled in, or a SweepError.

    A `remote` sweep runs elsewhere, so modules and absolute paths that are not here are left to be checked there.
    """
    _check_size(sweep)
    here = not (remote and _needs_the_cluster(sweep))
    _check_layouts(sweep, remote)
    if here and sweep.script:
        check_script(sweep)
    elif here:
        sweep = sweep.model_copy(update={"backend": _backends(sweep)})
        _check_built_ins(sweep)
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


def _needs_the_cluster(sweep: Sweep) -> bool:
    own = [job for job in sweep.workload if not workloads.built_in(job)]
    jobs = [job for job in own if ":" in job and job_file(job, sweep.base_dir) is None]
    paths = [*jobs, sweep.script and script_file(sweep.script, sweep.base_dir), *sweep.params.get("data", ())]
    paths += map(workloads.hf_source, sweep.workload)
    absent = [path for path in map(str, paths) if path.startswith(("/", "~")) and not Path(path).expanduser().exists()]
    return bool(absent) or any(".py:" not in job for job in jobs)


def _check_size(sweep: Sweep) -> None:
    lengths: dict[Key, int] = {(key,): len(value) for key, value in sweep if isinstance(value, tuple)}
    for group in GROUPS:
        lengths |= {(group, name): len(values) for name, values in getattr(sweep, group).items()}
    per_worker, together = lengths.pop(("batch_per_worker",)), lengths.pop(("global_batch",))
    batch_key = ("batch_per_worker",) if per_worker >= together else ("global_batch",)
    lengths[batch_key] = per_worker * together if "auto" in sweep.grad_accumulation else per_worker + together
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


def _backends(sweep: Sweep) -> tuple[str, ...]:
    frameworks = {
        job: "torch" if workloads.hf_source(job) else job_framework(job, sweep.base_dir)
        for job in sweep.workload
        if job not in workloads.WORKLOADS
    }
    if not sweep.backend:
        needed = {"tf-multiworker" if frameworks.get(job) == "tensorflow" else "torch-ddp" for job in sweep.workload}
        return tuple(sorted(needed, reverse=True))
    if all(BACKENDS[name].framework == "tensorflow" for name in sweep.backend):
        for job in (job for job, framework in frameworks.items() if framework == "torch"):
            raise SweepError(
                f"backend: {job} builds a TorchJob, which {sweep.backend[0]} cannot train. Use torch-ddp.",
                "backend",
            )
    return sweep.backend


def _check_built_ins(sweep: Sweep) -> None:
    for name, known in ((name, known) for name in sweep.workload if (known := workloads.built_in(name))):
        cases: list[tuple[Key, Any, dict[str, Any]]] = [(("workload",), None, {})]
        cases += [(("model_size",), size, {}) for size in sweep.model_size]
        for param, values in sweep.params.items():
            cases += [(("params", param), None, {param: value}) for value in values]
        together = {param: values[0] for param, values in sweep.params.items()}
        default_label = {"label": None} if "label" in known.params else {}
        cases.append((("params",), None, default_label | together))
        for key, size, params in cases:
            try:
                workloads.check(name, size, params, sweep.base_dir)
            except InputError as error:
                raise SweepError(str(error), *key) from None


def _check_layouts(sweep: Sweep, remote: bool) -> None:
    if any(map(workloads.hf_source, sweep.workload)) and not remote and not importlib.util.find_spec("transformers"):
        raise SweepError(
            "workload: hf: needs Transformers, which is not installed: pip install transformers", "workload"
        )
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
    for name, values in sweep.options.items() if sweep.backend else ():
        if not any(name in BACKENDS[backend].options for backend in sweep.backend):
            owners = ", ".join(backend for backend in BACKENDS if name in BACKENDS[backend].options)
            raise SweepError(
                f"options.{name}: no backend of this sweep has it. It belongs to {owners}.", "options", name
            )
        known = dict.fromkeys(value for backend in sweep.backend for value in BACKENDS[backend].collectives)
        for value in (value for value in values if name == "collective" and value not in known):
            raise SweepError(
                f"options.collective: no backend of this sweep has {value}. Use one of: {', '.join(known)}.",
                "options",
                name,
            )


def _check_batches(sweep: Sweep) -> None:
    if "auto" in sweep.grad_accumulation and not (sweep.batch_per_worker and sweep.global_batch):
        raise SweepError(
            "grad_accumulation: auto holds both batch keys. Give batch_per_worker and global_batch.",
            "grad_accumulation",
        )
    counts = (1,) if sweep.workers == "auto" else sweep.workers
    counts = tuple(sorted({max(1, count // ways) for count, ways in product(counts, sweep.tensor_parallel)}))
    batches = [batch for batch in sweep.batch_per_worker if batch != "max"]
    factors = [n for steps in sweep.grad_accumulation for n in (batches if steps == "auto" else [steps])]
    for batch in sweep.global_batch:
        if all(batch % (workers * factor) for workers, factor in product(counts, factors)):
            unit = math.lcm(*counts) * factors[0]
            times = "batch_per_worker" if "auto" in sweep.grad_accumulation else "grad_accumulation"
            raise SweepError(
                f"global_batch: {batch} divides by none of the worker counts ({', '.join(map(str, counts[:12]))})"
                f"{'' if factors == [1] else f' times {times}'}. Use a multiple of {unit}, such as "
                f"{max(1, round(batch / unit)) * unit}.",
                "global_batch",
            )
