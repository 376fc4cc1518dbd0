"""What a backend provides: one process's part in training one job."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.errors import Unsupported
from orchestrator.frameworks.clocks import Clock
from orchestrator.job import Context, KerasJob, TorchJob
from orchestrator.spec.note import Note
from orchestrator.spec.report import Trained

DEFAULT_LEARNING_RATE = 0.01
ALL_WINDOWS = ("replay", "apart_replay", "solo", "apart")


@dataclass(frozen=True)
class Setup:
    """The settings that a `Session` gets from its trial: ranks, device, precision and backend options."""

    context: Context
    gpu: bool
    local_rank: int
    nodes: int
    threads: int
    precision: str
    grad_accumulation: int
    options: dict[str, Any]
    sharded: bool = False
    """Whether the backend is FSDP."""
    tensor_parallel: int = 1
    memory_bytes: int | None = None
    large: bool = False

    @property
    def rank_seed(self) -> int:
        """A seed that differs between ranks, so that their loaders shuffle differently. Weights come from rank 0."""
        return (self.context.seed + 7919 * self.context.rank) % 2**32

    @property
    def tf32(self) -> bool | None:
        """Whether GPUs may compute fp32 in TF32. None leaves it to the framework."""
        return True if self.precision == "tf32" else self.options.get("tf32")


class Loop(Protocol):
    """What a session's training loop calls to get batches, and to report each step for timing."""

    @property
    def replay(self) -> bool: ...

    @property
    def exchange(self) -> bool: ...

    def around_step(self) -> contextlib.AbstractContextManager[Any]: ...

    def batches(self) -> list[Any]:
        """Return the next step's batches."""

    def stream(self) -> Iterator[Any]:
        """Return an endless iterator over the job's data, for a framework that runs its own loop, as `fit` does."""

    def step_done(self, samples: int | None = None) -> bool:
        """Record a step, and return whether more are needed. `samples` defaults to those of the last `batches`."""


class Session(ABC):
    """Trains a job in one process under one backend.

    It is made first, so that it can set up devices and connect. Then come `build`, `prepare` and `train`.
    """

    job: TorchJob | KerasJob
    data: Iterable[Any]
    clock = Clock()
    transport: str | None = None
    windows: tuple[str, ...] = ("replay",)
    """The diagnostic windows that it can run."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.notes: list[Note] = []
        self.replicas = setup.context.workers // setup.context.world_size
        """Workers that this process drives."""

    @property
    def batches_per_step(self) -> int:
        return self.replicas * self.setup.grad_accumulation

    def check_precision(self, has_tf32: bool) -> None:
        """Refuse TF32, or note emulated bf16, on an older GPU. The frameworks would accept both without a word."""
        if not has_tf32 and self.setup.precision == "tf32":
            raise Unsupported("this GPU has no TF32, which came with Ampere. It would compute in plain fp32.")
        if not has_tf32 and self.setup.precision == "bf16":
            self.notes.append(Note("trial.bf16_emulated"))

    @abstractmethod
    def build(self, build: Callable[[Context], Any]) -> None:
        """Call the user's `build`, and set `job` and `data`."""

    @abstractmethod
    def prepare(self, first_batch: Any) -> None:
        """Make the model ready to train."""

    @abstractmethod
    def keep(self, batches: list[Any]) -> list[Any]:
        """Copy one step's batches to device memory, so that they can be replayed."""

    @abstractmethod
    def step(self, batches: list[Any], exchange: bool) -> None:
        """Take one optimizer step. Without `exchange`, ranks do not sync their gradients."""

    def without(self, traffic: str) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which steps skip the collectives of one kind of `TRAFFIC`. By default none are."""
        return contextlib.nullcontext()

    def train(self, loop: Loop) -> None:
        """Fetch batches from `loop` and take optimizer steps, until `loop.step_done` returns False."""
        while True:
            with self.clock.fetching():
                batches = loop.batches()
            with loop.around_step():
                self.step(batches, loop.exchange)
            if not loop.step_done():
                return

    @abstractmethod
    def inspect(self) -> Trained: ...

    @staticmethod
    @abstractmethod
    def touch_gpu() -> None:
        """Allocate on the first visible GPU, or raise."""

    def all_reduce(self, message_bytes: int) -> Callable[[], None]:
        """Return a function that does a bare all-reduce over this backend's transport, for the link probe."""
        raise TypeError(f"{type(self).__name__} has no all-reduce between processes")

    @classmethod
    def serve(cls, setup: Setup) -> None:
        """Run this process as a worker or parameter server that a coordinator drives, until it is killed."""
        raise TypeError(f"{cls.__name__} has no servers")


def not_a_job(value: object) -> TypeError:
    return TypeError(f"build returned {type(value).__name__}. It must return a TorchJob or a KerasJob.")
