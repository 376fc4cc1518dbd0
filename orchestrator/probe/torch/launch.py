"""Stands in for `torchrun`, also for scripts that start their own processes or pick their own port."""

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.errors import InputError
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.spec.launch import RANK_VARIABLES
from orchestrator.trial.trial import OWN_GPUS

_PASS_WORKERS = "Put {workers} in the script line, after the script's flag for the number of processes."
NO_GPU = "The script insists on CUDA when it is given a rank, and this machine has none, so it ran as with no launcher."


def install(probe: Probe) -> None:
    process = probe.process
    torch.seed()  # Forked ranks would all draw the launcher's numbers.
    place = {name: os.environ[name] for name in RANK_VARIABLES}
    local = probe.local_size
    elastic = {
        "ROLE_NAME": "default",
        "ROLE_RANK": place["RANK"],
        "ROLE_WORLD_SIZE": place["WORLD_SIZE"],
        "GROUP_WORLD_SIZE": str(process.nodes),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
    if probe.script.start == "copies":
        probe.note(NO_GPU)
    elif probe.ranked:
        os.environ.update(elastic)
    if probe.script.pins_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[OWN_GPUS]
        torch.cuda.init()  # Now the script cannot undo that by setting the variable itself.
    elif probe.resources.device == "gpu":
        torch.cuda.set_device(process.local_rank)  # what a single-process script means by "cuda"

    def spawn(_: Any, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **more: Any) -> Any:
        if nprocs != local:
            probe.refuse(
                InputError(f"the script spawns {nprocs} processes, where this trial has {local}. {_PASS_WORKERS}")
            )
        probe.note("mp.spawn was intercepted: its function ran in the trial's own processes.")
        fn(process.local_rank, *args)
        raise SystemExit

    def connect(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        probe.refuse_own_process()
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if (size := given.get("world_size", -1)) not in (-1, process.world_size):
            error = f"the script asks for a world size of {size}, where this trial has {process.world_size}."
            probe.refuse(InputError(f"{error} {_PASS_WORKERS}"))
        os.environ.update(place)
        ours = {"init_method": "env://", "store": None, "rank": process.rank, "world_size": process.world_size}
        return original(**given | ours)

    around(torch.multiprocessing, "spawn", spawn)
    around(torch.multiprocessing, "start_processes", spawn)
    around(dist, "init_process_group", connect)
