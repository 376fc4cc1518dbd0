"""Reads from the autograd graph what a pass was computed from, and in what precision."""

from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.frameworks.torch.devices import uses_tf32
from orchestrator.hooks.torch.private import computed_types


def precision(outputs: list[Any], weight: Any, unpacks: bool = True) -> str:
    """Return `bf16`, `fp16`, `tf32` or `fp32` for a forward pass, from the dtypes in its outputs' autograd graph.

    The graph is read since wrappers turn autocast on only inside the pass.
    """
    types = {weight.dtype}
    for node in _nodes(outputs):
        types.update(computed_types(node, unpacks))
    if torch.bfloat16 in types:
        return "bf16"
    if torch.float16 in types:
        return "fp16"
    return "tf32" if uses_tf32(weight) else "fp32"


def weights_behind(tensor: Any) -> list[Any]:
    """Return the weights that a tensor was computed from."""
    return [node.variable for node in _nodes([tensor]) if hasattr(node, "variable")]


def _nodes(tensors: list[Any]) -> Iterator[Any]:
    waiting = [getattr(tensor, "grad_fn", None) for tensor in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]
