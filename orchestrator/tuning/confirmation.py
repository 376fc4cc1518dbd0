"""Times what the search found afresh. The best of many noisy trials is too good, so none of the search's is reused.

The candidates to compare are the *arms*. A *round* times each arm once, in random order, so that the machine's drift
falls on all of them alike.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.analysis import ratios
from orchestrator.analysis.ratios import Ratio
from orchestrator.runner.dispatcher import BudgetSpent
from orchestrator.spec.note import Note
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.candidates import Candidate, Key
from orchestrator.tuning.screening import LEAST_CHANGE_GAIN, no_gain
from orchestrator.tuning.standings import Standings

LEAST_TOTAL_GAIN = 1.05
FIRST_ROUNDS = 3
MOST_ROUNDS = 6
_LOOKS = 2
"""The best's gains are judged after `FIRST_ROUNDS` and after `MOST_ROUNDS`. Their intervals allow for both looks."""

Round = dict[Key, float | Note]
"""Each arm's rate, or why its trial failed."""


class Confirmed(NamedTuple):
    """The best candidate's rate and gains, as the confirmation measured them."""

    rate_before: float
    rate_after: float
    gain: Ratio
    gain_by_change: dict[str, Ratio]
    """The best over the best without that change."""


class _Gain(NamedTuple):
    """One arm's gain over another, and the rates of both in a typical round."""

    ratio: Ratio
    rate: float
    other_rate: float


def trials_to_confirm(standings: Standings) -> int:
    """Return the fewest trials that confirming the best and the promising changes takes."""
    arms = 0
    if standings.best:
        arms += 2  # the job itself, and the best
    if len(standings.best) > 1:
        arms += len(standings.best)  # the best without each change
    if standings.promising:
        arms += 1 + len(standings.promising)  # the best again, and the best with each of these
    return FIRST_ROUNDS * arms


