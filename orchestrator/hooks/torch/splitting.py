"""How a program has split its model over ranks, read from the live objects."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders
from orchestrator.hooks.torch.private import flattened_sizes, is_dtensor, is_fsdp2
from orchestrator.patching import around, on_import


class Splitting:
    """Detects whether the program uses FSDP, DeepSpeed, tensor parallelism or pipeline parallelism."""

    def __init__(self) -> None:
        self.backend = "torch-ddp"
        self.tensor_parallel = 1
        self.pipeline_parallel = 1
        self.micro_batches = 0
        """Those that pipeline stages have run so far."""
        self._has_dtensors = False
        self._fsdp1_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        builders.FSDP1.after(Layer.OBSERVE, self._fsdp1_built)
        # Accelerate imports DeepSpeed wherever it is installed, so only an engine shows that it is used.
        builders.DEEPSPEED.after(Layer.OBSERVE, self._deepspeed_built)
        on_import("torch.distributed.pipelining", self._hook_stages)

    @property
    def split(self) -> bool:
        """Whether a rank holds only part of the model, or leaves its gradients to a library other than DDP."""
        return self.backend != "torch-ddp" or self._has_dtensors or self.pipeline_parallel > 1

    @property
    def can_run_apart(self) -> bool:
        """Whether ranks can train without communicating. Of the ways to split a model, only plain FSDP allows it."""
        if not self.split:
            return True
        return self.backend == "torch-fsdp" and self.tensor_parallel == 1 and self.pipeline_parallel == 1

    def look_at(self, models: Iterable[Any], weights: Iterable[Any]) -> None:
        """Update `backend` and `tensor_parallel` from the placements of any DTensor weights.

        Call it at an optimizer update, when FSDP's weights are sharded.
        """
        has_fsdp = any(is_fsdp2(module) for model in models for module in model.modules())
        for weight in weights:
            if not is_dtensor(weight):
                continue
            self._has_dtensors = True
            dimensions = zip(weight.device_mesh.shape, weight.placements, strict=True)
            ways = [size for size, placement in dimensions if not placement.is_replicate()]
            if has_fsdp and ways:  # FSDP's dimension of the mesh comes first.
                self.backend = "torch-fsdp"
                ways = ways[1:]
            self.tensor_parallel = max(self.tensor_parallel, math.prod(ways))

    def unsharded_sizes(self) -> list[tuple[int, int]]:
        """Return the elements and element size of each weight under the older FSDP, whose optimizers hold shards."""
        return [size for wrapper in self._fsdp1_wrappers for size in flattened_sizes(wrapper)]

    def _fsdp1_built(self, construction: builders.Construction) -> None:
        self.backend = "torch-fsdp"
        self._fsdp1_wrappers.add(construction.instance)

    def _deepspeed_built(self, construction: builders.Construction) -> None:
        self.backend = "deepspeed"
        self.tensor_parallel = torch.distributed.get_world_size() // construction.instance.dp_world_size

    def _hook_stages(self, pipelining: Any) -> None:
        def forward(original: Any, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.pipeline_parallel = stage.group_size
            self.micro_batches += 1
            return original(stage, *args, **kwargs)

        base_class = next(kind for kind in pipelining.PipelineStage.__mro__ if "forward_one_chunk" in vars(kind))
        around(base_class, "forward_one_chunk", forward)
