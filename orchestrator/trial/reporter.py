"""Keeps a process's report, saves it for the node to read, and turns an exception into a failed report."""

import os
import pickle
import time
import traceback
from pathlib import Path
from typing import Any

from orchestrator.errors import OrchestratorError, Unsupported
from orchestrator.guard.entry import Guarded
from orchestrator.secrets import found_in
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report, Status
from orchestrator.trial import output
from orchestrator.trial.frames import PACKAGE, is_users

REPORT, LOG = "report.pickle", "log"
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "oom when allocating",
    "bad_alloc",
    "status_alloc_failed",  # cuBLAS and cuDNN
    "dst tensor is not initialized",  # TensorFlow's copy to a full GPU
)
_HOOKS = tuple(f"{PACKAGE}/{part}" for part in ("probe", "hooks", "guard", "patching.py", "entry_points.py"))
"""Their frames stand between the user's and a library's, and would only confuse a traceback."""


class Reporter:
    """Holds a training process's report, and saves it to a file for the node to read."""

    guarded: Guarded | None = None

    def __init__(self, folder: Path, report: Report) -> None:
        self.report: Any = report
        """It is of the kind that the trial's task makes."""
        self.folder = folder
        """This process's scratch folder, which is removed after the trial."""
        self._began = time.perf_counter()

    def setup_done(self) -> None:
        """Record the set-up time in the report. Call it just before the first step."""
        self.report.setup_s = time.perf_counter() - self._began

    def save(self) -> None:
        """Write the report atomically, so that a crash leaves the earlier one whole."""
        self.report.secrets = found_in(os.environ)
        partial = self.folder / f".{REPORT}"
        partial.write_bytes(pickle.dumps(self.report))
        partial.replace(self.folder / REPORT)

    def fail(self, error: BaseException) -> None:
        """Print the error, and save it as the cause of failure unless the report already has a status."""
        printed = output.tail(self.folder / LOG, 2000)
        traceback.print_exception(error)
        report = self.report
        if report.status is None:
            report.status = _status(error)
            report.error = _describe(error)
            report.failed_at = time.time()
            if self.guarded and report.status == "failed":
                advice = self.guarded.advice(error, printed)
                report.error = self.guarded.as_user_knows(advice + report.error)
        elif report.status == "ok":  # A failure in a diagnostic window leaves the measurement standing.
            report.notes.append(Note("trial.explaining_stopped", error=_describe(error).splitlines()[0]))
        self.save()


def _status(error: BaseException) -> Status:
    if isinstance(error, Unsupported):
        return "skipped"
    if isinstance(error, MemoryError) or type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
        return "oom"
    message = str(error).lower()
    return "oom" if any(words in message for words in OUT_OF_MEMORY) else "failed"


def _describe(error: BaseException) -> str:
    """Give the exception in one line, and then its traceback from the user's first frame on."""
    if isinstance(error, OrchestratorError):
        return str(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    headline = _headline(text)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_HOOKS)]
    while frames and not is_users(frames[0].filename):
        frames.pop(0)
    if not frames and headline == text:
        return headline[:4000]
    details = "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames)]) if frames else ""
    return f"{headline[:500]}\n{details[-4000:]}{text[-4000:]}"


def _headline(text: str) -> str:
    """Pick the line that names the cause. TensorFlow puts it at the end of a long message, as a SyntaxError does."""
    lines = text.splitlines() or [""]
    causes = [line.strip() for line in lines if "Error: " in line or "Exception: " in line]
    return causes[-1] if causes and len(lines) > 1 else lines[0]
