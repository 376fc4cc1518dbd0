"""The life of a training process: it cuts loose, runs its task, and leaves a report in its own folder."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn

from orchestrator.errors import OrchestratorError, Unsupported
from orchestrator.guard import entry as guard
from orchestrator.guard.entry import Guarded
from orchestrator.node import nccl
from orchestrator.secrets import found_in
from orchestrator.spec.report import Report, Status
from orchestrator.trial import output
from orchestrator.trial.trial import Process, Trial
from orchestrator.workloads import built_in

SPEC, REPORT, LOG, STACKS = "process.pickle", "report.pickle", "log", "stacks"
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "oom when allocating",
    "bad_alloc",
    "status_alloc_failed",  # cuBLAS and cuDNN
    "dst tensor is not initialized",  # TensorFlow's copy to a full GPU
)
PACKAGE = str(Path(__file__).parent.parent)
PROBE = (f"{PACKAGE}/probe", f"{PACKAGE}/guard", f"{PACKAGE}/patching.py")


class Reporter:
    guarded: Guarded | None = None

    def __init__(self, folder: Path) -> None:
        self.report = Report()
        self.folder = folder
        """This process's scratch folder, removed after the trial."""
        self._began = time.perf_counter()

    def setup_done(self) -> None:
        self.report.setup_s = time.perf_counter() - self._began

    def save(self) -> None:
        self.report.secrets = found_in(os.environ)
        partial = self.folder / f".{REPORT}"
        partial.write_bytes(pickle.dumps(self.report))
        partial.replace(self.folder / REPORT)

    def fail(self, error: BaseException) -> None:
        printed = output.tail(self.folder / LOG, 2000)
        traceback.print_exception(error)
        if self.report.status is None:
            self.report.status, self.report.error = _status(error), _describe(error)
            self.report.failed_at = time.time()
            if self.guarded and self.report.status == "failed":
                advice = self.guarded.advice(error, printed)
                self.report.error = self.guarded.as_user_knows(advice + self.report.error)
        elif self.report.status == "ok":  # A failure in a diagnostic window leaves the measurement standing.
            self.report.notes.append(f"Explaining stopped early: {_describe(error).splitlines()[0]}")
        self.save()


def main(location: str, lifeline: int) -> NoReturn:
    """Run the trial's task in this process, which `guard.cover` has been called in."""
    folder = Path(location)
    reporter = Reporter(folder)
    code = 1
    try:
        process, code_dir = pickle.loads((folder / SPEC).read_bytes())
        _enter(process, folder)
        _cut_loose(folder, lifeline)
        home = Path(code_dir).resolve()
        reporter.guarded = guard.attach(home, runs_users_code(process.trial), [Path(process.trial.folder or home)])
        resolve_name(process.trial.task)(process, reporter)
        code = 0
    except BaseException as error:
        reporter.fail(error)
    finally:
        leave(code)


def cover(folder: Path) -> None:
    """Give a child that has just been forked its trial's layer of files, or end it with the reason."""
    try:
        _, code_dir = pickle.loads((folder / SPEC).read_bytes())
        guard.cover(folder.parent, Path(code_dir).resolve())
    except Exception as error:
        Reporter(folder).fail(error)
        leave(1)


def runs_users_code(trial: Trial) -> bool:
    return bool(trial.script or (trial.workload and not built_in(trial.workload)))


def leave(code: int) -> NoReturn:
    """End at once. The frameworks' exit handlers are slow, and some hang."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _cut_loose(folder: Path, lifeline: int) -> None:
    """Lead a process group, which holds the job's loader processes too, and end it if the launcher dies."""
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, os.open(folder / STACKS, os.O_WRONLY | os.O_CREAT))
    with contextlib.suppress(OSError):  # When memory runs out the kernel should pick the trial, not Ray.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _enter(process: Process, folder: Path) -> None:
    os.environ.update(nccl.environment(process, folder))
    sys.argv = sys.argv[:1]
    multiprocessing.set_start_method(None, force=True)
    with contextlib.suppress(AttributeError, OSError):
        local = 1 if process.rehearses else int(process.env.get("LOCAL_WORLD_SIZE", 1))
        if process.trial.device == "cpu" and local > len(os.sched_getaffinity(0)):
            # On a shared core gloo's thread preempts the rank that holds its lock, then spins for a whole time slice.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _status(error: BaseException) -> Status:
    if isinstance(error, Unsupported):
        return "skipped"
    named = type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError")
    said = any(words in str(error).lower() for words in OUT_OF_MEMORY)
    return "oom" if isinstance(error, MemoryError) or named or said else "failed"


def _describe(error: BaseException) -> str:
    """The exception in a line, then its traceback from the user's first frame on."""
    if isinstance(error, OrchestratorError):
        return str(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(PROBE)]
    while frames and not is_users(frames[0].filename):
        frames.pop(0)
    # TensorFlow puts the cause at the end of a long message; a SyntaxError's is at the end too.
    causes = [line.strip() for line in text.splitlines() if "Error: " in line or "Exception: " in line]
    headline = causes[-1] if causes and "\n" in text else text.partition("\n")[0]
    details = ["Traceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
    if not details and headline == text:
        return headline[:4000]
    return f"{headline[:500]}\n{''.join(details)[-4000:]}{text[-4000:]}"


def is_users(filename: str) -> bool:
    """Whether a frame is the user's own code, rather than this package's, a library's or Python's."""
    libraries = (PACKAGE, str(Path(os.__file__).parent), "<")
    return not filename.startswith(libraries) and not any(f"/{kind}-packages/" in filename for kind in ("site", "dist"))
