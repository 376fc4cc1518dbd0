"""Records which call in the user's source built each loader, wrapper or trainer."""

from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import NamedTuple

from orchestrator.spec.profile import Place
from orchestrator.trial.frames import users_frames


class CallSpan(NamedTuple):
    """Where a call is in a source file. The end column tells it from other calls on the same lines."""

    file: str
    line: int
    end_line: int
    end_byte: int


@dataclass(frozen=True)
class Origin:
    """A call of the user's that builds things of one kind, itself or through a library, however often it runs."""

    kind: str
    number: int
    """Among its kind, in the order in which they first ran. Unlike a line's number, a patch leaves it as it is."""
    span: CallSpan | None
    """It is None if no code of the user's was on the stack, as in a built-in workload."""

    @property
    def place(self) -> Place:
        return (self.span.file, self.span.line) if self.span else ("", 0)


_origins: dict[str, dict[CallSpan | None, Origin]] = {}


def here(kind: str) -> Origin:
    """Return the `Origin` of the innermost user's call on the stack, numbering it if it is new for this `kind`."""
    span = users_call()
    known = _origins.setdefault(kind, {})
    return known.setdefault(span, Origin(kind, len(known), span))


def users_call() -> CallSpan | None:
    """Return the position of the innermost call on the stack that the user's code makes."""
    frames = users_frames()
    return span_of(frames[0]) if frames else None


def first(kind: str) -> Origin | None:
    """Return the origin of the first thing of this kind that was built."""
    return next(iter(_origins.get(kind, {}).values()), None)


def span_of(frame: FrameType) -> CallSpan | None:
    """Return the source position of the call that a frame is making, or None if Python has none."""
    instruction = frame.f_lasti // 2
    line, end_line, _, end_byte = next(islice(frame.f_code.co_positions(), instruction, None))
    if not line or not end_line:
        return None
    return CallSpan(frame.f_code.co_filename, line, end_line, end_byte or 0)
