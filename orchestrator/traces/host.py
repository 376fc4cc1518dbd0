"""Says what the host was running at any moment of a trace: which operator, under which label, at which line."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.frames import FRAME, Frame, frame_of, innermost_users_frame
from orchestrator.traces.nesting import NONE, Nesting

STEP_MARK = r"^ProfilerStep#"
_CALLED_OPERATOR = r"^(?!autograd::|torch::autograd)\w+::"
_NO_LABEL = STEP_MARK + r"|^(nccl|gloo):|^## Call CompiledFxGraph"
_BACKWARD = "autograd::engine::evaluate_function: "
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Origin:
    """Where on the host something came from, as far as the trace tells."""

    operator: str = ""
    label: str = ""
    frame: Frame | None = None
    """The innermost of the user's."""
    exact: bool = True
    """False if the frame's line only identifies its function, which is all that today's profiler records."""


class Host:
    """The host's side of one trace."""

    def __init__(self, trace: Trace) -> None:
        ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
        lines = line_marks(trace)
        self._lines_are_marked = not lines.empty
        self._python = Nesting(lines if self._lines_are_marked else trace.of_kind(Kind.PYTHON))
        self._ranges = Nesting(ranges.drop(lines.index))
        self._runtime = Nesting(trace.of_kind(Kind.RUNTIME))
        self.main_thread = _main_thread(trace)

        names = self._ranges.events["name"]
        # In 2021 a label was an operator like any other.
        is_label = (self._ranges.events["kind"] == Kind.LABEL).to_numpy() | matches(names, "#")
        called = self._ranges.outermost(matches(names, _CALLED_OPERATOR))
        self._operator_of = np.where(called == NONE, self._ranges.nearest(~is_label | matches(names, "^nccl:")), called)
        self._label_of = self._ranges.nearest(is_label & ~matches(names, _NO_LABEL))

        self._has_python = len(self._python.events) > 0
        self._stacks = self._python if self._has_python else self._ranges
        codes, texts = pd.factorize(self._stacks.events["name" if self._has_python else "detail"])
        self._frames = [*map(frame_of if self._lines_are_marked else innermost_users_frame, texts), None]
        is_users = np.array([frame is not None for frame in self._frames])[codes]
        self._frame_of = np.append(codes, NONE)[self._stacks.nearest(is_users)]
        self.has_stacks = self._has_python or bool(is_users.any())

    def outermost_operators(self) -> pd.DataFrame:
        """Return the operators that were called directly, and not by another."""
        return self._ranges.events[self._operator_of[:-1] == np.arange(len(self._ranges.events))]

    def inside(self, threads: np.ndarray, times: np.ndarray, pattern: str) -> np.ndarray:
        """Return whether the innermost operator or label at each of these moments matches the pattern."""
        matching = np.append(matches(self._ranges.events["name"], pattern), False)
        return matching[self._ranges.innermost(threads, times)]

    def origins(self, threads: np.ndarray, times: np.ndarray, operators: np.ndarray | None = None) -> np.ndarray:
        """Return the `Origin` of what each thread did at each time. Any of `operators` replaces the operator found."""
        ranges = self._ranges.innermost(threads, times)
        found = self._ranges.names[self._operator_of[ranges]]
        if operators is not None:
            found = np.where(operators == "", found, operators)
        labels = self._ranges.names[self._label_of[ranges]]
        frames = self._frame_of[self._stacks.innermost(threads, times)]
        # The backward pass runs in a thread of autograd's, while the main thread waits at the line that began it.
        in_main = self._frame_of[self._stacks.innermost(np.full(len(times), self.main_thread), times)]
        frames = np.where(frames == NONE, in_main, frames)

        exact = self._lines_are_marked or not self._has_python
        keys = list(zip(found, labels, frames.tolist(), strict=True))
        made = {key: Origin(_tidied(key[0]), key[1], self._frames[key[2]], exact) for key in set(keys)}
        return np.fromiter(map(made.__getitem__, keys), dtype=object, count=len(keys))

    def long_calls(self, threads: np.ndarray, times: np.ndarray, lasting_s: np.ndarray) -> np.ndarray:
        """Return the name of the runtime call, operator or function that each thread was in for so long, or ''."""
        names = self._runtime.names[self._runtime.innermost(threads, times, lasting_s)]
        operators = self._ranges.names[self._operator_of[self._ranges.innermost(threads, times, lasting_s)]]
        names = np.where(names == "", operators, names)
        if self._lines_are_marked:
            return names
        return np.where(names == "", self._python.names[self._python.innermost(threads, times, lasting_s)], names)


def line_marks(trace: Trace) -> pd.DataFrame:
    """Return the ranges with which a watch marks each line that it runs. They are named as frames are."""
    labels = trace.of_kind(Kind.LABEL)
    return labels[matches(labels["name"], FRAME)]


def _tidied(name: str) -> str:
    return _ADDRESS.sub("", name.removeprefix(_BACKWARD))


def _main_thread(trace: Trace) -> int:
    """Return the thread that marks the steps, or else that runs the most operators outside the backward pass."""
    events = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
    steps = events[matches(events["name"], STEP_MARK + "|^Optimizer.step#")]
    in_backward = events["thread"].isin(events["thread"][matches(events["name"], "^" + _BACKWARD)])
    for candidates in (steps, events[~in_backward], events, trace.of_kind(Kind.RUNTIME)):
        if len(candidates):
            return int(candidates["thread"].mode().iloc[0])
    return NONE
