"""A place to change: a line of source, a setting or something in the environment, with what it costs."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.spec.note import Note

CostSource = Literal["samples", "experiment", "trace"]


@dataclass(frozen=True)
class Site:
    """A place at fault. Its times are for a step, with recurring work spread over its period."""

    file: str | None
    """In a library, the module's path. None, like `line`, for what no file sets, such as a variable."""
    line: int | None
    code: str
    lost_s: float
    """Against perfect scaling."""
    what: Note
    """A clause that follows the place, or without a file a whole one."""
    time_s: float
    kind: str
    source: CostSource = "samples"
    saves_s: float = 0.0
    """What removing it would gain, whether or not that grows with the workers."""
    fix: Note | None = None
    """What to change, as a clause in the imperative."""

    @property
    def place(self) -> str:
        """`train.py:41`, or as much of that as is known."""
        return ":".join(str(part) for part in (self.file, self.line) if part)
