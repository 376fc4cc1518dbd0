"""`torch-fsdp`, and tensor parallelism under either backend: one mesh of replicate, shard and tensor."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from orchestrator.backends import torch_layout, torch_traffic
from orchestrator.backends.session import ALL_WINDOWS, Setup
from orchestrator.backends.torch_session import DTYPES, TorchSession
from orchestrator.errors import Unsupported
from orchestrator.spec.report import Trained


class FSDP(TorchSession):
    moves_the_model = True  # a module at a time, since the whole may not fit one device

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._traffic: dict[str, dict[str, int]] | None = None
        self._mesh: Any = self._make_mesh() if self.distributed else None

    def _make_mesh(self) -> Any:
        """Arrange the ranks as replicate x shard x tensor. Keep the tensor dimension, and return the rest for FSDP."""
        setup, replicas = self.setup, self.setup.context.workers
        shard = min(replicas, setup.options.get("shard_size", replicas)) if setup.sharded else 1
        if setup.options.get("sharding") == "hybrid" and "shard_size" not in setup.options:
            if replicas % setup.nodes:
                raise Unsupported(
                    f"hybrid sharding needs as many workers on each node: {replicas} do not fill {setup.nodes}."
                )
            shard = replicas // setup.nodes
        sizes = {"replicate": replicas // shard, "shard": shard, "tensor": setup.tensor_parallel}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        whole = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self._tensor_mesh = whole["tensor"] if "tensor" in sizes else None
        return whole[tuple(name for name in sizes if name != "tensor")] if self._tensor_mesh else whole

    def wrap(self, first_batch: Any) -> Any:
        """Initialise the model module by module, apply its tensor plan and FSDP sharding, and return it."""
        if self.from_keras:
            raise Unsupported("FSDP cannot shard a Keras model's variables. Use torch-ddp.")
        if any(weight.ndim == 0 for weight in self.plain.parameters()):
            raise Unsupported("FSDP cannot shard a scalar parameter. Give it the shape (1,).")
        ways, model = self.setup.tensor_parallel, self.job.model
        if ways > 1 and self.setup.precision == "fp16":
            raise Unsupported("torch's loss scaler does not work with tensor parallelism. Use bf16.")
        styles = torch_layout.styles(model, self.job.tensor_plan, ways) if ways > 1 else {}
        if self.transport:
            self._copy_rank_0s_weights()
        for module in reversed(list(model.modules())):  # inner ones first
            self.weights.fill(module)
            if module in styles:
                parallelize_module(module, self._tensor_mesh, styles[module], src_data_rank=None)
            if self._mesh.size() > 1:
                self._shard(module)
        if self._mesh.size() > 1:
            return fsdp.fully_shard(self.plain, mesh=self._mesh, mp_policy=self._policy())
        return self.plain.to(self.device) if self.setup.gpu else self.plain

    def _copy_rank_0s_weights(self) -> None:
        for tensor in (*self.plain.parameters(), *self.plain.buffers()):
            if not tensor.is_meta:
                on_device = tensor.detach().to(self.device)
                dist.broadcast(on_device, 0)
                tensor.detach().copy_(on_device)

    def _policy(self) -> Any:
        """Return FSDP's mixed-precision policy: the dtypes in which weights are gathered and gradients reduced."""
        gathered = DTYPES.get(self.setup.precision)
        stored = next(weight.dtype for weight in self.plain.parameters() if weight.requires_grad)
        reduced = DTYPES.get(self.setup.options.get("compression", "none"), stored if gathered else None)
        # Autocast casts what should be. FSDP would cast the whole batch, targets and all.
        return fsdp.MixedPrecisionPolicy(gathered, reduced, cast_forward_inputs=False)

    def _shard(self, module: Any) -> None:
        """Apply `fully_shard` to the module if its class is in `job.shard`, or it is a mixed-precision BatchNorm."""
        gathered = DTYPES.get(self.setup.precision)
        weighted = gathered and getattr(module, "weight", None) is not None
        if weighted and not self.setup.gpu and isinstance(module, torch.nn.LayerNorm | torch.nn.GroupNorm):
            module.register_forward_pre_hook(lambda _, args: (args[0].to(gathered),))  # CUDA's autocast would cast.
        if weighted and getattr(module, "running_mean", None) is not None:
            # BatchNorm's weights must be of the same type as its statistics.
            fsdp.fully_shard(module, mesh=self._mesh, mp_policy=replace(self._policy(), param_dtype=None))
        elif isinstance(module, tuple(self.job.shard)):
            fsdp.fully_shard(module, mesh=self._mesh, mp_policy=self._policy())

    def to_optimize(self) -> list[Any]:
        """Group the weights by their mesh, since a fused or foreach update takes those of one mesh at a time."""
        by_mesh: dict[Any, list[Any]] = {}
        for weight in self.trainable():
            by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
        return [{"params": weights} for weights in by_mesh.values()] if len(by_mesh) > 1 else self.trainable()

    def step(self, batches: list[Any], exchange: bool) -> None:
        """Take one optimizer step. The first counts its collectives; later ones skip them unless `exchange`."""
        ways = self.setup.tensor_parallel
        with contextlib.ExitStack() as meanwhile:
            if self.distributed and self._traffic is None:
                self._traffic = {}
                meanwhile.enter_context(torch_traffic.counted(self._traffic, ways))
                meanwhile.callback(self._offer_windows)
                if ways > 1:
                    meanwhile.enter_context(torch.compiler.set_stance("force_eager"))
            elif not exchange:
                meanwhile.enter_context(torch_traffic.left_out(self._traffic or (), ways))
            super().step(batches, True)

    def _offer_windows(self) -> None:
        """Set `windows` to the diagnostic windows that can run, given the kinds of traffic in the first step.

        Tensor-parallel collectives inside compiled blocks cannot be skipped, so no window leaves those out.
        """
        kinds = [*(self._traffic or ())]
        if torch_traffic.TENSOR in kinds and self.setup.options.get("compile"):
            self.windows = ("replay", *(f"without_{kind}" for kind in kinds if kind != torch_traffic.TENSOR))
        else:
            self.windows = (*ALL_WINDOWS, *(f"without_{kind}" for kind in kinds if len(kinds) > 1))

    def without(self, traffic: str) -> contextlib.AbstractContextManager[Any]:
        return torch_traffic.left_out([traffic], self.setup.tensor_parallel)

    def exchanging(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        """Turn the all-reduce between replicas on if `now`, and off otherwise. Return an empty context.

        The reduce-scatter always runs, or each worker would hold whole gradients.
        """
        if self._mesh.size() > 1:
            self.wrapped.set_requires_all_reduce(now)
        return contextlib.nullcontext()

    def inspect(self) -> Trained:
        return replace(super().inspect(), tensor_parallel=self.setup.tensor_parallel, traffic=self._traffic or {})

    def whole(self, weight: Any) -> Any:
        return weight.full_tensor() if isinstance(weight, DTensor) else weight
