"""Takes a few short traces of a job on GPUs, and gives way to the job's own profiler."""

import contextlib
import gzip
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator import shield
from orchestrator.frameworks.torch.tracing import traced
from orchestrator.hooks.torch.private import is_profiling
from orchestrator.patching import around_when_imported
from orchestrator.recording import format
from orchestrator.recording.rank.scribe import Scribe
from orchestrator.secrets import json_redactor

AFTER_STEPS = (52, 5_002, 50_002)
"""Ranks cannot ask each other, so they trace at the same fixed steps. Jobs validate and save at round ones."""
TRACED_STEPS = 3
TRACED_RANKS = 8
LONGEST_S = 30
"""The profiler holds all its events in memory, and the job stands still while they are written."""
_PIECE, _REST_S = 8192, 0.001
"""A trace is redacted so many characters at a time, so that training never waits long for the interpreter's lock."""


class _GivenUp(Exception):
    """Leaves the profiler's block, so that its trace is not written."""


class Tracer:
    def __init__(self) -> None:
        self._job_has_profiler = False
        self._starting = False
        self._running: contextlib.ExitStack | None = None
        self._trace: Any = None
        self._began_at = 0.0
        self._process_and_thread = (0, 0)
        shield.state.tidy_up = self.give_up
        around_when_imported("torch.autograd.profiler:profile.__init__", self._profiler_built)

    def step_ended(self, scribe: Scribe, folder: Path) -> None:
        """Start or end a trace if one is due. The steps that it slows are noted, and left out of all rates."""
        if threading.get_ident() != scribe.training_thread:  # The update was made inside the backward pass.
            return
        steps, rank, processes = scribe.steps_ended, scribe.rank, scribe.processes
        if self._running and steps - TRACED_STEPS in AFTER_STEPS:
            running, self._running = self._running, None
            running.close()
            path = format.traces_in(folder, processes, steps - TRACED_STEPS) / f"rank{rank}.json.gz"
            threading.Thread(target=_save, args=(self._trace.getvalue(), path), daemon=True).start()
            self._trace = None
        elif steps in AFTER_STEPS and rank < TRACED_RANKS and self._is_free():
            scribe.note({"traced": [[steps, steps + TRACED_STEPS + 1]]})
            self._began_at = time.perf_counter()
            self._process_and_thread = (os.getpid(), threading.get_ident())
            self._starting = True
            self._running = contextlib.ExitStack()
            try:
                self._trace = self._running.enter_context(traced(gpu=True))
            finally:
                self._starting = False

    def pass_began(self, trains: bool) -> None:
        """Give up a trace that lasts too long, or that runs into validation or generation."""
        if self._running and (not trains or time.perf_counter() - self._began_at > LONGEST_S):
            self.give_up()

    def give_up(self) -> None:
        """End any trace and discard it. Only the thread that started the profiler can stop it."""
        if self._running and self._process_and_thread == (os.getpid(), threading.get_ident()):
            running, self._running = self._running, None
            with contextlib.suppress(_GivenUp), running:
                raise _GivenUp

    def _is_free(self) -> bool:
        return not (self._job_has_profiler or is_profiling() or sys.getprofile())

    def _profiler_built(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """End our trace before the job starts one, since a process can have only one."""
        if not self._starting:
            self._job_has_profiler = True
            self.give_up()
        return original(*args, **kwargs)


def _redacted(trace: str) -> Iterator[str]:
    """Yield a trace without its secrets, in pieces of whole lines. No string of JSON's spans two."""
    redact_strings = json_redactor()
    start = 0
    while start < len(trace):
        end = trace.find("\n", start + _PIECE) + 1 or len(trace)
        yield redact_strings(trace[start:end])
        start = end


def _save(trace: str, path: Path) -> None:
    """Write a trace so that a reader sees it whole or not at all. An earlier start's is replaced.

    Labels and metadata are the job's own text, and may hold secrets.
    """
    with contextlib.suppress(OSError, ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.part")
        with gzip.open(draft, "wt", encoding="utf-8", compresslevel=3) as file:
            for piece in _redacted(trace):
                file.write(piece)
                time.sleep(_REST_S)
        draft.replace(path)
