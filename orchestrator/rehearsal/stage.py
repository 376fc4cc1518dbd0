"""Makes every process group of this process a rehearsed one, whatever backend is asked for."""

import inspect
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from orchestrator.entry_points import INIT_PROCESS_GROUP, Layer
from orchestrator.errors import cannot_rehearse
from orchestrator.frameworks.torch.devices import DEVICE_TYPE
from orchestrator.frameworks.torch.private import GROUP_MAKER
from orchestrator.node import child
from orchestrator.patching import around, on_import, replace
from orchestrator.rehearsal.group import BACKEND, Group
from orchestrator.rehearsal.shared_data import SharedData
from orchestrator.rehearsal.wire import Wire
from orchestrator.spec.link import Collective
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

_STORE_WAIT = timedelta(seconds=10)  # No other rank will ever set a key.


class Stage:
    """Patches `torch.distributed` so that this process is rank 0 of simulated groups, with modelled link delays."""

    def __init__(self, process: Process, reporter: Reporter) -> None:
        assert process.trial.resources.rehearsal
        self._process, self._reporter, self._links = process, reporter, process.trial.resources.rehearsal
        self._local = int(os.environ["LOCAL_WORLD_SIZE"])
        self._wires = {crosses: Wire() for crosses in (False, True)}
        self._groups: list[Group] = []  # torch's C++ holds a group without its Python part.
        self._backend_asked = ""
        """The backend that the script named for the group that is being made."""
        self._default_backend = ""
        self._install()

    def _install(self) -> None:
        def make(options: Any, _: Any) -> Group:
            ranks = options.global_ranks_in_group or range(options.group_size)
            return self.group(ranks, options.group_id, self._backend_asked)

        def connect(original: Any, /, backend: str | None = None, *args: Any, **kwargs: Any) -> Any:
            self._default_backend = backend or ""
            (store := dist.HashStore()).set_timeout(_STORE_WAIT)
            return original(BACKEND, store=store, rank=0, world_size=self._process.world_size, timeout=_STORE_WAIT)

        def ours(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            self._backend_asked = self._default_backend if given["backend"] == BACKEND else given["backend"]
            return original(**given | {"backend": dist.Backend(BACKEND), "device_id": None})

        dist.Backend.register_backend(BACKEND, make, extended_api=True, devices=["cpu", DEVICE_TYPE])
        INIT_PROCESS_GROUP.intercept(Layer.REHEARSAL, connect)
        for module in (dist.distributed_c10d, dist.device_mesh):  # Each holds the name too.
            around(module, "init_process_group", connect)
        around(dist.distributed_c10d, GROUP_MAKER, ours)
        for module in (dist, dist.distributed_c10d):
            if hasattr(module, "split_group"):
                replace(module, "split_group", _split_group)
        replace(dist, "monitored_barrier", lambda group=None, *_, **__: dist.barrier(group))
        on_import("torch.distributed.rpc", lambda rpc: replace(rpc, "init_rpc", lambda *_, **__: self.refuse("RPC")))
        on_import("torch.distributed.pipelining", self._refuse_stages)

    def group(self, ranks: Sequence[int], name: str = "", backend: str = "gloo") -> Group:
        """Return a simulated group of these ranks, whose collectives take the time of the link between them.

        On GPUs, unless `backend` is gloo, its barriers and object collectives block the CPU until the GPU gets there.
        An empty `backend` stands for the device's default.
        """
        nodes, size = len({rank // self._local for rank in ranks}), len(ranks)
        wire = self._wires[nodes > 1]
        on_this_node = sum(rank < self._local for rank in ranks)
        trial, report = self._process.trial, self._reporter.report
        gloo = trial.resources.device == "cpu" or trial.target.options.get("collective") == "gloo"
        device_only = trial.resources.on_gpu and "gloo" not in backend.lower()

        def send(collective: Collective, size_bytes: int, result: list[Any]) -> Any:
            if report.setup_s is None:  # Weights are sent once, and nobody should wait for that here.
                return wire.carry(0, result, device_only)
            inside, between = self._links.inside, self._links.between
            seconds, error = inside.seconds(collective, size_bytes, on_this_node, 1, gloo), inside.error
            if nodes > 1:
                # The node's other workers are in like groups, which cross the same wire at the same time.
                crossing_s = between.seconds(collective, size_bytes * self._local / on_this_node, size, nodes, gloo)
                # The data still pass from worker to worker inside each node, so the slower link sets the pace.
                seconds, error = max((seconds, error), (crossing_s, between.error))
            report.link_error_s += seconds * error
            return wire.carry(seconds, result, device_only)

        self._groups.append(Group(size, send, self.refuse, name))
        return self._groups[-1]

    def script_starts(self) -> None:
        """Start to watch a script's loaders, for `shared_data`."""
        self.shared_data = SharedData()

    def refuse(self, what: str) -> NoReturn:
        """Report that `what` cannot be rehearsed, and exit the process. A script could catch an exception."""
        self._reporter.report.cannot_rehearse = True
        self._reporter.fail(cannot_rehearse(what))
        child.leave(1)

    def _refuse_stages(self, pipelining: Any) -> None:
        replace(pipelining.PipelineStage, "__init__", lambda *_, **__: self.refuse("A pipeline"))


def _split_group(parent_pg: Any = None, split_ranks: Sequence[Sequence[int]] = (), *_: Any, **__: Any) -> Any:
    """Make rank 0's part of a split as an ordinary group. Torch's own way needs a real communicator to split."""
    parent_ranks = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    for part in split_ranks:
        ranks = [parent_ranks[position] for position in part]
        if 0 in ranks:
            return dist.new_group(ranks)
    return None
