"""Runs a script in this process as `python` would: with its folder, its path and its arguments."""

import contextlib
import os
import re
import runpy
import sys
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.guard.entry import Guarded
from orchestrator.spec.launch import Launch
from orchestrator.spec.report import Report
from orchestrator.trial.frames import is_users

MOST_FILES_NOTED = 1000


def enter_folder(launch: Launch, guarded: Guarded) -> None:
    """Change to the script's working folder, and put its own folder first in `sys.path`."""
    os.chdir(launch.cwd)
    os.environ["PWD"] = str(Path.cwd())
    folder = Path.cwd() if launch.argv[0] == "-m" else _script_path(launch, guarded).parent
    python_path = [str(Path(entry).absolute()) for entry in launch.env.get("PYTHONPATH", "").split(":") if entry]
    sys.path[:0] = [str(folder), *python_path]
    if is_users(f"{folder}/"):
        _forget_shadowed_modules(folder)


def note_files_read(launch: Launch, report: Report, guarded: Guarded, home: str) -> None:
    """From now until training starts, add each user file that is read to `report.read`, relative to `home`."""

    def note(path: str) -> None:
        with contextlib.suppress(ValueError):
            path = source_from_cache(path)
        path = os.path.normpath(guarded.as_user_knows(path))
        if is_users(path) and len(report.read) < MOST_FILES_NOTED:
            report.read.add(path.removeprefix(f"{home}/"))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and report.setup_s is None and isinstance(arguments[0], str) and arguments[1] == "r":
            note(str(Path(arguments[0]).absolute()))

    for path in launch.read:
        note(path)
    sys.addaudithook(audit)


def run_script(launch: Launch, local_rank: int | None, guarded: Guarded) -> None:
    """Run the script as `__main__`. Return if it ends or exits with status 0, and otherwise raise its error."""
    words = list(launch.argv)
    if launch.ranked:  # Some launchers pass the rank as a flag too.
        rank = -1 if local_rank is None else local_rank
        words = [re.sub(r"^(--local[-_]rank=)\d+$", rf"\g<1>{rank}", word) for word in words]
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(str(_script_path(launch, guarded)), run_name="__main__")
    except SystemExit as exited:
        if exited.code:
            raise _reason_for(exited) from None


def _reason_for(exited: SystemExit) -> Exception:
    """Return the exception to report for a script's non-zero `sys.exit`: the one it was handling, or a new one."""
    status = exited.code
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    if status == 1 and isinstance(exited.__context__, Exception):  # Hydra, for one, prints an exception and exits.
        return exited.__context__
    return InputError(f"the script exited with status {status} before it was timed.")


def _forget_shadowed_modules(folder: Path) -> None:
    """Drop from `sys.modules` each preloaded library that a module in `folder`, such as `datasets.py`, shadows."""
    names = {path.stem for path in folder.glob("*.py")}
    names |= {path.parent.name for path in folder.glob("*/__init__.py")}
    names -= {*sys.stdlib_module_names, "orchestrator"}
    for module in list(sys.modules):
        if module.partition(".")[0] in names:
            del sys.modules[module]


def _script_path(launch: Launch, guarded: Guarded) -> Path:
    """Return the script's path with `~` as the user's home, though the guard may have moved HOME for its caches."""
    return Path(guarded.as_user_knows(str(Path(launch.argv[0]).expanduser()))).absolute()
