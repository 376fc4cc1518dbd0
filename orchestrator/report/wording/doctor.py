"""The failures and warnings of `doctor` and its self-test."""

from collections.abc import Sequence

from orchestrator.quantities import counted, placed
from orchestrator.report.wording import Wording

_TRAITS = {"gpu": "The GPU", "gpu_driver": "The GPU driver"}


def _cannot_train(framework: str, workers: int, nodes: int, error: str) -> str:
    return f"{framework} cannot train on {placed(workers, nodes, 'GPU')}: {error}"


def _all_reduce_failed(workers: int, nodes: int, error: str) -> str:
    return f"The all-reduce of {placed(workers, nodes)} failed: {error}"


def _gpus_not_offered(address: str, gpus: int, variable: str) -> str:
    return (
        f"{address} has {counted(gpus, 'GPU')} and offers none, so none was tried. "
        f"See {variable}, and Ray's --num-gpus."
    )


def _nodes_differ(trait: str, groups: Sequence[tuple[str | None, Sequence[str]]]) -> str:
    """Say which nodes have which value of a trait. `groups` pairs each value with its nodes' addresses."""
    parts = []
    for value, addresses in groups:
        shown = "not installed" if value is None else value
        parts.append(f"{shown} on {', '.join(addresses)}")
    return f"{_TRAITS.get(trait, trait)} differs: {'; '.join(parts)}."


def _wrong_answers(names: Sequence[str]) -> str:
    return f"The self-test got {counted(len(names), 'wrong answer')}: {'; '.join(names)}."


def _self_test_disturbed(title: str, causes: Sequence[str]) -> str:
    why = " and ".join(f"it was disturbed by {cause}" for cause in causes)
    return f"In the self-test of {title}: {why}"


WARNINGS: dict[str, Wording] = {
    # What the nodes have.
    "gpus_unreadable": "The GPUs of {address} cannot be read: {error}. Check `nvidia-smi` there.",
    "gpus_missing": "Ray declares {declared} GPUs on {address}, and it has {present}.",
    "gpus_not_offered": _gpus_not_offered,
    "no_peer_access": "Some GPUs on {address} cannot reach each other, so their traffic crosses the host.",
    "nodes_differ": _nodes_differ,
    # What was tried on them.
    "no_framework": "Nothing could be tried: neither PyTorch nor TensorFlow is installed on every node.",
    "cannot_train": _cannot_train,
    "all_reduce_failed": _all_reduce_failed,
    # The self-test.
    "wrong_answers": _wrong_answers,
    "no_answers": "No trial of the self-test could run.",
    "self_test_skipped": "The self-test leaves out {title}: {error}",
    "self_test_failed": "In the self-test of {title}: {error}",
    "self_test_disturbed": _self_test_disturbed,
}
