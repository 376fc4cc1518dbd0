"""Proves that a `DataLoader` gives the same batches with more workers, and with workers that last."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.spec.tuning import Finding
from orchestrator.tuning.rank.proofs import data
from orchestrator.tuning.rank.proofs.aliases import Aliases
from orchestrator.tuning.rank.proofs.heap import is_users_class
from orchestrator.tuning.rank.proofs.program import Program, Running, is_generator, is_stored, nodes_in, word
from orchestrator.tuning.rank.proofs.reach import Reach

_FETCHED_WITH = ("dataset", "collate_fn", "worker_init_fn", "generator", None)
"""The arguments of a `DataLoader` that decide its samples. None is the name of a `**` argument."""
_MAKE_ITERATORS = ("iter", "cycle", "zip", "enumerate", "tqdm")


@dataclass
class Reading:
    """A loader, and the moment at which it was first read."""

    loader: Any
    stack: Sequence[Running]
    before: Reach | None = None
    """The objects and state that fetching could reach at that moment."""


def fetching_reach(program: Program, loader: Any) -> Reach:
    """Return the objects and code reachable from a loader's data set, `collate_fn` and `worker_init_fn`."""
    return Reach(program, [loader.dataset, loader.collate_fn, loader.worker_init_fn])


def workers_differ(program: Program, reading: Reading) -> Iterator[str | Finding]:
    """Yield each reason that a loader's batches could change if worker processes fetched them ahead of time."""
    loader = reading.loader
    reach = fetching_reach(program, loader)
    if reading.before:
        yield from data.seen_to_change(reading.before, reach)
    if is_users_class(type(loader)):
        yield f"{type(loader).__name__} is a loader of the script's own"
    yield from data.fetching_has_effects(program, reach, loader.collate_fn)
    yield from data.script_interferes(program, reach, reading.stack)
    iterable = isinstance(loader.dataset, IterableDataset)
    is_distributed = dist.is_initialized() and dist.get_world_size() > 1
    would_be_reseeded = reach.draws - {"torch"} and not loader.num_workers
    if is_distributed and would_be_reseeded and (iterable or data.ignores_its_index(reach)):
        yield "workers are seeded from PyTorch's generator, so the ranks might draw the same samples"
    if not iterable:
        yield from _sampler_differs(program, reading)
    if loader.num_workers:  # The survey's fetching was done in them, and left no trace here.
        with contextlib.suppress(Exception):
            _fetch_one(loader.dataset)
        yield from data.seen_to_change(reach, fetching_reach(program, loader))


def _fetch_one(dataset: Any) -> Any:
    return next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]


def _sampler_differs(program: Program, reading: Reading) -> Iterator[str]:
    """Yield each reason that reading the sampler ahead could change the batches.

    The sampler stays in the main process, so it may keep a generator and an epoch.
    """
    loader = reading.loader
    samplers = [loader.sampler, loader.batch_sampler]
    for inner in ("batch_sampler", "sampler"):
        samplers += [getattr(sampler, inner, None) for sampler in samplers]
    generators = [getattr(sampler, "generator", None) for sampler in samplers]
    skipped = [loader.dataset, *(generator for generator in generators if type(generator) is torch.Generator)]
    reach = Reach(program, samplers, skipped)
    reach.draws.clear()
    yield from data.fetching_has_effects(program, reach)
    yield from data.script_interferes(program, reach, reading.stack, allowed=["set_epoch"])


def built_again(program: Program, stack: Sequence[Running], site: Running) -> Iterator[str]:
    """Yield an obstacle if the line `site` may build another loader after `stack`, on data not yet seen."""
    later = program.later(stack)
    rebound = {word(node) for node in later if is_stored(node)}
    for scope in program.definitions(site.frame.f_code, site.frame.f_globals):
        if not isinstance(scope, ast.Module):
            rebound |= {word(node) for node in ast.walk(scope.args)} - {"self"}
        for call in ast.walk(scope):
            if call not in later or not isinstance(call, ast.Call):
                continue
            if _builds_a_loader(program, call, site.line) and _may_get_other_data(call, rebound - {""}):
                yield f"{program.place(call)} may build a loader of other data later"


