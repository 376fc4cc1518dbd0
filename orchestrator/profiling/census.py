"""Counts, for one step of warm-up, how often each line runs and how large the tensors are that it reads.

Time alone shows where work is done. Set beside one worker's, these counts show that it grew with the ranks, and the
line that made each tensor leads back to where that began. A trace function slows all the code that it watches, so it
is removed again before any step is timed.
"""

import dis
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from orchestrator.profiling.stacks import can_be_blamed
from orchestrator.spec.line_count import LineCount, Operand
from orchestrator.spec.profile import Place
from orchestrator.trial.frames import current_stack, outward

MOST_LINE_RUNS = 300_000
CLOSE_RUNS = 3
"""A line's variables are looked at in its first few runs. A call that spans lines comes back to its first."""
_MOST_ITEMS = 1024
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_DEREF")


class Tensors(Protocol):
    """A framework's part in the census."""

    def size(self, value: object) -> int:
        """Return a plain tensor's number of elements, and 0 for anything else."""

    def fingerprint(self, tensor: Any) -> str | None:
        """Return a few of a tensor's values, or None if they cannot be read."""

    def compiles(self) -> bool:
        """Return whether the program is compiled, so that a trace function would be compiled with it."""


class _Names(NamedTuple):
    read: list[str]
    written: list[str]


class Census:
    """Follows the thread that starts it, in the user's code and in libraries other than the frameworks."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._lines: dict[Place, LineCount] = {}
        self._made_by: dict[tuple[int, int], Place] = {}
        """By an object's id and size, so that no tensor is kept alive."""
        self._line_before: dict[int, int] = {}
        self._runs_left = MOST_LINE_RUNS
        self._has_gathered = False
        self._following = False

    def start(self) -> None:
        """Follow the frames on this stack and all that they call, unless a debugger or a compiler is at work."""
        if sys.gettrace() or self._tensors.compiles():
            return
        for frame in current_stack():
            if can_be_blamed(frame.f_code.co_filename):
                frame.f_trace = self._trace
        self._following = True
        sys.settrace(self._entered)

    def follow_first_call(self, is_wanted: Callable[[CodeType], bool], done: Callable[[], object]) -> None:
        """Follow only the first call of a wanted function, and then call `done`."""

        def entered(frame: FrameType, _event: str, _value: Any) -> Any:
            if not is_wanted(frame.f_code):
                return None
            self._following = True
            sys.settrace(self._entered)
            return until_return

        def until_return(_frame: FrameType, event: str, _value: Any) -> Any:
            if event == "return":
                sys.settrace(None)
                done()
            return until_return

        sys.settrace(entered)

    def stop(self) -> None:
        if not self._following:
            return
        self._following = False
        sys.settrace(None)
        for frame in current_stack():
            if frame.f_trace == self._trace:
                frame.f_trace = None
                self._drop_copies(frame)

    def gathering(self) -> None:
        """Note that the lines on this stack are gathering from all ranks."""
        if self._following:
            self._has_gathered = True
            for frame in current_stack():
                line = self._lines.get(_place(frame))
                if line:
                    line.gathers = True

    def counts(self) -> list[LineCount]:
        """Return the lines in the order in which they first ran, or none if the step was too long to follow."""
        return list(self._lines.values()) if self._runs_left > 0 else []

    def _entered(self, frame: FrameType, _event: str, _value: Any) -> Any:
        return self._trace if self._runs_left > 0 and can_be_blamed(frame.f_code.co_filename) else None

    def _trace(self, frame: FrameType, event: str, _value: Any) -> Any:
        if event == "exception":
            return self._trace
        line_before = self._line_before.pop(id(frame), None)
        if line_before:
            self._line_ended(frame, line_before)
        if event == "line":
            self._line_begins(frame)
            self._runs_left -= 1
            frame.f_trace_lines = self._runs_left > 0
        return self._trace

    def _line_begins(self, frame: FrameType) -> None:
        place = _place(frame)
        line = self._lines.get(place)
        if line is None:
            callers = (_place(caller) for caller in outward(frame.f_back) if _place(caller) in self._lines)
            line = self._lines[place] = LineCount(place, next(callers, None))
            self._read_operands(frame, line)
        line.runs += 1
        if line.runs <= CLOSE_RUNS:
            self._line_before[id(frame)] = place[1]

    def _read_operands(self, frame: FrameType, line: LineCount) -> None:
        values = _values(frame, _names_by_line(frame.f_code)[line.place[1]].read)
        fingerprints = []
        for name, value in values.items():
            size = self._size(value)
            if size:
                line.operands += (Operand(name, size, self._made_by.get((id(value), size))),)
                if self._has_gathered:  # Before that, ranks have alike only what they had on one worker too.
                    fingerprints += [self._tensors.fingerprint(tensor) for tensor in self._tensors_in(value)[:4]]
        if fingerprints and all(fingerprints):
            line.fingerprint = repr(fingerprints)

    def _line_ended(self, frame: FrameType, number: int) -> None:
        """Note the tensors that a line made. One that gathers also makes those that it was given to fill."""
        line = self._lines.get((frame.f_code.co_filename, number))
        if line is None:
            return
        names = _names_by_line(frame.f_code)[number]
        filled = names.read if line.gathers and not names.written else []
        for value in _values(frame, names.written + filled).values():
            self._made_by[id(value), self._size(value)] = line.place

    def _size(self, value: object) -> int:
        return sum(map(self._tensors.size, self._tensors_in(value)))

    def _tensors_in(self, value: Any) -> list[Any]:
        """Return a tensor, or those in a plain list, tuple or dict. No code of the program's is run to find them."""
        items = [value]
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            items = list(value.values() if type(value) is dict else value)
        return [item for item in items if self._tensors.size(item)]

    def _drop_copies(self, frame: FrameType) -> None:
        """Before Python 3.13 a frame keeps a copy of its variables once they are read, and so this step's tensors."""
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            copies = frame.f_locals
            for name, value in list(copies.items()):
                if self._size(value) or name in _rebound_names(frame.f_code):
                    del copies[name]


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0


def _values(frame: FrameType, names: list[str]) -> dict[str, Any]:
    variables = frame.f_locals if names else {}
    return {name: variables[name] for name in names if name in variables}


def _rebound_names(code: CodeType) -> set[str]:
    return {name for names in _names_by_line(code).values() for name in names.written}


def _names_by_line(code: CodeType) -> dict[int, _Names]:
    return _read_names(code.co_filename, code)  # Equal code in two files is still two functions.


@functools.cache
def _read_names(_file: str, code: CodeType) -> dict[int, _Names]:
    """Return the variables that each line reads and writes. A call reads all its arguments on its first line."""
    names: dict[int, _Names] = defaultdict(lambda: _Names([], []))
    last_lines: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        line, last_line = (instruction.positions or dis.Positions())[:2]
        if not (line and last_line):
            continue
        variables = list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]
        if instruction.opname.startswith(_LOADS):
            names[line].read.extend(variables)
        elif instruction.opname.startswith(_STORES):
            names[line].written.extend(variables)
        elif instruction.opname.startswith(("CALL", "BINARY")):
            last_lines[line] = max(last_line, last_lines.get(line, line))
    for line, last_line in last_lines.items():
        for later in range(line + 1, last_line + 1):
            names[line].read.extend(names[later].read)
    return names
