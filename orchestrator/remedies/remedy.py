"""A remedy: when it applies, what it changes, and by which route it reaches a job."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from orchestrator.frameworks import FRAMEWORKS
from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import Condition
from orchestrator.remedies.edits import edit_for, filled, is_built_by_a_trainer, lines_to_add
from orchestrator.spec.causes import CAUSES
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import PROVED, Built, Edit, Finding, Survey, worst

Facts = Mapping[str, Any]
"""What the survey saw of one object: its plain arguments, and what was observed of it."""
Keys = Callable[[Point, Any], dict[str, Any]]
"""Returns the sweep keys that give a point a remedy's value."""

SideEffect = Literal["numerics", "batch", "global_batch", "hardware"]
"""What a remedy may change beside the speed: the rounding, the micro-batch, the global batch, or the machines."""
SIDE_EFFECTS = get_args(SideEffect)
ALLOWABLE = ("numerics", "batch")
"""The side effects that `tune --allow` can accept."""
_FIX_NAMES = {"num_workers": "loader_workers", "num_threads": "thread_limits", "bucket_cap_mb": "bucket_size"}
"""Three remedies have another name among a point's `fixes`. Both names are documented and stored, so both stay."""


@dataclass(frozen=True)
class Change:
    """A remedy with one value, as it reaches one job: as keys of the sweep, or as edits to the code."""

    name: str
    value: Any
    keys: dict[str, Any] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()
    finding: Finding = PROVED
    """Whether the remedy's condition holds. Only a change that is proved may be patched in."""


