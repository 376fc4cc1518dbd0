"""What a trial trains: a job that is written against our contract, or an unedited script."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from orchestrator import workloads
from orchestrator.backends import BACKENDS, framework_of, session_name
from orchestrator.spec.launch import Start, Starter


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """What a trial trains, with the settings that jobs and scripts have in common."""

    trainer: ClassVar[str]
    """The `module:function` that trains this kind of target in a rank. Only ranks import it."""
    timeout_hint: ClassVar[str] = ""
    """What to tell the user when a trial of it runs out of time."""

    backend: str = "torch-ddp"
    folder: str = ""
    """The sweep's own folder, in which trials work. Another node works in a copy, but may have the original too."""
    batch_per_worker: int = 32
    """It is 0 where a script's batch is not declared."""
    grad_accumulation: int = 1
    tensor_parallel: int = 1
    precision: str = "fp32"
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def launch_line(self) -> tuple[str, ...]:
        """The words of the command that starts it. A job has none, since we start it."""
        return ()

    @property
    def always_follow_line(self) -> bool:
        """Whether its launch line must be run to find the training process, however plain the line looks."""
        return False

    @property
    def starts_own_workers(self) -> bool:
        """Whether it builds a Ray Train trainer, whose workers then take the place of ours."""
        return False

    @property
    @abstractmethod
    def is_users_code(self) -> bool:
        """Whether it runs code that we did not write, and so needs the guard."""

    @abstractmethod
    def modules(self) -> list[str]:
        """Name the modules that a launcher should import before it forks this target's ranks."""

    def started_as(self, start: Start) -> "Target":
        """Return a copy of a script with this `Start` mode. A job is returned as it is."""
        return self


@dataclass(frozen=True, kw_only=True)
class Job(Target):
    """A built-in workload, or a `TorchJob` or `KerasJob` of the user's."""

    trainer = "orchestrator.measure.job:train"

    workload: str = ""
    """A built-in's name, `file.py:function` or `package.module:function`. It is empty where nothing is trained."""
    model_size: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    large: bool = False
    """In a sweep over layouts, blocks are compiled one by one, and memory on CPUs is that of tensors, as on GPUs."""

    @property
    def is_users_code(self) -> bool:
        return bool(self.workload) and not workloads.built_in(self.workload)

    def modules(self) -> list[str]:
        modules = [_module_of(session_name(self.backend, self.tensor_parallel)), _module_of(self.trainer)]
        if workloads.hf_source(self.workload):
            modules.append(workloads.HF_JOB)
        elif self.workload in workloads.WORKLOADS:
            modules.append(workloads.reference(self.workload, BACKENDS[self.backend].framework))
        return modules


@dataclass(frozen=True, kw_only=True)
class Script(Target):
    """A training script of the user's, which is run unedited and observed through hooks on its libraries."""

    trainer = "orchestrator.probe.script:train"
    timeout_hint = "If it was training, the probe saw too few steps: see orchestrator.step."

    words: tuple[str, ...]
    """Its launch line, with the placeholders filled in."""
    batch_per_worker: int = 0
    count: str = "samples"
    """What to count in its batches: `samples`, `tokens` or `declared`."""
    pins_gpu: bool = False
    """It is single-process and names its GPU by number, so each copy must see only its own GPU."""
    own_trainer: bool = False
    """Its source names a Ray Train trainer, which it may or may not use."""
    starter: Starter = "torchrun"
    """What would start its processes, where its line does not say."""
    start: Start = "typed"

    @property
    def launch_line(self) -> tuple[str, ...]:
        return self.words

    @property
    def always_follow_line(self) -> bool:
        return self.start == "line"

    @property
    def starts_own_workers(self) -> bool:
        return self.start == "ray_train"

    @property
    def is_users_code(self) -> bool:
        return True

    def modules(self) -> list[str]:
        return [_module_of(framework_of(self.backend).probe), _module_of(self.trainer)]

    def started_as(self, start: Start) -> "Script":
        if start == "copies" and BACKENDS[self.backend].one_process:  # Copies need a process each.
            return replace(self, start=start, backend="tf-multiworker")
        return replace(self, start=start)


def _module_of(reference: str) -> str:
    return reference.partition(":")[0]
