"""Sees whether a script syncs its gradients, does it for one that does not, and turns it off for a window."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.accelerators import ACCELERATOR
from orchestrator.entry_points import DDP_FORWARD, Layer
from orchestrator.errors import Unsupported
from orchestrator.frameworks.batches import map_arrays
from orchestrator.frameworks.torch import collectives
from orchestrator.frameworks.torch.devices import DEVICE_TYPE, accelerator_group
from orchestrator.hooks import events
from orchestrator.hooks.torch.collectives import intercept_all
from orchestrator.hooks.torch.splitting import Splitting
from orchestrator.patching import substitute
from orchestrator.probe.steps import Probe
from orchestrator.spec.note import Note

# The trial's own timeout ends a hang, and can tell which rank caused it.
PATIENCE = timedelta(days=1)


class GradientSync:
    """Detects at the first update whether the script syncs its gradients, and syncs them if it does not.

    The script does if it has called DDP, split its model, or all-reduced at least half as many values as it has
    gradients. Otherwise its ranks are unconnected copies, and we average their gradients before each update.
    """

    def __init__(self, probe: Probe, splitting: Splitting) -> None:
        self.transport: str | None = None
        self.sends_messages = False
        """Whether this rank's steps send to single ranks. Nothing can stand in for those that it sends to."""
        self._probe = probe
        self._splitting = splitting
        self._decided = probe.process.world_size == 1
        self._called_ddp = False
        self._values_all_reduced = 0
        self._group: Any = None
        self._broadcast_weights: set[int] = set()
        DDP_FORWARD.intercept(Layer.PROBE, self._ddp_forward)
        intercept_all(Layer.PROBE, self._collective)
        substitute(dist.ProcessGroup, "send", self._noting_messages)  # P2POp refuses a patched dist.isend.
        events.subscribe(events.GradientsReady, self._gradients_ready)

    @property
    def estimated(self) -> bool:
        """Whether we sync the gradients, and not the script."""
        return self._group is not None

    def _gradients_ready(self, event: events.GradientsReady) -> None:
        if not self._decided:
            self._decided = True
            self._decide(event.weights)
        if self.estimated and self._probe.window.exchange:
            self._start_alike(event.weights)
            self._average_gradients(event.weights)

    def _decide(self, weights: list[Any]) -> None:
        probe = self._probe
        if probe.script.backend == "torch-fsdp" and not self._splitting.split:
            probe.refuse(Unsupported("the script does not shard its model, and the probe cannot. Use torch-ddp."))
        gradient_values = sum(weight.numel() for weight in weights if weight.grad is not None)
        syncs_by_hand = self._values_all_reduced >= gradient_values / 2 > 0
        if self._called_ddp or self._splitting.split or syncs_by_hand:
            # After a bare init_process_group() it is one for each kind of device, as in `cpu:gloo,cuda:nccl`.
            by_device = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
            self.transport = by_device.get(DEVICE_TYPE if probe.resources.on_gpu else "cpu")
            return
        if dist.is_initialized():
            probe.warn(Note("probe.gradients_not_synced"))
        else:
            probe.note(Note("probe.estimates_ddp"))
        self._connect()

    def _connect(self) -> None:
        """Create a separate process group for averaging gradients, leaving the script's default group untouched."""
        probe = self._probe
        rank, size = probe.process.rank, probe.process.world_size
        if probe.stage:
            self._group = probe.stage.group(range(size))
            return
        host, _ = probe.process.peers_address
        if rank == 0:
            store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False)
            probe.peers.gather(store.port)
        else:
            store = dist.TCPStore(host, max(probe.peers.gather(0)), size)
        if probe.resources.on_gpu:
            self.transport = ACCELERATOR.collective_library
            self._group = accelerator_group(store, rank, size)
        else:
            self.transport = "gloo"
            self._group = dist.ProcessGroupGloo(store, rank, size, PATIENCE)

    def _start_alike(self, weights: list[Any]) -> None:
        """Give each weight rank 0's values the first time that it is updated, as DDP does."""
        for weight in weights:
            if id(weight) not in self._broadcast_weights:
                self._broadcast_weights.add(id(weight))
                self._group.broadcast(weight.data, 0).wait()

    def _average_gradients(self, weights: list[Any]) -> None:
        """All-reduce the dense gradients in one message for each dtype, and the sparse ones singly."""
        size = self._probe.process.world_size
        dense: dict[Any, list[Any]] = {}
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if weight.grad.is_sparse:
                self._group.allreduce([weight.grad]).wait()
                weight.grad.div_(size)
            else:
                dense.setdefault(weight.grad.dtype, []).append(weight.grad.data)
        for gradients in dense.values():
            message = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(size)
            self._group.allreduce([message]).wait()
            means = message.split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view_as(gradient))

    def _ddp_forward(self, proceed: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run DDP's forward pass, or in a window without gradient sync call the wrapped model directly."""
        self._called_ddp = True
        if self._probe.window.exchange:
            return proceed(ddp, *args, **kwargs)
        if ddp.device_ids:  # DDP would have moved the inputs.
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = map_arrays(
                lambda value: value.to(device) if torch.is_tensor(value) else value, (args, kwargs)
            )
        return ddp.module(*args, **kwargs)

    def _noting_messages(self, send: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.sends_messages = self._decided
            return send(*args, **kwargs)

        return noted

    def _collective(self, name: str, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a collective, or fake it in a window without sync. Before the first update, count all-reduced values."""
        if not self._decided and name == "all_reduce":
            tensor = args[0] if args else kwargs["tensor"]
            self._values_all_reduced += tensor.numel()
        if self._probe.window.exchange or os.getpid() != self._probe.pid:
            return proceed(*args, **kwargs)
        return collectives.skip(name, *args, **kwargs)
