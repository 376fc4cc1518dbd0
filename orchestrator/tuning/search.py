"""The search for the changes that speed a job up, and their confirmation.

It asks its bench for every figure, and the bench answers from stored trials where it can. So a second run takes the
same path at no cost, and goes on from where the first one stopped.

A change that is not proved right never joins the best. It is timed on top of the best, and becomes a suggestion.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import optuna

from orchestrator.analysis import ratios
from orchestrator.analysis.labels import with_interval
from orchestrator.analysis.ratios import Ratio
from orchestrator.spec.tuning import Finding

Candidate = Mapping[str, Any]
"""The values that differ from the job's own."""

SUSPECT = 0.08  # of the run: the remedies for a larger cost are all in the first guess
LEAST_SHARE, LEAST_GAIN = 1.03, 1.05  # of one change, and of all together
LEAST_NOISE = 0.015
PATIENCE = 6  # Optuna's guesses in a row that gain nothing
ROUNDS = (3, 6)
_UNCONFIRMED = "looked faster, but the budget ran out before that was confirmed"


class OutOfTime(Exception):
    """The budget allows no further trial."""


@dataclass(frozen=True)
class Dimension:
    name: str
    values: Sequence[Any]
    """The likeliest first."""
    weight: float = 0
    """The share of the run that goes to what it is a remedy for."""
    needs: str | None = None
    proved: bool = True


class Bench(Protocol):
    """A text in place of a rate says why there is none."""

    def rate(self, candidate: Candidate, repeat: int) -> float | str: ...

    def compare(self, candidate: Candidate) -> Finding:
        """Tell whether a seeded run gives the job's own results. It is `unproved` if there was nothing to compare."""

    def affords(self, candidate: Candidate, best: Candidate, suggestions: int) -> bool:
        """Tell whether trying it would leave the time to confirm the best and so many suggestions."""

    def afresh(self, arms: Sequence[Candidate], round_: int) -> Sequence[float | str]:
        """One round, with the changes patched in."""


