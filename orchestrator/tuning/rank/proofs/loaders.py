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


@dataclass
class Reading:
    """A loader, and the moment at which it was first read."""

    loader: Any
    stack: Sequence[Running]
    before: Reach | None = None
    """What fetching could get at, at that moment."""


def fetching_reach(program: Program, loader: Any) -> Reach:
    return Reach(program, [loader.dataset, loader.collate_fn, loader.worker_init_fn])


def workers_differ(program: Program, reading: Reading) -> Iterator[str | Finding]:
    """Yield the obstacles to fetching in copies of the data set, ahead of the training loop."""
    loader = reading.loader
    reach = fetching_reach(program, loader)
    if reading.before:
        yield from data.seen_to_change(reading.before, reach)
    if is_users_class(type(loader)):
        yield f"{type(loader).__name__} is a loader of the script's own"
    yield from data.fetching_has_effects(program, reach, loader.collate_fn)
    yield from data.script_interferes(program, reach, reading.stack)
    iterable = isinstance(loader.dataset, IterableDataset)
    several = dist.is_initialized() and dist.get_world_size() > 1
    if several and reach.draws - {"torch"} and not loader.num_workers and (iterable or data.ignores_its_index(reach)):
        yield "workers are seeded from PyTorch's generator, so the ranks might draw the same samples"
    if not iterable:
        yield from _sampler_differs(program, reading)
    if loader.num_workers:  # The survey's fetching was done in them, and left no trace here.
        with contextlib.suppress(Exception):
            next(iter(loader.dataset)) if iterable else loader.dataset[0]
        yield from data.seen_to_change(reach, fetching_reach(program, loader))


def _sampler_differs(program: Program, reading: Reading) -> Iterator[str]:
    """A sampler stays in the training process, but is read ahead. Its generator and its epoch are its own affair."""
    loader = reading.loader
    samplers = [loader.sampler, loader.batch_sampler]
    for inner in ("batch_sampler", "sampler"):
        samplers += [getattr(each, inner, None) for each in samplers]
    generators = [getattr(each, "generator", None) for each in samplers]
    reach = Reach(program, samplers, [loader.dataset, *(each for each in generators if type(each) is torch.Generator)])
    reach.draws.clear()
    yield from data.fetching_has_effects(program, reach)
    yield from data.script_interferes(program, reach, reading.stack, allowed=["set_epoch"])


def built_again(program: Program, stack: Sequence[Running], site: Running) -> Iterator[str]:
    """Yield an obstacle if the line that built a loader can run again, on data that the survey did not see."""
    later = program.later(stack)
    bound = {word(node) for node in later if is_stored(node)}
    for scope in program.definitions(site.frame.f_code, site.frame.f_globals):
        if not isinstance(scope, ast.Module):
            bound |= {word(each) for each in ast.walk(scope.args)} - {"self"}
        for call in ast.walk(scope):
            if call in later and isinstance(call, ast.Call) and call.lineno <= site.line <= (call.end_lineno or 0):
                built = program.value(call.func)
                if not (isinstance(built, type) and issubclass(built, DataLoader)):
                    continue
                given = [*call.args[:1], *(each.value for each in call.keywords if each.arg in _FETCHED_WITH)]
                parts = [node for each in given for node in ast.walk(each)]
                if any(isinstance(node, ast.Call | ast.Subscript) or word(node) in bound - {""} for node in parts):
                    yield f"{program.place(call)} may build a loader of other data later"


_FETCHED_WITH = ("dataset", "collate_fn", "worker_init_fn", "generator", None)


def passes_overlap(program: Program, reading: Reading) -> Iterator[str]:
    """Yield each place that may start a pass during another. With workers that last, the two would share one cursor."""
    aliases = Aliases(program, reading.stack, [reading.loader])

    def starts_a_pass(node: ast.AST) -> bool:
        parent = program.parents.get(node)
        if isinstance(parent, ast.Attribute) or (isinstance(parent, ast.Call) and word(parent.func) == "len"):
            return False
        if isinstance(node, ast.Name) and not is_stored(node):
            return bool(aliases.variables[program.owner(program.scope_of(node), node.id), node.id])
        return isinstance(node, ast.Attribute) and not is_stored(node) and bool(aliases.other_attributes[node.attr])

    later = program.later(reading.stack)
    every = [node for node in program.in_order(program.parents) if starts_a_pass(node)]
    starts = [node for node in every if node in later]
    under_way = [scope for frame, _ in reading.stack for scope in program.definitions(frame.f_code, frame.f_globals)]
    others = [each for each in program.callbacks(reading.stack) if each not in under_way]
    hooks = program.reachable(node for each in others for node in ast.walk(each))
    for start in every:
        loop = next((each for each in program.ancestors(start) if isinstance(each, ast.stmt)), None)
        if isinstance(loop, ast.For):
            during = program.reachable(nodes_in(loop)) | hooks
        elif word(getattr(program.parents[start], "func", None)) in ("iter", "cycle", "zip", "enumerate", "tqdm"):
            during = later if word(getattr(program.parents[program.parents[start]], "func", None)) != "next" else set()
        else:
            during = hooks
        for other in starts:
            if other is not start and other in during and not _is_wrapping(program, start, other):
                yield f"{program.place(other)} may read the loader during another pass"
    for scope in filter(is_generator, under_way):  # It keeps its pass open while any other code runs.
        for node in starts:
            if program.scope_of(node) is not scope:
                yield f"{program.place(node)} may read the loader during another pass"


def _is_wrapping(program: Program, one: ast.AST, other: ast.AST) -> bool:
    """Tell whether both restart the same iterator, as `batches = iter(loader)` does before and inside a loop."""
    statements = [next(each for each in program.ancestors(node) if isinstance(each, ast.stmt)) for node in (one, other)]
    return statements[0] is not statements[1] and ast.dump(statements[0]) == ast.dump(statements[1])
