"""One link, on which collectives take their time one after another, while the device goes on computing."""

import statistics
import threading
import time
from collections import deque
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from orchestrator.frameworks.torch.devices import DEVICE_TYPE, device_module
from orchestrator.frameworks.torch.private import spin

_KEPT = 1000
_OVERSLEEP_S = 1e-4  # by which a sleep ends late
_FIRST_CYCLES = 20_000_000
_RATES_KEPT = 9
_SHORTEST_TIMED_S = 5e-4  # The time of a shorter spin is too much that of its launch.

never_compiled = torch.compiler.disable
"""Marks a method that stands in for torch's C++. Inside a compiled call, Dynamo would compile it as the script's."""


class Wire:
    """Delays each collective until the link would have carried it, and all those before it."""

    def __init__(self) -> None:
        self._free_at = 0.0
        self._kept: deque[Any] = deque(maxlen=_KEPT)  # torch's C++ holds a Work without its Python part.
        self._due: SimpleQueue[tuple[float, Any, Any]] | None = None
        self._stream: Any = None

    def carry(self, seconds: float, result: list[Any], device_only: bool = False) -> Any:
        """Return a `Work` for `result` that completes `seconds` after the link has finished its earlier collectives.

        A `device_only` backend, as NCCL is, sends barriers and Python objects through the device too. These hold the
        host until the device has done all that was queued before them.
        """
        if result and result[0].device.type == DEVICE_TYPE:
            work: Any = _OnDevice(self._occupy(seconds), result)
        elif device_only:
            work = _ThroughDevice(self._occupy(seconds), result)
        else:
            self._free_at = max(self._free_at, time.perf_counter()) + seconds
            work = _OnHost(self, self._free_at, result)
        self._kept.append(work)
        return work

    def complete(self, at: float, future: Any, result: Any) -> None:
        """Have a background thread give the future its result at that time."""
        if self._due is None:
            self._due = SimpleQueue()
            threading.Thread(target=_complete_all, args=(self._due,), daemon=True).start()
        self._due.put((at, future, result))

    def _occupy(self, seconds: float) -> Any:
        """Keep a side stream busy for `seconds` after the work queued so far, as NCCL would, and return the stream."""
        if self._stream is None:
            self._stream = device_module.Stream()
            self._spinner = _Spinner()
        self._stream.wait_stream(device_module.current_stream())
        with device_module.stream(self._stream):
            self._spinner.spin(seconds)
        return self._stream


class _Spin(NamedTuple):
    """A spin of so many cycles, between two events."""

    cycles: int
    start: Any
    end: Any


class _Spinner:
    """Keeps the current stream busy for a given time.

    A spin counts the GPU's cycles, and its clock falls under load. So spins are timed as they run, without waiting
    for them, and the median rate of the latest turns seconds into cycles.
    """

    def __init__(self) -> None:
        self._running: deque[_Spin] = deque()
        self._cycles_per_s: deque[float] = deque(maxlen=_RATES_KEPT)
        spin(_FIRST_CYCLES)  # This one wakes the clock.
        self._spin_timed(_FIRST_CYCLES)
        self._running[0].end.synchronize()
        self._read_ended()

    def spin(self, seconds: float) -> None:
        can_time = seconds >= _SHORTEST_TIMED_S and not device_module.is_current_stream_capturing()
        if can_time:
            self._read_ended()
        cycles = int(seconds * statistics.median(self._cycles_per_s))
        if can_time:
            self._spin_timed(cycles)
        else:
            spin(cycles)

    def _spin_timed(self, cycles: int) -> None:
        start = device_module.Event(enable_timing=True)
        end = device_module.Event(enable_timing=True)
        start.record()
        spin(cycles)
        end.record()
        self._running.append(_Spin(cycles, start, end))

    def _read_ended(self) -> None:
        while self._running and self._running[0].end.query():
            cycles, start, end = self._running.popleft()
            self._cycles_per_s.append(cycles / start.elapsed_time(end) * 1000)


def _sleep_until(at: float) -> None:
    left_s = at - time.perf_counter() - _OVERSLEEP_S
    if left_s > 0:
        time.sleep(left_s)


def _complete_all(due: SimpleQueue[tuple[float, Any, Any]]) -> None:
    while True:
        at, future, result = due.get()
        _sleep_until(at)
        future.set_result(result)
        del future, result


class _OnHost(dist.Work):
    def __init__(self, wire: Wire, at: float, result: list[Any]) -> None:
        super().__init__()
        self._wire, self._at, self._result = wire, at, result

    @never_compiled
    def wait(self, timeout: Any = None) -> bool:
        _sleep_until(self._at)
        self._result = []  # The Work is kept, and must not keep the tensors.
        return True

    def is_completed(self) -> bool:
        return time.perf_counter() >= self._at

    @never_compiled
    def get_future(self) -> Any:
        future, result, self._result = torch.futures.Future(), self._result, []
        self._wire.complete(self._at, future, result)
        return future


class _OnDevice(dist.Work):
    def __init__(self, stream: Any, result: list[Any]) -> None:
        super().__init__()
        self._stream, self._event, self._result = stream, stream.record_event(), result

    @never_compiled
    def wait(self, timeout: Any = None) -> bool:
        device_module.current_stream().wait_event(self._event)
        self._result = []
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    @never_compiled
    def get_future(self) -> Any:
        future, result, self._result = torch.futures.Future(devices=[self._stream.device]), self._result, []
        with device_module.stream(self._stream):  # Whoever takes the result waits for this stream.
            future.set_result(result)
        return future


class _ThroughDevice(_OnDevice):
    """A collective that runs on the device, and whose result the host waits for."""

    @never_compiled
    def wait(self, timeout: Any = None) -> bool:
        self._event.synchronize()
        self._result = []
        return True
