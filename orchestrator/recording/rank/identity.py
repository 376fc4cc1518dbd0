"""What tells one process of a job from the others, and one job from another."""

import os
import platform
import re
import shlex
import socket
import sys
import time
from pathlib import Path
from typing import Any

from orchestrator import __version__
from orchestrator.secrets import redact
from orchestrator.simulated_gpu.gpus import simulated_type
from orchestrator.trial.frames import is_users

_LIBRARIES = ("torch", "tensorflow", "keras", "numpy")
_SHARED_BY_RANKS = ("SLURM_JOB_ID", "MASTER_PORT")
_LONGEST_ARGUMENTS = 4000


def node_name() -> str:
    """Return the node's name. A pod's host name is its own, so its manifest may pass the node's as NODE_NAME."""
    return os.environ.get("NODE_NAME") or socket.gethostname()


def process_facts(launched_at: float, started_at: float) -> dict[str, Any]:
    """Return the first facts of a rank's file. Until the framework says otherwise, the rank is alone."""
    versions = {"python": platform.python_version(), "scaling-orchestrator": __version__}
    versions |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    job = _job_name()
    return {
        "job": job,
        "arguments": "" if job == "notebook" else redact(" ".join(map(_quoted, sys.argv[1:])))[:_LONGEST_ARGUMENTS],
        "rendezvous": [os.environ.get(name) for name in _SHARED_BY_RANKS],
        "rank": 0,
        "processes": 1,
        "workers": 1,
        "node": node_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "versions": versions,
        "simulated_gpu": simulated_type(),
        "launched_at": launched_at,
        "started_at": started_at,
        "opened_at": time.time(),
    }


def source_folder() -> Path:
    """Return the folder that the user's files are named from: the script's own, as in a sweep."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).absolute().parent if file and is_users(file) else Path.cwd()


def _quoted(argument: str) -> str:
    """Quote an argument's value where it needs that, so that a secret with a space in it is withheld whole."""
    name = re.match(r"([\w.+-]+=)?", argument)
    assert name
    return name[0] + shlex.quote(argument[name.end() :])


def _job_name() -> str:
    """Name the job by its script or module, which unlike its launch line is the same at every size."""
    if "ipykernel" in sys.modules:
        return "notebook"
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", None)
    if module:
        return str(module).removesuffix(".__main__")
    return Path(getattr(main, "__file__", None) or "python").name
