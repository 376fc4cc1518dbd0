"""What a record tells of one run, beyond its point on a curve. Times of day are seconds since the run was launched."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SlowRank:
    """A rank that the others wait for in a usual step."""

    rank: int
    node: str
    late_s: float
    """How much longer than the median rank it works in a step."""
    step_s: float
    file: str | None = None
    """With `line` and `code`, where it spends most of that. None if no one line does."""
    line: int | None = None
    code: str | None = None


@dataclass(frozen=True)
class Slowdown:
    """A lasting rise of the step time."""

    step: int
    at_s: float
    until_step: int | None
    """None if it did not recover."""
    until_s: float
    before_s: float
    after_s: float
    lost_s: float
    ranks: tuple[int, ...] = ()
    """Those that slowed down and held up the rest. It is empty if none stands out."""
    nodes: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    code: str | None = None
    kind: str | None = None


@dataclass(frozen=True)
class StuckRanks:
    """Ranks that are at the same place."""

    ranks: tuple[int, ...]
    file: str | None
    line: int | None
    code: str | None
    nodes: tuple[str, ...]
    state: Literal["waiting", "running", "ended", "silent", "missing"]
    """In a call that waits for others, or in any other; exited; frozen or killed; or with no file in the record."""


@dataclass(frozen=True)
class Hang:
    since_s: float
    """From the last step until the ranks last said where they were."""
    step: int
    ranks: tuple[StuckRanks, ...]
    """Those that the others wait for come first."""
    waiting_for: tuple[int, ...]


@dataclass(frozen=True)
class Recurring:
    """One kind of work between steps."""

    cause: str
    times: int
    every_steps: float | None
    """None if it was seen once."""
    each_s: float
    share: float
    """Of the time from the first step to the last."""
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Restart:
    at_s: float
    step: int
    lost_s: float
    """From the last step before it until training was at speed again. Steps that were done twice are not in it."""
    hang: Hang | None = None
    """The one that came before it."""


@dataclass(frozen=True)
class Stretch:
    """A part of a run's timeline."""

    from_s: float
    to_s: float
    samples_per_s: float


@dataclass(frozen=True)
class RecordedRun:
    output: str
    job: str
    point_id: str
    workers: int
    nodes: int
    state: Literal["finished", "failed", "unfinished"]
    """A job that still runs looks like one that was killed."""
    steps: int
    wall_s: float
    startup_s: float
    """From the launch until training was at speed."""
    backward_and_sync_s: float | None = None
    """Of a steady step, on the mean rank. On a GPU it is all that follows the start of the first backward pass."""
    straggler_s: float | None = None
    """The part of that in which the last rank had not yet begun its backward pass."""
    restarts: tuple[Restart, ...] = ()
    recurring: tuple[Recurring, ...] = ()
    slow_ranks: tuple[SlowRank, ...] = ()
    slowdowns: tuple[Slowdown, ...] = ()
    hang: Hang | None = None
    timeline: tuple[Stretch, ...] = ()
