"""Has DDP sync only on the turns of a loop that the survey's proof picked out."""

import libcst as cst

from orchestrator.remedies.source import Source, Unsafe
from orchestrator.spec.tuning import Built


def line(built: Built) -> str:
    return f"{built.name}.require_backward_grad_sync = {built.facts['sync_when']}"


def write(source: Source, forward: cst.Call, built: Built) -> None:
    """Insert the line before the statement of the loop's body that holds the forward pass."""
    statements = list(source.statements(forward))
    loop = next((number for number, each in enumerate(statements) if isinstance(each, cst.For | cst.While)), 0)
    if not loop or not built.name or not built.facts.get("sync_when"):
        raise Unsafe
    source.insert(statements[loop - 1], line(built))
