"""Where the timings give reason to trust the model less: a fall at the largest count, or hardly any evidence."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean, pstdev
from typing import NamedTuple

from orchestrator.analysis.prediction.formula import Shape

_FALL = 0.97
"""Throughput has fallen if more workers give less than this share of it."""
_STEEPEST_SLOPE = -1.5  # A steeper fall is a cliff, and no trend.
_WIDENING_PER_DOUBLING = 0.15
"""What each doubling beyond two worker counts adds to the interval, in logarithms. More counts add far less."""


class Throughput(NamedTuple):
    """Samples a second, with an interval."""

    low: float
    likely: float
    high: float


class Fall:
    """Notices that throughput fell at the largest worker count, and pulls predictions down to match.

    The formula cannot fall, so it would take this for noise. For each batch size, the slope of log throughput over
    log workers is taken between the two largest counts. The fall is `seen` if a third of those go down.
    """

    def __init__(self, rates: Mapping[Shape, float]) -> None:
        self._rates = rates
        self.top = max(shape.workers for shape in rates)
        segments = self._last_segments()
        self.before = min((earlier.workers for earlier, _ in segments), default=self.top)
        """The worker count from which throughput may have fallen."""
        self._slopes = []
        falls = 0
        for earlier, last in segments:
            slope = math.log(rates[last] / rates[earlier], last.workers / earlier.workers)
            self._slopes.append(max(slope, _STEEPEST_SLOPE))
            if rates[last] < _FALL * rates[earlier]:
                falls += 1
        self.seen = falls > 0 and 3 * falls >= len(segments)

    def _last_segments(self) -> list[tuple[Shape, Shape]]:
        """Return the last two shapes of each batch's curve that reaches the largest worker count."""
        curves = defaultdict(list)
        for shape in sorted(self._rates):
            curves[shape.batch, shape.accumulation].append(shape)
        segments = []
        for curve in curves.values():
            slowest_first = sorted(curve, key=self._rates.__getitem__)
            fastest_placement = {shape.workers: shape for shape in slowest_first}
            counts = sorted(fastest_placement)
            if len(counts) < 2 or counts[-1] != self.top:
                continue
            earlier = fastest_placement[counts[-2]]
            last = fastest_placement[counts[-1]]
            if (earlier.nodes > 1) == (last.nodes > 1):  # A first step across nodes is a cost that is paid once.
                segments.append((earlier, last))
        return segments

    def applied(self, asked: Shape, predicted: Throughput, model: Callable[[Shape], float]) -> Throughput:
        """Return `predicted` lowered, and its interval widened, for a shape with more workers than `before`.

        `model` gives the uncorrected throughput of any shape.
        """
        at_top = [shape for shape in self._rates if shape.workers == self.top]
        log_errors = [math.log(self._rates[shape] / model(shape)) for shape in at_top]
        nearest = min(at_top, key=lambda shape: abs(math.log(shape.batch / asked.batch)))

        # The anchor is the asked batch on the largest count: as measured, or else the model less its mean error there.
        anchor = asked._replace(workers=self.top, nodes=nearest.nodes)
        anchor_rate = self._rates.get(anchor) or model(anchor) * math.exp(fmean(log_errors))
        factor = math.exp(math.hypot(1.3 * pstdev(log_errors), math.log(predicted.high / predicted.likely)))
        if asked.workers > self.top:
            return self._beyond_top(asked.workers, predicted, anchor_rate, factor)

        # Between the two counts, the correction at the top is phased in.
        progress = math.log(asked.workers / self.before, self.top / self.before)
        likely = predicted.likely * min(1, anchor_rate / model(anchor)) ** progress
        return Throughput(likely / factor, likely, max(predicted.high, likely * factor))

    def _beyond_top(self, workers: float, predicted: Throughput, anchor_rate: float, factor: float) -> Throughput:
        """Extrapolate from `anchor_rate`, the throughput at the most workers timed, at half the falling slope.

        The interval runs from the steepest fall seen to no fall, and is widened by `factor`.
        """
        growth = workers / self.top
        steepest = min(self._slopes)
        likely_slope = min(0, fmean(self._slopes), steepest / 2) / 2
        best_slope = min(1, max(0, *self._slopes))
        likely = min(predicted.likely, anchor_rate * growth**likely_slope)
        low = min(likely, anchor_rate * growth**steepest)
        high = max(likely, anchor_rate * growth**best_slope)
        return Throughput(low / factor, likely, high * factor)


def extrapolation_factor(timed: Iterable[Shape], workers: float) -> float:
    """Return the factor that widens an interval at more workers than were timed, or 1 within the timed range.

    It grows with each doubling of the workers, and faster if few counts were timed.
    """
    counts = {shape.workers for shape in timed}
    doublings = max(0, math.log2(workers / max(counts)))
    return math.exp(_WIDENING_PER_DOUBLING * doublings / max(1, len(counts) - 1) ** 2)
