"""Gives steps the times at which the GPU, and not the host that runs ahead of it, got through them.

Events are put in the training stream, and read some steps later, once the device has passed them. Nothing waits.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator.frameworks.torch.devices import device_module
from orchestrator.recording.format import StepRow

MOST_QUEUED_STEPS = 1000
MOST_DRIFT_S = 1.0


class _Queued(NamedTuple):
    row: StepRow
    first_pass: Any
    first_backward: Any
    end: Any


class DeviceSteps:
    def __init__(self, device: Any) -> None:
        """Time the work on `device`, which holds the weights. An event on another would make a context there."""
        self._device = device
        self._queued: deque[_Queued] = deque()
        self._first_pass: Any = None
        self._first_backward: Any = None
        self._last_end: Any = None
        self._last_end_s = 0.0

    def pass_began(self) -> None:
        if self._first_pass is None:
            self._first_pass = self._event()

    def backward_began(self) -> None:
        if self._first_backward is None:
            self._first_backward = self._event()

    def step_ended(self, row: StepRow, keep: Callable[[StepRow], None]) -> None:
        """Queue this step, and pass on those that the device has finished."""
        self._queued.append(_Queued(row, self._first_pass, self._first_backward, self._event()))
        self._first_pass = self._first_backward = None
        while self._queued and (_is_reached(self._queued[0]) or len(self._queued) > MOST_QUEUED_STEPS):
            keep(self._retimed(self._queued.popleft()))

    def close(self, keep: Callable[[StepRow], None]) -> None:
        """Pass on the rest. Those that the device has not finished, or all if it is broken, keep the host's times."""
        with contextlib.suppress(RuntimeError):
            while self._queued:
                keep(self._retimed(self._queued[0]))
                self._queued.popleft()
        for queued in self._queued:
            keep(queued.row._replace(end_s=max(queued.row.end_s, self._last_end_s)))
        self._queued.clear()

    def _event(self) -> Any:
        with device_module.device(self._device):
            if device_module.is_current_stream_capturing():
                return None
            event = device_module.Event(enable_timing=True)
            event.record(device_module.current_stream(self._device))
        return event

    def _retimed(self, queued: _Queued) -> StepRow:
        """Return a step's row with the device's end, its lead, and only the wait for data in which the device idled."""
        row = queued.row
        began = self._last_end
        is_timed = queued.end is not None and _is_reached(queued)
        self._last_end = queued.end if is_timed else None
        if began is None or not is_timed:
            self._last_end_s = max(row.end_s, self._last_end_s)
            return row._replace(end_s=self._last_end_s)

        # The device cannot be ahead of the host. If it seems so, their clocks have drifted apart.
        self._last_end_s = max(self._last_end_s + _between_s(began, queued.end), row.end_s - MOST_DRIFT_S)
        row = row._replace(end_s=self._last_end_s)
        if queued.first_backward is not None:
            row = row._replace(lead_s=_between_s(began, queued.first_backward))
        if queued.first_pass is not None:
            idle_s = _between_s(began, queued.first_pass)
            if idle_s < row.wait_s / 10:  # Otherwise it starves, and so it does for later micro-batches too.
                row = row._replace(wait_s=idle_s)
        return row


def _is_reached(queued: _Queued) -> bool:
    return all(event is None or event.query() for event in (queued.end, queued.first_backward, queued.first_pass))


def _between_s(start: Any, end: Any) -> float:
    return max(0.0, float(start.elapsed_time(end)) / 1000)
