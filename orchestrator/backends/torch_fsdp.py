"""`torch-fsdp`: FSDP2. Each worker holds a share of the weights, and gathers a module's when it runs."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from orchestrator.backends.torch_session import DTYPES, TorchSession
from orchestrator.errors import Unsupported


class FSDP(TorchSession):
    moves_the_model = True  # a module at a time, since the whole may not fit one device

    def wrap(self, first_batch: Any) -> Any:
        if self.from_keras:
            raise Unsupported("FSDP cannot shard a Keras model's variables. Use torch-ddp.")
        if any(weight.ndim == 0 for weight in self.plain.parameters()):
            raise Unsupported("FSDP cannot shard a scalar parameter. Give it the shape (1,).")
        for tensor in (*self.plain.parameters(), *self.plain.buffers()):
            dist.broadcast(moved := tensor.detach().to(self.device), 0)
            tensor.detach().copy_(moved)
        gathered = DTYPES.get(self.setup.precision)
        reduced = DTYPES.get(self.setup.options.get("compression", "none"), gathered and self.trainable()[0].dtype)
        # Autocast casts what should be. FSDP would cast the whole batch, targets and all.
        policy = MixedPrecisionPolicy(gathered, reduced, cast_forward_inputs=False)
        mesh = self._mesh()
        for module in reversed(list(self.job.model.modules())):  # inner ones first
            weighted = gathered and getattr(module, "weight", None) is not None
            if weighted and not self.setup.gpu and isinstance(module, torch.nn.LayerNorm | torch.nn.GroupNorm):
                module.register_forward_pre_hook(lambda _, args: (args[0].to(gathered),))  # CUDA's autocast would cast.
            if weighted and getattr(module, "running_mean", None) is not None:
                # BatchNorm's weights must be of the same type as its statistics.
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduced))
            elif isinstance(module, tuple(self.job.shard)):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        return fully_shard(self.plain, mesh=mesh, mp_policy=policy)

    def _mesh(self) -> Any:
        workers, nodes = self.setup.context.workers, self.setup.nodes
        if self.setup.options.get("sharding") != "hybrid" or nodes == 1:
            return init_device_mesh(self.device.type, (workers,))
        if workers % nodes:
            raise Unsupported(f"hybrid sharding needs as many workers on each node: {workers} do not fill {nodes}.")
        return init_device_mesh(self.device.type, (nodes, workers // nodes), mesh_dim_names=("replicate", "shard"))

    def exchanging(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        """Every batch's gradients are scattered, or each worker would hold them whole. Only replicas can wait."""
        self.wrapped.set_requires_all_reduce(now)
        return contextlib.nullcontext()

    def whole(self, weight: Any) -> Any:
        return weight.full_tensor() if self.distributed else weight