class Search:
    def __init__(self, dimensions: Sequence[Dimension], bench: Bench, seed: int = 0) -> None:
        self.dimensions = {each.name: each for each in sorted(dimensions, key=lambda each: -each.weight)}
        self.best: Candidate = {}
        self.in_vain: dict[tuple[str, int], str] = {}
        """Why, by a dimension's name and the index of its value."""
        self.promising: dict[str, Any] = {}
        """The values that looked faster, but are not proved right."""
        self.unchecked: dict[str, str] = {}
        """By name, why a seeded run could not vouch for a change."""
        self.finished = False
        self._bench, self._seed = bench, seed
        self._rates: dict[tuple[int, ...], list[float]] = {}
        self._failed: dict[tuple[int, ...], str] = {}
        self._banned: set[tuple[str, int]] = set()
        self._tried_on_best: set[tuple[str, int]] = set()

    def run(self) -> None:
        with contextlib.suppress(OutOfTime):
            suspects = [each for each in self.dimensions.values() if each.weight >= SUSPECT]
            self._consider({each.name: each.values[0] for each in suspects if each.proved})
            self._one_at_a_time()
            self._optuna()
            self.finished = True

    def confirm(self) -> tuple[list[float], dict[str, Ratio], Ratio] | str:
        """The rates before and after, each change's share and the gain, or why there is none. `best` loses what does
        not matter. The best of many noisy trials is too good, so none of the search's is used."""
        while self.best:
            arms = [{}, self.best, *(self._without(self.best, name) for name in self.best)]
            distinct = list({self._key(arm): arm for arm in arms}.values())
            rounds: list[Sequence[Any]] = []
            with contextlib.suppress(OutOfTime):
                while len(rounds) < ROUNDS[-1] and not (
                    len(rounds) == ROUNDS[0] and self._clear(arms, distinct, rounds)
                ):
                    rounds.append(self._bench.afresh(distinct, len(rounds)))
                    if failure := next((each for each in rounds[-1] if isinstance(each, str)), None):
                        return self._give_up(f"failed when it was confirmed: {failure}")
            if len(rounds) < 2:
                return self._give_up(_UNCONFIRMED)
            rates, (gain, *shares) = self._gains(arms, distinct, rounds)
            name, weakest = min(
                zip(self.best, shares, strict=True), key=lambda pair: (_matters(pair[1]), pair[1].value)
            )
            if len(self.best) > 1 and not _matters(weakest):
                kept = self._without(self.best, name)
                self.in_vain |= {self._item(each, self.best): _no_gain(weakest) for each in self.best.keys() - kept}
                self.best = kept
            elif _matters(gain) and gain.value >= LEAST_GAIN:
                return rates, dict(zip(self.best, shares, strict=True)), gain
            else:
                return self._give_up(_no_gain(gain))
        return ""

    def confirm_suggestions(self) -> dict[str, Ratio]:
        """Time each promising change afresh on top of the best, and return the gains of those that matter."""
        promising = {name: value for name, value in self.promising.items() if name not in self.best}
        pairs = {name: (self._base_for(name), {**self._base_for(name), name: promising[name]}) for name in promising}
        arms = {self._key(arm): arm for pair in pairs.values() for arm in pair}
        rounds: list[dict[tuple[int, ...], Any]] = []
        with contextlib.suppress(OutOfTime):
            while arms and len(rounds) < ROUNDS[0]:
                rounds.append(dict(zip(arms, self._bench.afresh(list(arms.values()), len(rounds)), strict=True)))
        gains = {}
        for name, pair in pairs.items():
            rates = [[each[self._key(arm)] for arm in pair] for each in rounds]
            item = self._item(name, promising)
            if failure := next((rate for each in rates for rate in each if isinstance(rate, str)), None):
                self.in_vain[item] = f"failed when it was confirmed: {failure}"
            elif len(rounds) < 2:
                self.in_vain[item] = _UNCONFIRMED
            elif _matters(gain := self._gains(list(pair), list(pair), rates, looks=1)[1][0]):
                gains[name] = gain
            else:
                self.in_vain[item] = _no_gain(gain)
        return gains

    def _gains(
        self,
        arms: list[Candidate],
        distinct: list[Candidate],
        rounds: Sequence[Sequence[float]],
        looks: int = len(ROUNDS),
    ) -> tuple[list[float], list[Ratio]]:
        """Of the best over each other arm."""
        order = [1, 0, *range(2, len(distinct))]
        table = np.array(rounds)[:, order]
        fit = ratios.fit(
            table.ravel(),
            np.tile(range(len(order)), len(table)),
            np.repeat(range(len(table)), len(order)).astype(float),
            looks,
        )
        by_key = {self._key(distinct[index]): ratio for index, ratio in zip(order, fit.ratios, strict=True)}
        others = [by_key[self._key(arm)] for arm in (arms[0], *arms[2:])]
        inverted = [
            Ratio(1 / each.value, 1 / (each.high or each.value), 1 / (each.low or each.value)) for each in others
        ]
        return [fit.throughputs[1], fit.throughputs[0]], inverted

    def _clear(self, arms: list[Candidate], distinct: list[Candidate], rounds: list[Sequence[float]]) -> bool:
        return all(_matters(each) or each.value < LEAST_SHARE for each in self._gains(arms, distinct, rounds)[1])

    def _give_up(self, why: str) -> str:
        self.in_vain |= {self._item(name, self.best): why for name in self.best}
        self.best = {}
        return why

    def _one_at_a_time(self) -> None:
        """Again after each gain, since one fault can hide another."""
        items = [(name, n) for name, each in self.dimensions.items() for n in range(len(each.values))]
        items.sort(key=lambda item: (self.dimensions[item[0]].weight < SUSPECT, item[1]))
        while item := next((each for each in items if each not in self._tried_on_best | self._banned), None):
            self._tried_on_best.add(item)
            dimension = self.dimensions[item[0]]
            candidate = {**self._base_for(dimension.name), dimension.name: dimension.values[item[1]]}
            if all(map(self._is_proved, candidate)):
                self._consider(candidate, item)
            elif dimension.name not in self.promising:
                self._screen(candidate, item)

    def _is_proved(self, name: str) -> bool:
        return self.dimensions[name].proved and name not in self.unchecked

    def _base_for(self, name: str) -> Candidate:
        """Return the best, with what this dimension needs."""
        needs = self.dimensions[name].needs
        needed = {needs: self.promising.get(needs, self.dimensions[needs].values[0])} if needs else {}
        return {**needed, **self.best}

    def _screen(self, candidate: Candidate, item: tuple[str, int]) -> None:
        """Note an unproved change as promising if it is faster, and is not seen to change the results."""
        name = item[0]
        if not self._bench.affords(candidate, self.best, len(self.promising)):
            raise OutOfTime
        if why := self._not_faster(candidate, self._base_for(name)):
            self._blame(item, why, ban=self._key(candidate) in self._failed)
        elif (seeded := self._bench.compare(candidate)).verdict == "failed":
            self._blame(item, seeded.why, ban=True)
        else:
            self.promising[name] = candidate[name]

    def _optuna(self) -> None:
        """For changes that pay only together. It learns from every trial so far."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        choices: dict[str, Any] = {
            name: optuna.distributions.CategoricalDistribution(range(-1, len(each.values)))
            for name, each in self.dimensions.items()
            if each.proved
        }
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=self._seed, n_startup_trials=0)
        )
        told: set[tuple[int, ...]] = set()
        idle = 0
        for _ in range(10 * len(choices)):
            for key in [key for key in (*self._rates, *self._failed) if key not in told]:
                told.add(key)
                rate = 0 if key in self._failed else math.exp(np.mean(self._rates[key]))
                indices = dict(zip(self.dimensions, key, strict=True))
                if all(index < 0 for name, index in indices.items() if name not in choices):
                    params = {name: indices[name] for name in choices}
                    study.add_trial(optuna.trial.create_trial(params=params, distributions=choices, value=rate))
            asked = study.ask(choices)
            study.tell(asked, state=optuna.trial.TrialState.FAIL)  # It is added again, as it was really tried.
            picks = [item for item in asked.params.items() if item[1] >= 0 and item not in self._banned]
            picks = [item for item in picks if self._is_proved(item[0])]
            candidate = self._without({name: self.dimensions[name].values[index] for name, index in picks})
            if self._key(candidate) not in told:
                idle = 0 if self._consider(candidate) else idle + 1
                self._one_at_a_time()
            if idle == PATIENCE:
                return

    def _consider(self, candidate: Candidate, item: tuple[str, int] | None = None) -> bool:
        """Whether it, less what it does not need, is the new best. `item` answers for it."""
        candidate = self._without(candidate)
        if self._key(candidate) == self._key(self.best):
            return False
        if not self._bench.affords(candidate, self.best, len(self.promising)):
            raise OutOfTime
        if why := self._not_faster(candidate, self.best):
            self._blame(item, why, ban=self._key(candidate) in self._failed)
            return False
        needless = set()
        for name in sorted(candidate, key=lambda name: self.dimensions[name].weight):
            fewer = self._without(candidate, name)
            new = name in candidate and (item is None or self._item(name, candidate) != item) and name not in self.best
            if new and (why := self._not_faster(candidate, fewer)) and self._key(fewer) not in self._failed:
                needless.add(self._item(name, candidate))
                self._blame(self._item(name, candidate), why)
                candidate = fewer
        if self._not_faster(candidate, self.best):
            return False
        seeded = self._bench.compare(candidate)
        if seeded.verdict == "failed":
            self._failed[self._key(candidate)] = seeded.why
            self._blame(item, seeded.why, ban=True)
            return False
        if seeded.verdict == "unproved":
            added = {name: value for name, value in candidate.items() if name not in self.best}
            self.unchecked |= dict.fromkeys(added, seeded.why)
            self.promising |= added
            return False
        self.best, self._tried_on_best = candidate, needless
        return True

    def _blame(self, item: tuple[str, int] | None, why: str, ban: bool = False) -> None:
        if item:
            self.in_vain[item] = why
            self._banned |= {item} if ban else set()

    def _not_faster(self, candidate: Candidate, than: Candidate) -> str | None:
        """A gain that noise could have made is measured a second time."""
        for repeats in (1, 2):
            ours, base = self._logs(candidate, repeats), self._logs(than, repeats)
            if not (ours and base):
                return self._failed[self._key(than if ours else candidate)]
            gain, error = np.mean(ours) - np.mean(base), self._noise() * math.sqrt(1 / len(ours) + 1 / len(base))
            if gain < math.log(LEAST_SHARE) or gain > math.log(LEAST_SHARE) + 4 * error:
                break
        if gain > max(math.log(LEAST_SHARE), 1.5 * error):
            return None
        return _no_gain(Ratio(*(math.exp(gain + reach * error) for reach in (0, -2, 2))))

    def _logs(self, candidate: Candidate, repeats: int) -> list[float]:
        key = self._key(candidate)
        while key not in self._failed and len(self._rates.get(key, ())) < (repeats if candidate else max(2, repeats)):
            rate = self._bench.rate(candidate, len(self._rates.get(key, ())))
            if isinstance(rate, str):
                self._failed[key] = rate
            else:
                self._rates.setdefault(key, []).append(math.log(rate))
        return [] if key in self._failed else self._rates[key]

    def _noise(self) -> float:
        spreads = [np.var(logs, ddof=1) for logs in self._rates.values() if len(logs) > 1]
        return max(LEAST_NOISE, math.sqrt(np.mean(spreads)) if spreads else 0)

    def _without(self, candidate: Candidate, name: str | None = None) -> Candidate:
        """And without what then lacks its need."""
        kept = [each for each in self.dimensions.values() if each.name in candidate and each.name != name]
        return {each.name: candidate[each.name] for each in kept if each.needs in (None, *(one.name for one in kept))}

    def _item(self, name: str, candidate: Candidate) -> tuple[str, int]:
        return name, self.dimensions[name].values.index(candidate[name])

    def _key(self, candidate: Candidate) -> tuple[int, ...]:
        return tuple(self._item(name, candidate)[1] if name in candidate else -1 for name in self.dimensions)


def _matters(gain: Ratio) -> bool:
    return gain.value >= LEAST_SHARE and (gain.low or 0) > 1


def _no_gain(gain: Ratio) -> str:
    verdict = "slower" if (gain.high or 1) < 1 else "too small a gain" if (gain.low or 0) > 1 else "no gain"
    return f"{verdict}: {with_interval(gain.value, gain.low, gain.high)}"
