"""Stands in for `torchrun`, also for scripts that start their own processes or pick their own port."""

import inspect
import os
from functools import partial
from typing import Any, NoReturn

import torch

from orchestrator.accelerators import ACCELERATOR
from orchestrator.entry_points import INIT_PROCESS_GROUP, SET_VARIABLE, Layer
from orchestrator.errors import InputError
from orchestrator.frameworks.torch.devices import device_module
from orchestrator.frameworks.torch.private import when_cuda_starts
from orchestrator.frameworks.torch.rendezvous import await_rank_0
from orchestrator.patching import around
from orchestrator.probe import lightning
from orchestrator.probe.steps import Probe
from orchestrator.spec.launch import RANK_VARIABLES, STARTER_VARIABLES
from orchestrator.spec.note import Note
from orchestrator.trial.trial import OWN_GPUS

_PASS_WORKERS = "Put {workers} in the script line, after the script's flag for the number of processes."


def install(probe: Probe) -> None:
    """Give a PyTorch script its GPU and `torchrun`'s variables, and intercept `spawn` and `init_process_group`."""
    torch.seed()  # Forked ranks would all draw the launcher's numbers.
    rank_variables = {name: os.environ[name] for name in RANK_VARIABLES}
    if probe.script.start == "copies":
        probe.note(Note("probe.insists_on_cuda"))
    elif probe.ranked:
        os.environ.update(_elastic_variables(probe))
    os.environ.update(_starter_variables(probe))
    if probe.resources.on_gpu:
        _assign_gpu(probe)
    around(torch.multiprocessing, "spawn", partial(_spawn, probe))
    around(torch.multiprocessing, "start_processes", partial(_spawn, probe))
    INIT_PROCESS_GROUP.intercept(Layer.PROBE, partial(_init_process_group, probe, rank_variables))
    lightning.install(probe)


def _assign_gpu(probe: Probe) -> None:
    """Give the script this rank's GPU without starting CUDA, which reads variables that the script has yet to set."""
    if probe.script.pins_gpu:
        os.environ[ACCELERATOR.visibility_variable] = os.environ[OWN_GPUS]
    else:  # This is what a single-process script means by its GPU.
        when_cuda_starts(partial(device_module.set_device, probe.process.local_rank))

    _keep_visible_gpus()


def _keep_visible_gpus() -> None:
    """Keep the script from choosing other GPUs than the trial's, until CUDA has started and read the variable."""
    ours = os.environ[ACCELERATOR.visibility_variable]

    def is_held(name: str | bytes) -> bool:
        return os.fsdecode(name) == ACCELERATOR.visibility_variable and not device_module.is_initialized()

    def assign(original: Any, environ: Any, name: Any, value: Any) -> None:
        original(environ, name, ours if environ is os.environ and is_held(name) else value)

    def delete(original: Any, environ: Any, name: str | bytes) -> None:
        if not is_held(name):
            original(environ, name)

    def clear(_original: Any, environ: Any) -> None:
        """The original would go on for ever, since it deletes until nothing is left."""
        for name in list(environ):
            del environ[name]

    SET_VARIABLE.intercept(Layer.PROBE, assign)
    around(type(os.environ), "__delitem__", delete)
    around(type(os.environ), "clear", clear)


def _starter_variables(probe: Probe) -> dict[str, str]:
    """Return what `srun` or `mpirun` would tell this rank, if the script is written for one of them.

    So too for a sweep inside a Slurm job, whose own task number every rank would inherit. A launcher on the line
    would pass that on unchanged in the user's run as well.
    """
    starter = probe.script.starter
    if starter == "torchrun" and "SLURM_PROCID" in os.environ and not probe.process.launch.ranked:
        starter = "srun"
    if starter not in STARTER_VARIABLES:
        return {}
    names = STARTER_VARIABLES[starter]
    if probe.script.start == "copies":  # Each runs as if alone.
        return {name: "1" if meaning.endswith("SIZE") else "0" for name, meaning in names.items()}

    variables = {name: os.environ[meaning] for name, meaning in names.items()}
    if starter == "srun":
        variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"] = str(probe.process.nodes)
        variables["SLURM_GPUS_ON_NODE"] = str(probe.local_size)
        # Scripts choose their port and their master by these, and both are then replaced by the trial's.
        variables["SLURM_JOB_ID"] = os.environ.get("SLURM_JOB_ID", "0")
        for name in ("SLURM_NODELIST", "SLURM_JOB_NODELIST"):
            variables[name] = os.environ.get(name, os.environ["MASTER_ADDR"])
    return variables


def _elastic_variables(probe: Probe) -> dict[str, str]:
    """Return what `torchrun` sets beyond the rank variables."""
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": os.environ["RANK"],
        "ROLE_WORLD_SIZE": os.environ["WORLD_SIZE"],
        "GROUP_WORLD_SIZE": str(probe.process.nodes),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _spawn(probe: Probe, _original: Any, /, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> NoReturn:
    """Stand in for `mp.spawn`: call `fn` in this process with its local rank, and then end the script."""
    if nprocs != probe.local_size:
        mismatch = f"the script spawns {nprocs} processes, where this trial has {probe.local_size}."
        probe.refuse(InputError(f"{mismatch} {_PASS_WORKERS}"))
    probe.note(Note("probe.spawn_intercepted"))
    fn(probe.process.local_rank, *args)
    raise SystemExit


def _init_process_group(
    probe: Probe, rank_variables: dict[str, str], proceed: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Join the trial's own rendezvous, whichever address and rank the script has chosen."""
    probe.refuse_own_process()
    process = probe.process
    given = inspect.signature(proceed).bind(*args, **kwargs).arguments
    size = given.get("world_size", -1)
    if size not in (-1, process.world_size):
        mismatch = f"the script asks for a world size of {size}, where this trial has {process.world_size}."
        probe.refuse(InputError(f"{mismatch} {_PASS_WORKERS}"))
    os.environ.update(rank_variables)
    await_rank_0()
    ours = {"init_method": "env://", "store": None, "rank": process.rank, "world_size": process.world_size}
    return proceed(**given | ours)
