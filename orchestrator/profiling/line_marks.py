"""Follows the training thread from line to line of the user's code, and marks each in a trace.

The profiler's own stacks name only the line at which a function is defined.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from orchestrator.trial.frames import current_stack, is_users, outward

if TYPE_CHECKING:
    from orchestrator.frameworks.torch.marks import Marks

_LONGEST_RANGE_S = 500e-6
"""A line that runs for longer, such as a trainer's, is marked again at its next call."""
_MOST_LINES_A_STEP = 3000
"""Beyond this, as in a long loop of plain Python, lines are marked no more often than calls are."""
_NOWHERE = "-(0)"
_LOADING = "data loading"
_LOADERS = ("/torch/utils/data/", "/measure/feed.py", "/accelerate/data_loader.py")
_UNREPORTED_SYNCS = {"synchronize": "cudaDeviceSynchronize", "empty_cache": "cudaFree"}
"""The functions of `torch.cuda` that wait without a report, each with the call that it stands for."""


class LineMarks:
    """Names each range as the profiler names a frame: `train.py(41): main`."""

    def __init__(self, marks: "Marks", folder: Path) -> None:
        self._marks = marks
        self._thread = threading.get_ident()
        self._relative = functools.cache(lambda file: os.path.relpath(file, folder))
        self._place, self._function = _NOWHERE, "-"
        self._marked_at = 0.0
        self._lines = 0
        self._steps = 0
        self._marking = False
        self._loading = False
        self._on_call, self._on_line, self._on_return = map(marks.uncompiled, (self._call, self._line, self._return))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        os.register_at_fork(after_in_child=lambda: sys.settrace(None))  # A loader's worker must not touch the device.
        running = [frame for frame in current_stack() if _role(frame.f_code) == "user"]
        with self._marks.reporting_syncs(self._synced):
            for frame in running:
                frame.f_trace = self._on_line
            self._move_to(running[0] if running else None)
            previous = sys.gettrace()
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(previous)
                for frame in current_stack():
                    frame.f_trace = None
                self._marks.begin(None)

    def step_ended(self) -> None:
        self._steps += 1
        self._lines = 0
        self._marks.step_ended(self._steps)

    def _call(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        if self._loading or self._marking:
            return None
        role = _role(frame.f_code)
        if role == "user":
            return self._on_line
        if role:
            self._loading = role == _LOADING
            self._mark()
            frame.f_trace_lines = False
            return self._on_return
        if time.perf_counter() - self._marked_at > _LONGEST_RANGE_S:
            self._mark()
        return None

    def _line(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
        self._lines += 1
        is_due = self._lines < _MOST_LINES_A_STEP or time.perf_counter() - self._marked_at > _LONGEST_RANGE_S
        if is_due and not self._loading:
            if event == "return":
                self._move_to(
                    next((caller for caller in outward(frame.f_back) if _role(caller.f_code) == "user"), None)
                )
            else:
                self._move_to(frame)
        return self._on_line

    def _return(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
        if event == "return":
            role = _role(frame.f_code)
            self._loading = False
            self._mark(after_sync="" if role == _LOADING else role)
        return self._on_return

    def _synced(self) -> None:
        if threading.get_ident() == self._thread:
            self._mark(after_sync="cudaStreamSynchronize")

    def _move_to(self, frame: FrameType | None) -> None:
        self._place = f"{self._relative(frame.f_code.co_filename)}({frame.f_lineno or 0})" if frame else _NOWHERE
        self._function = frame.f_code.co_name if frame else "-"
        self._mark()

    def _mark(self, after_sync: str = "") -> None:
        self._marking = True
        try:
            self._marks.begin(f"{self._place}: {_LOADING if self._loading else self._function}", after_sync)
        finally:
            self._marking = False
            self._marked_at = time.perf_counter()


@functools.cache
def _role(code: CodeType) -> str:
    """Return `user`, `data loading`, the name of the sync that the code makes, or nothing."""
    file = code.co_filename
    if is_users(file) and "torchinductor_" not in file:
        return "user"
    if any(part in file for part in _LOADERS):
        return _LOADING
    return _UNREPORTED_SYNCS.get(code.co_name, "") if "/torch/cuda/" in file else ""
