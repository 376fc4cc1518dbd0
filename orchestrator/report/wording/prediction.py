"""Why a prediction has no figure, and what a figure assumes."""

from collections.abc import Sequence
from typing import Any

from orchestrator.quantities import counted, placed, size
from orchestrator.report.wording import Wording


def _one_count(workers: int, nodes: int) -> str:
    way_out = "Measure a second count"
    if nodes == 1:
        way_out += ", or state a link with --link"
    return f"Only {placed(workers, nodes)} ran, which shows no trend. {way_out}."


def _link_unknown(knows_nodes: bool) -> str:
    timings = "Timings from one node" if knows_nodes else "Timings with no node counts"
    return f"{timings} say nothing of the link between nodes. State it: --link 10Gbit."


def _no_such_curve(settings: Sequence[tuple[str, Any]]) -> str:
    listed = ", ".join(f"{name} {value}" for name, value in settings)
    return f"No timing has {listed}."


def _assumes_link(link: str, gradient_bytes: int) -> str:
    return f"Assumes {link} between nodes, carrying nothing but {size(gradient_bytes)} of gradients a step."


def _assumes_fuller_node(per_node: int, measured: int) -> str:
    return (
        f"Assumes that {per_node} workers on one node step as fast as the {counted(measured, 'worker')} measured there."
    )


WARNINGS: dict[str, Wording] = {
    "fell": (
        "Throughput fell from {before:g} to {top:g} workers, so figures beyond {before:g} are pulled down and "
        "uncertain. `run` can tell why it fell."
    ),
}
REMARKS: dict[str, Wording] = {
    # Why there is no figure.
    "nothing_ran": "No trial of this job succeeded.",
    "needs_rehearsal": "Tensor parallelism and the largest batch cannot be predicted: use `rehearse`.",
    "batch_unknown": "The timings do not give their batch size.",
    "too_many_nodes": lambda workers, nodes: f"{counted(workers, 'worker')} cannot fill {nodes} nodes.",
    "batch_too_small": lambda workers: f"The global batch is too small for {counted(workers, 'worker')}.",
    "out_of_memory": "A batch of {batch:g} per worker ran out of memory.",
    "one_count": _one_count,
    "one_batch": "Only a batch of {batch:g} per worker ran, which shows no trend. Measure a second batch.",
    "link_unknown": _link_unknown,
    "no_all_reduce": "{backend} does not all-reduce between nodes, so a link's speed is no guide.",
    "gradients_unknown": "A link's cost needs the step time and the gradients' size, as `run` records.",
    "no_such_curve": _no_such_curve,
    # What a figure assumes.
    "rehearsed": "The timings are rehearsed, not measured.",
    "simulated": "The timings are from a simulated GPU, not measured.",
    "nodes_unknown": "The timings give no node counts. A first step across nodes can cost far more.",
    "assumes_one_node": "Assumes one node with a device for every worker. For several, give --nodes.",
    "may_not_fit": "A batch larger than any measured may not fit in memory.",
    "assumes_link": _assumes_link,
    "assumes_fuller_node": _assumes_fuller_node,
    "held_to_one_node": (
        "This is the figure of {workers} workers on one node. Several nodes would beat it only if what slows "
        "the workers is something that they share, which a run on two nodes would show."
    ),
    "column_unused": "The column '{column}' is no setting of these timings, and was passed over.",
}
