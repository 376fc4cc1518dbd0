"""Proves that every reader of the gradients follows a synced backward pass, and finds the test that says when."""

import argparse
import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.aliases import Aliases
from orchestrator.tuning.rank.proofs.flow import Flow, Use
from orchestrator.tuning.rank.proofs.last_turn import Turn, Unknown, last_turn
from orchestrator.tuning.rank.proofs.program import Program, Running, is_stored, nodes_in, word

_LEAVE_GRADIENTS_UNREAD = known.words("""
    train eval zero_grad state_dict load_state_dict parameters named_parameters modules named_modules children
    buffers named_buffers requires_grad_ append save copy_ lerp_ mul_ add_
""")
_CHANGE_THE_SYNC = ("register_comm_hook", "require_backward_grad_sync", "no_sync", "Join")


@dataclass
class Accumulating:
    """A loop that accumulates gradients, as a survey saw it at an optimizer step."""

    ddp: Any
    optimizers: Sequence[Any]
    stack: Sequence[Running]
    loop: Running
    """The innermost frame that makes both the forward pass and the step, at the line of the step."""
    forward_line: int
    buffers_change: bool = False
    sync_when: str | None = None
    """The proof's result: Python that is true, before the forward pass, on each turn that must be synced."""


def gradients_read_unsynced(program: Program, seen: Accumulating) -> Iterator[str]:
    """Yield the obstacles to syncing only in iterations that step. If there are none, set `seen.sync_when`.

    Inside the loop, only the code under the `if` that guards the step may read gradients. Code outside the loop may
    read them only if the loop's final iteration can be recognised, and so synced too.
    """
    dead = _switched_off(program, seen)
    yield from _wrapper_differs(program, seen, dead)
    frame = seen.loop.frame
    try:
        (scope,) = program.definitions(frame.f_code, frame.f_globals)
        turn = last_turn(program, scope, seen.forward_line, seen.loop.line)
    except Unknown as unknown:
        yield str(unknown)
        return
    hooks = program.callback_nodes(seen.stack)
    in_loop = set(nodes_in(*turn.loop.body))
    unguarded = program.reachable([*(in_loop - set(nodes_in(*turn.guarded))), *hooks])
    outside = program.reachable(program.remaining(seen.stack), avoiding=in_loop)
    readers = _readers(program, seen) - dead
    for node in program.in_order(readers & unguarded - {turn.backward}):
        yield f"{program.place(node)} may use the gradients between two syncs"
    afterwards = program.in_order(readers & outside)
    if turn.test and not afterwards:
        seen.sync_when = ast.unparse(turn.test)
    elif turn.final and _has_true_length(turn, frame):
        seen.sync_when = ast.unparse(ast.BoolOp(ast.Or(), [turn.test, turn.final]) if turn.test else turn.final)
    elif afterwards:
        yield f"{program.place(afterwards[0])} may use the gradients of an epoch's leftover micro-batches"
    else:
        yield f"the last turn of the loop at {program.place(turn.loop)} cannot be told in advance"


def _switched_off(program: Program, seen: Accumulating) -> set[ast.AST]:
    """Return the nodes of `if` branches that never run: they test a global flag that is False and stays so."""
    later = program.later(seen.stack)
    stored = {word(node) for node in later if is_stored(node)}
    if any(word(node) in ("setattr", "vars", "globals", "__dict__") for node in later):
        return set()

    def is_off(test: ast.expr) -> bool:
        if isinstance(test, ast.BoolOp):
            operands_off = (is_off(operand) for operand in test.values)
            return any(operands_off) if isinstance(test.op, ast.And) else all(operands_off)
        value = program.value(test)
        if isinstance(test, ast.Attribute) and type(program.value(test.value)) is argparse.Namespace:
            if word(test.value) in stored:
                return False
            value = getattr(program.value(test.value), test.attr, True)
        return value is False and word(test) not in stored

    dead: set[ast.AST] = set()
    for node in later:
        if isinstance(node, ast.If | ast.IfExp) and is_off(node.test):
            dead.update(nodes_in(*node.body) if isinstance(node, ast.If) else nodes_in(node.body))
    return dead