class Confirmation:
    """Times a search's best and promising changes again, and moves those that show no gain to `rejected`."""

    def __init__(self, standings: Standings, bench: Bench) -> None:
        self._standings = standings
        self._dimensions = standings.dimensions
        self._bench = bench

    def confirm_best(self) -> Confirmed | None:
        """Time the best against the job, and against itself less each change. Return None if no change holds up.

        If some change does not matter, the weakest is dropped and the rest are confirmed again.
        """
        standings = self._standings
        stage = self._stage("confirm")
        while standings.best:
            confirmed = self._time_best(stage)
            if isinstance(confirmed, Note):
                standings.shrink_best({}, confirmed)
                return None
            gains = confirmed.gain_by_change
            weakest = min(gains, key=lambda name: (_matters(gains[name]), gains[name].value))
            if len(gains) > 1 and not _matters(gains[weakest]):
                standings.shrink_best(self._dimensions.without(standings.best, weakest), no_gain(gains[weakest]))
            elif _matters(confirmed.gain) and confirmed.gain.value >= LEAST_TOTAL_GAIN:
                return confirmed
            else:
                standings.shrink_best({}, no_gain(confirmed.gain))
        return None

    def confirm_suggestions(self) -> dict[str, Ratio]:
        """Time each promising change on top of the best, and return the gains of those that matter."""
        standings = self._standings
        pairs: dict[str, tuple[Candidate, Candidate]] = {}
        arms: list[Candidate] = []
        for name, value in standings.promising.items():
            if name not in standings.best:
                base = standings.base_for(name)
                pairs[name] = (base, {**base, name: value})
                arms += pairs[name]

        stage = self._stage("suggest")
        rounds: list[Round] = []
        with contextlib.suppress(BudgetSpent):
            while arms and len(rounds) < FIRST_ROUNDS:
                rounds.append(self._round(arms, stage, len(rounds)))

        gains = {}
        for name, (base, changed) in pairs.items():
            gain = self._judge_suggestion(rounds, base, changed)
            if isinstance(gain, Note):
                standings.rejected[self._dimensions.choice(name, changed)] = gain
            else:
                gains[name] = gain
        return gains

    def _time_best(self, stage: str) -> Confirmed | Note:
        """Run rounds until each gain is clear, or no more may be run. Return the gains, or why there are none."""
        best = self._standings.best
        reduced = [self._dimensions.without(best, name) for name in best]
        arms: list[Candidate] = [{}, best, *reduced]
        others: list[Candidate] = [{}, *reduced]
        rounds: list[Round] = []
        with contextlib.suppress(BudgetSpent):
            while len(rounds) < MOST_ROUNDS:
                rounds.append(self._round(arms, stage, len(rounds)))
                if self._failure(rounds, arms):
                    break
                if len(rounds) == FIRST_ROUNDS and _are_clear(self._gains(rounds, best, others, _LOOKS)):
                    break
        why = self._failure(rounds, arms) or _too_few(rounds)
        if why:
            return why
        total, *by_change = self._gains(rounds, best, others, _LOOKS)
        gain_by_change = {name: gain.ratio for name, gain in zip(best, by_change, strict=True)}
        return Confirmed(total.other_rate, total.rate, total.ratio, gain_by_change)

    def _judge_suggestion(self, rounds: Sequence[Round], base: Candidate, changed: Candidate) -> Ratio | Note:
        """Return the gain of `changed` over `base`, or why it is not worth suggesting."""
        why = self._failure(rounds, [base, changed]) or _too_few(rounds)
        if why:
            return why
        (gain,) = self._gains(rounds, changed, [base], looks=1)
        return gain.ratio if _matters(gain.ratio) else no_gain(gain.ratio)

    def _stage(self, purpose: str) -> str:
        """Return a stage name made of `purpose` and the best candidate's id, so that another best is timed anew."""
        return f"{purpose}-{self._bench.space.point(self._standings.best).id[:6]}"

    def _round(self, arms: Iterable[Candidate], stage: str, number: int) -> Round:
        """Time each distinct candidate once, and return its rate or failure by its key."""
        distinct = {self._dimensions.key(arm): arm for arm in arms}
        rates = self._bench.run_round(list(distinct.values()), stage, number)
        return dict(zip(distinct, rates, strict=True))

    def _failure(self, rounds: Iterable[Round], arms: Sequence[Candidate]) -> Note | None:
        """Return the first failure of any of these arms, if there was one."""
        for rates in rounds:
            for arm in arms:
                rate = rates[self._dimensions.key(arm)]
                if isinstance(rate, Note):
                    return Note("tune.failed_when_confirmed", failure=rate)
        return None

    def _gains(self, rounds: Sequence[Round], arm: Candidate, others: Sequence[Candidate], looks: int) -> list[_Gain]:
        """Return an arm's gain over each of the others, from one fit that allows for the drift between rounds."""
        other_keys = [self._dimensions.key(other) for other in others]
        keys = list(dict.fromkeys([self._dimensions.key(arm), *other_keys]))
        rates = []
        for round_rates in rounds:
            rates += [round_rates[key] for key in keys]
        arm_numbers = np.tile(range(len(keys)), len(rounds))
        round_numbers = np.repeat(range(len(rounds)), len(keys)).astype(float)
        fit = ratios.fit(np.array(rates), arm_numbers, round_numbers, looks)

        # The fit gives each arm's ratio to the first one, which is the inverse of the first one's gain.
        positions = [keys.index(key) for key in other_keys]
        return [_Gain(_inverse(fit.ratios[at]), fit.throughputs[0], fit.throughputs[at]) for at in positions]


def _too_few(rounds: Sequence[Round]) -> Note | None:
    """Return a reason if the budget left fewer rounds than an interval takes."""
    return Note("tune.unconfirmed") if len(rounds) < 2 else None


def _inverse(ratio: Ratio) -> Ratio:
    return Ratio(1 / ratio.value, 1 / (ratio.high or ratio.value), 1 / (ratio.low or ratio.value))


def _matters(gain: Ratio) -> bool:
    """Tell whether a gain is large enough to be worth a change, and its interval lies above 1."""
    return gain.value >= LEAST_CHANGE_GAIN and (gain.low or 0) > 1


def _are_clear(gains: Iterable[_Gain]) -> bool:
    """Return whether each gain either matters or is too small to keep, so that no more rounds are needed."""
    return all(_matters(gain.ratio) or gain.ratio.value < LEAST_CHANGE_GAIN for gain in gains)
