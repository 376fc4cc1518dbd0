"""Works out how often a test such as `step % 1000 == 0` holds in the real run, from the values that its counter took.

A counter may count steps, micro-batches, samples or epochs, and may start again with each epoch. Which it does is read
from how it moved. Names are trusted only for a counter that has been read once.
"""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from orchestrator.spec.recurring import Form

MOST_READINGS = 100
REGULAR = 0.75
"""The share of a counter's changes that must be rises of one size."""


class Mark(NamedTuple):
    """What the source says of a test. It is compiled into the user's code, as a plain tuple."""

    file: str
    line: int
    column: int
    form: Form
    test: str
    counts: str = ""
    """`epochs` or `steps`, if the counter's name says so."""
    from_len: bool = False
    """The modulus is worked out from a `len`, so it shrinks with an epoch that is cut short."""


class Epochs(NamedTuple):
    """What is known of the epochs so far."""

    starts: Collection[int]
    """The indices of the steps that began one."""
    true_steps: float | None
    stretch: float
    """How many times longer a true epoch is than one of the profile's."""

    def starts_near(self, step: int) -> bool:
        """Return whether an epoch began within a step of this one. A loop may read its counter on either side of it."""
        return any(step + offset in self.starts for offset in (-1, 0, 1))


class Pace(NamedTuple):
    """How a counter moves in the real run."""

    increment: int
    steps_per_tick: float
    per_epoch: bool = False


@dataclass(eq=False)
class Counter:
    """The readings of one `counter % modulus == remainder`."""

    mark: Mark
    key: str
    """Its place, as every rank of every trial names it."""
    modulus: int
    remainder: int
    end: int | None
    """The value at which its loop ends, if that loop is over a `range`."""
    readings: list[tuple[int, int]] = field(default_factory=list)
    """The step's index and the value, the first times that the value changed."""
    falls: list[tuple[int, int]] = field(default_factory=list)
    """The step's index and the size of the fall, the first times that the value fell."""
    value: int | None = None
    last_read_in: int = 0
    restart: int | None = None
    """The value that it last fell back to."""
    due: list[int] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    holds: bool = False
    """The test has been made to hold for the present value."""
    inside: "list[Counter] | None" = None
    """The counters that had just come due whenever this one was read, and whose branches may therefore hold it."""
    same_as: "list[Counter]" = field(default_factory=list)
    """Those of them that count the same thing."""

    def read(self, step: int, value: int) -> bool:
        """Note a reading, and return whether the value is new."""
        self.last_read_in = step
        if value == self.value:
            return False
        if self.value is not None and value < self.value:
            self.restart = value
            if len(self.falls) < MOST_READINGS:
                self.falls.append((step, self.value - value))
        self.value = value
        self.holds = False
        if len(self.readings) < MOST_READINGS:
            self.readings.append((step, value))
        return True

    def period(self, epochs: Epochs) -> float | None:
        """Return the steps between two times that the test holds, or None if it never does or this is no counter."""
        outer = self.outer(epochs)
        if outer:
            return self._period_inside(outer, epochs)
        pace = self._pace(epochs)
        if not pace:
            return None
        common = math.gcd(pace.increment, self.modulus)
        first = self.readings[0][1]
        if (self.remainder - first) % common:
            return None
        ticks = self.modulus / common
        if self.mark.from_len and not pace.per_epoch:
            return ticks * pace.steps_per_tick * epochs.stretch
        if self.restart is not None and not pace.per_epoch:
            cycle_steps = self._cycle_steps(epochs, pace)
            cycle_ticks = round(cycle_steps / pace.steps_per_tick)
            times = self._times_due(self.restart, self.restart + cycle_ticks * pace.increment, pace.increment)
            return cycle_steps / times if times else None
        end_is_true = pace.per_epoch or epochs.stretch == 1
        if self.end is not None and end_is_true and not self._times_due(first, self.end, pace.increment):
            return None
        return ticks * pace.steps_per_tick

    def per_epoch(self, epochs: Epochs) -> bool:
        pace = self._pace(epochs)
        return bool(pace and pace.per_epoch)

    def outer(self, epochs: Epochs) -> "Counter | None":
        """Return the rarest counter in whose branch this one is read, if it is read only there."""
        candidates = [other for other in self.inside or () if other.per_epoch(epochs) or not self.per_epoch(epochs)]
        periods = [other.period(epochs) or 0 for other in candidates]
        if not candidates or max(periods) < 2:
            return None
        return candidates[periods.index(max(periods))]

    def _period_inside(self, outer: "Counter", epochs: Epochs) -> float | None:
        """Return the period of a test that only the branch of `outer` reaches. An inner loop's index has none."""
        steps = [step for step, _ in self.readings]
        if not self.mark.counts or len(set(steps)) < len(steps):
            return None
        outer_period = outer.period(epochs) or 0
        if outer in self.same_as:
            return outer_period * math.lcm(self.modulus, outer.modulus) / outer.modulus
        return None if self.mark.counts == "epochs" else outer_period * self.modulus

    def _pace(self, epochs: Epochs) -> Pace | None:
        """Return how the counter moves, or None unless it rises evenly as training goes on."""
        if not self.last_read_in:
            return None
        changes = [(step - before, value - was) for (before, was), (step, value) in pairwise(self.readings)]
        rises = [(steps, rise) for steps, rise in changes if rise > 0]
        if self._moves_with_epochs(epochs) and len(rises) == len(changes):
            return Pace(rises[0][1] if rises else 1, epochs.true_steps or 0, per_epoch=True)
        if len(rises) < (1 if self.mark.counts else 3):
            return None
        increment = statistics.mode(rise for _, rise in rises)
        even = [steps for steps, rise in rises if rise == increment]
        if len(even) < REGULAR * len(changes) or not sum(even):
            return None
        return Pace(increment, statistics.fmean(even))

    def _moves_with_epochs(self, epochs: Epochs) -> bool:
        steps = [step for step, _ in self.readings if step > 1]
        if not epochs.true_steps or len(steps) < (1 if self.mark.counts == "epochs" else 2):
            return False
        return len(set(steps)) == len(steps) and all(map(epochs.starts_near, steps))

    def _cycle_steps(self, epochs: Epochs, pace: Pace) -> float:
        """Return the true steps after which the counter starts again: an epoch's, if it does so with each epoch."""
        if epochs.true_steps and all(epochs.starts_near(step) for step, _ in self.falls):
            return epochs.true_steps
        ticks = max(fall for _, fall in self.falls) / pace.increment + 1
        return ticks * pace.steps_per_tick

    def _times_due(self, first: int, end: int, increment: int) -> int:
        """Count the values after `first` and before `end` for which the test holds."""
        common = math.gcd(increment, self.modulus)
        if (self.remainder - first) % common:
            return 0
        ticks = self.modulus // common
        to_next = (self.remainder - first) // common * pow(increment // common, -1, ticks) % ticks or ticks
        return len(range(first + to_next * increment, end, ticks * increment))
