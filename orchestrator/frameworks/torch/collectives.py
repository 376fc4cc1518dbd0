"""Stand-ins for `torch.distributed`'s collectives, for the windows in which ranks do not communicate.

Trainers and scripts keep small collectives in every step, and need results of the right shape from them.
"""

from collections.abc import Callable
from typing import Any

import torch


def skip(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the collective `name` without communicating: fill its outputs from this rank's own data.

    Return a completed future if `async_op` is set, and otherwise None.
    """
    if name in _FILLERS:
        with torch.no_grad():
            _FILLERS[name](*args, **kwargs)
    if not kwargs.get("async_op"):
        return None
    future = torch.futures.Future()
    future.set_result(None)
    return future


def tensor_sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Return the bytes of each tensor among a collective's arguments."""
    return [value.nbytes for value in (*args, *kwargs.values()) if torch.is_tensor(value)]


def _fill_list(tensor_list: list[Any], tensor: Any, *_: Any, **__: Any) -> None:
    for output in tensor_list:
        output.copy_(tensor)


def _fill_tensor(*args: Any, **kwargs: Any) -> None:
    output, given = _output_and_input(args, kwargs)
    output.view(-1, given.numel()).copy_(given.reshape(1, -1).clone())  # FSDP gathers from a part of its output.


def _take_share(*args: Any, **kwargs: Any) -> None:
    output, given = _output_and_input(args, kwargs)
    output.copy_(given.reshape(-1)[: output.numel()].view_as(output))


def _fill_objects(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


def _gather(tensor: Any, gather_list: list[Any] | None = None, *_: Any, **__: Any) -> None:
    _fill_list(gather_list or [], tensor)


def _gather_objects(obj: Any, object_gather_list: list[Any] | None = None, *_: Any, **__: Any) -> None:
    _fill_objects(object_gather_list or [], obj)


def _scatter(tensor: Any, scatter_list: list[Any] | None = None, *_: Any, **__: Any) -> None:
    _fill_like(tensor, scatter_list or [])


def _scatter_sum(output: Any, input_list: list[Any], *_: Any, **__: Any) -> None:
    _fill_like(output, input_list)


def _exchange_lists(output_tensor_list: list[Any], input_tensor_list: list[Any], *_: Any, **__: Any) -> None:
    for output, given in zip(output_tensor_list, input_tensor_list, strict=True):
        _fill_like(output, [given])


def _exchange(*args: Any, **kwargs: Any) -> None:
    output, given = _output_and_input(args, kwargs)
    _fill_like(output, [given])


def _fill_like(output: Any, given: list[Any]) -> None:
    """Copy the first given tensor that has the output's shape. With none, leave zeros and not stale memory."""
    alike = [tensor for tensor in given if tensor.shape == output.shape]
    if alike:
        output.copy_(alike[0])
    else:
        output.zero_()


def _output_and_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    names = ("output", "output_tensor", "input", "input_tensor")
    return [*args[:2], *(kwargs[name] for name in names if kwargs.get(name) is not None)]


_FILLERS: dict[str, Callable[..., None]] = {
    "all_gather": _fill_list,
    "all_gather_into_tensor": _fill_tensor,
    "all_gather_single": _fill_tensor,
    "all_gather_object": _fill_objects,
    "gather": _gather,
    "gather_object": _gather_objects,
    "scatter": _scatter,
    "all_to_all": _exchange_lists,
    "all_to_all_single": _exchange,
    "reduce_scatter": _scatter_sum,
    "reduce_scatter_tensor": _take_share,
    "reduce_scatter_single": _take_share,
}
"""The other collectives work in place, so leaving them out is enough."""
