"""Notes on the kinds of communication of a sharded or split job."""

from orchestrator.quantities import duration, size
from orchestrator.report.wording import Wording, word
from orchestrator.spec.note import Note

KINDS = {
    "gradient_sync": "gradient sync",
    "weight_gathers": "weight gathers",
    "tensor_parallel": "tensor-parallel traffic",
}


def _kinds(kinds: tuple[Note, ...]) -> str:
    return ", ".join(map(word, kinds))


def _kind(kind: str, seconds: float | None, sent: str) -> str:
    if seconds is None:
        return f"{KINDS[kind]} ({sent})"
    return f"{KINDS[kind]} {duration(seconds)} ({sent})"


def _sent(total: int, between_nodes: int | None) -> str:
    amount = f"{size(total)} a step"
    if between_nodes is None:
        return amount
    if not between_nodes:
        return f"{amount}, inside a node"
    if between_nodes == total:
        return f"{amount}, between nodes"
    return f"{amount}, {size(between_nodes)} of it between nodes"


REMARKS: dict[str, Wording] = {"kinds": _kinds, "kind": _kind, "sent": _sent}
