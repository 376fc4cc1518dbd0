"""A trial, the contract of its task, and the processes that carry it out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.host import Host
from orchestrator.spec.launch import Launch
from orchestrator.spec.report import Report
from orchestrator.spec.result import Result
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.resources import Resources
from orchestrator.trial.target import Target

R_co = TypeVar("R_co", bound=Result, covariant=True)

OWN_GPUS = "ORCHESTRATOR_OWN_GPUS"
"""The environment variable that lists the GPUs whose use is measured for this process."""


class Task(ABC, Generic[R_co]):
    """What a trial is run to find out, such as a throughput, a profile or the speed of a link.

    A task is a frozen dataclass that is pickled to every process of the trial. There `run` fills in the report that
    `new_report` made. If every rank succeeds, `combine` turns their reports into the task's own kind of result.
    Executors and nodes go through these methods alone, so a new task needs no change to them.

    The sweep's own process imports a task's module, so that module must import no framework.
    """

    @property
    @abstractmethod
    def result_type(self) -> type[R_co]:
        """The class of its results. That of a failed trial is made from a status and an error alone."""

    def new_report(self) -> Report:
        """Make the empty report of one process."""
        return Report()

    def modules(self) -> list[str]:
        """Name the modules that a launcher should import before it forks, beside the target's."""
        return [type(self).__module__]

    def obstacle(self, target: Target) -> str | None:
        """Return why this task cannot be run on the target, or None if no reason is known beforehand."""
        return None

    def describe_timeout(self, trial: "Trial[Any]", stuck_at: str, last_output: str) -> str:
        """Word the error of a process that was still at `stuck_at` when the trial's time was up."""
        return f"not done after {trial.resources.timeout_s:g} s; it was {stuck_at}"

    @abstractmethod
    def run(self, process: "Process", reporter: Reporter) -> None:
        """Do one process's part, and save its report with the status `ok`."""

    def combine(self, trial: "Trial[Any]", ranks: Sequence["Outcome"]) -> R_co:
        """Make the result from the outcomes of the ranks, which are in order and have all succeeded."""
        return self.result_type("ok")

    def failed(self, result: Any, outcomes: Sequence["Outcome"]) -> R_co:
        """Return the result of a trial that failed, with anything that the task can add from the ranks' reports."""
        return cast(R_co, result)


@dataclass(frozen=True)
class Trial(Generic[R_co]):
    """One run of a task. It is the same in all its processes."""

    target: Target
    resources: Resources
    task: Task[R_co]

    def with_resources(self, **changes: Any) -> "Trial[R_co]":
        return replace(self, resources=replace(self.resources, **changes))


@dataclass(frozen=True)
class Process:
    """One process of a trial, and its place among the others."""

    trial: Trial[Any]
    name: str
    """How messages call it: `rank 1`, `server 0`."""
    node: str
    env: dict[str, str]
    """Rank variables, `TF_CONFIG` and visible devices."""
    launch: Launch = field(default_factory=Launch)
    rank: int = 0
    world_size: int = 1
    """The number of processes that time steps, and so the size of the `Peers` group."""
    local_rank: int = 0
    nodes: int = 1
    serves: bool = False
    """It only answers a coordinator, and is stopped when the others are done."""
    peers_address: tuple[str, int] = ("127.0.0.1", 0)
    peers_key: bytes = b""
    hosts: tuple[Host, ...] = ()
    """The trial's nodes, if it has several."""

    @property
    def rehearses(self) -> bool:
        """Whether this is rank 0 of a rehearsal with several ranks, of which the others are simulated."""
        return self.trial.resources.rehearsal is not None and self.world_size > 1


@dataclass(frozen=True)
class Outcome:
    """How one process ended, as its node saw it."""

    process: Process
    report: Any
    """The task's kind of `Report` if its status is `ok`, and possibly a plain one otherwise."""
    log: str
    stopped: bool = False
    """It was still running when the trial was called off, so it is not the cause."""
    disturbance: tuple[Disturbance, ...] = ()
    """What else happened on its node, from the timed window on."""
    stuck_at: str | None = None
    """Where it was when the trial's time was up."""
