"""Stands in for Triton's kernels. They would compute nothing here, so they are not compiled, which saves minutes.

A kernel is priced by the bytes of its arguments. That is right for what Inductor fuses. Of a template or a kernel
that was written by hand it says nothing of the arithmetic, so those count as unpriced.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from orchestrator.frameworks.torch import private
from orchestrator.frameworks.torch.devices import device_module
from orchestrator.patching import around_when_imported, replace, when_imported
from orchestrator.rehearsal.wire import never_compiled
from orchestrator.simulation.prices.calls import Call, Work
from orchestrator.simulation.prices.roofline import KERNEL_S, LAUNCH_S, Price
from orchestrator.simulation.rank.pricing import Entry, Pricing

_FUSED = re.compile(r"triton_(poi|red|per|for|spl|unk|mix)")
_LENGTH = re.compile(r"\w{1,3}numel")


def install(pricing: Pricing) -> None:
    by_function: dict[Any, Kernel] = {}

    def generated(original: Any, compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Kernel:
        signature = re.search(rf"^def {re.escape(name)}\((.*?)\):", source, re.MULTILINE | re.DOTALL)
        return Kernel(pricing, name, re.findall(r"(?:^|,)\s*(\w+)", signature[1]) if signature else [])

    @never_compiled
    def handwritten(original: Any, function: Any, *args: Any, warmup: bool = False, **kwargs: Any) -> None:
        if function not in by_function:
            by_function[function] = Kernel(pricing, function.__name__, [])
        if not warmup:
            by_function[function].run(*args, *kwargs.values(), stream=device_module.current_stream().cuda_stream)

    around_when_imported(private.TRITON_COMPILER, generated)
    when_imported(private.COMPILED_FOR, lambda owner, name: replace(owner, name, staticmethod(_generation)))
    around_when_imported("triton.runtime.jit:JITFunction.run", handwritten)


def _generation() -> dict[str, Any]:
    """Key Inductor's caches by the GPU's generation, not its name, so that types which compile alike do so once."""
    generation = f"simulated-{device_module.get_device_capability()[0]}"
    return {"device": {"name": generation}, "hash": generation}


class Kernel:
    """Takes the place of a compiled kernel in Inductor's code. `parameters` name its arguments, if that is known."""

    def __init__(self, pricing: Pricing, name: str, parameters: Sequence[str]) -> None:
        self._pricing = pricing
        self._name = name
        self._parameters = parameters if _FUSED.match(name) else ()
        self._entries: dict[tuple[int, ...], Entry] = {}

    def run(self, *args: Any, stream: int, **_: Any) -> None:
        native = self._pricing.native
        began = native.real_time()
        named = list(zip(self._parameters or ["out_ptr"] * len(args), args, strict=False))
        tensors = [(name, value) for name, value in named if isinstance(value, torch.Tensor) and value.is_cuda]
        lengths = [value for name, value in named if _LENGTH.fullmatch(name)]
        signature = (*lengths, *(tensor.numel() for _, tensor in tensors))
        if signature not in self._entries:
            self._entries[signature] = self._pricing.add(Call(self._name), self._price(tensors, lengths))
        entry = self._entries[signature]
        entry.calls += 1
        # A kernel that was written by hand does not say what it writes. Its whole numbers are mostly indices to read.
        written = [tensor for name, tensor in tensors if "out_ptr" in name]
        written = [tensor for tensor in written if self._parameters or tensor.is_floating_point()]
        native.discount_since(began)
        for tensor in written:
            native.mark_written(private.address_of(tensor))
        native.queue(stream, entry.price.device_s, entry.price.host_s)

    def _price(self, tensors: Sequence[tuple[str, Any]], lengths: Sequence[int]) -> Price:
        """Price a launch. Of a tensor such as an embedding's table, it touches only as much as it works on."""
        elements = math.prod(lengths) if lengths else math.inf
        size_bytes = 0.0
        for name, tensor in tensors:
            passes = 2 if name.startswith("in_out") else 1
            size_bytes += passes * min(tensor.numel(), elements) * tensor.element_size()
        work = Work("fused", "lanes", elements if lengths else 0, size_bytes)
        device_s = KERNEL_S + self._pricing.roofline.seconds(work)
        return Price(device_s, 2 * LAUNCH_S, unpriced=not self._parameters)  # Triton's launcher takes as long again.
