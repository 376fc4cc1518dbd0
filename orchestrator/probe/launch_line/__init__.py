"""Finds the training process of a launch line, by running the line until it gets there."""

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

from orchestrator.errors import InputError
from orchestrator.guard import entry as guard
from orchestrator.guard.entry import Guarded
from orchestrator.guard.overlay import overlays_of, takes_write
from orchestrator.node import child
from orchestrator.probe import script as scripts
from orchestrator.spec.launch import RANK_VARIABLES, REMOTE_STARTERS, Launch, without_variables
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

STARTUP = Path(__file__).with_name("startup")
ORDER = "ORCHESTRATOR_LAUNCH_LINE"
# The worker count is ours, and so are the ranks and their devices.
_OURS = re.compile(r"--(nproc.per.node|nnodes|node.rank|master.(addr|port)|rdzv.\w+)(=|$)")
_NOT_KEPT = re.compile(
    rf"{'|'.join(RANK_VARIABLES)}|CUDA_VISIBLE_DEVICES|TF_CONFIG|(CROSS|LOCAL)_(RANK|SIZE)|ORCHESTRATOR_.*|_|SHLVL|(OLD)?PWD"
)


def follow(process: Process, reporter: Reporter) -> None:
    assert reporter.guarded
    try:
        reporter.report.launch, reporter.report.status = _record(process, reporter.folder, reporter.guarded), "ok"
        reporter.save()
    except BaseException as error:
        scripts.fail(process.trial, reporter, error)
        child.leave(1)


def _record(process: Process, folder: Path, guarded: Guarded) -> Launch:
    home = Path.cwd()
    base = {name: value for name, value in os.environ.items() if name not in (*RANK_VARIABLES, "TF_CONFIG")}
    path = os.pathsep.join([str(Path(sys.executable).parent), base.get("PATH", "")])
    base["PATH"] = os.pathsep.join([str(_stand_ins(folder, path)), path])
    variables, words = without_variables(process.trial.target.launch_line)
    words, is_python = _command(words, variables.get("PATH", path))
    # A line that is one Python program has no earlier steps, whose files would have to be kept.
    order = {"folder": str(folder), "prefix": sys.prefix, "files": None if is_python else str(folder.parent / "files")}
    order["guard"] = str(guard.STARTUP / "sitecustomize.py")
    env = base | variables | {ORDER: json.dumps(order)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), env.get("PYTHONPATH")]))
    libraries = Path(sysconfig.get_path("purelib")).resolve()
    if takes_write(libraries, overlays_of(folder.parent)):  # A hook there holds even if the line sets PYTHONPATH.
        with contextlib.suppress(OSError):
            hook = f"import runpy; runpy.run_path({str(STARTUP / 'sitecustomize.py')!r})"
            (libraries / "~orchestrator.pth").write_text(hook)
    found = _run(words, env, folder / "launch.json")
    if found["prefix"] != sys.prefix:
        raise InputError(f"the line trains with the Python of {found['prefix']}. Install scaling-orchestrator there.")
    if found["argv"][0] == "-c":
        raise InputError("the line trains in `python -c`. Put that code in a file.")
    changed = {name: value for name, value in found["env"].items() - base.items() if not _NOT_KEPT.fullmatch(name)}
    ours = ("", str(STARTUP), str(guard.STARTUP), str(folder / "bin"))
    for name in ("PYTHONPATH", "PATH"):
        entries = [entry for entry in changed.pop(name, "").split(os.pathsep) if entry not in ours]
        if entries and entries != [entry for entry in base.get(name, "").split(os.pathsep) if entry not in ours]:
            changed[name] = os.pathsep.join(entries)
    files = found["files"] and str(Path(found["files"]).rename(folder.parent.with_suffix(".files")))
    return Launch(
        argv=tuple(guarded.as_user_knows(word) for word in found["argv"]),
        env={name: guarded.as_user_knows(value) for name, value in changed.items()},
        cwd=os.path.relpath(guarded.as_user_knows(found["cwd"]), guarded.as_user_knows(str(home))),
        ranked="LOCAL_RANK" in found["env"],
        files=files,
        read=tuple(dict.fromkeys(guarded.as_user_knows((folder / "read").read_text()).splitlines())),
    )


def _command(words: list[str], path: str) -> tuple[list[str], bool]:
    """As it can be started, and whether it is a Python program."""
    if words[0] == "-m" or words[0].endswith(".py"):
        words = [sys.executable, *words]
    elif not shutil.which(words[0], path=path):
        if not Path(words[0]).is_file():
            raise InputError(f"{words[0]}: no such command. Install it beside scaling-orchestrator, on every node.")
        words = ["bash", *words]
    if re.search(r"torchrun|torch\.distributed\.", " ".join(words[:4])):
        # These are the trial's to set, so they need not be valid here, nor be expanded by a shell.
        end = next((n for n, word in enumerate(words) if word.endswith(".py")), len(words))
        ours = {
            n + step for n, word in enumerate(words[:end]) if _OURS.match(word) for step in range(2 - ("=" in word))
        }
        words = [word for n, word in enumerate(words) if n not in ours]
    with Path(program := shutil.which(words[0], path=path) or words[0]).open("rb") as file:
        return words, Path(program).name.startswith("python") or bool(re.match(rb"#!.*python", file.readline(500)))


def _run(words: list[str], env: dict[str, str], record: Path) -> dict[str, Any]:
    """Until its training process has left a record. All that the line starts holds a pipe, even in the background."""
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
    """Commands for the front of PATH: refusals, and Pythons that keep the hook though the line sets PYTHONPATH."""
    refusal = (
        "echo 'A trial starts its own processes, so it cannot follow {0}. Give the command that {0} runs.'; exit 1"
    )
    commands = {name: refusal.format(name) for name in REMOTE_STARTERS}
    for name in ("python", "python3", "torchrun", "accelerate", "deepspeed"):
        if real := shutil.which(name, path=path):
            commands[name] = f'PYTHONPATH={shlex.quote(str(STARTUP))}:$PYTHONPATH exec {shlex.quote(real)} "$@"'
    (folder / "bin").mkdir()
    for name, command in commands.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder / "bin"
