"""From a point of a sweep to its trial."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.guard import plan
from orchestrator.spec.point import Point
from orchestrator.sweep.job_source import job_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_kind import detect
from orchestrator.sweep.script_line import script_argv
from orchestrator.sweep.sources import script_entry
from orchestrator.trial.trial import SCRIPT_TASK, Start, Trial
from orchestrator.workloads import built_in, hf_config


def trial_of(sweep: Sweep, point: Point, repeat: int = 0) -> Trial:
    trial = Trial(
        **{name: value for name, value in vars(point).items() if name in Trial.__dataclass_fields__},
        folder=str(sweep.base_dir.absolute()),
        threads=point.threads,
        seed=(sweep.seed + repeat) % 2**32,
        seconds=sweep.seconds,
        timeout_s=sweep.timeout,
        explain=sweep.explain,
        memory_bytes=sweep.memory_per_worker,
        large=sweep.large,
    )
    # A running cluster's workers do not see this shell's variables.
    trial = replace(trial, env={name: os.environ[name] for name in plan.VARIABLES if name in os.environ} | point.env)
    if not sweep.script:
        return replace(trial, options=_for_comparing(sweep, point) | point.options)
    kind = detect(sweep.script, sweep.base_dir)
    return replace(
        trial,
        task=SCRIPT_TASK,
        script=tuple(script_argv(sweep.script, point)),
        count=sweep.count,
        pins_gpu=kind.pins_gpu and point.device == "gpu",
        own_trainer=kind.own_trainer,
        env=kind.env | trial.env,
    )


def _for_comparing(sweep: Sweep, point: Point) -> dict[str, Any]:
    """On GPUs the frameworks' defaults differ, and include some TF32. That would blur these two comparisons."""
    if point.device != "gpu":
        return {}
    if len({BACKENDS[name].framework for name in sweep.backend}) > 1:
        alike: dict[str, Any] = {"tf32": False, "cudnn_benchmark": True, "compile": False}
        return alike | ({"collective": "nccl"} if point.backend == "tf-multiworker" else {})
    return {"tf32": False} if "tf32" in sweep.precision else {}


def watch_s(sweep: Sweep, point: Point) -> float:
    """How long the point is watched. Nothing recurs in a built-in on made-up data."""
    made_up = built_in(point.workload) and "data" not in point.params
    return sweep.watch or sweep.explain * (15.0 if sweep.script else 0.0 if made_up else 5.0)


def started_as(trial: Trial, start: Start) -> Trial:
    """Copies need a process each."""
    apart = start == "copies" and BACKENDS[trial.backend].one_process
    return replace(trial, start=start, backend="tf-multiworker" if apart else trial.backend)


def needed_files(sweep: Sweep) -> list[Path]:
    """The folders and files that trials need on every node."""
    data = [sweep.base_dir / str(path) for path in sweep.params.get("data", ()) if not Path(str(path)).is_absolute()]
    data += [path for path in config_files(sweep) if path.is_relative_to(sweep.base_dir)]
    if not sweep.script and all(map(built_in, sweep.workload)):
        wanted = data
    else:
        folders = [file.parent for file in entry_files(sweep)[0] if "site-packages" not in file.parts]
        wanted = [sweep.base_dir, *folders, *data]
    return [Path(os.path.normpath(path.absolute())) for path in wanted]


def config_files(sweep: Sweep) -> list[Path]:
    return [path for name in sweep.workload if (path := hf_config(name, sweep.base_dir))]


def entry_files(sweep: Sweep) -> tuple[list[Path], list[Path]]:
    """The user's files that trials start from, and the folders that their imports are sought in."""
    if sweep.script:
        return script_entry(sweep.script, sweep.base_dir)
    files = [file for name in sweep.workload if not built_in(name) and (file := job_file(name, sweep.base_dir))]
    return files, [*(file.parent for file in files), sweep.base_dir]
