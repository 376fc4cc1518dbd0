"""Every private name of PyTorch's that this package relies on. Under a PyTorch that lacks one, it fails."""

from typing import Any

import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed import _functional_collectives
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.data._utils.fetch import _MapDatasetFetcher

MapFetcher = _MapDatasetFetcher
functional_collectives = _functional_collectives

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


def join_imagined_group(world_size: int) -> None:
    """Be rank 0 of a process group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def leave_imagined_group() -> None:
    """DTensor remembers meshes by their shape, so a later one of that shape would get this group's names."""
    from torch.distributed.tensor import DTensor

    torch.distributed.destroy_process_group()
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    if hasattr(torch._C, "_get_DTensor_sharding_propagator_cache_stats"):  # Newer versions keep a second cache.
        torch._C._clear_DTensor_sharding_propagator_cache()


def shape_inference() -> tuple[Any, str]:
    """The method in which DTensor runs an operation on whole, imagined tensors, to learn the shape of its result."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    return ShardingPropagator, next(
        name
        for name in ("_propagate_tensor_meta_non_cached", "_propagate_tensor_meta")
        if hasattr(ShardingPropagator, name)
    )


def is_wait(operation: Any) -> bool:
    """It returns its argument, though its fake form makes a copy."""
    return operation is torch.ops._c10d_functional.wait_tensor.default


def cpu_attention() -> tuple[Any, Any]:
    """The forward and the backward operation."""
    aten = torch.ops.aten
    return aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_flash_attention_for_cpu_backward


GROUP_MAKER = "_new_process_group_helper"
"""In `distributed_c10d`: every process group comes from it."""


def spin(cycles: int) -> None:
    """Keep the current CUDA stream busy."""
    torch.cuda._sleep(cycles)
