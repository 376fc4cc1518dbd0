"""Starts a launch line so that its Pythons record themselves. It imports little, since the job waits for it."""

import contextlib
import errno
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from orchestrator.errors import InputError
from orchestrator.recording import format
from orchestrator.spec.launch import without_variables

ORDER = "ORCHESTRATOR_RECORD"
"""The variable that tells `startup/sitecustomize.py` where to record, and where our code is."""
STARTUP = Path(__file__).parent / "startup"
_BORROWED = ("orchestrator", "wrapt", "pynvml")
"""All that the hooks import beyond the framework's own needs. A Python of another environment takes them from ours."""
_WRITTEN_BY_ANALYZE = ("trials.parquet", "summary.json", "report.html", "charts")
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "deepspeed")
_SETS_PYTHONPATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")
_LONGEST_SHELL_SCRIPT = 100_000


def default_output() -> str:
    """Name a new folder. All tasks of a Slurm job agree on it, and so does the job when it is requeued."""
    return f"results/record-{os.environ.get('SLURM_JOB_ID') or time.strftime('%Y%m%d-%H%M%S')}"


def prepare(output: str | os.PathLike[str]) -> Path | None:
    """Make the record's folder, and return its absolute path. If that fails, say so and return None.

    Other files may stand in it, such as the job's log, but none that `analyze` would replace.
    """
    if "://" in os.fspath(output):
        raise InputError("--output: a record is appended to, so it needs a folder and not a URI. Copy it there later.")
    folder = Path(output).expanduser().absolute()
    try:
        if not format.is_record(folder):
            for name in _WRITTEN_BY_ANALYZE:
                if (folder / name).exists():
                    raise InputError(f"{output}: holds {name}, and is no record. Give another --output.")
        (folder / format.RANKS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        say(f"cannot write to {output}: {error.strerror or error}. The job runs, but is not recorded.")
        return None
    return folder


def variables(folder: Path, traces: bool, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set, so that every Python that is started with them records into `folder`."""
    specs = {name: importlib.util.find_spec(name) for name in _BORROWED}
    modules = {name: spec.origin for name, spec in specs.items() if spec}
    order = {"folder": str(folder), "launched_at": time.time(), "traces": traces, "modules": modules}
    path = [str(STARTUP), *filter(None, [environ.get("PYTHONPATH")])]
    return {ORDER: json.dumps(order), "PYTHONPATH": os.pathsep.join(path)}


def become(line: Sequence[str], output: str, traces: bool) -> NoReturn:
    """Replace this process by the launch line. Its process id, signals, output and exit status are then the job's."""
    settings, command = without_variables(line)
    if not command:
        raise InputError("Give the line that you train with: orchestrator record --output DIR -- torchrun train.py")
    environ = os.environ | settings
    if not shutil.which(command[0], path=environ.get("PATH")):
        command = _with_interpreter(command)
    folder = prepare(output)
    if folder:
        environ |= variables(folder, traces, environ)
        if _drops_pythonpath(command):
            environ["PATH"] = _with_wrappers(folder, environ.get("PATH", os.defpath))
        if _is_first_task():
            say(f"recording. For the answer, at any time: orchestrator analyze {shlex.quote(output)}")

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A shell would run a file without `#!` itself.
            os.execve("/bin/sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]], environ)
        raise InputError(f"{command[0]}: cannot be started: {error.strerror}.") from None


def say(message: str) -> None:
    """Write one line to standard error, which may be closed or full."""
    with contextlib.suppress(OSError):
        os.write(2, f"orchestrator: {message}\n".encode(errors="replace"))


def _with_interpreter(command: list[str]) -> list[str]:
    """Return a command whose first word is a script and no program with its interpreter in front, as `run` takes it."""
    script = Path(command[0])
    if script.is_file() and script.suffix in (".py", ".sh"):
        return [sys.executable if script.suffix == ".py" else "bash", *command]
    raise InputError(f"{command[0]}: no such command. Give the line that you train with, after --.")


def _is_first_task() -> bool:
    names = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "JOB_COMPLETION_INDEX", "RANK")
    return all(os.environ.get(name, "0") == "0" for name in names)


def _drops_pythonpath(command: Sequence[str]) -> bool:
    """Return whether the line, or a shell script that it names, sets PYTHONPATH anew, which would lose our hook."""
    texts = list(command)
    for word in (shutil.which(command[0]) or command[0], *command[1:3]):
        try:
            if not Path(word).is_file():
                continue
            with Path(word).open(errors="replace") as file:
                text = file.read(_LONGEST_SHELL_SCRIPT)
        except (OSError, ValueError):
            continue
        if word.endswith((".sh", ".bash")) or re.match(r"#!.*sh\b", text):
            texts.append(text)
    return any(_SETS_PYTHONPATH.search(text) for text in texts)


def _with_wrappers(folder: Path, path: str) -> str:
    """Return `path` behind a folder of commands that put our hook back into PYTHONPATH, and then become Python."""
    wrappers = folder / ".bin" / f"{socket.gethostname()}-{os.getpid()}"
    try:
        wrappers.mkdir(parents=True, exist_ok=True)
        for name in _LAUNCHERS:
            real = shutil.which(name, path=path)
            if real:
                setting = f"PYTHONPATH={shlex.quote(str(STARTUP))}${{PYTHONPATH:+:$PYTHONPATH}}"
                (wrappers / name).write_text(f'#!/bin/sh\n{setting} exec {shlex.quote(real)} "$@"\n')
                (wrappers / name).chmod(0o755)
                if not os.access(wrappers / name, os.X_OK):  # The file system runs no programs.
                    return path
    except OSError:
        return path
    return f"{wrappers}{os.pathsep}{path}"
