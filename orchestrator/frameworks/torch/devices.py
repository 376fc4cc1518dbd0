"""PyTorch's view of the accelerator, and the weights on it."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.accelerators import ACCELERATOR
from orchestrator.frameworks.clocks import QueueClock
from orchestrator.frameworks.weights import sampled
from orchestrator.spec.report import Trained

DEVICE_TYPE = ACCELERATOR.torch_device_type
device_module = getattr(torch, DEVICE_TYPE)
"""The module that drives the accelerator, such as `torch.cuda`."""
DeviceGraph = device_module.CUDAGraph
"""Kernels that are captured once, and then replayed with no Python."""


class GpuClock(QueueClock):
    """Stamps time with events in the training stream."""

    def __init__(self, device: Any = None) -> None:
        """Time work on `device`, or with None on whichever device is current."""
        super().__init__()
        self._device = device

    def stamp(self, fetching: bool) -> Any:
        if not fetching:  # A prefetcher fetches on a stream of its own, which is idle while training goes on.
            self._stream = device_module.current_stream(self._device)
        event = device_module.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def elapsed_s(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def wait_for(self, mark: Any) -> None:
        mark.stamp.synchronize()

    def synchronize(self) -> None:
        device_module.synchronize(self._device)

    def reset_peak_memory(self) -> None:
        device_module.reset_peak_memory_stats(self._device)

    def peak_memory_bytes(self) -> int:
        return int(device_module.max_memory_allocated(self._device))


def accelerator_group(store: Any, rank: int, size: int) -> Any:
    """Make a process group of the accelerator's collective library, apart from `torch.distributed`'s own."""
    group_class = getattr(torch.distributed, f"ProcessGroup{ACCELERATOR.collective_library.upper()}")
    return group_class(store, rank, size)


def has_tf32(device: Any) -> bool:
    return bool(device_module.get_device_capability(device) >= ACCELERATOR.first_with_tf32)


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def uses_tf32(weight: Any) -> bool:
    """Return whether matrix products in fp32 are computed in TF32 on this weight's device."""
    if not weight.is_cuda:
        return False
    return tf32_settings()[0] and has_tf32(weight.device)


def tf32_settings() -> tuple[bool, bool]:
    """Return whether torch may use TF32 for matrix products, and for convolutions."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(matmul, "fp32_precision"):  # Reading the older flags raises once the newer have been set.
        return matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return bool(matmul.allow_tf32), bool(cudnn.allow_tf32)


def weigh(weights: list[Any], whole: Callable[[Any], Any] | None) -> Trained:
    """Count the weights and their bytes. Given `whole`, which returns a weight unsharded, also sample their values."""
    parameters = size_bytes = 0
    values: list[float] = []
    for weight in weights:
        count = getattr(weight, "ds_numel", weight.numel())  # DeepSpeed empties what it shards.
        parameters += count
        size_bytes += count * weight.element_size()
        if whole:
            values += sampled(whole(weight).detach().reshape(-1)).float().tolist()
    return Trained(parameters or None, size_bytes or None, [values])
