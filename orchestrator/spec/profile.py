"""The records of a profile: one long look at a point, apart from its timed trials. The manual calls it a watch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.spec.call_tree import Frame
from orchestrator.spec.line_count import LineCount
from orchestrator.spec.line_count import Place as Place
from orchestrator.spec.recurring import Branch

Kind = str
"""What a line's time went to: a kind of site that has a cause in `spec/causes.py`."""
Lines = dict[tuple[Place, Kind], float]
"""The seconds that were spent at each line, on each kind of work."""

CONTEXT_LINES = 2
"""The lines of source that are kept and shown on either side of a site."""
LONGEST_LINE = 300
"""A line of source is cut to this many characters when it is stored."""


class Calm(NamedTuple):
    """A profile ends early once it has had both of these, if nothing in it suggests that there is more to see."""

    seconds: float
    steps: int


@dataclass(frozen=True)
class Schedule:
    """How long a profile lasts, and how short its epochs are cut."""

    seconds: float
    epoch_steps: int
    """A longer epoch is cut to this, so that its end is seen."""
    accumulation: int = 1
    calm: Calm | None = None
    enough_steps: int | None = None
    """After this many steps, and three epochs, it may end early."""
    leftover: int = 0
    """The batches that a cut epoch has beyond its whole steps."""
    least_steps: int = 0
    """It lasts this long, whatever its seconds, to reach work that another point of the curve has met."""

    @property
    def epoch_batches(self) -> int:
        return self.epoch_steps * self.accumulation + self.leftover


class Sample(NamedTuple):
    """One look at a stack, which stands for the time since the last."""

    lines: tuple[tuple[Place, Kind], ...]
    """Those that it is charged to. Each gets all of its time."""
    stage: str | None
    """In data loading: the `sampler`, `fetching`, `collating`, or a wait for the loader's `workers`. Elsewhere:
    `compiling`, DDP's `buffers`, `replicas_in_turn`, or `overhead` outside the passes and the update."""
    path: tuple[Frame, ...]
    phase: str
    seconds: float
    busy_s: float = 0
    """The part of them in which the thread was not blocked."""

    def scaled(self, factor: float) -> "Sample":
        return self._replace(seconds=self.seconds * factor, busy_s=self.busy_s * factor)


def merged_samples(samples: Iterable[Sample]) -> list[Sample]:
    """Add up the samples that differ only in their times."""
    merged: dict[Sample, Sample] = {}
    for sample in samples:
        key = sample.scaled(0)
        before = merged.get(key, key)
        merged[key] = sample._replace(seconds=before.seconds + sample.seconds, busy_s=before.busy_s + sample.busy_s)
    return list(merged.values())


@dataclass
class ProfiledStep:
    """All that happened between the ends of two steps."""

    wall_s: float = 0
    wait_s: float = 0
    validation_s: float = 0
    left_out_s: float = 0
    """What the batches that were cut from a validation pass would have taken."""
    samples: int = 0
    new_epoch: bool = False
    lines: Lines = field(default_factory=dict)
    stack_samples: list[Sample] = field(default_factory=list)
    """In the order in which they were taken."""
    generation_s: float = 0
    """The part of its time in which the model made its own training data. Timed windows hold that too."""

    def spent_s(self, kind: Kind) -> float:
        """Return the time of all its lines of one kind."""
        return sum(seconds for (_, line_kind), seconds in self.lines.items() if line_kind == kind)


@dataclass
class RankProfile:
    """What one rank saw."""

    steps: list[ProfiledStep] = field(default_factory=list)
    after_last: ProfiledStep | None = None
    """What followed the last step, if the script ended by itself."""
    epoch_steps: float | None = None
    """The true length of an epoch, where the data tell it."""
    periods: dict[Kind, int] = field(default_factory=dict)
    """The steps between two validations or checkpoints, as a trainer declares them. It was made to do them sooner."""
    periods_in_epochs: dict[Kind, int] = field(default_factory=dict)
    """The same for a trainer that counts epochs. It was made to do them in each."""
    branches: list[Branch] = field(default_factory=list)
    counted_epochs: list[int] = field(default_factory=list)
    """The steps in which a counter of epochs rose. Without a loader, nothing else shows where an epoch starts."""
    collectives: dict[tuple[Place, str], tuple[int, int]] = field(default_factory=dict)
    """Calls and bytes in all, by line and operation."""
    in_loaders: list[Sample] = field(default_factory=list)
    """What the loader's worker processes spent their time on."""
    settings: dict[str, Place] = field(default_factory=dict)
    """For a kind of cost, the line that built the object at fault."""
    checkpoint_bytes: int = 0
    source: dict[Place, str] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    """The files named here that are not the user's."""
    counts: list[LineCount] = field(default_factory=list)
    loader: dict[str, int | bool | None] = field(default_factory=dict)
    """The settings of the training loader."""


class WholeRunRow(NamedTuple):
    watched_steps: int
    watched_s: float
    settled_steps: int
    drift: float | None
    uneven: bool
    step_time_s: float
    recurring_s: float
    validation_s: float
    checkpoint_s: float
    loader_start_s: float
    other_s: float
    epoch_steps: float | None
    checkpoint_bytes: int | None
    work: str | None = None
    unseen: str | None = None
    stalls_s: float | None = None


class SiteRow(NamedTuple):
    file: str
    line: int
    code: str
    kind: str
    time_s: float = 0
    operation: str | None = None
    calls: float | None = None
    bytes: float | None = None
    library: bool = False
    stage: str | None = None
    late_rank: int | None = None
    in_turns: bool = False
    facts: str | None = None