@dataclass(frozen=True)
class Remedy:
    """One way to take a cost away. `run` advises it, and `try_fixes` and `tune` measure it."""

    name: str
    causes: tuple[str, ...]
    """The names, in `spec.causes`, of the costs that it lessens."""
    advice: str
    """A sentence for the user, in which `{value}` stands for the value."""
    about: str = "point"
    """The kind of object whose facts decide whether it applies."""
    values: Callable[[Facts, Case], Sequence[Any] | str] = lambda facts, case: [True]
    """Returns the values to try on one such object, the likeliest first, or a text that says why none is safe."""
    routes: Sequence[Edit | Keys] = ()
    """The ways to give a job the value. The first that reaches the job is taken. With none, it is advice alone."""
    changes: SideEffect | None = None
    """Its side effect. `tune` tries it only if that is allowable, and the user allows it."""
    long_shot: bool = False
    """It seldom takes away much of its cause, so it is left out of the first guess."""
    slow_to_start: bool = False
    """It may lengthen start-up by far, so a trial that takes long has not hung."""
    needs: str | None = None
    """A remedy without which it does nothing, unless the job has that setting already."""
    by_hand: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By framework: the lines to write, where no route has them."""
    condition: Condition = field(default_factory=lambda: Condition(""))
    """When it leaves training as it was. A remedy that states none is never patched in."""

    def __post_init__(self) -> None:
        for cause in self.causes:
            if cause not in CAUSES:
                raise ValueError(f"The remedy {self.name} names the cause {cause!r}, which is not in spec/causes.py.")

    @property
    def fix(self) -> str:
        """The remedy's name among a point's `fixes`, and in `fixes.parquet`."""
        return _FIX_NAMES.get(self.name, self.name)

    def offers(self, case: Case) -> list[Any] | str:
        """Return the values to try on a job, likeliest first, or a string that says why none is safe.

        The list is empty if the remedy does not apply.
        """
        values: list[Any] = []
        obstacles = []
        for built in case.built(self.about):
            answer = self._values_for(case, built)
            if isinstance(answer, str):
                obstacles.append(answer)
            else:
                values += answer
        if not values:
            return obstacles[0] if obstacles else []
        finding = self._finding_for_all(case)
        if finding.verdict == "failed":
            return finding.why
        return list(dict.fromkeys(values))

    def change(self, case: Case, value: Any) -> Change | None:
        """Return the sweep keys or code edits that set `value`, by the first of `routes` that works, or None."""
        for route in self.routes:
            if callable(route):
                keys = route(case.point, value)
                if case.takes(keys):
                    return Change(self.name, value, keys, finding=self._finding_for_all(case))
                continue
            edits = self.edits(case, value, route.kind)
            if edits and route.kind == self.about:
                return self._change_object_by_object(case, value, edits)
            if edits:
                return Change(self.name, value, edits=edits, finding=self._finding_for_all(case))
        return None

    def edits(self, case: Case, value: Any, kind: str) -> tuple[Edit, ...]:
        """Return the code edits that set `value` on the job's objects of one kind, such as "loader"."""
        if is_built_by_a_trainer(case, kind):
            return ()
        templates = [template for template in self._edit_routes(case) if template.kind == kind]
        edits = []
        for built in case.built(kind):
            if kind != self.about or self._suits(case, built, value):
                edits += [edit_for(template, built, case, value) for template in templates]
        return tuple(edits)

    def lines(self, case: Case, value: Any) -> tuple[str, ...]:
        """Return the lines of code that a user would add to a plain training loop to set `value`."""
        for template in self._edit_routes(case):
            if case.built(template.kind) or template.kind == self.about:
                return tuple(lines_to_add(filled(template, {"syncs": 0}, case, value)))
        return tuple(line.format(value=value) for line in self.by_hand.get(case.framework, ()))

    def _edit_routes(self, case: Case) -> list[Edit]:
        """Return the routes that edit code, without those that would import another framework into the job."""
        edits = [route for route in self.routes if isinstance(route, Edit)]
        others = FRAMEWORKS.keys() - {case.framework}
        return [edit for edit in edits if not any(name in edit.imports for name in others)]

    def _values_for(self, case: Case, built: Built) -> Sequence[Any] | str:
        """Return the values to try on one object, or why none is safe."""
        values = self.values(built.facts, case)
        finding = self._finding_for(case, built)
        if values and finding.verdict == "failed":
            return finding.why
        return values

    def _suits(self, case: Case, built: Built, value: Any) -> bool:
        """Return whether `value` is among the safe values to try on this object."""
        values = self._values_for(case, built)
        return not isinstance(values, str) and value in values

    def _change_object_by_object(self, case: Case, value: Any, edits: Sequence[Edit]) -> Change:
        """Return a change that edits each object separately.

        Among loaders, the one that feeds training decides the finding. Another is edited only if it is as safe.
        """
        by_number = {built.number: built for built in case.built(self.about)}
        edited = [by_number[edit.number] for edit in edits]
        deciding = [built for built in edited if built.facts.get("trains")] or edited
        finding = worst(self._finding_for(case, built) for built in deciding)
        as_safe = [
            edit
            for edit, built in zip(edits, edited, strict=True)
            if self._finding_for(case, built).severity <= finding.severity
        ]
        return Change(self.name, value, edits=tuple(as_safe), finding=finding)

    def _finding_for(self, case: Case, built: Built) -> Finding:
        return self.condition.check(case.survey or Survey(), built)

    def _finding_for_all(self, case: Case) -> Finding:
        """Return the worst finding of the remedy's condition over all the objects that it would change."""
        findings = []
        for built in case.built(self.about):
            finding = self._finding_for(case, built)
            if self.about == "loader" and not built.facts.get("trains") and finding != PROVED:
                # Where only validation's loader fails, the user can still change training's.
                finding = replace(finding, verdict="unproved")
            findings.append(finding)
        return worst(findings)


def changed(point: Point, changes: Iterable[Change]) -> Point:
    """Return the point with these changes' sweep keys set and their remedies recorded. No code edit is applied."""
    for change in changes:
        settings: dict[str, Any] = {}
        if "." not in change.name:  # A name such as `env.NCCL_ALGO` is a sweep key, which the point records anyway.
            settings["remedies"] = point.remedies | {change.name: change.value}
        for key, value in change.keys.items():
            group, dot, name = key.partition(".")
            if dot:
                settings[group] = settings.get(group, getattr(point, group)) | {name: value}
            else:
                settings[key] = value
        point = point.changed(**settings)
    return point
