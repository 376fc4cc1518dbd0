"""The clock of a device that works through a queue, behind its host. A fetch costs only the time that it sits idle."""

import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from orchestrator.backends.session import Clock


class QueueClock(Clock, ABC):
    runs_behind = True

    def __init__(self) -> None:
        self._fetches: list[tuple[Any, Any] | None] = []
        self._trainer: tuple[int, int] | None = None

    @abstractmethod
    def stamp(self, fetching: bool) -> Any:
        """The present moment, without waiting for the device."""

    @abstractmethod
    def elapsed_s(self, start: Any, end: Any) -> float: ...

    def idle_s(self, step_began: Any, fetch_began: Any, fetch_ended: Any) -> float:
        """Where stamps go through the queue, nothing but idling can come between those of a fetch."""
        return self.elapsed_s(fetch_began, fetch_ended)

    def mark(self) -> Any:
        self._trainer = (os.getpid(), threading.get_ident())
        return self.stamp(fetching=False), len(self._fetches)

    def between(self, start: Any, end: Any) -> float:
        return self.elapsed_s(start[0], end[0])

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        if self._trainer != (os.getpid(), threading.get_ident()):  # A forked loader must not touch the device.
            self._fetches.append(None)
            yield
            return
        began = self.stamp(fetching=True)
        try:
            yield
        finally:
            self._fetches.append((began, self.stamp(fetching=True)))

    def waited_s(self, start: Any, end: Any, on_host_s: float) -> float:
        fetches = self._fetches[start[1] : end[1]]
        if not fetches or None in fetches:
            return on_host_s
        return min(on_host_s, sum(self.idle_s(start[0], *fetch) for fetch in fetches if fetch))


class BacklogClock(QueueClock):
    """For a device that takes no stamps. Each step is taken to leave as much in the queue as a window's last did."""

    _backlog_s, _just_emptied = 0.0, False

    @abstractmethod
    def empty_queue(self) -> None: ...

    def stamp(self, fetching: bool) -> Any:
        emptied, self._just_emptied = self._just_emptied, False
        return time.perf_counter(), emptied

    def elapsed_s(self, start: Any, end: Any) -> float:
        return float(end[0] - start[0])

    def idle_s(self, step_began: Any, fetch_began: Any, fetch_ended: Any) -> float:
        began, emptied = step_began
        busy_until = began if emptied else began + self._backlog_s
        return max(0.0, float(fetch_ended[0] - max(fetch_began[0], busy_until)))

    def synchronize(self) -> None:
        began = time.perf_counter()
        self.empty_queue()
        self._backlog_s, self._just_emptied = time.perf_counter() - began, True
