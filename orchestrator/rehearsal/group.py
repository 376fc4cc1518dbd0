"""A simulated process group, in which every other rank is taken to hold the same values as this one."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from orchestrator.rehearsal.wire import never_compiled
from orchestrator.spec.link import Collective

BACKEND = "rehearsed"
Send = Callable[[Collective, int, list[Any]], Any]
"""Takes a collective's whole size and its result, and gives its Work."""


class Group(dist.ProcessGroup):
    """Computes each collective's result as if all ranks were copies of this one. `send` adds the link's delay."""

    def __init__(self, size: int, send: Send, refuse: Callable[[str], NoReturn], name: str = "") -> None:
        super().__init__(0, size)
        self._size, self._send, self._refuse, self._name = size, send, refuse, name

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        return BACKEND

    @property
    def group_name(self) -> str:
        return self._name

    def _reduced(self, tensor: Any, opts: Any) -> None:
        """Multiply the tensor in place by the group's size if the reduction is a sum. One-byte flags are left alone."""
        summed = getattr(opts, "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
        if summed and self._size > 1 and tensor.element_size() > 1:
            tensor.detach().mul_(self._size)

    @never_compiled
    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        tensors = _listed(tensors)
        for tensor in tensors:
            self._reduced(tensor, opts)
        return self._send("all_reduce", _bytes(tensors), tensors)

    allreduce_coalesced = allreduce

    @never_compiled
    def reduce(self, tensors: Any, opts: Any = None) -> Any:
        self._reduced(tensors[0], opts)
        return self._send("broadcast", _bytes(tensors), tensors)

    @never_compiled
    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        return self._send("broadcast", _bytes(_listed(tensors)), _listed(tensors))

    @never_compiled
    def barrier(self, opts: Any = None) -> Any:
        return self._send("all_reduce", 0, [])

    @never_compiled
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output in outputs[0] if outputs else ():
            output.detach().resize_as_(inputs[0]).copy_(inputs[0].detach())
        return self._send("all_gather", _bytes(inputs) * self._size, inputs)

    gather = allgather

    @never_compiled
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, own in zip(outputs, inputs, strict=True):
            slots = output.detach().view(self._size, -1)  # FSDP gathers from the first of them.
            slots[1:] = slots[0].copy_(own.detach().reshape(-1))
        return self._send("all_gather", _bytes(outputs), outputs)

    @never_compiled
    def all_gather_single(self, output: Any, own: Any, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [own], opts)

    @never_compiled
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, whole in zip(outputs, inputs, strict=True):
            self._reduced(output.detach().copy_(whole.detach().reshape(-1)[: output.numel()].view_as(output)), opts)
        return self._send("reduce_scatter", _bytes(inputs), outputs)

    @never_compiled
    def reduce_scatter_single(self, output: Any, whole: Any, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    @never_compiled
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        self._reduced(outputs[0].detach().copy_(inputs[0][0].detach()), opts)
        return self._send("reduce_scatter", _bytes(inputs[0]), outputs)

    @never_compiled
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if inputs:
            outputs[0].detach().copy_(inputs[0][0].detach())
        return self._send("all_gather", _bytes(outputs) * self._size, outputs)

    @never_compiled
    def send(self, *_: Any) -> NoReturn:
        self._refuse("A pipeline, or anything else that sends from rank to rank,")

    @never_compiled
    def alltoall(self, *_: Any) -> NoReturn:
        self._refuse("An all-to-all, whose routing depends on the other ranks' values,")

    recv = recv_anysource = send
    all_to_all_single = alltoall

    # Their names until torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = alltoall


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _bytes(tensors: list[Any]) -> int:
    """Add up the tensors' sizes. Of a sparse tensor, only the values count."""
    return sum((tensor.coalesce().values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)
