"""What a remedy may know about the job that it is asked to mend."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.backends import BACKENDS
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import Built, Survey
from orchestrator.workloads import WORKLOADS

_JOB_REFERENCE = re.compile(r"[\w-]+|(?!.*\.py\s).+\.py:\w+|[\w.]+:\w+")
_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_USUAL_KINDS = {"torch-ddp": ("loader", "ddp", "setup"), "torch-fsdp": ("loader", "fsdp2", "setup")}
_USUAL_KERAS_KINDS = ("fit", "setup")


class MicroBatches(NamedTuple):
    size: int
    """Samples in one micro-batch, or 0 where the script chooses its own."""
    per_step: int

    @property
    def samples_per_step(self) -> int:
        return self.size * self.per_step


@dataclass(frozen=True)
class Case:
    """A point, and what is known of its job. With no survey, the usual objects of its backend are presumed."""

    point: Point
    survey: Survey | None = None
    precision: str = "fp32"
    step_time_s: float = 1
    seen: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Without a survey: what a profile saw of each kind of object."""

    @property
    def gpu(self) -> bool:
        return self.point.device == "gpu"

    @property
    def is_distributed(self) -> bool:
        return self.point.workers > 1

    @property
    def is_job(self) -> bool:
        """Whether the workload is a job or a built-in, and not a script."""
        return bool(_JOB_REFERENCE.fullmatch(self.point.workload))

    @property
    def framework(self) -> str:
        return BACKENDS[self.point.backend].framework

    @property
    def compiles(self) -> bool:
        """Whether the job compiles its model as it is."""
        return bool(self.option("compile")) or any(setup.facts.get("compiles") for setup in self.built("setup"))

    @property
    def micro_batches(self) -> MicroBatches:
        """The size and number of a step's micro-batches: from Hugging Face's arguments if any, else the point's."""
        trainers = self.built("hugging_face")
        if trainers:
            facts = trainers[0].facts
            return MicroBatches(facts["per_device_train_batch_size"], facts["gradient_accumulation_steps"])
        return MicroBatches(self.point.batch_per_worker, self.point.grad_accumulation)

    def built(self, kind: str) -> list[Built]:
        """Return the objects of one kind that the job built and used. The kind `point` stands for the whole job."""
        if kind == "point":
            return [Built(kind, 0, facts={"is_job": self.is_job})]
        if self.survey:
            return [built for built in self.survey.of(kind) if not built.facts.get("unread")]
        if kind in _USUAL_KINDS.get(self.point.backend, _USUAL_KERAS_KINDS):
            return [Built(kind, 0, facts=self.seen.get(kind, {}))]
        return []

    def option(self, name: str) -> Any:
        return self.point.options.get(name)

    def param(self, name: str) -> Any:
        """Return the point's value for a parameter, or else the built-in workload's default."""
        defaults = WORKLOADS[self.point.workload].params if self.point.workload in WORKLOADS else {}
        return (defaults | self.point.params).get(name)

    def takes(self, keys: Mapping[str, Any]) -> bool:
        """Return whether `keys` is not empty, and setting each of these sweep keys would take effect in the job."""
        return bool(keys) and all(self._takes_key(key) for key in keys)

    def _takes_key(self, key: str) -> bool:
        """Return whether setting one sweep key, such as `options.bucket_mb`, would take effect in the job."""
        group, _, name = key.partition(".")
        if group == "options":
            return self.is_job and name in BACKENDS[self.point.backend].options
        if group == "params" and not isinstance(self.param(name), int):
            return False
        return self.is_job or self._script_takes(key)

    def _script_takes(self, key: str) -> bool:
        """Return whether a sweep key reaches the script. A training setting needs a placeholder in its line."""
        placeholders = {name.removeprefix("params.") for name in _PLACEHOLDER.findall(self.point.workload)}
        if key == "global_batch" and self.point.auto_accumulation:
            return "grad_accumulation" in placeholders
        if key in ("batch_per_worker", "global_batch"):
            return "batch_per_worker" in placeholders or "global_batch" in placeholders
        if key.startswith("params.") or key in ("grad_accumulation", "precision"):
            return key.removeprefix("params.") in placeholders
        return True  # Its variables, CPUs and nodes are set from outside.
