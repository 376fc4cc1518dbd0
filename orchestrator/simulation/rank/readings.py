"""Refuses a script whose steps depend on values that the simulated GPU does not compute."""

from collections import Counter
from pathlib import Path
from types import FrameType

import torch

from orchestrator.rehearsal.wire import never_compiled
from orchestrator.simulation.rank.native import Native, ReadingHandler
from orchestrator.simulation.rank.pricing import Refuse
from orchestrator.simulation.steering import Place, steered_at
from orchestrator.trial.frames import PACKAGE, current_stack, is_users

MOST_IN_A_STEP = 1000
"""A place that is steered so often with no step ending may be waiting for a value that will never come."""
_TORCH = str(Path(torch.__file__).parent)
_IN_A_MODEL = ("forward", "generate")
_METRICS = ("/torchmetrics/", "/torcheval/", "/ignite/metrics/")


class Readings:
    """Judges each reading of an unknown value. What steers only now and then, as validation does, changes no step."""

    def __init__(self, native: Native, refuse: Refuse) -> None:
        self._refuse = refuse
        self._in_this_step: Counter[Place] = Counter()
        self._steps_steered: Counter[Place] = Counter()
        self._steps = 0
        self._handler = ReadingHandler(self._read)  # The native code holds it without a reference.
        native.report_readings(self._handler)

    def step_ended(self) -> None:
        """Refuse if one place has steered several steps, and at least a third of all."""
        self._steps += 1
        self._steps_steered.update(self._in_this_step.keys())
        self._in_this_step.clear()
        for place, steps in self._steps_steered.items():
            if steps > 1 and 3 * steps >= self._steps:
                self._refuse_at(place)

    def script_ended(self) -> None:
        """Refuse if anything has steered the script, since that may be what ended it."""
        for place in self._in_this_step or self._steps_steered:
            self._refuse_at(place)

    @never_compiled
    def _read(self, kind: bytes) -> None:
        frames = _readers()
        if not frames or any(part in frame.f_code.co_filename for frame in frames for part in _METRICS):
            return
        in_model = _is_in_model(frames)
        place = _place(frames[0])
        if kind == b"size" or (kind == b"integer" and in_model):
            if in_model and torch.is_grad_enabled():  # Going on could only end in an error about shapes.
                self._refuse_at(place)
        else:
            # Outside a model, libraries read values to log them, to draw a progress bar or to set a learning rate.
            files = frozenset(frame.f_code.co_filename for frame in frames)
            trusted = frozenset() if in_model else frozenset(file for file in files if not is_users(file))
            steered = steered_at(tuple(map(_place, frames)), trusted)
            if not steered:
                return
            place = steered
        self._in_this_step[place] += 1
        if self._in_this_step[place] > MOST_IN_A_STEP:
            self._refuse_at(place)

    def _refuse_at(self, place: Place) -> None:
        name = Path(place.file).name if is_users(place.file) else place.file.rpartition("-packages/")[2]
        examples = "such as a loss or the routing to experts"
        self._refuse(f"{name}:{place.line}, which depends on the values of large tensors, {examples},")


def _readers() -> list[FrameType]:
    """Return the frames that asked for the value, the innermost first and without torch's. None did if we asked."""
    frames = [frame for frame in current_stack() if not frame.f_code.co_filename.startswith((_TORCH, "<"))]
    frames = [frame for frame in frames if frame.f_code.co_filename != __file__]
    if not frames or frames[0].f_code.co_filename.startswith(PACKAGE):
        return []
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(PACKAGE)]


def _is_in_model(frames: list[FrameType]) -> bool:
    """Return whether a model is computing. Lightning's `training_step` is called through a `forward`, but is a loop."""
    names = (frame.f_code.co_name for frame in frames)
    return next((name for name in names if name in _IN_A_MODEL or name.endswith("_step")), "") in _IN_A_MODEL


def _place(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)
