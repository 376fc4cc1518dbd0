"""Notes on what was measured about a point's causes."""

from orchestrator.quantities import bit_rate, counted, duration, size
from orchestrator.report.wording import Wording
from orchestrator.report.wording.causes import WORDS

_MOST_GPUS_LISTED = 8


def _named(cause: str) -> str:
    """Return a cause as the object of a sentence."""
    nouns = {"straggler": "a straggler", "unexplained": "something that could not be placed"}
    return nouns.get(cause, WORDS[cause].label)


def _gradient_sync(all_reduces: bool, gradient_bytes: int | None, adds: str) -> str:
    syncing = "All-reducing" if all_reduces else "Syncing"
    gradients = f"{size(gradient_bytes)} of gradients" if gradient_bytes else "gradients"
    return f"{syncing} {gradients} {adds}."


def _bare_all_reduce(
    message_bytes: float,
    seconds: float,
    bytes_per_s: float,
    between_nodes: bool,
    other_transport: str | None,
    minor: bool,
) -> str:
    where = "between nodes" if between_nodes else "inside a node"
    over = f", over {other_transport}" if other_transport else ""
    conclusion = ", so the link's speed is not the main cost" if minor else ""
    return (
        f"A bare all-reduce of {size(message_bytes)} takes about {duration(seconds)} on the link measured {where} "
        f"({bit_rate(bytes_per_s)}{over}){conclusion}."
    )


def _transport(transport: str, placement: str | None) -> str:
    between = f", between {placement}" if placement else ""
    return f"The transport is {transport}{between}."


def _data_wait(wait_s: float, step_s: float, against: str | None) -> str:
    comparison = f", against {against}" if against else ""
    return f"A worker waits {duration(wait_s)} for data in each {duration(step_s)} step{comparison}."


def _input_beyond_wait(seconds: float, on_gpu: bool) -> str:
    likeliest = "copying batches to the GPU" if on_gpu else "data loading that slows the step itself"
    return f"The other {duration(seconds)} of data loading is not spent waiting: it is most likely {likeliest}."


def _hidden_input(hidden_s: float, no_sync_s: float) -> str:
    return (
        f"{duration(hidden_s)} of data loading hides behind gradient sync: with no sync at all a step still takes "
        f"{duration(no_sync_s)}, so mending one alone gains less."
    )


def _contention(workers: int, adds: str) -> str:
    running = f"Running {counted(workers, 'worker')} side by side"
    return f"{running}, with no sync or data loading, {adds}: they share something."


def _straggler_rank(rank: int, node: str | None, step_s: float, median_s: float, late_batches: bool) -> str:
    who = f"Rank {rank} on {node}" if node else f"Rank {rank}"
    why = ": its batches alone are slow" if late_batches else ""
    return f"{who} takes {duration(step_s)} a step on its own, against {duration(median_s)} for the median rank{why}."


def _small_batch(batch: float | None, solo_s: float, loss_s: float) -> str:
    figure = f", {batch:,}," if batch else ""
    return (
        f"A worker's share of the batch{figure} takes {duration(solo_s)} on its own, "
        f"where perfect scaling needs {duration(solo_s - loss_s)}: part of a step's cost does not shrink."
    )


def _unsure(total_s: float, cause: str, cause_s: float | None, one_repeat: bool) -> str:
    why = "one repeat gives no interval" if one_repeat else "the repeats vary too much to be sure of it"
    part = "" if cause_s is None else f" ({duration(cause_s)})"
    lost = f"About {duration(total_s)} a step seems lost, most of all to {_named(cause)}{part}"
    return f"{lost}, but {why}. More repeats would tell."


def _gpu_use(use: tuple[float, ...], idle: tuple[int, ...]) -> str:
    if len(use) <= _MOST_GPUS_LISTED:
        shares = ", ".join(f"{share:.0%}" for share in use)
    else:
        shares = f"{min(use):.0%} to {max(use):.0%}"
    ran = f"Kernels, waits in NCCL among them, ran {shares} of the time"
    if not idle:
        return f"{ran}."
    gpus = "GPUs" if len(idle) > 1 else "GPU"
    return f"{ran}: {gpus} {', '.join(map(str, idle))} sat idle."


def _share_of_run(cause: str, share: float, epoch_s: float | None, saved_bytes: int | None) -> str:
    facts = []
    if epoch_s is not None:
        facts.append(f"{duration(epoch_s)} an epoch")
    if saved_bytes:
        facts.append(f"{size(saved_bytes)} each, timed in scratch")
    detail = f" ({'; '.join(facts)})" if facts else ""
    return f"{WORDS[cause].activity} takes {share:.0%} of the run{detail}, and more workers do not shorten it enough."


REMARKS: dict[str, Wording] = {
    # Clauses that the others take as values.
    "adds": lambda loss_s, to_s: f"adds {duration(loss_s)} to a {duration(to_s)} step",
    "adds_another": lambda loss_s: f"adds another {duration(loss_s)}",
    "baseline_wait": lambda wait_s, workers: f"{duration(wait_s)} with {counted(workers, 'worker')}",
    # Communication.
    "gradient_sync": _gradient_sync,
    "bare_all_reduce": _bare_all_reduce,
    "transport": _transport,
    "communication": "Communication {adds}. In all it is {kinds}.",
    "traffic": "Its communication is {kinds}.",
    # Data loading.
    "input": lambda workers, adds: f"Loading data for {counted(workers, 'worker')} at once {adds}.",
    "data_wait": _data_wait,
    "input_beyond_wait": _input_beyond_wait,
    "hidden_input": _hidden_input,
    # The other causes within a step.
    "contention": _contention,
    "straggler": "Waiting for a straggler {adds}.",
    "straggler_rank": _straggler_rank,
    "straggler_varies": "No one rank is always the straggler: steps vary in length, and each waits for the longest.",
    "small_batch": _small_batch,
    "fewer_threads": "The baseline already computes on several cores. Sharing those among the workers {adds}.",
    "unexplained": lambda loss_s, step_s: (
        f"A loss of {duration(loss_s)} in a {duration(step_s)} step could not be placed."
    ),
    "likeliest": lambda cause: (
        f"The likeliest cause is {_named(cause)}, but the repeats vary too much to be sure of it."
    ),
    "rest": lambda cause, loss_s: f"Another {duration(loss_s)} goes to {_named(cause)}.",
    "unsure": _unsure,
    "gpu_use": _gpu_use,
    # Windows that could not be run.
    "input_not_separated": (
        "Batches could not be replayed, nor the wait for them timed, so data loading was not separated."
    ),
    "input_is_wait": "Batches could not be replayed, so data loading is the time spent waiting for them.",
    "sync_not_separated": (
        "Gradient sync could not be turned off here, so communication includes any contention and stragglers."
    ),
    "straggler_not_separated": "The workers could not be timed one by one, so contention includes any straggler.",
    "small_batch_not_separated": (
        "One worker could not be timed alone at this batch, so the cost of a smaller batch was not separated."
    ),
    # From the profile.
    "share_of_run": _share_of_run,
    "uneven_steps": lambda lost_s: (
        f"Steps take unequal time, and waiting for the slowest rank adds {duration(lost_s)}."
    ),
    "site": lambda file, line, what, lost_s: f"{file}:{line} {what}, which adds {duration(lost_s)} to each step.",
}
