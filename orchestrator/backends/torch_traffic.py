"""A step's collectives by kind: counted, or left out so that their cost shows."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from orchestrator.backends.torch_private import functional_collectives
from orchestrator.spec.report import TRAFFIC

SYNC, GATHERS, TENSOR = TRAFFIC
_SCATTER = "reduce_scatter_single|reduce_scatter_tensor"


def _fill(tensor_list: list[Any], tensor: Any, *_: Any, **__: Any) -> None:
    for output in tensor_list:
        output.copy_(tensor)


def _fill_tensor(*args: Any, **kwargs: Any) -> None:
    output, given = _tensors(args, kwargs)
    output.view(-1, given.numel()).copy_(given.reshape(1, -1).clone())  # FSDP gathers from a part of its output.


def _take_share(*args: Any, **kwargs: Any) -> None:
    output, given = _tensors(args, kwargs)
    output.copy_(given.reshape(-1)[: output.numel()].view_as(output))


def _tensors(args: Any, kwargs: Any) -> list[Any]:
    named = [
        value
        for name in ("output", "output_tensor", "input", "input_tensor")
        if (value := kwargs.get(name)) is not None
    ]
    return [*args[:2], *named]


def _fill_objects(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


# What each collective does while ranks are apart. Trainers and scripts keep small ones in every step.
ALONE: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("all_reduce", "reduce", "broadcast", "broadcast_object_list", "barrier"), lambda *_, **__: None),
    "all_gather": _fill,
    "all_gather_into_tensor": _fill_tensor,
    "all_gather_single": _fill_tensor,
    "reduce_scatter_tensor": _take_share,
    "reduce_scatter_single": _take_share,
    "all_gather_object": _fill_objects,
}


def done(kwargs: dict[str, Any]) -> Any:
    """What a collective that was left out returns."""
    future = torch.futures.Future()
    future.set_result(None)
    return future if kwargs.get("async_op") else None


@contextlib.contextmanager
def left_out(kinds: Iterable[str], tensor_parallel: int) -> Iterator[None]:
    def hook(kind: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind != TENSOR:
            ALONE[name](*args, **kwargs)
            return done(kwargs)
        if "gather" in name:
            return torch.cat([args[0]] * tensor_parallel, kwargs["gather_dim"])
        return (args[0].chunk(tensor_parallel, kwargs["scatter_dim"])[0] if "scatter" in name else args[0]).clone()

    with _intercepted(kinds, hook):
        yield


@contextlib.contextmanager
def counted(into: dict[str, dict[str, int]], tensor_parallel: int) -> Iterator[None]:
    """The bytes are those that a worker sends in a ring. Right on rank 0, whose node holds the first ranks."""

    def hook(kind: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        group = kwargs.get("group") or dist.group.WORLD
        ranks = range(tensor_parallel) if kind == TENSOR else dist.get_process_group_ranks(group)
        whole = max((each.nbytes for each in (*args, *kwargs.values()) if torch.is_tensor(each)), default=0)
        whole *= len(ranks) if kind == TENSOR and "gather" in name else 1
        if sent := whole * (len(ranks) - 1) // len(ranks) * (2 if name == "all_reduce" else 1):
            crosses = max(ranks) >= int(os.environ["LOCAL_WORLD_SIZE"])
            more = {"calls": 1, "bytes": sent, "bytes_between_nodes": sent * crosses}
            into[kind] = {name: into.get(kind, {}).get(name, 0) + count for name, count in more.items()}
        return original(*args, **kwargs)

    with _intercepted(TRAFFIC, hook):
        yield


@contextlib.contextmanager
def _intercepted(kinds: Iterable[str], hook: Callable[..., Any]) -> Iterator[None]:
    """DTensor calls the functional collectives, and FSDP the plain ones. Some have another name in older versions."""
    callers = {
        TENSOR: (functional_collectives, "all_reduce", "all_gather_single|all_gather_tensor", _SCATTER),
        GATHERS: (dist, "all_gather_single|all_gather_into_tensor"),
        SYNC: (dist, "all_reduce", _SCATTER),
    }
    with contextlib.ExitStack() as patches:
        for kind in kinds:
            module, *collectives = callers[kind]
            for names in collectives:
                name = next(name for name in names.split("|") if hasattr(module, name))
                patches.enter_context(mock.patch.object(module, name, partial(hook, kind, name, getattr(module, name))))
        yield