def _wrapper_differs(program: Program, seen: Accumulating, dead: set[ast.AST]) -> Iterator[str]:
    """Yield each way in which DDP itself would act otherwise if it synced only once a step."""
    ddp = seen.ddp
    if ddp.find_unused_parameters or ddp.static_graph:
        yield "DDP tracks which parameters are used, and would do so over several passes"
    for node in program.in_order(program.parents.keys() - dead):
        joins = isinstance(node, ast.withitem) and word(getattr(node.context_expr, "func", None)) == "join"
        if joins or word(node) in _CHANGE_THE_SYNC:
            yield f"{program.place(getattr(node, 'context_expr', node))} changes how gradients are synced"
    buffers = dict(ddp.named_buffers()) if ddp.broadcast_buffers else {}
    if buffers and (seen.buffers_change or any(name.endswith("running_mean") for name in buffers)):
        yield "the model's buffers change, and would be broadcast only once a step"
    if buffers:
        yield from _buffers_may_change(program, seen, buffers)


def _buffers_may_change(program: Program, seen: Accumulating, buffers: dict[str, Any]) -> Iterator[str]:
    """Yield an obstacle for each place in the code still to run that may modify one of these buffers."""
    later = program.later(seen.stack)
    names = {path.rpartition(".")[2] for path in buffers}
    uses = Flow(program, Aliases(program, seen.stack, buffers.values()), later).sorted_uses()
    changing = [use.node for use in uses if use.kind != "hands" and not known.only_reads(use.name)]
    changing += [node for node in later if isinstance(getattr(node, "ctx", None), ast.Store) and word(node) in names]
    for node in changing:
        if not isinstance(node, ast.Name):
            yield f"{program.place(node)} may change a buffer, which would be broadcast only once a step"


def _readers(program: Program, seen: Accumulating) -> set[ast.AST]:
    """Find the nodes that read or make gradients, or that give the model or an optimizer to code which might."""
    later = program.later(seen.stack)
    watched = [*seen.ddp.modules(), *seen.ddp.parameters(), *seen.optimizers]
    for optimizer in seen.optimizers:
        watched += optimizer.param_groups
    flow = Flow(program, Aliases(program, seen.stack, watched), later)
    by_flow = {use.node for use in flow.uses if _may_read_gradients(program, use)}
    return by_flow | {node for node in later if _names_gradients(node)}


def _names_gradients(node: ast.AST) -> bool:
    """Tell whether a node reads or makes gradients by its name alone, whatever object it is applied to."""
    if isinstance(node, ast.Attribute):
        return node.attr in ("grad", "_grad")
    if isinstance(node, ast.Constant):
        return node.value == "grad"
    if not isinstance(node, ast.Call):
        return False
    # An optimizer that has not stepped yet is unknown, so every `.step()` counts unless it is named as a scheduler's.
    if isinstance(node.func, ast.Attribute) and node.func.attr == "step":
        return "sched" not in ast.unparse(node.func)
    return word(node.func) == "backward"


def _may_read_gradients(program: Program, use: Use) -> bool:
    """Tell whether a use of the model or an optimizer may read gradients. Only what is known not to is let pass."""
    name = use.name.removeprefix(".")
    if use.kind in ("sets", "changes"):
        return known.is_in_place(word(getattr(use.node, "func", None)))
    if use.kind == "hands" and name == use.name:
        return not (known.is_pure(name) or name == "torch.save")
    is_own = isinstance(use.node, ast.Call) and program.callees(use.node.func) and name != "step"
    return not (is_own or known.only_reads(name) or name in _LEAVE_GRADIENTS_UNREAD)


def _has_true_length(turn: Turn, frame: Any) -> bool:
    """Return whether `len` of what the loop iterates over is exact. An `IterableDataset`'s may be a guess."""
    if turn.counted is None:
        return True
    first, *attributes = ast.unparse(turn.counted).split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first))
    for name in attributes:
        value = getattr(value, name, None)
    if type(value) is DataLoader:
        samplers = (value.sampler, value.batch_sampler)
        exact = all(sampler is None or type(sampler).__module__.startswith("torch.") for sampler in samplers)
        return exact and not isinstance(value.dataset, IterableDataset)
    return type(value) in (list, tuple, range, torch.Tensor)
