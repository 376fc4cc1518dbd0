"""Where the timings give reason to trust the formula less: a fall at the largest count, or hardly any evidence."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean, pstdev

from orchestrator.analysis.prediction.model import Setup

FALL = 0.97
STEEPEST = -1.5  # A steeper fall is a cliff, and no trend.
THIN = 0.15
"""What each doubling beyond two worker counts adds to the interval, in logarithms. More counts add far less."""

Range = tuple[float, float, float]
"""Samples a second: low, likely, high."""


class Fall:
    """The last step of each batch's curve, where one of them goes down for no reason that the formula knows."""

    def __init__(self, rates: Mapping[Setup, float]) -> None:
        self.top = max(setup.workers for setup in rates)
        self._rates, curves = rates, defaultdict(list)
        for setup in sorted(rates):
            curves[setup[2:]].append(setup)
        self._slopes, self.before, falls = [], self.top, 0
        for curve in curves.values():
            # The fastest placement of each count. A first step across nodes is a cost that is paid once.
            best = {each.workers: each for each in sorted(curve, key=rates.__getitem__)}
            if self.top in best and len(best) > 1:
                earlier, last = best[sorted(best)[-2]], best[self.top]
                if (earlier.nodes > 1) == (last.nodes > 1):
                    slope = math.log(rates[last] / rates[earlier], last.workers / earlier.workers)
                    self._slopes.append(max(slope, STEEPEST))
                    self.before = min(self.before, earlier.workers)
                    falls += rates[last] < FALL * rates[earlier]
        self.seen = 3 * falls >= len(self._slopes) > 0

    def applied(self, asked: Setup, found: Range, formula: Callable[[Setup], float]) -> Range:
        """Beyond the top, half the trend goes on, and the interval spans all of it and none."""
        at_top = [setup for setup in self._rates if setup.workers == self.top]
        misses = [math.log(self._rates[setup] / formula(setup)) for setup in at_top]
        twin = min(at_top, key=lambda setup: abs(math.log(setup.batch / asked.batch)))
        there = asked._replace(workers=self.top, nodes=twin.nodes)
        level = self._rates.get(there) or formula(there) * math.exp(fmean(misses))
        spread = math.exp(math.hypot(1.3 * pstdev(misses), math.log(found[2] / found[1])))
        if asked.workers <= self.top:
            share = math.log(asked.workers / self.before, self.top / self.before)
            likely = found[1] * min(1, level / formula(there)) ** share
            return likely / spread, likely, max(found[2], likely * spread)
        growth = asked.workers / self.top
        likely = min(found[1], level * growth ** (min(0, fmean(self._slopes), min(self._slopes) / 2) / 2))
        low = min(likely, level * growth ** min(self._slopes))
        return low / spread, likely, max(likely, level * growth ** min(1, max(0, *self._slopes))) * spread


def thin(counts: set[float], workers: float) -> float:
    """A factor on the interval."""
    return math.exp(THIN * max(0, math.log2(workers / max(counts))) / max(1, len(counts) - 1) ** 2)
