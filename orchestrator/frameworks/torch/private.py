"""The private names of PyTorch's that this package relies on, but for the hooks'. If one is missing, it fails."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch._dynamo
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed import _functional_collectives
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.data._utils.fetch import _MapDatasetFetcher

MapFetcher = _MapDatasetFetcher


def _first_of(module: Any, *names: str) -> tuple[Any, str]:
    """Return the module with the first of a function's names that this version has."""
    return module, next(name for name in names if hasattr(module, name))


# The collectives that FSDP and DTensor call, each as its module and its name there.
FSDP_GATHERS = [_first_of(dist, "all_gather_single", "all_gather_into_tensor")]
FSDP_REDUCTIONS = [(dist, "all_reduce"), _first_of(dist, "reduce_scatter_single", "reduce_scatter_tensor")]
DTENSOR_COLLECTIVES = [
    (_functional_collectives, "all_reduce"),
    _first_of(_functional_collectives, "all_gather_single", "all_gather_tensor"),
    _first_of(_functional_collectives, "reduce_scatter_single", "reduce_scatter_tensor"),
]


def when_cuda_starts(action: Callable[[], None]) -> None:
    """Do something as soon as CUDA has been started, without starting it."""
    torch.cuda._lazy_call(action)


def has_compiled() -> bool:
    """Return whether `torch.compile` has made a graph in this process."""
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def join_imagined_group(world_size: int) -> None:
    """Initialise `torch.distributed` as rank 0 of a fake process group, whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


def leave_imagined_group() -> None:
    """Destroy the fake process group, and clear DTensor's caches, which would hand its names to a later mesh."""
    from torch.distributed.tensor import DTensor

    torch.distributed.destroy_process_group()
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    if hasattr(torch._C, "_get_DTensor_sharding_propagator_cache_stats"):  # Newer versions keep a second cache.
        torch._C._clear_DTensor_sharding_propagator_cache()


def shape_inference() -> tuple[Any, str]:
    """Return the class and the method name by which DTensor runs an operation on fake tensors to learn a shape."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    return _first_of(ShardingPropagator, "_propagate_tensor_meta_non_cached", "_propagate_tensor_meta")


def is_wait(operation: Any) -> bool:
    """Return whether the operation is `wait_tensor`, which returns its argument, though its fake form copies it."""
    return operation is torch.ops._c10d_functional.wait_tensor.default


def cpu_attention() -> tuple[Any, Any]:
    """Return the forward and the backward operation of fused attention on CPUs."""
    aten = torch.ops.aten
    return aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_flash_attention_for_cpu_backward


def flash_attention(query: Any, key: Any, value: Any, dropout: float, is_causal: bool) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal)[0]


def efficient_attention(query: Any, key: Any, value: Any, mask: Any, dropout: float, is_causal: bool) -> Any:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, dropout, is_causal)[0]


def plain_attention(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


@contextlib.contextmanager
def overriding_operators() -> Iterator[Any]:
    """Give a `Library` of torch's own operators. The kernels that are put in it hold until the block ends."""
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield library


GROUP_MAKER = "_new_process_group_helper"
"""The function of `distributed_c10d` that makes every process group."""


def spin(cycles: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for this many GPU clock cycles."""
    torch.cuda._sleep(cycles)


TRITON_COMPILER = "torch._inductor.async_compile:AsyncCompile.triton"
"""The method by which Inductor's code has each of its Triton kernels compiled."""
COMPILED_FOR = "torch._inductor.codecache:CacheBase.get_system"
"""The method that describes the GPU in the keys of Inductor's caches."""


def address_of(tensor: Any) -> int:
    """Return the address of the tensor's `TensorImpl`, for native code."""
    return int(tensor._cdata)
