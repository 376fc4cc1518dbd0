"""What the observers tell of a program's training. Times are those of `time.perf_counter`.

Listeners are called at once, in the thread that caused the event, and in the order in which they subscribed.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

E = TypeVar("E")

_listeners: dict[type, list[Callable[[Any], object]]] = {}


def subscribe(kind: type[E], listener: Callable[[E], object]) -> None:
    _listeners.setdefault(kind, []).append(listener)


def emit(event: object) -> None:
    for listener in _listeners.get(type(event), ()):
        listener(event)


@dataclass
class Fetched:
    """A loader was started, or was asked for a batch. Only the next pass tells whether that was for training."""

    source: Hashable | None
    """Identifies the loader's data. It is None if the loader was exhausted."""
    began: float
    starts_epoch: bool = False


@dataclass
class EpochBegan:
    """A trainer announced an epoch whose fetches cannot be seen."""


@dataclass
class TrainingPass:
    """The model computes for training: a forward pass with gradients, a backward pass, or a compiled step."""

    began: float


@dataclass
class InferencePass:
    """A model computes without gradients, and is not known to generate.

    That is validation, unless every step does it, as with a teacher.
    """

    model: Hashable
    began: float
    evaluating: bool = False
    """It is known to be validation."""


@dataclass
class GenerationBegan:
    """The program makes its own training data, by rollouts or by sampling, until the next pass that is announced."""

    began: float
    late: bool = False
    """It shows only now, so its passes so far were announced as `InferencePass`."""


@dataclass
class EvaluationEnded:
    """A trainer's validation is over. Elsewhere its end shows only in the next `TrainingPass`."""


@dataclass
class BackwardBegan:
    """PyTorch starts a backward pass, so the forward passes before it were for training, whatever they looked like."""


@dataclass
class GradientsReady:
    """PyTorch is about to update these weights from their gradients."""

    weights: list[Any]


@dataclass
class WeightsUpdated:
    """TensorFlow has updated these weights. What a listener computes is not taken for the program's own work."""

    weights: list[Any]


@dataclass
class ReplicasSeen:
    """TensorFlow runs or traces an optimizer update, in which `replicas` replicas take part."""

    replicas: int
    has_strategy: bool


Basis = Literal["sampler", "rows", "unsure"]


class Count(NamedTuple):
    """The samples, tokens and batches that this process trained on in one step."""

    samples: int = 0
    tokens: int = 0
    batches: int = 1
    """The forward passes of one worker that they came in."""
    rows: int = 0
    """The rows that the model saw, where those are told from samples."""
    basis: Basis = "rows"
    """Whether `samples` are those that a sampler handed out, or the rows. It is `unsure` if they differ oddly."""


@dataclass
class Stepped:
    """An optimizer step has ended."""

    count: Count
    steps: int = 1
    """One compiled call or CUDA graph can hold several, which `count` covers together."""
    generation_s: float = 0.0
    """The part of the step that went to generating its own data, or that of the steps to come."""


@dataclass
class CollectiveCalled:
    operation: str
    """Its name in `torch.distributed`, or `DDP` for all the gradients that a backward pass syncs."""
    size_bytes: int


@dataclass
class BatchDimensionInDoubt:
    """The model has layers that take sequences first, so its samples may not lie along the first dimension."""

    counted_second: bool
