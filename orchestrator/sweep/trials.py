"""From a point of a sweep to its trial."""

import os
from pathlib import Path
from typing import Any

from orchestrator.guard import plan
from orchestrator.spec.launch import THREAD_VARIABLES
from orchestrator.spec.point import Point
from orchestrator.sweep.job_source import job_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_kind import detect
from orchestrator.sweep.script_line import script_argv
from orchestrator.sweep.sources import EntryFiles, script_entry
from orchestrator.trial.resources import Resources
from orchestrator.trial.target import Job, Script, Target
from orchestrator.trial.trial import R_co, Task, Trial
from orchestrator.workloads import built_in, hf_config

SCRIPT_PROFILE_S, JOB_PROFILE_S = 15.0, 5.0


def trial_of(sweep: Sweep, point: Point, task: Task[R_co], repeat: int = 0) -> Trial[R_co]:
    """Make the trial that does a task at a point. Each repeat has a seed of its own."""
    return Trial(target_at(sweep, point, repeat), resources_at(sweep, point), task)


def target_at(sweep: Sweep, point: Point, repeat: int = 0) -> Target:
    """Return the sweep's job or script, with the point's settings."""
    if not sweep.script:
        return job_at(sweep, point, repeat)
    kind = detect(sweep.script, sweep.base_dir)
    return Script(
        words=tuple(script_argv(sweep.script, point)),
        count=sweep.count,
        pins_gpu=kind.pins_gpu and point.device == "gpu",
        own_trainer=kind.own_trainer,
        starter=kind.starter,
        options=point.options,
        **_shared_settings(sweep, point, repeat),
    )


def job_at(sweep: Sweep, point: Point, repeat: int = 0) -> Job:
    """Return the job of a sweep that has no script, with the point's settings."""
    return Job(
        workload=point.workload,
        model_size=point.model_size,
        params=point.params,
        large=point.large,
        options=point.options,
        **_shared_settings(sweep, point, repeat),
    )


def resources_at(sweep: Sweep, point: Point) -> Resources:
    """Return what the point may use. It has no placement until the dispatcher gives it one."""
    # A running cluster's workers do not see this shell's variables.
    env = {name: os.environ[name] for name in plan.VARIABLES if name in os.environ}
    in_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # There OMP_NUM_THREADS is Ray's, and not the user's.
    if point.launcher_threads and not in_ray_job:
        env |= {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    for name, value in detect(sweep.script, sweep.base_dir).env.items() if sweep.script else ():
        if point.launcher_threads or name not in THREAD_VARIABLES:
            env[name] = value
    return Resources(
        device=point.device,
        workers=point.workers,
        threads=point.threads,
        launcher_threads=point.launcher_threads,
        env=env | point.env,
        memory_bytes=sweep.memory_per_worker,
        timeout_s=sweep.timeout,
        rehearsal=point.rehearsal,
        simulated=point.gpu_type is not None,
    )


def _shared_settings(sweep: Sweep, point: Point, repeat: int) -> dict[str, Any]:
    return {
        "backend": point.backend,
        "folder": str(sweep.base_dir.absolute()),
        "batch_per_worker": point.batch_per_worker,
        "grad_accumulation": point.grad_accumulation,
        "tensor_parallel": point.tensor_parallel,
        "precision": point.precision,
        "seed": (sweep.seed + repeat) % 2**32,
    }


def profile_s(sweep: Sweep, point: Point) -> float:
    """Return the seconds for which the point is profiled, or 0 if it is not."""
    if sweep.watch or not sweep.explain:
        return sweep.watch or 0.0
    if sweep.script:
        return SCRIPT_PROFILE_S
    nothing_recurs = built_in(point.workload) and "data" not in point.params
    return 0.0 if nothing_recurs else JOB_PROFILE_S


def needed_files(sweep: Sweep) -> list[Path]:
    """List the folders and files that trials need on every node."""
    needed = []
    if sweep.script or not all(map(built_in, sweep.workload)):
        needed.append(sweep.base_dir)
        needed += [file.parent for file in entry_files(sweep).files if "site-packages" not in file.parts]
    # Data at an absolute path is expected to be on the nodes already.
    data_paths = [Path(str(path)) for path in sweep.params.get("data", ())]
    needed += [sweep.base_dir / path for path in data_paths if not path.is_absolute()]
    needed += [path for path in config_files(sweep) if path.is_relative_to(sweep.base_dir)]
    return [Path(os.path.normpath(path.absolute())) for path in needed]


def config_files(sweep: Sweep) -> list[Path]:
    """List the config files of the sweep's `hf:` workloads."""
    paths = [hf_config(name, sweep.base_dir) for name in sweep.workload]
    return [path for path in paths if path]


def entry_files(sweep: Sweep) -> EntryFiles:
    """Find the user's files that trials start from."""
    if sweep.script:
        return script_entry(sweep.script, sweep.base_dir)
    job_files = [job_file(name, sweep.base_dir) for name in sweep.workload if not built_in(name)]
    files = [file for file in job_files if file]
    folders = [file.parent for file in files]
    return EntryFiles(files, [*folders, sweep.base_dir])
