"""Tells from rank 0's own loader whether the other ranks would train on the very same samples.

They would if the loader has one of torch's plain samplers, its order is the same in every process, and neither its
data nor any seed is worked out from the rank. Any other loader is taken to give each rank its own share.
"""

import ast
import re
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, WeightedRandomSampler

from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.hooks import builders, call_source
from orchestrator.hooks.torch.loaders import source_of

_DIFFERS_BY_RANK = re.compile(r"rank|process_index|device_specific|shard|^(getpid|time|time_ns)$", re.IGNORECASE)


class SharedData:
    """Watches the script's loaders. Make it once the process has its random seed, and before the script starts."""

    def __init__(self) -> None:
        self._random_seed = torch.initial_seed()
        self._in_one_order: dict[Hashable, bool] = {}
        self._origins: dict[Hashable, Any] = {}
        START_EPOCH.intercept(Layer.REHEARSAL, self._start_epoch)

    def is_shared(self, feeders: Collection[Hashable]) -> bool:
        """Return whether every rank would get the same batches from these sources."""
        if not feeders or not all(self._in_one_order.get(source) for source in feeders):
            return False
        return not _seeds_by_rank() and not any(_built_by_rank(self._origins[source]) for source in feeders)

    def _start_epoch(self, proceed: Any, loader: Any) -> Any:
        source = source_of(loader)
        self._in_one_order[source] = self._has_one_order(loader)
        self._origins[source] = builders.LOADER.origin_of(loader)
        return proceed(loader)

    def _has_one_order(self, loader: Any) -> bool:
        # A subclass, such as Accelerate's, may hand out rank 0's batches.
        if type(loader).__iter__ is not DataLoader.__iter__:
            return False
        sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else loader.batch_sampler
        if type(sampler) in (RandomSampler, WeightedRandomSampler):
            return sampler.generator is not None or torch.initial_seed() != self._random_seed
        return type(sampler) is SequentialSampler


def _built_by_rank(origin: Any) -> bool:
    call = call_source.call_at(origin.span) if origin and origin.span else None
    return call is not None and _differs_by_rank([call], call_source.tree_of(origin.span.file))


def _seeds_by_rank() -> bool:
    """Return whether the user's code passes something of the rank's to a function with `seed` in its name."""
    for tree in map(call_source.tree_of, call_source.users_files()):
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        if _differs_by_rank([call for call in calls if "seed" in (call_source.name_of(call.func) or "")], tree):
            return True
    return False


def _differs_by_rank(calls: Iterable[ast.Call], tree: ast.AST) -> bool:
    arguments = [argument for call in calls for argument in (*call.args, *call.keywords)]
    names = call_source.names_behind(arguments, tree)
    names |= {argument.arg or "" for argument in arguments if isinstance(argument, ast.keyword)}
    return any(map(_DIFFERS_BY_RANK.search, names))
