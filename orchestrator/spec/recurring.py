"""The records of work that recurs between steps: the branches that hold it, its price, and what could not be priced."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Form = Literal["counter", "condition", "loop"]
"""What decides whether work runs: a counter modulo a number, any other test, or the end of an inner loop."""
Basis = Literal["branch", "epoch", "declared", "gaps", "once"]
"""Where a period comes from: a counter of steps, the length of an epoch, a trainer's setting, or the gaps between
sightings. Work that was seen `once` has none."""


@dataclass
class Branch:
    """A place in the training loop where work may run now and then, as one rank saw it."""

    file: str
    line: int
    form: Form
    test: str
    """Its source. For the end of a loop, that of the loop's first line."""
    due: list[int] = field(default_factory=list)
    """The indices of the steps in which it ran. Of any form but a counter, only the first."""
    forced: list[int] = field(default_factory=list)
    """Those of them in which the profile made it run."""
    period: float | None = None
    """The steps between two of its runs in the real job. None if it does not come round there."""
    modulus: int | None = None
    per_epoch: bool = False
    spared: bool = False
    """It was not made to run, since that ended an earlier profile."""


class Work(NamedTuple):
    """One piece of recurring work. It adds `seconds / period` to a step, unless its basis is `once`."""

    kind: str
    basis: Basis
    period: float
    """In steps. For work that was seen once, the shortest that fits the steps in which it was not seen."""
    seconds: float
    """Each time that it runs."""
    seen: int
    error_s: float = 0
    """Half the width of the 95% interval of what it adds to a step."""
    file: str | None = None
    line: int | None = None

    @property
    def step_s(self) -> float:
        """What it adds to a step. For work that was seen once, the most that it would add if it recurred."""
        return self.seconds / self.period


class Unseen(NamedTuple):
    """A branch that is known to hold work, and that never ran."""

    file: str
    line: int
    form: Form
    test: str
    spared: bool = False


def as_json(records: Sequence[Work] | Sequence[Unseen]) -> str:
    return json.dumps([record._asdict() for record in records])


def work_from(text: str | None) -> tuple[Work, ...]:
    return tuple(Work(**fields) for fields in json.loads(text or "[]"))


def unseen_from(text: str | None) -> tuple[Unseen, ...]:
    return tuple(Unseen(**fields) for fields in json.loads(text or "[]"))
