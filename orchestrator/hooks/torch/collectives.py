"""Emits an event for each collective. That costs a little in every step, so it is separate from `TorchObserver`."""

from functools import partial
from typing import Any

import torch.distributed as dist

from orchestrator.entry_points import COLLECTIVES, DDP_FORWARD, Layer
from orchestrator.frameworks.torch.collectives import tensor_sizes
from orchestrator.hooks import events
from orchestrator.patching import Hook


def intercept_all(layer: Layer, hook: Hook) -> None:
    """Have each collective that this version of PyTorch has go to `hook(name, proceed, *args, **kwargs)`."""
    for name, entry_point in COLLECTIVES.items():
        if hasattr(dist, name):
            entry_point.intercept(layer, partial(hook, name))


class CollectiveObserver:
    """Emits `CollectiveCalled` for each call of a `torch.distributed` collective.

    DDP all-reduces from C++, so its bytes are inferred from its weights, and emitted at the backward pass.
    """

    def __init__(self) -> None:
        self._ddp_bytes = 0
        intercept_all(Layer.OBSERVE, self._collective)
        DDP_FORWARD.intercept(Layer.OBSERVE, self._ddp_forward)
        events.subscribe(events.BackwardBegan, self._backward_began)

    def _collective(self, name: str, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        events.emit(events.CollectiveCalled(name, min(tensor_sizes(args, kwargs), default=0)))
        return proceed(*args, **kwargs)

    def _ddp_forward(self, proceed: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ddp.require_backward_grad_sync:
            self._ddp_bytes = sum(weight.nbytes for weight in ddp.parameters() if weight.requires_grad)
        return proceed(ddp, *args, **kwargs)

    def _backward_began(self, _: events.BackwardBegan) -> None:
        if self._ddp_bytes:
            events.emit(events.CollectiveCalled("DDP", self._ddp_bytes))
        self._ddp_bytes = 0
