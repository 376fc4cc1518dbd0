"""A remedy: when it applies, what it changes, and by which route it reaches a job."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from orchestrator.backends import BACKENDS
from orchestrator.remedies.conditions import Condition
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import PROVED, Built, Edit, Finding, Survey, worst
from orchestrator.workloads import WORKLOADS

Facts = Mapping[str, Any]
Keys = Callable[[Point, Any], dict[str, Any]]
"""The sweep keys that give a point a remedy's value."""

ALLOWABLE = ("numerics", "batch")
_JOB_REFERENCE = re.compile(r"[\w-]+|(?!.*\.py\s).+\.py:\w+|[\w.]+:\w+")
_TRAINERS_OWN = {"hugging_face": ("loader", "ddp", "optimizer", "model", "accumulation"), "lightning": ("ddp", "model")}
"""What a trainer builds itself, so that only its arguments can change it."""
_RENAMED = {"broadcast_buffers": "forward_sync_buffers"}
"""Arguments that have a successor, which is written where the installed version takes it."""
_CALLS = {
    "loader": "DataLoader(..., {})",
    "ddp": "DistributedDataParallel(..., {})",
    "fsdp1": "FullyShardedDataParallel(..., {})",
    "fsdp2": "fully_shard(..., {})",
    "optimizer": "torch.optim.AdamW(..., {})  # or your own optimizer",
    "threads": "torch.set_num_threads({code})",
    "hugging_face": "TrainingArguments(..., {})",
    "lightning": "Trainer(..., {})",
    "lightning_ddp": "Trainer(..., strategy=DDPStrategy({}))",
    "compile": "model.compile(..., {})",
    "fit": "model.fit({code}, ...)",
    "keras_job": "KerasJob(..., {})",
}


@dataclass(frozen=True)
class Case:
    """A point, and what is known of its job. With no survey, the usual objects are presumed."""

    point: Point
    survey: Survey | None = None
    precision: str = "fp32"
    step_time_s: float = 1

    @property
    def gpu(self) -> bool:
        return self.point.device == "gpu"

    @property
    def is_job(self) -> bool:
        return bool(_JOB_REFERENCE.fullmatch(self.point.workload))

    @property
    def micro_batches(self) -> tuple[int, int]:
        """Their size, or 0 if that is not ours to set, and how many make a step."""
        for trainer in self.built("hugging_face"):
            return trainer.facts["per_device_train_batch_size"], trainer.facts["gradient_accumulation_steps"]
        return self.point.batch_per_worker, self.point.grad_accumulation

    def built(self, kind: str) -> list[Built]:
        if kind == "point":
            return [Built(kind, 0, facts={"is_job": self.is_job})]
        if self.survey:
            return [each for each in self.survey.of(kind) if not each.facts.get("unread")]
        usual = {"torch-ddp": ("loader", "ddp", "setup"), "torch-fsdp": ("loader", "fsdp2", "setup")}
        return [Built(kind, 0)] if kind in usual.get(self.point.backend, ("fit", "setup")) else []

    def param(self, name: str) -> Any:
        defaults = WORKLOADS[self.point.workload].params if self.point.workload in WORKLOADS else {}
        return (defaults | self.point.params).get(name)

    def takes(self, keys: Mapping[str, Any]) -> bool:
        """Whether these sweep keys would reach the job. A script gets only its placeholders, and its surroundings."""
        used = {name.removeprefix("params.") for name in re.findall(r"\{([\w.-]+)\}", self.point.workload)}

        def reaches(key: str) -> bool:
            group, _, name = key.partition(".")
            if group == "options":
                return self.is_job and name in BACKENDS[self.point.backend].options
            if group == "params":
                return isinstance(self.param(name), int) and (self.is_job or name in used)
            if key == "global_batch" and self.point.auto_accumulation:
                return self.is_job or "grad_accumulation" in used
            if key in ("batch_per_worker", "global_batch"):
                return self.is_job or not used.isdisjoint({"batch_per_worker", "global_batch"})
            return self.is_job or key in used or key not in ("grad_accumulation", "precision")

        return bool(keys) and all(map(reaches, keys))


@dataclass(frozen=True)
class Change:
    """A remedy with one value, as it reaches one job."""

    name: str
    value: Any
    keys: dict[str, Any] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()
    finding: Finding = PROVED
    """Only a change that is proved may be patched in."""


