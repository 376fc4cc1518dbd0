"""Sees whether a script syncs its gradients, does it for one that does not, and turns it off for a window."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from orchestrator.backends.batches import map_arrays
from orchestrator.backends.torch_traffic import ALONE, done
from orchestrator.errors import Unsupported
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.probe.torch.layout import Layout
from orchestrator.profiling.journal import Journal

# The trial's own timeout ends a hang, and can tell which rank caused it.
PATIENCE = timedelta(days=1)
ESTIMATE = (
    "The script ran as a single process, so copies of it ran with their gradients averaged before each optimizer step. "
    "This estimates a port to DDP, which would also shard the data and overlap the all-reduce with the backward pass."
)
UNCONNECTED = (
    "The script forms a process group but syncs no gradients: is the model wrapped in DistributedDataParallel, "
    "and called through it? The probe averaged them before each optimizer step, which estimates a port to DDP."
)


class GradientSync:
    def __init__(self, probe: Probe, layout: Layout) -> None:
        self._probe, self._layout = probe, layout
        self._wrapped = False
        self._reduced = 0
        self._group: Any = None
        self._decided = probe.process.world_size == 1
        self._shared: set[int] = set()
        self._due_bytes = 0
        self.transport: str | None = None
        if probe.journal:
            self._watch(probe.journal)
        around(DistributedDataParallel, "forward", self._forward)
        for name, alone in ALONE.items():
            if hasattr(dist, name):  # Not every version has each.
                around(dist, name, self._collective(name, alone))

    @property
    def estimated(self) -> bool:
        return self._group is not None

    def backward_starts(self) -> None:
        if self._probe.journal and self._due_bytes:
            self._probe.journal.collective("DDP", self._due_bytes)
        self._due_bytes = 0

    def _watch(self, journal: Journal) -> None:
        def wrapped(original: Any, /, *args: Any, **kwargs: Any) -> None:
            journal.setting("backward", "find_unused_parameters", "bucket_cap_mb", "broadcast_buffers")
            original(*args, **kwargs)

        def threads(original: Any, count: int) -> None:
            if count * self._probe.local_size > len(os.sched_getaffinity(0)):
                journal.setting("threads")
            original(count)

        around(DistributedDataParallel, "__init__", wrapped)
        around(torch, "set_num_threads", threads)

    def before_update(self, weights: list[Any]) -> None:
        if not self._decided:
            self._decide(weights)
        if not self.estimated or not self._probe.window.exchange:
            return
        for weight in weights:
            if id(weight) not in self._shared:  # Copies start from rank 0's weights, as under DDP.
                self._shared.add(id(weight))
                self._group.broadcast(weight.data, 0).wait()
        gradients: dict[Any, list[Any]] = {}
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if weight.grad.is_sparse:
                self._group.allreduce([weight.grad]).wait()
                weight.grad.div_(self._probe.process.world_size)
            else:
                gradients.setdefault(weight.grad.dtype, []).append(weight.grad.data)
        for alike in gradients.values():
            flat = torch.cat([gradient.reshape(-1) for gradient in alike]).div_(self._probe.process.world_size)
            self._group.allreduce([flat]).wait()
            for gradient, mean in zip(alike, flat.split([gradient.numel() for gradient in alike]), strict=True):
                gradient.copy_(mean.view_as(gradient))

    def _decide(self, weights: list[Any]) -> None:
        probe, self._decided = self._probe, True
        if probe.script.backend == "torch-fsdp" and not self._layout.split:
            probe.refuse(Unsupported("the script does not shard its model, and the probe cannot. Use torch-ddp."))
        by_hand = self._reduced >= sum(weight.numel() for weight in weights if weight.grad is not None) / 2 > 0
        if self._wrapped or self._layout.split or by_hand:
            # After a bare init_process_group() it is one for each kind of device, as in `cpu:gloo,cuda:nccl`.
            chosen = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
            self.transport = chosen.get("cuda" if probe.resources.device == "gpu" else "cpu")
            return
        if dist.is_initialized():
            probe.warn(UNCONNECTED)
        else:
            probe.note(ESTIMATE)
        self._connect()

    def _connect(self) -> None:
        """A group of the probe's own, so that the script still finds `torch.distributed` as it left it."""
        if self._probe.stage:
            self._group = self._probe.stage.group(range(self._probe.process.world_size))
            return
        rank, size, host = (
            self._probe.process.rank,
            self._probe.process.world_size,
            self._probe.process.peers_address[0],
        )
        store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False) if rank == 0 else None
        port = max(self._probe.peers.gather(store.port if store else 0))
        store = store or dist.TCPStore(host, port, size)
        if self._probe.resources.device == "gpu":
            self.transport, self._group = "nccl", dist.ProcessGroupNCCL(store, rank, size)
        else:
            self.transport, self._group = "gloo", dist.ProcessGroupGloo(store, rank, size, PATIENCE)

    def _forward(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._wrapped = True
        if self._probe.journal and wrapper.require_backward_grad_sync and self._probe.process.world_size > 1:
            self._due_bytes = sum(weight.nbytes for weight in wrapper.parameters() if weight.requires_grad)
        if self._probe.window.exchange:
            return original(wrapper, *args, **kwargs)
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            args, kwargs = map_arrays(lambda each: each.to(device) if torch.is_tensor(each) else each, (args, kwargs))
        return wrapper.module(*args, **kwargs)

    def _collective(self, name: str, alone: Callable[..., None]) -> Callable[..., Any]:
        def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._decided and name == "all_reduce":
                self._reduced += (args[0] if args else kwargs["tensor"]).numel()
            if (journal := self._probe.journal) and self._probe.process.world_size > 1:
                sizes = [each.nbytes for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
                journal.collective(name, min(sizes, default=0))
            if self._probe.window.exchange or os.getpid() != self._probe.pid:
                return original(*args, **kwargs)
            alone(*args, **kwargs)
            return done(kwargs)

        return hook
