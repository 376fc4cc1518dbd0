"""Clocks that time steps as the device sees them: a CPU's, and those of devices that run behind their host."""

import contextlib
import os
import resource
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple


class Clock:
    """The clock of a CPU, and the interface of all others. A mark may be read once the device has reached it."""

    runs_behind = False
    """Whether the host only queues work, and goes on before the device has done it."""
    marks_in_queue = False
    """Whether its marks tell when the device, and not the host, got there."""

    def now(self) -> float:
        """Return the host's time, in seconds."""
        return time.perf_counter()

    def mark(self) -> Any:
        """Return a timestamp for the present point in the device's work, without waiting for the device."""
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        """Return the seconds between two marks."""
        return float(end - start)

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Return a context to put around each fetch of batches."""
        return contextlib.nullcontext()

    def waited_s(self, start: Any, end: Any, on_host_s: float) -> float:
        """Return the seconds that the device idled for data between two marks, of the `on_host_s` the host waited."""
        return on_host_s

    def wait_for(self, mark: Any) -> None:
        """Wait until the device has reached a mark, and leave what was queued after it running."""

    def synchronize(self) -> None:
        """Wait for all work that has been started."""

    def reset_peak_memory(self) -> None:
        """Forget the peak so far. Call it after warm-up, so that the workspaces which cuDNN tried out do not count."""

    def peak_memory_bytes(self) -> int | None:
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


class _Mark(NamedTuple):
    stamp: Any
    fetches: int
    """How many fetches had been made by then."""


class _Fetch(NamedTuple):
    began: Any
    ended: Any


class QueueClock(Clock, ABC):
    """The clock of a device that works through a queue. A fetch costs only the time for which the device sits idle."""

    runs_behind = True
    marks_in_queue = True

    def __init__(self) -> None:
        self._fetches: list[_Fetch | None] = []
        """None stands for a fetch in another thread or process, which has no stamps."""
        self._training_thread: tuple[int, int] | None = None

    @abstractmethod
    def stamp(self, fetching: bool) -> Any:
        """Return a timestamp without waiting for the device. `fetching` is True at a fetch's start or end."""

    @abstractmethod
    def elapsed_s(self, start: Any, end: Any) -> float:
        """Return the seconds between two stamps."""

    def idle_s(self, step_began: Any, fetch_began: Any, fetch_ended: Any) -> float:
        """Return the seconds that the device was idle during a fetch: by default, the time between its stamps."""
        return self.elapsed_s(fetch_began, fetch_ended)

    def mark(self) -> _Mark:
        self._training_thread = _this_thread()
        return _Mark(self.stamp(fetching=False), len(self._fetches))

    def between(self, start: _Mark, end: _Mark) -> float:
        return self.elapsed_s(start.stamp, end.stamp)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        if self._training_thread != _this_thread():  # A forked loader must not touch the device.
            self._fetches.append(None)
            yield
            return
        began = self.stamp(fetching=True)
        try:
            yield
        finally:
            self._fetches.append(_Fetch(began, self.stamp(fetching=True)))

    def waited_s(self, start: _Mark, end: _Mark, on_host_s: float) -> float:
        fetches = self._fetches[start.fetches : end.fetches]
        if not fetches or None in fetches:
            return on_host_s
        idle_s = sum(self.idle_s(start.stamp, fetch.began, fetch.ended) for fetch in fetches if fetch)
        return min(on_host_s, idle_s)


class _HostStamp(NamedTuple):
    time_s: float
    queue_was_empty: bool


class BacklogClock(QueueClock):
    """The clock of a device whose queue takes no stamps, so that its idle time must be inferred on the host.

    Each `synchronize` shows how much work a step leaves in the queue. Every step is taken to start with that backlog,
    and a fetch idles the device only once the backlog has run out.
    """

    marks_in_queue = False
    _backlog_s = 0.0
    _just_emptied = False

    @abstractmethod
    def empty_queue(self) -> None:
        """Wait until the device has done all its work."""

    def stamp(self, fetching: bool) -> _HostStamp:
        stamp = _HostStamp(time.perf_counter(), self._just_emptied)
        self._just_emptied = False
        return stamp

    def elapsed_s(self, start: _HostStamp, end: _HostStamp) -> float:
        return end.time_s - start.time_s

    def idle_s(self, step_began: _HostStamp, fetch_began: _HostStamp, fetch_ended: _HostStamp) -> float:
        busy_until = step_began.time_s
        if not step_began.queue_was_empty:
            busy_until += self._backlog_s
        return max(0.0, fetch_ended.time_s - max(fetch_began.time_s, busy_until))

    def synchronize(self) -> None:
        began = time.perf_counter()
        self.empty_queue()
        self._backlog_s = time.perf_counter() - began
        self._just_emptied = True


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
