"""Runs inside the user's job, and only listens: no guard, no collective, and no wait for the device.

`recorder` turns the hooks' events into one row a step, in the training thread. All else is done by the thread of
`scribe`, so that slow storage holds up no step. Hooks stand behind `shield`, and so our errors end only the recording.
"""

import time
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator import job
from orchestrator.patching import on_import
from orchestrator.recording.rank.recorder import Order, Recorder

_SIDES = {
    frozenset({"torch"}): "orchestrator.recording.rank.torch_job:TorchSide",
    frozenset({"tensorflow", "keras"}): "orchestrator.recording.rank.tensorflow_job:TensorFlowSide",
}
"""What follows each framework's training, by the modules that must have been imported whole before it is made."""

_recorder: Recorder | None = None
_imported: set[str] = set()
_followed: set[frozenset[str]] = set()


def framework_imported(name: str, order: dict[str, Any], started_at: float) -> None:
    """Follow a framework that this process has just imported. `order` is what `launching.variables` wrote."""
    if _recorder is None:
        _begin(Order.of(order, started_at))
    _imported.add(name)
    for modules, side in _SIDES.items():
        if modules <= _imported and modules not in _followed:
            _followed.add(modules)
            assert _recorder
            _recorder.sides.append(resolve_name(side)(_recorder))


def is_observed_otherwise() -> bool:
    """Return whether this process has hooks that are not a record's, as it does in a trial of `run`."""
    return _recorder is None and bool(job.step_listeners)


def begin_here(folder: Path, traces: bool) -> None:
    """Record this process from now on, though it may have imported its framework and built its model already."""
    is_first = _recorder is None
    now = time.time()
    recorder = _begin(Order(folder, now, now, traces))
    if is_first:
        for name in sorted(frozenset().union(*_SIDES)):
            on_import(name, lambda module: framework_imported(module.__name__, {}, now))
    for side in recorder.sides:
        side.catch_up()


def end_here(failed: bool) -> None:
    if _recorder:
        _recorder.end(failed)


def _begin(order: Order) -> Recorder:
    global _recorder
    _recorder = _recorder or Recorder()
    _recorder.begin(order)
    return _recorder