def _builds_a_loader(program: Program, call: ast.Call, line: int) -> bool:
    if not call.lineno <= line <= (call.end_lineno or 0):
        return False
    called = program.value(call.func)
    return isinstance(called, type) and issubclass(called, DataLoader)


def _may_get_other_data(call: ast.Call, rebound: set[str]) -> bool:
    """Tell whether what a loader fetches with is computed in the call, or comes from a name that is set again."""
    arguments = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg in _FETCHED_WITH)]
    for argument in arguments:
        if any(isinstance(node, ast.Call | ast.Subscript) or word(node) in rebound for node in ast.walk(argument)):
            return True
    return False


def passes_overlap(program: Program, reading: Reading) -> Iterator[str]:
    """Yield each place that may iterate over the loader during another pass, which persistent workers break.

    Any mention of the loader counts as starting a pass. For each, the proof finds the code that may run while that pass
    is open, and looks there for another mention.
    """
    aliases = Aliases(program, reading.stack, [reading.loader])
    later = program.later(reading.stack)
    starts = [node for node in program.in_order(program.parents) if _starts_a_pass(program, aliases, node)]
    later_starts = [node for node in starts if node in later]
    under_way = program.scopes_of(reading.stack)
    hook_nodes: list[ast.AST] = []
    for function in program.callbacks(reading.stack):
        if function not in under_way:
            hook_nodes += ast.walk(function)
    hooks = program.reachable(hook_nodes)

    for start in starts:
        during = _runs_during_the_pass(program, start, later, hooks)
        for other in later_starts:
            if other is not start and other in during and not _restart_one_iterator(program, start, other):
                yield f"{program.place(other)} may read the loader during another pass"
    for scope in filter(is_generator, under_way):  # It keeps its pass open while any other code runs.
        for node in later_starts:
            if program.scope_of(node) is not scope:
                yield f"{program.place(node)} may read the loader during another pass"


def _starts_a_pass(program: Program, aliases: Aliases, node: ast.AST) -> bool:
    """Tell whether a node reads the loader, other than to take its length or an attribute."""
    parent = program.parents.get(node)
    if is_stored(node) or isinstance(parent, ast.Attribute) or _called_name(parent) == "len":
        return False
    if isinstance(node, ast.Name):
        return bool(aliases.variables[program.owner(program.scope_of(node), node.id), node.id])
    return isinstance(node, ast.Attribute) and bool(aliases.other_attributes[node.attr])


def _runs_during_the_pass(program: Program, start: ast.AST, later: set[ast.AST], hooks: set[ast.AST]) -> set[ast.AST]:
    """Return the code that may run while the pass that begins at `start` is open."""
    statement = _statement_of(program, start)
    if isinstance(statement, ast.For):
        return program.reachable(nodes_in(statement)) | hooks
    parent = program.parents[start]
    if _called_name(parent) not in _MAKE_ITERATORS:  # A library has the loader, and calls hooks as it reads.
        return hooks
    if _called_name(program.parents[parent]) == "next":  # `next(iter(loader))` drops its iterator at once.
        return set()
    return later


def _restart_one_iterator(program: Program, one: ast.AST, other: ast.AST) -> bool:
    """Tell whether both restart the same iterator, as `batches = iter(loader)` does before and inside a loop."""
    first = _statement_of(program, one)
    second = _statement_of(program, other)
    return first is not second and ast.dump(first) == ast.dump(second)


def _statement_of(program: Program, node: ast.AST) -> ast.stmt:
    return next(ancestor for ancestor in program.ancestors(node) if isinstance(ancestor, ast.stmt))


def _called_name(node: ast.AST | None) -> str:
    """Return the name of the function that a node calls, or an empty string if it is no call."""
    return word(node.func) if isinstance(node, ast.Call) else ""
