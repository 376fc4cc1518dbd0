"""What a script's launch line comes down to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT"),
)
REMOTE_STARTERS = ("srun", "sbatch", "qsub", "mpirun", "mpiexec", "horovodrun", "docker", "kubectl", "ssh", "pdsh")
"""Programs that start processes where a trial can neither watch nor guard them."""


@dataclass(frozen=True)
class Launch:
    """The Python process that trains."""

    argv: tuple[str, ...] = ()
    """What follows `python`: a file, or `-m` and a module, and then the arguments."""
    env: dict[str, str] = field(default_factory=dict)
    """What the line and its launcher set."""
    cwd: str = "."
    ranked: bool = False
    """A launcher gave it a rank."""
    files: str | None = None
    """A folder with what the line's earlier steps wrote. None if the line is one Python program."""
    read: tuple[str, ...] = ()
    """The files that its launchers opened."""


def without_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The `NAME=value` at the start of a line, and the rest."""
    env, rest = {}, list(words)
    while rest and (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", rest[0], re.DOTALL)):
        env[setting[1]], rest = setting[2], rest[1:]
    return env, rest


def plain_launch(words: Sequence[str], folder: Path) -> Launch | None:
    """If the line only runs a file or module of the user's. What any other line starts is found by running it."""
    env, rest = without_variables(words)
    if python := bool(rest and re.fullmatch(r"python[\d.]*", Path(rest[0]).name)):
        rest = rest[1:]
        while rest and rest[0] in ("-u", "-B", "-O", "-OO", "-s", "-q"):
            rest = rest[1:]
    if not rest:
        return None
    if rest[0] == "-m":
        top = "".join(rest[1:2]).partition(".")[0]
        plain = bool(top) and ((folder / top).is_dir() or (folder / f"{top}.py").is_file())
    else:
        plain = not rest[0].startswith("-") and (python or rest[0].endswith(".py") or _is_bare_python(folder / rest[0]))
    return Launch(tuple(rest), env) if plain else None


def _is_bare_python(path: Path) -> bool:
    if path.suffix or not path.is_file():
        return False
    with path.open("rb") as file:
        first = file.readline(200)
    return b"python" in first or not first.startswith((b"#!", b"\x7fELF"))
