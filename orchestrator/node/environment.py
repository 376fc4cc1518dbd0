"""The environment variables that a launcher starts with. A framework reads many of them only at import."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import framework_of
from orchestrator.frameworks import CLUSTER_VARIABLES, TORCH
from orchestrator.guard import caches, plan
from orchestrator.spec.launch import THREAD_VARIABLES, UNSET, Launch, without_variables
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Trial

USER_HOME = "ORCHESTRATOR_USER_HOME"
"""It is set where Ray's daemons run with a scratch HOME. Trials get this one back."""


def inherited_variables() -> dict[str, str]:
    """Return this process's variables, less those that each rank gets its own value of."""
    per_rank = (ACCELERATOR.visibility_variable, *CLUSTER_VARIABLES, *THREAD_VARIABLES)
    env = {name: value for name, value in os.environ.items() if name not in per_rank}
    if USER_HOME in env:
        env["HOME"] = env.pop(USER_HOME)
    return env


def import_time_variables(trial: Trial[Any], launch: Launch) -> dict[str, str]:
    """Return the variables to set before a framework is imported: threads, Keras's backend and the sweep's `env`."""
    env = _thread_variables(trial, launch)
    env["KERAS_BACKEND"] = framework_of(trial.target.backend).name
    return env | ACCELERATOR.import_time_variables() | trial.resources.env


def _thread_variables(trial: Trial[Any], launch: Launch) -> dict[str, str]:
    """Limit the thread pools to the worker's CPUs, or else as the script's launcher would with this many processes.

    `torchrun` gives each of several processes on a node one thread. It also stands in where the line has no launcher
    and the script needs one. Accelerate's choice is among the line's variables, and the other launchers set no limit.
    """
    resources = trial.resources
    if not resources.launcher_threads:
        return dict.fromkeys(THREAD_VARIABLES, str(resources.threads))
    if not launch.argv:  # The line has yet to be followed, and its launcher must not take our limit for the user's.
        return {}
    target = trial.target
    needs_torchrun = (
        isinstance(target, Script) and target.starter == "torchrun" and framework_of(target.backend) is TORCH
    )
    by_torchrun = launch.by_torchrun if launch.ranked else needs_torchrun
    per_node = max((share.workers for share in resources.placement.shares), default=resources.workers)
    return {"OMP_NUM_THREADS": "1"} if by_torchrun and per_node > 1 else {}


def launcher_variables(trial: Trial[Any], launch: Launch, sweep_folder: Path) -> dict[str, str]:
    """Return what a launcher needs beyond the inherited variables: the trial's, its launch line's and the guard's."""
    env = import_time_variables(trial, launch)
    if launch.env.get("OMP_NUM_THREADS"):  # Our limits on the other thread pools would overrule it.
        env |= dict.fromkeys(THREAD_VARIABLES, launch.env["OMP_NUM_THREADS"])
    env |= launch.env
    env |= {name: value for name, value in trial.resources.env.items() if value == UNSET}

    python_path = (os.environ | env).get("PYTHONPATH")
    if python_path:  # The launcher works in another folder.
        base = sweep_folder / launch.cwd if "PYTHONPATH" in launch.env else Path()
        env["PYTHONPATH"] = ":".join(str((base / entry).absolute()) for entry in python_path.split(":"))
    return env | guard_variables(trial, inherited_variables() | env, sweep_folder, sweep_folder / launch.cwd)


def guard_variables(trial: Trial[Any], env: Mapping[str, str], sweep_folder: Path, cwd: Path) -> dict[str, str]:
    """Return the variables that the guard reads, with whole paths: a launcher works in another folder than the job."""
    on_the_line, _ = without_variables(trial.target.launch_line)
    chosen = {name: value for name, value in {**env, **on_the_line}.items() if name in plan.VARIABLES}
    if plan.WRITABLE in chosen:
        folders = [Path(folder).expanduser() for folder in chosen[plan.WRITABLE].split(":") if folder]
        chosen[plan.WRITABLE] = ":".join(str((sweep_folder / folder).absolute()) for folder in folders)
    return chosen | caches.absolute(env, cwd.absolute())
