"""The library functions that several parts of this package intercept, and the order in which they do so.

Each is patched once, when the first part asks for it, so a trial pays only for the hooks that it uses. The calls that
build something, such as a loader or a trainer, are in `hooks/builders.py`, and follow the same order.
"""

from enum import IntEnum, auto
from typing import Any

from orchestrator.patching import Hook, hooked, substitute, when_imported


class Layer(IntEnum):
    """Who intercepts a call. A call passes down through the layers in this order, and its result comes back up."""

    OBSERVE = auto()
    """Emits events, and changes nothing. It sees a call as the user made it, and times all that lies below."""
    SEEDING = auto()
    """Gives a seeded run's loaders random numbers of their own."""
    TUNING = auto()
    """Makes a remedy's edits. They stand for edits to the user's source, so all later layers must see them."""
    PROFILE = auto()
    """Cuts epochs short, and brings validation and checkpoints forward."""
    PROBE = auto()
    """Imposes the trial's ranks and devices, and replays batches or leaves out collectives for a window."""
    REHEARSAL = auto()
    """Stands in for the other ranks, whichever the probe asked for."""
    GUARD = auto()
    """Redirects writes. It is last, so that no layer can get past it."""


class EntryPoint:
    """A library function that is patched once, and then calls the hooks of any number of layers in their order."""

    def __init__(self, *references: str) -> None:
        """Name the functions to intercept, as `module:Class.method` or `module:function`. All get the same hooks."""
        self._references = references
        self._hooks: dict[Layer, Hook] = {}
        self._chains: list[_Chain] = []

    def intercept(self, layer: Layer, hook: Hook) -> None:
        """Have calls go to `hook(proceed, *args, **kwargs)`, where `proceed` calls the layers below it."""
        if layer in self._hooks:
            raise ValueError(f"{layer.name} intercepts {self._references[0]} already")
        is_first = not self._hooks
        self._hooks[layer] = hook
        for chain in self._chains:
            chain.link(self._hooks)
        if is_first:
            for reference in self._references:
                when_imported(reference, self._patch)

    def _patch(self, owner: Any, name: str) -> None:
        def make(original: Any) -> Any:
            chain = _Chain(original)
            chain.link(self._hooks)
            self._chains.append(chain)
            return hooked(chain.call, original, shielded=False)  # Each of its layers is.

        substitute(owner, name, make)


class _Chain:
    """One library function, inside the hooks of its entry point."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._outermost = original

    def link(self, hooks: dict[Layer, Hook]) -> None:
        function = self._original
        for layer in sorted(hooks, reverse=True):
            function = hooked(hooks[layer], function)
        self._outermost = function

    def call(self, _original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._outermost(*args, **kwargs)


MAKE_FOLDER = EntryPoint("os:mkdir")
SET_VARIABLE = EntryPoint("os:_Environ.__setitem__")
MODULE_CODE = EntryPoint("importlib.machinery:SourceFileLoader.get_code")

INIT_PROCESS_GROUP = EntryPoint("torch.distributed:init_process_group")
START_EPOCH = EntryPoint("torch.utils.data:DataLoader.__iter__")
DDP_FORWARD = EntryPoint("torch.nn.parallel:DistributedDataParallel.forward")
COLLECTIVES = {
    name: EntryPoint(f"torch.distributed:{name}")
    for name in (
        "all_reduce",
        "reduce",
        "broadcast",
        "broadcast_object_list",
        "barrier",
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_single",
        "all_gather_object",
        "gather",
        "gather_object",
        "scatter",
        "all_to_all",
        "all_to_all_single",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
    )
}
"""By their names in `torch.distributed`. Not every version has each."""

TF_DATA_FETCH = EntryPoint(
    *(
        f"{iterator}.{method}"
        for iterator in (
            "tensorflow.python.data.ops.iterator_ops:OwnedIterator",
            "tensorflow.python.distribute.input_lib:DistributedIteratorBase",
        )
        for method in ("__next__", "get_next", "get_next_as_optional")
    )
)
