"""The search's quick test of whether one candidate is faster than another, from one or two trials of each."""

import math

import numpy as np

from orchestrator.analysis.ratios import Ratio
from orchestrator.spec.note import Note
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.candidates import Candidate, Dimensions, Key

LEAST_CHANGE_GAIN = 1.03
"""A single change is worth keeping only if it multiplies the rate by this much."""
LEAST_NOISE = 0.015
"""The standard deviation of a log rate is taken to be at least this, since it is estimated from very few trials."""
_SIGNIFICANT_ERRORS = 1.5
_BEYOND_DOUBT_ERRORS = 4


class Screening:
    """The rates that the search has measured so far. They are kept as logarithms, so that a gain is a difference.

    The test is lenient on purpose: what it lets through by luck is caught later, by the confirmation.
    """

    def __init__(self, dimensions: Dimensions, bench: Bench) -> None:
        self.log_rates: dict[Key, list[float]] = {}
        self.failures: dict[Key, Note] = {}
        """The candidates that cannot be used, because a trial failed or a seeded run ended otherwise."""
        self._dimensions = dimensions
        self._bench = bench

    def has_failed(self, candidate: Candidate) -> bool:
        return self._dimensions.key(candidate) in self.failures

    def why_not_faster(self, candidate: Candidate, than: Candidate) -> Note | None:
        """Return why a candidate is not faster than another, or None if it is.

        One trial settles a clear loss or a clear win. A gain that noise could have made is measured a second time.
        """
        least = math.log(LEAST_CHANGE_GAIN)
        for repeats in (1, 2):
            ours = self._measured(candidate, repeats)
            theirs = self._measured(than, repeats)
            if not ours:
                return self.failures[self._dimensions.key(candidate)]
            if not theirs:
                return self.failures[self._dimensions.key(than)]
            gain = np.mean(ours) - np.mean(theirs)
            standard_error = self._noise() * math.sqrt(1 / len(ours) + 1 / len(theirs))
            if gain < least or gain > least + _BEYOND_DOUBT_ERRORS * standard_error:
                break
        if gain > max(least, _SIGNIFICANT_ERRORS * standard_error):
            return None
        half_width = 2 * standard_error
        return no_gain(Ratio(math.exp(gain), math.exp(gain - half_width), math.exp(gain + half_width)))

    def _measured(self, candidate: Candidate, repeats: int) -> list[float]:
        """Return at least `repeats` log rates of a candidate, timing it as needed, or an empty list if it failed."""
        if not candidate:  # The job itself is always timed twice, which gives the first estimate of the noise.
            repeats = max(2, repeats)
        key = self._dimensions.key(candidate)
        while key not in self.failures:
            log_rates = self.log_rates.get(key, [])
            if len(log_rates) >= repeats:
                return log_rates
            rate = self._bench.rate(candidate, repeat=len(log_rates))
            if isinstance(rate, Note):
                self.failures[key] = rate
            else:
                self.log_rates.setdefault(key, []).append(math.log(rate))
        return []

    def _noise(self) -> float:
        """Return the standard deviation of one log rate, pooled over the candidates that were timed twice."""
        variances = [np.var(log_rates, ddof=1) for log_rates in self.log_rates.values() if len(log_rates) > 1]
        if not variances:
            return LEAST_NOISE
        return max(LEAST_NOISE, math.sqrt(np.mean(variances)))


def no_gain(gain: Ratio) -> Note:
    """Return the reason for rejecting a change with this gain: it is slower, barely faster, or not told apart."""
    if (gain.high or 1) < 1:
        code = "tune.slower"
    elif (gain.low or 0) > 1:
        code = "tune.small_gain"
    else:
        code = "tune.no_gain"
    return Note(code, gain=gain.value, low=gain.low, high=gain.high)
