"""Has DDP sync only on the turns of a loop that the survey's proof picked out."""

import libcst as cst

from orchestrator.remedies.source import Source, Unsafe
from orchestrator.spec.tuning import Built


def line(built: Built) -> str:
    """Return the line that switches the gradient sync off on the turns that do not step."""
    return f"{built.name}.require_backward_grad_sync = {built.facts['sync_when']}"


def write(source: Source, forward: cst.Call, built: Built) -> None:
    """Insert the line before the statement of the loop's body that holds the forward pass."""
    statements = list(source.statements(forward))
    loops = [depth for depth, statement in enumerate(statements) if isinstance(statement, cst.For | cst.While)]
    if not loops or loops[0] == 0 or not built.name or not built.facts.get("sync_when"):
        raise Unsafe
    source.insert(statements[loops[0] - 1], line(built))
