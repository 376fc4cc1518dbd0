"""How a script has split its model, and in what precision it computes, read from the live objects."""

import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from orchestrator.backends.torch_private import FSDPModule, computed_types, flattened_sizes
from orchestrator.backends.torch_session import has_tf32
from orchestrator.errors import Unsupported
from orchestrator.patching import around, on_import

PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Layout:
    def __init__(self) -> None:
        self.backend = "torch-ddp"
        self.tensor_parallel = self.pipeline_parallel = 1
        self.micro_batches = 0
        """Those that pipeline stages have run so far."""
        self._distributed_tensors = False
        self._flattened: weakref.WeakSet[Any] = weakref.WeakSet()
        around(FullyShardedDataParallel, "__init__", self._library("torch-fsdp"))
        # Accelerate imports DeepSpeed wherever it is installed, so only an engine shows that it is used.
        on_import("deepspeed", lambda module: around(module.DeepSpeedEngine, "__init__", self._library("deepspeed")))
        on_import("torch.distributed.pipelining", self._hook_stages)

    @property
    def split(self) -> bool:
        """Whether a rank holds only part of the model, or leaves its gradients to a library other than DDP."""
        return self.backend != "torch-ddp" or self._distributed_tensors or self.pipeline_parallel > 1

    @property
    def can_run_apart(self) -> bool:
        """FSDP's collectives can be stood in for. Others that hold a model together cannot."""
        return not self.split or (self.backend, self.tensor_parallel, self.pipeline_parallel) == ("torch-fsdp", 1, 1)

    def look_at(self, models: Iterable[Any], weights: Iterable[Any]) -> None:
        """At an update, when FSDP's weights are in their shards."""
        fsdp = any(isinstance(part, FSDPModule) for model in models for part in model.modules())
        for weight in (weight for weight in weights if isinstance(weight, DTensor)):
            self._distributed_tensors = True
            sizes = [
                size
                for size, how in zip(weight.device_mesh.shape, weight.placements, strict=True)
                if not how.is_replicate()
            ]
            if fsdp and sizes:  # FSDP's dimension of the mesh comes first.
                self.backend, sizes = "torch-fsdp", sizes[1:]
            self.tensor_parallel = max(self.tensor_parallel, math.prod(sizes))

    def whole_sizes(self) -> list[tuple[int, int]]:
        """Under the older FSDP an optimizer holds only shards. The number and byte width of the weights in all."""
        return [size for wrapper in self._flattened for size in flattened_sizes(wrapper)]

    def _library(self, backend: str) -> Any:
        def made(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            if type(wrapper).__name__ == "PipelineEngine":
                raise Unsupported("the probe cannot follow DeepSpeed's pipeline engine.")
            self.backend = backend
            original(wrapper, *args, **kwargs)
            if backend == "deepspeed":
                self.tensor_parallel = torch.distributed.get_world_size() // wrapper.dp_world_size
            else:
                self._flattened.add(wrapper)

        return made

    def _hook_stages(self, pipelining: Any) -> None:
        def forward(original: Any, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.pipeline_parallel, self.micro_batches = stage.group_size, self.micro_batches + 1
            return original(stage, *args, **kwargs)

        every_stage = next(kind for kind in pipelining.PipelineStage.__mro__ if "forward_one_chunk" in vars(kind))
        around(every_stage, "forward_one_chunk", forward)


def precision(outputs: list[Any], weight: Any) -> str:
    """From what a forward pass computed, since wrappers turn autocast on, or cast the weights, inside it."""
    types = {weight.dtype} | {kind for node in graph(outputs) for kind in computed_types(node)}
    if lowered := [name for kind, name in PRECISIONS.items() if kind in types]:
        return lowered[-1]
    matmul = torch.backends.cuda.matmul  # Reading its older flag raises once the newer has been set.
    tf32 = weight.is_cuda and (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )
    return "tf32" if tf32 and has_tf32(weight.device) else "fp32"


def graph(tensors: list[Any]) -> Iterator[Any]:
    """The autograd nodes that these came from."""
    waiting, seen = [getattr(tensor, "grad_fn", None) for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]
