"""Finds the training process that a script's command line starts, by running the command until it would train."""

import contextlib
import json
import os
import re
import select
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import psutil

from orchestrator.accelerators import ACCELERATOR
from orchestrator.errors import InputError
from orchestrator.frameworks import CLUSTER_VARIABLES
from orchestrator.guard import entry as guard
from orchestrator.guard.entry import Guarded
from orchestrator.guard.overlay import overlays_of, takes_write
from orchestrator.node import child
from orchestrator.probe import script as scripts
from orchestrator.spec.launch import CORES_VARIABLE, RANK_VARIABLES, REMOTE_STARTERS, Launch, without_variables
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

STARTUP = Path(__file__).with_name("startup")
ORDER = "ORCHESTRATOR_LAUNCH_LINE"
# The worker count is ours, and so are the ranks and their devices.
_OUR_FLAGS = re.compile(r"--(nproc.per.node|nnodes|node.rank|master.(addr|port)|rdzv.\w+)(=|$)")
_RANKS_OWN = (*RANK_VARIABLES, *CLUSTER_VARIABLES)
_NOT_KEPT = re.compile(
    "|".join(
        [*_RANKS_OWN, ACCELERATOR.visibility_variable, "(CROSS|LOCAL)_(RANK|SIZE)|ORCHESTRATOR_.*|_|SHLVL|(OLD)?PWD"]
    )
)


def follow(process: Process, reporter: Reporter) -> None:
    """Run the script's command line until it would train, and save that process's `Launch` in the report."""
    assert reporter.guarded
    try:
        reporter.report.launch = _launch_of(process, reporter.folder, reporter.guarded)
        reporter.report.status = "ok"
        reporter.save()
    except BaseException as error:
        scripts.fail(process.trial, reporter, error)
        child.leave(1)


def _launch_of(process: Process, folder: Path, guarded: Guarded) -> Launch:
    """Run the command line, and return its training process's arguments, folder, variables and earlier files."""
    home = guarded.as_user_knows(str(Path.cwd()))
    base_env = {name: value for name, value in os.environ.items() if name not in _RANKS_OWN}
    path = os.pathsep.join([str(Path(sys.executable).parent), base_env.get("PATH", "")])
    base_env["PATH"] = os.pathsep.join([str(_stand_ins(folder, path)), path])
    variables, words = without_variables(process.trial.target.launch_line)
    words, is_python = _command(words, variables.get("PATH", path))

    # A line that is one Python program has no earlier steps, whose files would have to be kept.
    env = _with_startup_hook(base_env | variables, folder, keep_files=not is_python)
    record = _run(words, env, folder / "launch.json")
    if record["prefix"] != sys.prefix:
        raise InputError(f"the line trains with the Python of {record['prefix']}. Install scaling-orchestrator there.")
    if record["argv"][0] == "-c":
        raise InputError("the line trains in `python -c`. Put that code in a file.")

    changed = _set_by_line(record["env"], base_env, folder)
    cores = record["env"].get(CORES_VARIABLE)
    if cores and set(map(int, cores.split(","))) != os.sched_getaffinity(0):
        changed[CORES_VARIABLE] = cores
    files_read = guarded.as_user_knows((folder / "read").read_text()).splitlines()
    return Launch(
        argv=tuple(map(guarded.as_user_knows, record["argv"])),
        env={name: guarded.as_user_knows(value) for name, value in changed.items()},
        cwd=os.path.relpath(guarded.as_user_knows(record["cwd"]), home),
        ranked="LOCAL_RANK" in record["env"],
        by_torchrun="ORCHESTRATOR_TORCHRUN" in record["env"],
        files=_kept(record["files"], folder),
        read=tuple(dict.fromkeys(files_read)),
    )


def _with_startup_hook(env: dict[str, str], folder: Path, keep_files: bool) -> dict[str, str]:
    """Return the environment in which each Python of the line first runs `startup/sitecustomize.py`."""
    order = {
        "folder": str(folder),
        "prefix": sys.prefix,
        "files": str(folder.parent / "files") if keep_files else None,
        "guard": str(guard.STARTUP / "sitecustomize.py"),
    }
    libraries = Path(sysconfig.get_path("purelib")).resolve()
    if takes_write(libraries, overlays_of(folder.parent)):  # A hook there holds even if the line sets PYTHONPATH.
        with contextlib.suppress(OSError):
            hook = f"import runpy; runpy.run_path({str(STARTUP / 'sitecustomize.py')!r})"
            (libraries / "~orchestrator.pth").write_text(hook)
    python_path = os.pathsep.join(filter(None, [str(STARTUP), env.get("PYTHONPATH")]))
    return env | {ORDER: json.dumps(order), "PYTHONPATH": python_path}


