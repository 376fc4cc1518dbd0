"""What there is to try on one point: the remedies that reach it, and the user's own lists."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.remedies.case import Case
from orchestrator.remedies.compute import MICRO_BATCH
from orchestrator.remedies.remedy import ALLOWABLE, Change, Remedy, changed
from orchestrator.remedies.table import REMEDIES
from orchestrator.spec.note import Note
from orchestrator.spec.point import GROUPS, Point
from orchestrator.spec.setting import Setting
from orchestrator.spec.tuning import PROVED, Survey
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.candidates import SUSPECT, Candidate, Dimension
from orchestrator.tuning.resets import Reset, resets_of
from orchestrator.tuning.survey import Diagnosis
from orchestrator.tuning.tuned import Rejected

_USERS_LIST_WEIGHT = 0.9 * SUSPECT
"""A list of the user's is tried right after the suspects."""


class Space:
    """The dimensions that can be searched for one job, and what a candidate among them changes in that job."""

    def __init__(
        self,
        case: Case,
        remedies: Iterable[Remedy],
        allow: Collection[str],
        shares: Mapping[str, float] | None = None,
        users_lists: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """Make a dimension of each of the user's lists, and of each remedy that applies, is safe and is allowed.

        `allow` has the side effects that a remedy may have, and `shares` each cause's fraction of the run's time.
        """
        self.case = case
        self.survey = case.survey or Survey()
        self._shares = shares or {}
        self._users_lists = users_lists or {}
        self.dimensions = [Dimension(key, values, _USERS_LIST_WEIGHT) for key, values in self._users_lists.items()]
        self.unsafe: list[Rejected] = []
        self.not_allowed: list[Rejected] = []
        """The remedies that `--allow` would add."""
        self._remedies: dict[str, Remedy] = {}
        for remedy in remedies:
            self._add(remedy, allow)

    @classmethod
    def of_sweep(cls, sweep: Sweep, point: Point, diagnosis: Diagnosis, allow: Collection[str]) -> "Space":
        """Return the space of `tune`: all remedies, the job's settings, and the other values of the user's lists."""
        users_lists = {}
        for group in GROUPS:
            for name, values in getattr(sweep, group).items():
                if len(values) > 1 and name in getattr(point, group):
                    users_lists[f"{group}.{name}"] = values[1:]
        space = cls(diagnosis.case(point), REMEDIES.values(), allow, diagnosis.shares, users_lists)
        taken = [dimension.name.removeprefix("env.") for dimension in space.dimensions]
        taken += [rejected.name for rejected in (*space.unsafe, *space.not_allowed)]
        for reset in resets_of(diagnosis.survey.settings, taken):
            space._add(reset, allow)
        return space

    def remedy(self, name: str) -> Remedy | None:
        """Return the remedy behind a dimension, or None if it is a list of the user's."""
        return None if name in self._users_lists else self._remedies[name]

    def remedies_in(self, candidate: Candidate) -> list[Remedy]:
        return [self._remedies[name] for name in candidate if name not in self._users_lists]

    def setting(self, name: str) -> Setting | None:
        """Return the setting of the job's that a dimension resets, or None if it is another change."""
        remedy = self.remedy(name)
        return remedy.setting if isinstance(remedy, Reset) else None

    def must_keep_results(self, name: str) -> bool:
        """Return whether this dimension is a remedy with no side effect, so that a seeded run must end the same."""
        remedy = self.remedy(name)
        return remedy is not None and not remedy.changes

    def change(self, name: str, value: Any) -> Change:
        """Return the sweep keys or code edits that set one dimension to `value`."""
        remedy = self.remedy(name)
        if not remedy:
            return Change(name, value, keys={name: value})
        change = remedy.change(self.case, value)
        assert change  # Only values that reach the job are in a dimension.
        return change

    def changes(self, candidate: Candidate) -> list[Change]:
        """Return the sweep keys or code edits for each of a candidate's values."""
        changes = {name: self.change(name, value) for name, value in candidate.items()}
        for remedy in self.remedies_in(candidate):
            if remedy.needs:
                changes[remedy.name] = self._where_met(remedy.needs, changes[remedy.name], changes.get(remedy.needs))
        return list(changes.values())

    def point(self, candidate: Candidate) -> Point:
        """Return the point under which a candidate's trials are run and stored."""
        return changed(self.case.point, self.changes(candidate))

    def accumulation(self, candidate: Candidate, counted: int) -> int:
        """Return how many micro-batches make a candidate's step, given how many were counted in the job's own."""
        if MICRO_BATCH in candidate:
            return int(self.case.micro_batches.samples_per_step // candidate[MICRO_BATCH])
        return counted * self.point(candidate).grad_accumulation // self.case.point.grad_accumulation

    def _add(self, remedy: Remedy, allow: Collection[str]) -> None:
        """Make a dimension of a remedy, if it reaches the job, is safe and is allowed."""
        self._remedies[remedy.name] = remedy
        offered = remedy.offers(self.case)
        if isinstance(offered, str):
            self.unsafe.append(Rejected(remedy.name, None, Note("tune.not_safe", obstacle=offered)))
            return
        changes = self._reaching(remedy, offered)
        # A key that the user lists is searched over the user's values alone.
        values = [change.value for change in changes if self._users_lists.keys().isdisjoint(change.keys)]
        if not values:
            return
        needs = self._unmet_need(remedy)
        if needs and needs not in (dimension.name for dimension in self.dimensions):
            return
        if remedy.changes is None or remedy.changes in allow:
            proved = all(change.finding == PROVED for change in changes)
            self.dimensions.append(Dimension(remedy.name, values, self._weight(remedy), needs, proved))
        elif remedy.changes in ALLOWABLE:
            self.not_allowed.append(Rejected(remedy.name, None, Note("tune.not_allowed", kind=remedy.changes)))

    def _reaching(self, remedy: Remedy, values: Iterable[Any]) -> list[Change]:
        """Return a change for each value that can be applied to the job. Code edits need a survey."""
        changes = [remedy.change(self.case, value) for value in values]
        return [change for change in changes if change and (self.case.survey or not change.edits)]

    def _unmet_need(self, remedy: Remedy) -> str | None:
        """Return the remedy that this one needs, unless the job has that setting already."""
        if remedy.needs and any(built.facts.get(remedy.needs) for built in self.case.built(remedy.about)):
            return None
        return remedy.needs

    def _weight(self, remedy: Remedy) -> float:
        """Return a remedy's priority: its costliest cause's fraction of the run, below `SUSPECT` for a long shot."""
        if isinstance(remedy, Reset):
            return remedy.setting.suspicion
        share = max((self._shares.get(cause, 0) for cause in remedy.causes), default=0)
        if remedy.long_shot:  # It must never be a suspect.
            return min(share, SUSPECT) / 2
        return share

    def _where_met(self, needs: str, change: Change, needed: Change | None) -> Change:
        """Return `change` without its edits to loaders that lack the setting `needs`, such as `num_workers`.

        `needed` is the candidate's own change to that setting, if it has one.
        """
        if needed and needed.keys:  # A key reaches all of them.
            return change
        meeting = {loader.number for loader in self.case.built("loader") if loader.facts.get(needs)}
        if needed:
            meeting |= {edit.number for edit in needed.edits}
        edits = [edit for edit in change.edits if edit.kind != "loader" or edit.number in meeting]
        return replace(change, edits=tuple(edits))
