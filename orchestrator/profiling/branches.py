"""Follows the branches of the training loop during a profile, and makes the rare ones run.

`probe/rare_work.py` compiles the user's tests into calls of `due` and `tested`. Work that a counter brings round is not
waited for. Between two steps the ranks agree on one modulus, and each of its tests then holds once, on every rank that
reaches it. The ranks therefore take the branch together, as they would at its real turn, and its collectives meet.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.profiling.counters import Counter, Epochs, Mark
from orchestrator.profiling.timeline import FIRST_STEPS
from orchestrator.spec.profile import RankProfile, Schedule
from orchestrator.spec.recurring import Branch
from orchestrator.trial.frames import short_name

LEAST_PERIOD = 4
"""Work that comes round in fewer steps is part of the usual step."""
SIGHTINGS = 2
"""A branch is made to run until it has run so often, since its first run may also trace and import."""
MOST_COUNTERS = 200
NOT_AT_ALL, IF_TIME, SURELY = 0, 1, 2


class Offer(NamedTuple):
    """A counter that one rank could make come due. It travels between the ranks as JSON."""

    per_epoch: bool
    modulus: int
    wanted: int
    keys: Sequence[str]
    """Its own key, and then those of the counters whose branches it lies in."""


class Round(NamedTuple):
    """The counters that all ranks make come due next."""

    keys: set[str]
    causes: tuple[str, ...]
    """Those of them that it is for. The others only lead to these."""
    needed: bool
    """Whether the profile must wait for it."""


class Branches:
    """Notes one rank's tests as they are evaluated, and has those of the present round hold."""

    def __init__(self, profile: RankProfile, schedule: Schedule, folder: Path, spared: Collection[str] | None) -> None:
        """Files are named from `folder`. `spared` has the keys of the counters not to force, or is None for all."""
        self._profile = profile
        self._schedule = schedule
        self._folder = folder
        self._spared = spared
        self._counters: dict[tuple[Any, ...], Counter] = {}
        self._others: dict[tuple[Any, ...], Branch] = {}
        self._waiting: set[Counter] = set()
        self._round_began: int | None = None
        self._rounds: list[tuple[bool, int]] = []
        self._due_in_last: tuple[int, list[Counter]] = (0, [])
        self._epoch_starts: set[int] = set()
        self._steps_searched = 0

    # What the user's code calls

    def due(self, mark: tuple[Any, ...], value: int, modulus: int, remainder: int, left: int | None = None) -> bool:
        """Return whether `value % modulus == remainder`, or is to be taken so. Its loop has `left` turns to go."""
        step = len(self._profile.steps)
        is_due = value % modulus == remainder
        counter = self._counters.get((mark, modulus, remainder))  # One helper may serve several periods.
        if counter is None:
            if len(self._counters) >= MOST_COUNTERS:
                return is_due
            end = None if left is None else value + left
            known = Mark(*mark)
            key = f"{short_name(known.file, self._folder)}:{known.line}:{known.column}%{modulus}"
            counter = self._counters[mark, modulus, remainder] = Counter(known, key, modulus, remainder, end)
        if counter.read(step, value):
            self._new_value(counter, step, is_due)
        return is_due or counter.holds

    def tested(self, mark: tuple[Any, ...], held: bool) -> None:
        """Note the outcome of any other test."""
        step = len(self._profile.steps)
        branch = self._others.get(mark)
        if branch is None:
            known = Mark(*mark)
            if not step and known.form != "loop":  # It may belong to the set-up.
                return
            branch = self._others[mark] = Branch(known.file, known.line, known.form, known.test)
        if held and not branch.due:
            branch.due.append(step)

    def _new_value(self, counter: Counter, step: int, is_due: bool) -> None:
        if self._due_in_last[0] != step:
            self._due_in_last = (step, [])
        just_due = self._due_in_last[1]
        before = just_due if counter.inside is None else counter.inside
        counter.inside = [other for other in before if other is not counter and other in just_due]
        counter.same_as = [other for other in counter.inside if abs((other.value or 0) - (counter.value or 0)) <= 1]
        counted_epochs = self._profile.counted_epochs
        if counter.mark.counts == "epochs" and step > 1 and not counter.inside and counted_epochs[-1:] != [step]:
            counted_epochs.append(step)

        self._close_round(step)
        if counter in self._waiting:
            self._waiting.remove(counter)
            self._round_began = step
            counter.holds = not is_due
        if counter.holds:
            counter.forced.append(step)
        # What a counter brings round as it starts again belongs to the epoch.
        runs = counter.holds or (is_due and counter.value != counter.restart)
        if runs and counter.due[-1:] != [step]:
            counter.due.append(step)
            just_due.append(counter)

    def _close_round(self, step: int) -> None:
        """End a round that began before this step. Counters still waiting were passed over, as an `elif` would be.

        If they came due now, this rank would take a branch that the others have left behind.
        """
        began = self._round_began
        if began is None or step == began:
            return
        for counter in self._waiting:
            counter.due.append(began)
            counter.forced.append(began)
        self._waiting = set()
        self._round_began = None

    # What the profiler asks

    def offers(self) -> list[Offer]:
        """List the counters that are rare enough to be made to come due, with how much each still needs that."""
        epochs = self._epochs()
        rare = [(counter, counter.period(epochs) or 0) for counter in self._counters.values()]
        rare = [(counter, period) for counter, period in rare if period >= LEAST_PERIOD]
        with_epoch_work = {step for counter, _ in rare if counter.per_epoch(epochs) for step in counter.due}
        saw_bare_epoch = bool(set(epochs.starts) - with_epoch_work)
        offers = []
        for counter, period in rare:
            keys = _keys_outward(counter, epochs)
            per_epoch = counter.per_epoch(epochs)
            shared = {step for other, its_period in rare if its_period > 1.01 * period for step in other.due}
            wanted = self._wanted([step for step in counter.due if step not in shared])
            if self._rounds.count((per_epoch, counter.modulus)) >= SIGHTINGS or self._is_spared(keys):
                wanted = NOT_AT_ALL
            if per_epoch and not saw_bare_epoch:  # Its work could not be told from that of every epoch.
                wanted = NOT_AT_ALL
            offers.append(Offer(per_epoch, counter.modulus, wanted, keys))
        return offers

    def next_round(self, offers: Sequence[Offer]) -> Round | None:
        """Choose from all ranks' offers the modulus to force next. Every rank makes the same choice.

        Counters of steps come before those of epochs, and frequent before rare, so that a rare branch finds what a
        frequent one leaves for it, such as a validation loss.
        """
        wanted = [offer for offer in offers if offer.wanted]
        if not wanted:
            return None
        first = min(wanted, key=lambda offer: (offer.per_epoch, -offer.wanted, offer.modulus))
        alike = [offer for offer in offers if offer[:2] == first[:2]]
        self._rounds.append((first.per_epoch, first.modulus))
        keys = {key for offer in alike for key in offer.keys}
        causes = tuple(sorted({offer.keys[0] for offer in alike}))
        return Round(keys, causes, needed=first.wanted == SURELY or not first.per_epoch)

    def force(self, keys: Collection[str]) -> None:
        """Make these counters come due at their next value, and no others."""
        self._waiting = {counter for counter in self._counters.values() if counter.key in keys}
        self._round_began = None

    def is_waiting(self) -> bool:
        """Return whether a counter of the present round has yet to be read."""
        self._close_round(len(self._profile.steps))
        return bool(self._waiting)

    def has_untaken(self) -> bool:
        """Return whether a branch that holds work, and cannot be forced, has yet to run."""
        return any(not branch.due for branch in self._others.values())

    @property
    def forced_steps(self) -> set[int]:
        return {step for counter in self._counters.values() for step in counter.forced}

    def explained_steps(self) -> set[int]:
        """Return the steps in which a counter that has a period came due, rarely enough to stand out."""
        epochs = self._epochs()
        rare = [counter for counter in self._counters.values() if (counter.period(epochs) or 0) >= LEAST_PERIOD]
        return {step for counter in rare for step in counter.due}

    def forced_now(self) -> list[Counter]:
        """Return the counters that were made to come due in the step under way, unless that step ends an epoch.

        A loop that is left just then is left because of them. Counters of epochs are returned in either case.
        """
        step = len(self._profile.steps)
        forced = [counter for counter in self._counters.values() if counter.forced[-1:] == [step]]
        if not forced:
            return []
        epochs = self._epochs()
        epoch_steps = epochs.true_steps and epochs.true_steps / epochs.stretch
        if epoch_steps and step - max(epochs.starts, default=0) >= epoch_steps - 1:
            return [counter for counter in forced if counter.mark.counts == "epochs" or counter.per_epoch(epochs)]
        return forced

    def closed(self, script_ended: bool) -> list[Branch]:
        """Return every branch that was met. If the script has ended, those too rare for its run have no period."""
        epochs = self._epochs()
        if script_ended:
            epochs = epochs._replace(starts={*epochs.starts, len(self._profile.steps)})
        run_steps = len(self._profile.steps) * epochs.stretch if script_ended else sys.maxsize
        branches = list(self._others.values())
        for counter in self._counters.values():
            mark = counter.mark
            period = counter.period(epochs)
            came_round = set(counter.due) - set(counter.forced) - {0}
            if period and period > run_steps and not came_round and not self.forced_now():
                period = None
            branch = Branch(mark.file, mark.line, mark.form, mark.test, counter.due, counter.forced, period)
            branch.modulus = counter.modulus
            branch.per_epoch = counter.per_epoch(epochs)
            branch.spared = self._is_spared(_keys_outward(counter, epochs))
            branches.append(branch)
        return branches

    def _is_spared(self, keys: Sequence[str]) -> bool:
        return self._spared is None or any(key in self._spared for key in keys)

    def _wanted(self, due: Sequence[int]) -> int:
        steps = self._profile.steps
        sightings = [steps[index] for index in due if FIRST_STEPS <= index < len(steps)]
        if not sightings:
            return SURELY
        is_long = sightings[0].wall_s > self._schedule.seconds / 2
        return NOT_AT_ALL if is_long or len(sightings) >= SIGHTINGS else IF_TIME

    def _epochs(self) -> Epochs:
        steps = self._profile.steps
        self._epoch_starts |= {index for index in range(self._steps_searched, len(steps)) if steps[index].new_epoch}
        self._steps_searched = len(steps)
        true_steps = self._profile.epoch_steps
        starts = self._epoch_starts - {0}
        if not starts and not true_steps:
            starts = set(self._profile.counted_epochs)
        seen_steps = max(starts) / len(starts) if starts else None
        stretch = max(1.0, true_steps / (seen_steps or self._schedule.epoch_steps)) if true_steps else 1.0
        return Epochs(starts, true_steps or seen_steps, stretch if stretch > 1.1 else 1.0)


def _keys_outward(counter: Counter, epochs: Epochs) -> list[str]:
    outer = counter.outer(epochs)
    return [counter.key, *(_keys_outward(outer, epochs) if outer else ())]
