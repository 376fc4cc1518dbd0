"""What a backend provides: one process's part in training one job."""

import contextlib
import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.errors import Unsupported
from orchestrator.job import Context, KerasJob, TorchJob
from orchestrator.spec.report import Trained

WEIGHTS_SAMPLED = 32  # from each tensor, to compare replicas
DEFAULT_LEARNING_RATE = 0.01
AMPERE = (8, 0)  # The first compute capability with TF32 and bf16.
ALL_WINDOWS = ("replay", "apart_replay", "solo", "apart")


@dataclass(frozen=True)
class Setup:
    context: Context
    gpu: bool
    local_rank: int
    nodes: int
    threads: int
    precision: str
    grad_accumulation: int
    options: dict[str, Any]
    sharded: bool = False
    """The backend is FSDP."""
    tensor_parallel: int = 1
    memory_bytes: int | None = None
    large: bool = False

    @property
    def rank_seed(self) -> int:
        """Unlike on each rank, or a shuffling loader would give all the same samples. Weights come from rank 0."""
        return (self.context.seed + 7919 * self.context.rank) % 2**32

    @property
    def tf32(self) -> bool | None:
        """None leaves it to the framework."""
        return True if self.precision == "tf32" else self.options.get("tf32")


class Clock:
    """A device, as the meter sees it. Marks are read only after `synchronize`."""

    runs_behind = False

    def now(self) -> float:
        """Return the host's time in seconds."""
        return time.perf_counter()

    def mark(self) -> Any:
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Around each fetch of batches."""
        return contextlib.nullcontext()

    def waited_s(self, start: Any, end: Any, on_host_s: float) -> float:
        """How much of the host's wait for batches between two marks the device spent waiting too."""
        return on_host_s

    def synchronize(self) -> None:
        """Wait for all work that has been started."""

    def reset_peak_memory(self) -> None:
        """After warm-up, so that the workspaces which cuDNN tried out do not count."""

    def peak_memory_bytes(self) -> int | None:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Loop(Protocol):
    """The measuring side of the training loop."""

    @property
    def replay(self) -> bool: ...

    @property
    def exchange(self) -> bool: ...

    def around_step(self) -> contextlib.AbstractContextManager[Any]: ...

    def batches(self) -> list[Any]:
        """The next step's batches."""

    def stream(self) -> Iterator[Any]:
        """Real batches, for a framework that runs its own loop and counts for itself."""

    def step_done(self, samples: int | None = None) -> bool:
        """False once enough is timed. `samples` defaults to those of the last `batches`."""


class Session(ABC):
    """Made before the job is built, so that it can set up devices and connect."""

    job: TorchJob | KerasJob
    data: Iterable[Any]
    clock = Clock()
    transport: str | None = None
    windows: tuple[str, ...] = ("replay",)
    """The diagnostic windows that it can run."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.notes: list[str] = []
        self.replicas = setup.context.workers // setup.context.world_size
        """Workers that this process drives."""

    @property
    def batches_per_step(self) -> int:
        return self.replicas * self.setup.grad_accumulation

    def check_precision(self, has_tf32: bool) -> None:
        """On a GPU. The frameworks accept both of these on any, and compute in another way."""
        if not has_tf32 and self.setup.precision == "tf32":
            raise Unsupported("this GPU has no TF32, which came with Ampere. It would compute in plain fp32.")
        if not has_tf32 and self.setup.precision == "bf16":
            self.notes.append("This GPU is older than Ampere, so bf16 is emulated. Its fast precision is fp16.")

    @abstractmethod
    def build(self, build: Callable[[Context], Any]) -> None:
        """Call the user's `build`, and set `job` and `data`."""

    @abstractmethod
    def prepare(self, first_batch: Any) -> None:
        """Make the model ready to train."""

    @abstractmethod
    def keep(self, batches: list[Any]) -> list[Any]:
        """One step's batches, in device memory."""

    @abstractmethod
    def step(self, batches: list[Any], exchange: bool) -> None:
        """One optimizer step."""

    def without(self, traffic: str) -> contextlib.AbstractContextManager[Any]:
        """Around a step that leaves out one kind of traffic, for a session whose `windows` offer that."""
        return contextlib.nullcontext()

    def train(self, loop: Loop) -> None:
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
        """A bare all-reduce over this backend's transport, for the link probe."""
        raise TypeError(f"{type(self).__name__} has no all-reduce between processes")

    @classmethod
    def serve(cls, setup: Setup) -> None:
        """Be one of the processes that only answer a coordinator."""
        raise TypeError(f"{cls.__name__} has no servers")


def not_a_job(value: object) -> TypeError:
    return TypeError(f"build returned {type(value).__name__}. It must return a TorchJob or a KerasJob.")
