"""Patches a gradient accumulation loop so that DDP syncs only in the iterations that step the optimizer."""

import libcst as cst

from orchestrator.remedies.source import Source, Unsafe
from orchestrator.spec.tuning import Built


def line(built: Built) -> str:
    """Return the line of code that turns DDP's gradient sync off in iterations with no optimizer step."""
    return f"{built.name}.require_backward_grad_sync = {built.facts['sync_when']}"


def write(source: Source, forward: cst.Call, built: Built) -> None:
    """Insert `line(built)` before the loop's statement that holds the call `forward`, or raise `Unsafe`."""
    statements = list(source.statements(forward))
    loops = [depth for depth, statement in enumerate(statements) if isinstance(statement, cst.For | cst.While)]
    if not loops or loops[0] == 0 or not built.name or not built.facts.get("sync_when"):
        raise Unsafe
    source.insert(statements[loops[0] - 1], line(built))
