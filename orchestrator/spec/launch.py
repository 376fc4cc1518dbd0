"""The Python process that a script's command line starts, and how to tell that from a simple command."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import Literal

Start = Literal["typed", "line", "ranks", "copies", "ray_train"]
"""How a script is started. It is first tried as `typed`, and may then show that it needs another way:

- `line`: it calls a launcher itself, so its line is followed to the training process.
- `ranks`: it wants a rank even when it is alone.
- `copies`: its processes cannot join each other here, so each is started as if alone, and the probe averages them.
- `ray_train`: it builds its own Ray Train trainer.
"""

RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT"),
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
CORES_VARIABLE = "ORCHESTRATOR_LINE_CORES"
"""The cores that a line's `taskset` or `numactl` leaves to its Python, joined by commas."""
UNSET = "<unset>"
"""As the value of a trial's variable, it has the trial run without that variable, whoever sets it."""

Starter = Literal["torchrun", "srun", "mpirun", "itself"]
"""What a script is written to have its processes started by."""
STARTER_VARIABLES: dict[Starter, dict[str, str]] = {
    "srun": {
        "SLURM_PROCID": "RANK",
        "SLURM_LOCALID": "LOCAL_RANK",
        "SLURM_NODEID": "NODE_RANK",
        "SLURM_NTASKS": "WORLD_SIZE",
        "SLURM_NPROCS": "WORLD_SIZE",
        "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    },
    "mpirun": {
        "OMPI_COMM_WORLD_RANK": "RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
        "OMPI_COMM_WORLD_SIZE": "WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    },
}
"""The variables by which these tell a process its place, each with `torchrun`'s name for the same thing."""
REMOTE_STARTERS = ("srun", "sbatch", "qsub", "mpirun", "mpiexec", "horovodrun", "docker", "kubectl", "ssh", "pdsh")
"""Programs that start processes where a trial can neither observe nor guard them."""
BATCH_SUFFIXES = (".sbatch", ".slurm")
_HARMLESS_FLAGS = ("-u", "-B", "-O", "-OO", "-s", "-q")


@dataclass(frozen=True)
class Launch:
    """The Python process that trains."""

    argv: tuple[str, ...] = ()
    """What follows `python`: a file, or `-m` and a module, and then the arguments."""
    env: dict[str, str] = field(default_factory=dict)
    """What the line and its launcher set."""
    cwd: str = "."
    ranked: bool = False
    """Whether a launcher gave it a rank."""
    by_torchrun: bool = False
    files: str | None = None
    """A folder with what the line's earlier steps wrote. None if the line is one Python program."""
    read: tuple[str, ...] = ()
    """The files that its launchers opened."""


def without_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split a line into its leading `NAME=value` settings, and the remaining words."""
    env: dict[str, str] = {}
    for index, word in enumerate(words):
        setting = re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL)
        if not setting:
            return env, list(words[index:])
        env[setting[1]] = setting[2]
    return env, []


def plain_launch(words: Sequence[str], folder: Path) -> Launch | None:
    """Return the `Launch` of a command that only runs a Python file or module of the user's.

    For any other line it returns None: what that starts is found by running it.
    """
    env, rest = without_variables(words)
    names_python = bool(rest and re.fullmatch(r"python[\d.]*", Path(rest[0]).name))
    if names_python:
        rest = list(dropwhile(lambda word: word in _HARMLESS_FLAGS, rest[1:]))
    if not rest:
        return None
    if rest[0] == "-m":
        plain = len(rest) > 1 and _is_in_folder(rest[1], folder)
    elif rest[0].startswith("-"):
        plain = False
    else:
        plain = names_python or rest[0].endswith(".py") or _is_bare_python(folder / rest[0])
    return Launch(tuple(rest), env) if plain else None


def _is_in_folder(module: str, folder: Path) -> bool:
    top = module.partition(".")[0]
    return bool(top) and ((folder / top).is_dir() or (folder / f"{top}.py").is_file())


def _is_bare_python(path: Path) -> bool:
    """Return whether a file with no suffix is the user's Python source.

    A binary is not, nor another language's script, nor a command that pip installed, which may start another Python.
    """
    if path.suffix or not path.is_file():
        return False
    with path.open("rb") as file:
        first_line = file.readline(200)
    if first_line.startswith(b"#!" + os.fsencode(sys.prefix)) and os.access(path, os.X_OK):
        return False
    return b"python" in first_line or not first_line.startswith((b"#!", b"\x7fELF"))
