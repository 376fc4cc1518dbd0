"""Marks consecutive ranges of the host's time, both in the profiler's trace and in the device's queue."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import record_function

from orchestrator.frameworks.torch import private
from orchestrator.frameworks.torch.devices import device_module
from orchestrator.spec.stamp import Stamp

_SYNC_REPORT = "called a synchronizing"


class Marks:
    """Each range begins where the one before it ends. None waits for the device."""

    def __init__(self) -> None:
        self._stream = device_module.current_stream()
        self._range: Any = None
        self._ends: list[tuple[Any, bool, str]] = []
        self._has_compiled = private.has_compiled()

    def begin(self, name: str | None, after_sync: str = "") -> None:
        """End the open range, and begin one of this name, if any."""
        if device_module.is_current_stream_capturing():  # A question to the device would spoil the graph.
            return
        caught_up = self._stream.query()
        event = device_module.Event(enable_timing=True)
        event.record(self._stream)
        self._ends.append((event, caught_up, after_sync))
        if self._range:
            self._range.__exit__(None, None, None)
        self._range = record_function(name).__enter__() if name else None

    def step_ended(self, number: int) -> None:
        with record_function(f"ProfilerStep#{number}"):
            pass

    def stamps(self) -> list[Stamp]:
        """Wait for the device, and return a stamp for each range that has ended."""
        self._stream.synchronize()
        return [Stamp(before[0].elapsed_time(end[0]) / 1000, *end[1:]) for before, end in pairwise(self._ends)]

    def uncompiled(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """Return a callback that may be called from within a compiled function, without being compiled itself."""
        return torch.compiler.disable(callback) if self._has_compiled else callback

    @contextlib.contextmanager
    def reporting_syncs(self, on_sync: Callable[[], None]) -> Iterator[None]:
        """Call `on_sync` after each operator that made the host wait, as torch's debug mode reports them."""

        def show(message: Warning | str, *_: Any, **__: Any) -> None:
            if str(message).startswith(_SYNC_REPORT):
                on_sync()

        mode = device_module.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _SYNC_REPORT)
            warnings.showwarning = self.uncompiled(show)
            device_module.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                device_module.set_sync_debug_mode(mode)
