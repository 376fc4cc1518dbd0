"""Every private name of PyTorch's that this package relies on. Under a PyTorch that lacks one, it fails."""

from typing import Any

import torch._dynamo  # noqa: F401 (Optimizers import this on first use: a second that the launcher can pay once.)
from torch.utils.data._utils.fetch import _MapDatasetFetcher

MapFetcher = _MapDatasetFetcher

try:
    from torch.distributed.fsdp import FSDPModule as FSDPModule
except ImportError:  # Private until torch 2.6.
    from torch.distributed._composable.fsdp import FSDPModule as FSDPModule


def computed_types(node: Any) -> list[Any]:
    """Of what an autograd node's operation gave. A compiled region is one node, which shows what it saved."""
    saved = node.saved_tensors if type(node).__name__.startswith("CompiledFunction") else ()
    return [each.dtype for each in (*node._input_metadata, *saved) if each is not None]


def flattened_sizes(wrapper: Any) -> list[tuple[int, int]]:
    """The elements, and the bytes of one, of each trainable weight that a FullyShardedDataParallel has sharded."""
    return [
        (count, flat.element_size())
        for flat in wrapper.params
        for count, weight in zip(flat._numels, flat._params or [flat] * len(flat._numels), strict=True)
        if weight.requires_grad
    ]
