"""The contract that users write against. A job knows nothing of parallelism."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Context:
    """What `build` is told about the trial that it builds for."""

    model_size: Any = None
    """The swept value, or None. Its meaning is the job's own."""
    batch_per_worker: int = 32
    params: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    """Where the model will train: `cpu` or `cuda:N`. The backend moves the model and the batches there."""
    seed: int = 0
    """The same on every rank, and another in each repeat, so that the order of the data can vary."""
    workers: int = 1
    """Replicas of the model in this trial."""
    rank: int = 0
    world_size: int = 1
    """Processes that read data. Shard by `rank` and `world_size`: one process can feed several workers. The workers
    of a tensor-parallel group count as one, and must read the same batches."""


@dataclass(frozen=True)
class TorchJob:
    """A PyTorch model, one worker's batches, and how to get a loss from them."""

    model: Any
    data: Iterable[Any]
    """A re-iterable of one worker's batches: tensors or arrays, or tuples and dicts of them."""
    loss: Callable[[Any, Any], Any]
    """`loss(model, batch)`: the mean over the batch."""
    optimizer: Callable[[Any], Any] | None = None
    """`optimizer(parameters)`. The default is plain SGD."""
    shard: Sequence[type] = ()
    """The module classes that FSDP wraps, and that activation checkpointing recomputes."""
    count: Callable[[Any], int] | None = None
    """How many `unit`s a batch holds. The default is the length of its first array."""
    unit: str = "samples"
    tensor_plan: Mapping[str, Any] = field(default_factory=dict)
    """For `tensor_parallel`: module patterns to torch's parallel styles, as `parallelize_module` takes them."""


@dataclass(frozen=True)
class KerasJob:
    """A Keras model and one worker's batches, each `(x, y)` or `(x, y, sample_weight)`."""

    model: Any
    data: Iterable[Any]
    """A `tf.data.Dataset` or a Python re-iterable."""
    loss: Any
    """What `Model.compile` takes."""
    optimizer: Any = None
    """What `Model.compile` takes. The default is plain SGD."""
    count: Callable[[Any], int] | None = None
    """How many `unit`s a batch holds. The default is the length of its first array."""
    unit: str = "samples"


step_listeners: list[Callable[[int], None]] = []
"""What `step` calls. The probe adds its listener when it measures a script."""


def step(samples: int) -> None:
    """Mark the end of an optimizer step in which this process trained on `samples`. Idle unless it is measured."""
    for listener in step_listeners:
        listener(samples)
