"""What there is to try on one point: the remedies that reach it, and the user's own lists."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from orchestrator.errors import InputError
from orchestrator.remedies.remedy import ALLOWABLE, Change
from orchestrator.remedies.table import REMEDIES
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.spec.point import GROUPS, Point
from orchestrator.spec.tuning import PROVED
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand
from orchestrator.tuning.search import SUSPECT, Candidate, Dimension
from orchestrator.tuning.survey import Diagnosis
from orchestrator.tuning.tuned import Rejected


def first_point(sweep: Sweep, dispatcher: Dispatcher) -> Point:
    """The job as it is: with the first value of each list that joins the search."""
    firsts = {group: {name: values[:1] for name, values in getattr(sweep, group).items()} for group in GROUPS}
    points = expand(sweep.model_copy(update=firsts), dispatcher.nodes)
    if sweep.workers == "auto":
        points = [point for point in points if point.workers == max(each.workers for each in points)]
    if len(points) > 1:
        names = (
            "workers",
            "workload",
            "backend",
            "device",
            "nodes",
            "model_size",
            "precision",
            "grad_accumulation",
            "tensor_parallel",
        )
        several = next((name for name in names if len({str(getattr(point, name)) for point in points}) > 1), None)
        raise InputError(
            f"tune works on one configuration, and {several or 'the batch or the CPUs'} has several values. Give one, "
            "or compare them with `orchestrator run`. Only lists under params, options and env join the search."
        )
    point = points[0]
    if point.max_batch:
        raise InputError(
            "tune holds the batch. Give the number that `orchestrator run` found for batch_per_worker: max."
        )
    if sweep.script and (point.workers, point.device, sweep.cpus_per_worker) == (1, "cpu", ("auto",)):
        point = replace(point, cpus_per_worker=max(node.cpus for node in dispatcher.nodes))  # as when the user runs it
    if why := dispatcher.obstacle(point):
        raise InputError(f"The job cannot be tuned here: {why}")
    return point


class Space:
    def __init__(self, sweep: Sweep, diagnosis: Diagnosis, point: Point, allow: Collection[str]) -> None:
        self.diagnosis, self.case = diagnosis, diagnosis.case(point)
        self.own = {
            f"{group}.{name}": values[1:]
            for group in GROUPS
            for name, values in getattr(sweep, group).items()
            if values[1:] and name in getattr(point, group)
        }
        """The user's lists, by their keys."""
        self.dimensions = [Dimension(key, values, 0.9 * SUSPECT) for key, values in self.own.items()]
        self.unsafe: list[Rejected] = []
        self.not_allowed: dict[str, list[str]] = {}
        for remedy in REMEDIES.values():
            offered = remedy.offers(self.case)
            if isinstance(offered, str):
                self.unsafe.append(Rejected(remedy.name, None, f"not safe: {offered}"))
                continue
            changes = [remedy.change(self.case, value) for value in offered]
            values = [change.value for change in changes if change and self.own.keys().isdisjoint(change.keys)]
            unmet = remedy.needs and not any(each.facts.get(remedy.needs) for each in self.case.built(remedy.about))
            if not values or (unmet and all(each.name != remedy.needs for each in self.dimensions)):
                continue
            if remedy.changes in (None, *allow):
                weight = max(diagnosis.shares.get(cause, 0) for cause in remedy.causes)
                weight = min(weight, SUSPECT) / 2 if remedy.long_shot else weight
                proved = all(change.finding == PROVED for change in changes if change)
                self.dimensions.append(Dimension(remedy.name, values, weight, remedy.needs if unmet else None, proved))
            elif remedy.changes in ALLOWABLE:
                self.not_allowed.setdefault(str(remedy.changes), []).append(remedy.name)

    def changes(self, candidate: Candidate) -> list[Change]:
        found = {name: self._change(name, value) for name, value in candidate.items()}
        for name, change in found.items():
            if name in REMEDIES and (needs := REMEDIES[name].needs):  # One loader may have workers, and another none.
                given = {edit.number for edit in found[needs].edits} if needs in found else set()
                given |= {each.number for each in self.case.built("loader") if each.facts.get(needs)}
                kept = (
                    edit
                    for edit in change.edits
                    if edit.kind != "loader" or edit.number in given or (needs in found and found[needs].keys)
                )
                found[name] = replace(change, edits=tuple(kept))
        return list(found.values())

    def must_keep_results(self, name: str) -> bool:
        return name not in self.own and not REMEDIES[name].changes

    def _change(self, name: str, value: Any) -> Change:
        change = Change(name, value, {name: value}) if name in self.own else REMEDIES[name].change(self.case, value)
        assert change
        return change
