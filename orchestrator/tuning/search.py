"""The search for the changes that speed a job up."""

import contextlib
from collections.abc import Iterable

from orchestrator.runner.dispatcher import BudgetSpent
from orchestrator.spec.note import Note
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.candidates import Candidate, Choice, Dimension, Dimensions
from orchestrator.tuning.confirmation import trials_to_confirm
from orchestrator.tuning.guessing import Guesser
from orchestrator.tuning.screening import Screening
from orchestrator.tuning.standings import Standings

GUESSES_PER_DIMENSION = 10
PATIENCE = 6
"""The search ends when so many of Optuna's guesses in a row have gained nothing."""


class Search:
    """A hill climb from the job as it is, in three phases:

    1. The first guess has the likeliest value of every suspect at once. Most jobs need no more.
    2. Each value of each dimension is tried alone, on top of the best so far. After every gain this begins again,
       since one fault can hide another.
    3. Optuna guesses combinations, to find changes that pay only together.

    A candidate becomes the best if it is faster, once the changes that add nothing are taken out of it, and if a seeded
    run ends with the job's own results. A change that is not proved to leave training as it was never joins the best.
    It is timed on top of the best, and noted as promising.

    Every figure comes from the bench, which answers from stored trials where it can. So a second run takes the same
    path at no cost, and goes on from where the first one stopped.
    """

    def __init__(self, dimensions: Iterable[Dimension], bench: Bench, seed: int = 0) -> None:
        self._dimensions = Dimensions(dimensions)
        self._bench = bench
        self._seed = seed
        self._standings = Standings(self._dimensions)
        self._screening = Screening(self._dimensions, bench)
        self._banned: set[Choice] = set()
        """The values that made a trial fail, or changed the results. They are never tried again."""
        self._tried_on_best: set[Choice] = set()

    def run(self) -> Standings:
        """Search until nothing more is gained, or until only the time to confirm the best is left."""
        with contextlib.suppress(BudgetSpent):
            self._try_suspects_together()
            self._try_each_alone()
            self._try_combinations()
            self._standings.finished = True
        return self._standings

    def _try_suspects_together(self) -> None:
        """Try one candidate with the likeliest value of every proved remedy whose cause costs at least `SUSPECT`."""
        suspects = [dimension for dimension in self._dimensions if dimension.is_suspect and dimension.proved]
        self._challenge_best({dimension.name: dimension.values[0] for dimension in suspects})

    def _try_each_alone(self) -> None:
        """Try every value that has not been tried on the present best: suspects first, and likelier values first."""
        in_order = sorted(
            self._dimensions.choices(),
            key=lambda choice: (not self._dimensions[choice.name].is_suspect, choice.position),
        )
        while True:
            passed_over = self._tried_on_best | self._banned
            choice = next((choice for choice in in_order if choice not in passed_over), None)
            if choice is None:
                return
            self._tried_on_best.add(choice)
            candidate = {**self._standings.base_for(choice.name), choice.name: self._dimensions.value(choice)}
            if all(self._standings.is_proved(name) for name in candidate):
                self._challenge_best(candidate, choice)
            elif choice.name not in self._standings.promising:
                self._try_unproved(candidate, choice)

    def _try_combinations(self) -> None:
        """Try Optuna's guesses, until `PATIENCE` new ones in a row gain nothing or the guesses run out."""
        guesser = Guesser(self._dimensions, self._screening, self._seed)
        proved_count = sum(dimension.proved for dimension in self._dimensions)
        misses = 0
        for _ in range(GUESSES_PER_DIMENSION * proved_count):
            candidate = self._usable(guesser.guess())
            if guesser.was_tried(self._dimensions.key(candidate)):
                continue
            if self._challenge_best(candidate):
                misses = 0
            else:
                misses += 1
            self._try_each_alone()
            if misses == PATIENCE:
                return

    def _usable(self, guess: Iterable[Choice]) -> Candidate:
        """Return a guess as a candidate, without the changes that may not join the best."""
        allowed = [choice for choice in guess if choice not in self._banned and self._standings.is_proved(choice.name)]
        return self._dimensions.pruned({choice.name: self._dimensions.value(choice) for choice in allowed})

    def _try_unproved(self, candidate: Candidate, choice: Choice) -> None:
        """Note an unproved change as promising if it is faster, and is not seen to change the results."""
        if not self._is_faster(candidate, self._standings.base_for(choice.name), choice):
            return
        check = self._bench.check(candidate)
        if check.verdict == "failed":
            self._reject(choice, check.why, ban=True)
        else:
            self._standings.promising[choice.name] = candidate[choice.name]

    def _challenge_best(self, candidate: Candidate, tested: Choice | None = None) -> bool:
        """Make a candidate the best if it is faster and keeps the results, and return whether it became the best.

        `tested` is the one change that the candidate is meant to test, if there is one. It is blamed for a failure.
        """
        best = self._standings.best
        candidate = self._dimensions.pruned(candidate)
        if self._dimensions.key(candidate) == self._dimensions.key(best):
            return False
        if not self._is_faster(candidate, best, tested):
            return False
        candidate, needless = self._drop_needless(candidate, tested)
        if self._screening.why_not_faster(candidate, best):
            return False
        if not self._keeps_results(candidate, tested):
            return False
        self._standings.best = candidate
        self._tried_on_best = needless
        return True

    def _is_faster(self, candidate: Candidate, than: Candidate, tested: Choice | None) -> bool:
        """Time a candidate against another, and reject the tested change if it is not faster.

        This raises `BudgetSpent` if the trial would use up the time that the confirmation needs.
        """
        reserved = trials_to_confirm(self._standings)
        if not self._bench.affords(candidate, reserved):
            raise BudgetSpent
        why = self._screening.why_not_faster(candidate, than)
        if why:
            self._reject(tested, why, ban=self._screening.has_failed(candidate))
        return not why

    def _drop_needless(self, candidate: Candidate, tested: Choice | None) -> tuple[Candidate, set[Choice]]:
        """Take each new change out in turn, the lightest first, and leave it out if the candidate is as fast without.

        Return what remains, and the changes that were found needless.
        """
        needless = set()
        for name in sorted(candidate, key=lambda name: self._dimensions[name].weight):
            if name not in candidate or name in self._standings.best:
                continue
            choice = self._dimensions.choice(name, candidate)
            if choice == tested:
                continue
            fewer = self._dimensions.without(candidate, name)
            why = self._screening.why_not_faster(candidate, fewer)
            if why and not self._screening.has_failed(fewer):
                needless.add(choice)
                self._reject(choice, why)
                candidate = fewer
        return candidate, needless

    def _keeps_results(self, candidate: Candidate, tested: Choice | None) -> bool:
        """Return whether a candidate passes `Bench.check`. If it fails, ban `tested`.

        If the check is inconclusive, mark the candidate's new changes as promising but unchecked.
        """
        check = self._bench.check(candidate)
        if check.verdict == "failed":
            self._screening.failures[self._dimensions.key(candidate)] = check.why
            self._reject(tested, check.why, ban=True)
        elif check.verdict == "unproved":
            for name, value in candidate.items():
                if name not in self._standings.best:
                    self._standings.unchecked[name] = check.why
                    self._standings.promising[name] = value
        return check.verdict == "proved"

    def _reject(self, choice: Choice | None, why: Note, ban: bool = False) -> None:
        """Record why a value was rejected and, with `ban`, never try it again. Do nothing if `choice` is None."""
        if choice is None:  # A combination has no one change to blame.
            return
        self._standings.rejected[choice] = why
        if ban:
            self._banned.add(choice)