def _set_by_line(env: dict[str, str], base_env: dict[str, str], folder: Path) -> dict[str, str]:
    """Return the variables in `env` that differ from `base_env`, less ours and our entries in search paths."""
    ours = ("", str(STARTUP), str(guard.STARTUP), str(folder / "bin"))

    def users_entries(search_path: str) -> list[str]:
        return [entry for entry in search_path.split(os.pathsep) if entry not in ours]

    changed = {name: value for name, value in env.items() - base_env.items() if not _NOT_KEPT.fullmatch(name)}
    for name in ("PYTHONPATH", "PATH"):
        entries = users_entries(changed.pop(name, ""))
        if entries and entries != users_entries(base_env.get(name, "")):
            changed[name] = os.pathsep.join(entries)
    return changed


def _kept(files: str | None, folder: Path) -> str | None:
    """Move the folder `files` out of the trial's scratch, which is about to be deleted, and return its new path."""
    return str(Path(files).rename(folder.parent.with_suffix(".files"))) if files else None


def _command(words: list[str], path: str) -> tuple[list[str], bool]:
    """Return the command with `python` or `bash` put in front if it needs one, and whether it is a Python program."""
    if words[0] == "-m" or words[0].endswith(".py"):
        words = [sys.executable, *words]
    elif not shutil.which(words[0], path=path):
        if not Path(words[0]).is_file():
            raise InputError(f"{words[0]}: no such command. Install it beside scaling-orchestrator, on every node.")
        words = ["bash", *words]
    if re.search(r"torchrun|torch\.distributed\.", " ".join(words[:4])):
        words = _without_our_flags(words)
    program = Path(shutil.which(words[0], path=path) or words[0])
    with program.open("rb") as file:
        first_line = file.readline(500)
    return words, program.name.startswith("python") or bool(re.match(rb"#!.*python", first_line))


def _without_our_flags(words: list[str]) -> list[str]:
    """Drop the flags of `torchrun` that are the trial's to set. They need not be valid here, nor be expanded."""
    dropped = set()
    for index, word in enumerate(words):
        if word.endswith(".py"):  # The rest is the script's.
            break
        if _OUR_FLAGS.match(word):
            dropped.add(index)
            if "=" not in word:
                dropped.add(index + 1)
    return [word for index, word in enumerate(words) if index not in dropped]


def _run(words: list[str], env: dict[str, str], record: Path) -> dict[str, Any]:
    """Run the command until its training process writes the JSON file `record`. Kill it, and return the contents.

    Every process of the line inherits a pipe, so its end shows that none is left, even in the background.
    """
    ended, held = os.pipe()
    line = subprocess.Popen(words, env=env, pass_fds=[held])
    os.close(held)
    while not record.exists() and not line.poll():
        if select.select([ended], [], [], 0.02)[0] and line.poll() is not None:
            break
    for started in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            started.kill()
    if not record.exists():
        raise InputError(f"the line ended with status {line.returncode}, and started no training.")
    return dict(json.loads(record.read_text()))


def _stand_ins(folder: Path, path: str) -> Path:
    """Write wrapper commands to `folder/bin`, which goes first in PATH, and return that folder.

    Those for remote starters such as `srun` fail with advice. Those for Python keep our hook in PYTHONPATH.
    """
    refusal = (
        "echo 'A trial starts its own processes, so it cannot follow {0}. Give the command that {0} runs, or put "
        "`orchestrator record --output DIR --` before that command and record your real run.'; exit 1"
    )
    commands = {name: refusal.format(name) for name in REMOTE_STARTERS}
    for name in ("python", "python3", "torchrun", "accelerate", "deepspeed"):
        real = shutil.which(name, path=path)
        if real:
            commands[name] = f'PYTHONPATH={shlex.quote(str(STARTUP))}:$PYTHONPATH exec {shlex.quote(real)} "$@"'
    (folder / "bin").mkdir()
    for name, command in commands.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder / "bin"
