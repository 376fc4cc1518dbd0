"""A sharded step's collectives by kind of traffic: counted, or left out so that their cost shows."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from orchestrator.frameworks.torch import collectives, private
from orchestrator.spec.report import TRAFFIC

SYNC, GATHERS, TENSOR = TRAFFIC
_FUNCTIONS = {SYNC: private.FSDP_REDUCTIONS, GATHERS: private.FSDP_GATHERS, TENSOR: private.DTENSOR_COLLECTIVES}


@contextlib.contextmanager
def left_out(kinds: Iterable[str], tensor_parallel: int) -> Iterator[None]:
    """Inside the `with` block, replace these kinds of collective by local work with results of the same shape."""

    def hook(kind: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind != TENSOR:
            return collectives.skip(name, *args, **kwargs)
        tensor = args[0]
        if "gather" in name:
            return torch.cat([tensor] * tensor_parallel, kwargs["gather_dim"])
        if "scatter" in name:
            return tensor.chunk(tensor_parallel, kwargs["scatter_dim"])[0].clone()
        return tensor.clone()

    with _intercepted(kinds, hook):
        yield


@contextlib.contextmanager
def counted(into: dict[str, dict[str, int]], tensor_parallel: int) -> Iterator[None]:
    """Count the collectives of the `with` block in `into`, by kind: calls, and bytes that a worker sends in a ring.

    The bytes between nodes are right on rank 0, whose node holds the first ranks.
    """

    def hook(kind: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        whole_bytes = max(collectives.tensor_sizes(args, kwargs), default=0)
        if kind == TENSOR:
            ranks = list(range(tensor_parallel))
            if "gather" in name:  # It is given one share, and returns the whole.
                whole_bytes *= tensor_parallel
        else:
            ranks = dist.get_process_group_ranks(kwargs.get("group") or dist.group.WORLD)
        sent_bytes = whole_bytes * (len(ranks) - 1) // len(ranks)
        if name == "all_reduce":  # It is a reduce-scatter and an all-gather.
            sent_bytes *= 2
        if sent_bytes:
            totals = into.setdefault(kind, {"calls": 0, "bytes": 0, "bytes_between_nodes": 0})
            totals["calls"] += 1
            totals["bytes"] += sent_bytes
            if max(ranks) >= int(os.environ["LOCAL_WORLD_SIZE"]):
                totals["bytes_between_nodes"] += sent_bytes
        return original(*args, **kwargs)

    with _intercepted(TRAFFIC, hook):
        yield


@contextlib.contextmanager
def _intercepted(kinds: Iterable[str], hook: Callable[..., Any]) -> Iterator[None]:
    """Send these kinds of collective to `hook(kind, name, original, ...)`. Timed steps run with no patch at all."""
    with contextlib.ExitStack() as patches:
        for kind in kinds:
            for module, name in _FUNCTIONS[kind]:
                stand_in = partial(hook, kind, name, getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, stand_in))
        yield
