"""A training process from fork to exit: it sets up its log and environment, runs its task, and saves a report."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from orchestrator.guard import entry as guard
from orchestrator.node import nccl
from orchestrator.spec.report import Report
from orchestrator.trial.reporter import LOG, Reporter
from orchestrator.trial.trial import Process

SPEC, CODE_DIR, STACKS = "process.pickle", "code_dir", "stacks"
"""The files in a process's own folder, beside its log and its report."""


def main(folder: Path, lifeline: int) -> NoReturn:
    """Run the trial's task for the process described in the folder, and exit. Call `cover` first.

    `lifeline` is the descriptor of a pipe that closes when the launcher dies.
    """
    reporter = Reporter(folder, Report())
    exit_status = 1
    try:
        process: Process = pickle.loads((folder / SPEC).read_bytes())
        target, task = process.trial.target, process.trial.task
        reporter.report = task.new_report()
        _enter(process, folder)
        _cut_loose(folder, lifeline)
        home = _code_dir(folder)
        reporter.guarded = guard.attach(home, target.is_users_code, [Path(target.folder or home)])
        task.run(process, reporter)
        exit_status = 0
    except BaseException as error:
        reporter.fail(error)
    finally:
        leave(exit_status)


def cover(folder: Path) -> None:
    """Set up the guard's file overlay in a newly forked child. On failure, save a failed report and exit."""
    try:
        guard.cover(folder.parent, _code_dir(folder))
    except Exception as error:
        Reporter(folder, Report()).fail(error)
        leave(1)


def leave(exit_status: int) -> NoReturn:
    """End this process at once. The frameworks' exit handlers are slow, and some hang."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(exit_status)


def _code_dir(folder: Path) -> Path:
    """Read where the user's code is. Unpickling the process to learn that could import modules before the guard."""
    return Path(os.fsdecode((folder / CODE_DIR).read_bytes())).resolve()


def _cut_loose(folder: Path, lifeline: int) -> None:
    """Redirect output to the process's log, enable stack dumps, and kill its process group if the launcher dies."""
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def die_with_launcher() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_launcher, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, os.open(folder / STACKS, os.O_WRONLY | os.O_CREAT))
    with contextlib.suppress(OSError):  # When memory runs out the kernel should pick the trial, not Ray.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _enter(process: Process, folder: Path) -> None:
    """Set the rank's environment variables, and reset the `sys.argv` and start method inherited from the launcher."""
    os.environ.update(nccl.environment(process, folder))
    sys.argv = sys.argv[:1]
    multiprocessing.set_start_method(None, force=True)
    ranks_here = 1 if process.rehearses else int(process.env.get("LOCAL_WORLD_SIZE", 1))
    with contextlib.suppress(AttributeError, OSError):
        if not process.trial.resources.on_gpu and ranks_here > len(os.sched_getaffinity(0)):
            # On a shared core gloo's thread preempts the rank that holds its lock, then spins for a whole time slice.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