@dataclass(frozen=True)
class Remedy:
    name: str
    causes: tuple[str, ...]
    advice: str
    """With `{value}`."""
    about: str = "point"
    """The kind of object whose facts decide whether it applies."""
    values: Callable[[Facts, Case], Sequence[Any] | str] = lambda facts, case: [True]
    """What to try, the likeliest first, or why it is not safe."""
    routes: Sequence[Edit | Keys] = ()
    """The first that reaches the job is taken. With none, it is advice alone."""
    changes: Literal["numerics", "batch", "global_batch", "hardware"] | None = None
    """What else it changes. `tune` tries the first two if allowed, and never the others."""
    long_shot: bool = False
    """It seldom takes away much of its cause, so it is left out of the first guess."""
    needs: str | None = None
    """A remedy without which it does nothing, unless the job has that setting already."""
    by_hand: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By framework: the lines to write, where no route has them."""
    as_fix: str | None = None
    """Its name among a point's `fixes`, where that differs."""
    condition: Condition = field(default_factory=lambda: Condition(""))
    """A remedy that states none is never patched in."""

    @property
    def fix(self) -> str:
        return self.as_fix or self.name

    def offers(self, case: Case) -> list[Any] | str:
        """Return the values to try, or why none is safe."""
        answers = [self._values(case, built) for built in case.built(self.about)]
        values = [value for answer in answers if not isinstance(answer, str) for value in answer]
        unsafe = [answer for answer in answers if isinstance(answer, str)]
        if values and (finding := self._finding(case, None)).verdict == "failed":
            return finding.why
        return unsafe[0] if unsafe and not values else list(dict.fromkeys(values))

    def change(self, case: Case, value: Any) -> Change | None:
        """Return the change by the first route that reaches the job, or None if there is none."""
        for route in self.routes:
            if callable(route):
                if case.takes(keys := route(case.point, value)):
                    return Change(self.name, value, keys, finding=self._finding(case, None))
            elif edits := self.edits(case, value, route.kind):
                if route.kind != self.about:
                    return Change(self.name, value, edits=edits, finding=self._finding(case, None))
                return self._on_each(case, value, edits)
        return None

    def _on_each(self, case: Case, value: Any, edits: Sequence[Edit]) -> Change:
        """The loader that feeds training decides the finding. Another is changed too only if it is as safe."""
        objects = {built.number: built for built in case.built(self.about)}
        edited = [objects[edit.number] for edit in edits]
        deciding = [built for built in edited if built.facts.get("trains")] or edited
        finding = worst(self._finding(case, built) for built in deciding)
        kept = (edit for edit in edits if self._finding(case, objects[edit.number]).severity <= finding.severity)
        return Change(self.name, value, edits=tuple(kept), finding=finding)

    def _finding(self, case: Case, built: Built | None) -> Finding:
        """Settle the condition for one object, or with None for all that one setting would change together."""
        if built is None:
            every = case.built(self.about)
            findings = [self._finding(case, each) for each in every]
            if self.about == "loader":  # Where only validation's loader fails, the user can still change training's.
                findings = [
                    found if each.facts.get("trains") or found == PROVED else replace(found, verdict="unproved")
                    for each, found in zip(every, findings, strict=True)
                ]
            return worst(findings)
        return self.condition.check(case.survey or Survey(), built)

    def _values(self, case: Case, built: Built) -> Sequence[Any] | str:
        values, finding = self.values(built.facts, case), self._finding(case, built)
        return finding.why if values and finding.verdict == "failed" else values

    def lines(self, case: Case, value: Any) -> tuple[str, ...]:
        """As one would write it in a plain training loop."""
        edits = [each for each in self._in_framework(case) if case.built(each.kind) or each.kind == self.about]
        framework = BACKENDS[case.point.backend].framework
        if not edits:
            return tuple(line.format(value=value) for line in self.by_hand.get(framework, ()))
        return tuple(lines_to_add(replace(edits[0], code=_filled(edits[0], case, value, {"syncs": 0}))))

    def edits(self, case: Case, value: Any, kind: str) -> tuple[Edit, ...]:
        if any(kind in kinds and case.built(trainer) for trainer, kinds in _TRAINERS_OWN.items()):
            return ()

        def fits(built: Built) -> bool:
            values = self._values(case, built) if kind == self.about else [value]
            return not isinstance(values, str) and value in values

        return tuple(
            replace(
                route,
                code=_filled(route, case, value, built.facts),
                keyword=_keyword(route, built),
                number=built.number,
            )
            for built in filter(fits, case.built(kind))
            for route in self._in_framework(case)
            if route.kind == kind
        )

    def _in_framework(self, case: Case) -> list[Edit]:
        torch = BACKENDS[case.point.backend].framework == "torch"
        return [each for each in self.routes if isinstance(each, Edit) and (torch or "torch" not in each.imports)]


def _keyword(edit: Edit, built: Built) -> str | None:
    successor = _RENAMED.get(edit.keyword or "")
    return successor if successor in built.facts else edit.keyword


def _filled(edit: Edit, case: Case, value: Any, facts: Facts) -> str:
    batch, steps = case.micro_batches
    known = {"value": value, "device": "cuda" if case.gpu else "cpu", "model": "{model}", "old": "{old}"}
    return edit.code.format_map(
        {**facts, **known, "steps": batch * steps // value if type(value) is int and value else 0}
    )


def changed(point: Point, changes: Iterable[Change]) -> Point:
    """The point that has these changes. Their edits go to its trials separately."""
    for change in changes:
        settings: dict[str, Any] = (
            {} if "." in change.name else {"remedies": point.remedies | {change.name: change.value}}
        )
        for key, value in change.keys.items():
            group, dot, name = key.partition(".")
            settings[group] = settings.get(group, getattr(point, group)) | {name: value} if dot else value
        point = point.changed(**settings)
    return point


def lines_to_add(edit: Edit) -> Iterator[str]:
    yield from filter(None, [edit.imports])
    code = edit.code.replace("{model}", "model").replace("{old}", "dataset")
    if edit.kind == "accumulation":
        yield "model.require_backward_grad_sync = is_last_micro_batch  # before each forward pass"
    elif edit.keyword:
        yield _CALLS[edit.kind].format(f"{edit.keyword}={code}", code=code)
    else:
        yield from code.splitlines()
