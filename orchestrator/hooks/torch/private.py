"""The private names of PyTorch's that the hooks rely on.

It imports nothing that `import torch` has not. The compiler and FSDP take seconds to load, and read settings then
which a script may make only later.
"""

import sys
from types import CodeType
from typing import Any

from torch.nn import Module
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
NEXT_INDEX = "_next_index"
"""The method by which a `LoaderIterator` asks its sampler what the next batch is to hold."""
_FSDP2_MODULES = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")  # It was private until torch 2.6.


def sampler_state(iterator: Any) -> tuple[Any, bool]:
    """Return a `LoaderIterator`'s present pass over its sampler, and whether its loader collates samples to batches."""
    return iterator._sampler_iter, iterator._auto_collation


def first_trainable(module: Any) -> Any:
    """Return the first of `module.parameters()` that needs gradients, or None, in a fraction of the time."""
    kind = type(module)
    if kind.parameters is not Module.parameters or kind.named_parameters is not Module.named_parameters:
        return next((weight for weight in module.parameters() if weight.requires_grad), None)
    waiting, seen = [module], set()
    while waiting:
        layer = waiting.pop()
        if layer is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        for weight in layer._parameters.values():
            if weight is not None and weight.requires_grad:
                return weight
        waiting += reversed(list(layer._modules.values()))
    return None


def computed_types(node: Any, unpacks: bool) -> list[Any]:
    """Return the dtypes of an autograd node's results. A compiled region is one node, so add those that it saved.

    That needs `unpacks`, since reading them runs the program's own hooks, which may recompute or offload.
    """
    saved = node.saved_tensors if unpacks and type(node).__name__.startswith("CompiledFunction") else ()
    return [tensor.dtype for tensor in (*node._input_metadata, *saved) if tensor is not None]


def flattened_sizes(wrapper: Any) -> list[tuple[int, int]]:
    """Return the element count and element size of each trainable weight in an FSDP1 wrapper, before sharding."""
    sizes = []
    for flat in wrapper.params:
        weights = flat._params or [flat] * len(flat._numels)
        for count, weight in zip(flat._numels, weights, strict=True):
            if weight.requires_grad:
                sizes.append((count, flat.element_size()))
    return sizes


def is_fsdp2(module: Any) -> bool:
    """Return whether `fully_shard` was applied to a module."""
    return any(isinstance(module, getattr(sys.modules.get(name), "FSDPModule", ())) for name in _FSDP2_MODULES)


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


COMPILER = "torch._dynamo"


def never_compile(code: CodeType) -> None:
    """Keep `torch.compile`, once it is imported, from compiling this code by itself. It may still trace through it."""
    sys.modules[COMPILER].eval_frame.skip_code(code)


def is_profiling() -> bool:
    """Return whether a profiler is running in this process."""
    return bool(sys.modules["torch"].autograd.profiler._is_profiler_enabled)
