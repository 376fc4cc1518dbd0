"""From a process of a job's trial to its backend's session and the user's `build` function."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from orchestrator import workloads
from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import BACKENDS, session_name
from orchestrator.backends.session import Session, Setup
from orchestrator.job import Context
from orchestrator.trial.target import Job, Target
from orchestrator.trial.trial import Process


def session_class(target: Target) -> type[Session]:
    """Import the session of the target's backend, and with it the framework."""
    session: type[Session] = resolve_name(session_name(target.backend, target.tensor_parallel))
    return session


def open_session(process: Process) -> Session:
    """Create and return the backend's session, which sets up this process's device and joins the other ranks."""
    return session_class(process.trial.target)(setup_of(process))


def job_of(process: Process) -> Job:
    """Return the target of a process that is known to run a job."""
    job = process.trial.target
    assert isinstance(job, Job)
    return job


def setup_of(process: Process) -> Setup:
    """Gather what a session needs to know. To the user's job, each tensor-parallel group is one worker."""
    job, resources = job_of(process), process.trial.resources
    context = Context(
        model_size=job.model_size,
        batch_per_worker=job.batch_per_worker,
        params=dict(job.params),
        device=f"{ACCELERATOR.torch_device_type}:{process.local_rank}" if resources.on_gpu else "cpu",
        seed=job.seed,
        workers=resources.workers // job.tensor_parallel,
        rank=process.rank // job.tensor_parallel,
        world_size=process.world_size // job.tensor_parallel,
    )
    return Setup(
        context=context,
        gpu=resources.on_gpu,
        local_rank=process.local_rank,
        nodes=process.nodes,
        threads=resources.threads,
        precision=job.precision,
        grad_accumulation=job.grad_accumulation,
        options=job.options,
        sharded=job.backend == "torch-fsdp",
        tensor_parallel=job.tensor_parallel,
        memory_bytes=resources.memory_bytes,
        large=job.large,
    )


def load(job: Job) -> Callable[[Context], Any]:
    """Import the job's `build` function. The working folder must be the sweep file's."""
    hf_source = workloads.hf_source(job.workload)
    if hf_source:
        return partial(resolve_name(workloads.HF_JOB), hf_source)
    reference = job.workload
    if reference in workloads.WORKLOADS:
        reference = workloads.reference(reference, BACKENDS[job.backend].framework)
    source, _, function = reference.rpartition(":")
    if source.endswith(".py"):
        module = _import_file(Path(source).expanduser().resolve())
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = importlib.import_module(source)
    build: Callable[[Context], Any] = getattr(module, function)
    return build


def _import_file(path: Path) -> ModuleType:
    """Import a file under its own name, so that loader processes can unpickle its classes."""
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_job" if path.stem in sys.modules else path.stem  # A `random.py` must replace nothing.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
