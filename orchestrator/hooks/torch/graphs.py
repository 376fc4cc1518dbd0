"""Follows training that is captured in a CUDA graph. Its Python runs only in the capture, when nothing is computed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.frameworks.torch.devices import DeviceGraph
from orchestrator.hooks.torch.counting import SampleCounter
from orchestrator.patching import around


@dataclass
class _Recording:
    """What one graph holds."""

    actions: list[Callable[[], None]] = field(default_factory=list)
    """They announce and count its passes."""
    steps: int = 0


class Graphs:
    """Keeps what the observer would have done during a capture, and does it at each replay.

    That also keeps listeners from waiting for the device during a capture, which CUDA forbids. A graph inside a forward
    or backward pass, such as `torch.compile` makes, is left alone, since that pass is seen anyway.
    """

    def __init__(
        self, counter: SampleCounter, inside_pass: Callable[[], bool], announce_steps: Callable[[int], None]
    ) -> None:
        self.hold_backward = False
        """Whether a backward pass has been captured, and with it any gradient sync."""
        self._counter = counter
        self._inside_pass = inside_pass
        self._announce_steps = announce_steps
        self._recordings: weakref.WeakKeyDictionary[Any, _Recording] = weakref.WeakKeyDictionary()
        self._recording: _Recording | None = None
        around(DeviceGraph, "capture_begin", self._capture_begin)
        around(DeviceGraph, "capture_end", self._capture_end)
        around(DeviceGraph, "replay", self._replay)

    @property
    def capturing(self) -> bool:
        return self._recording is not None

    def when_run(self, action: Callable[[], None]) -> None:
        """Do something now or, during a capture, whenever that graph is replayed."""
        if self._recording:
            self._recording.actions.append(action)
        else:
            action()

    def end_step(self) -> None:
        """Announce a step now or, during a capture, whenever that graph is replayed."""
        if self._recording:
            self._recording.steps += 1
        else:
            self._announce_steps(1)

    def _capture_begin(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        if not self._inside_pass():
            self._count_earlier_passes = self._counter.set_aside()
            self._recording = self._recordings[graph] = _Recording()

    def _capture_end(self, original: Any, graph: Any) -> None:
        if self._recording:
            self._recording.actions.append(self._counter.set_aside())
            self._recording = None
            self._count_earlier_passes()
        original(graph)

    def _replay(self, original: Any, graph: Any) -> None:
        recording = self._recordings.get(graph)
        if not recording or self._inside_pass():
            original(graph)
            return
        for action in recording.actions:
            action()
        original(graph)
        if recording.steps:
            self._announce_steps(recording.steps)
