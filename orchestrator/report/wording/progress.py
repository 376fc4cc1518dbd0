"""What a sweep, `tune` or `doctor` says while it runs."""

from collections.abc import Sequence

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Scale
from orchestrator.quantities import counted, placed
from orchestrator.report.wording import Wording


def _more_trials(trials: int, bounded: bool) -> str:
    extent = "at most" if bounded else "or, if the job is noisy, more"
    return (
        f"Some answers are still open, so the sweep goes on, to about {trials} trials {extent}. "
        "Ctrl-C keeps what is measured; `repeats` and `budget` set limits."
    )


def _so_far(trials: int, basis: str, answer: str) -> str:
    kind = "trial" if basis == "measured" else f"{basis} trial"
    return f"So far, after {counted(trials, kind)}: {answer}."


def _curve_so_far(use: Scale | None, largest: Scale, speedup: float, low: float | None, high: float | None) -> str:
    advice = f"use {placed(*use)}" if use else "not yet sure"
    return f"{advice}; {placed(*largest)} run at {labels.with_interval(speedup, low, high)}"


def _curves_so_far(paying: int, not_paying: int, unsure: int) -> str:
    said = f"more workers pay off on {paying:,} of {counted(paying + not_paying + unsure, 'curve')}"
    return f"{said}; not yet sure of {unsure:,}" if unsure else said


def _profile_failed(workers: int, error: str | None) -> str:
    why = "the script ended too soon" if error is None else error
    return f"The whole run on {counted(workers, 'worker')} could not be timed, so its steady steps stand in: {why}"


def _searching(remedies: Sequence[str]) -> str:
    return f"Searching {', '.join(remedies) or 'nothing: no remedy applies'}."


REMARKS: dict[str, Wording] = {
    # The start and the end.
    "using": "Using {executor}.",
    "writing": "Writing to {folder}",
    "resuming": "Resuming after {trials} trials.",
    "more_trials": _more_trials,
    "so_far": _so_far,
    "curve_so_far": _curve_so_far,
    "curves_so_far": _curves_so_far,
    "budget_spent": "The budget of {budget_s:g} s is spent. The same command with --output {folder} goes on.",
    "interrupted": "Interrupted. Finished trials are kept: to go on, run again with --output {folder}",
    # The cluster.
    "awaiting_nodes": "Asking the autoscaler for more nodes, and waiting up to the timeout, {timeout_s:g} s.",
    "cluster_busy": "Other work holds what this sweep needs. Waiting up to {limit_s:g} s for it.",
    "worker_lost": "A worker or a node was lost ({cause}). Setting up again to repeat the trial.",
    "gpus_assumed": "There is no GPU here, so nodes of {gpus} GPUs are assumed.",
    # Memory.
    "estimating_memory": lambda points: f"Estimating the memory of {counted(points, 'point')}.",
    "memory_not_estimated": "The memory of {workload} could not be estimated on fake tensors: {why}",
    "smaller_batch": "A batch of {batch} ran out of memory. Trying a smaller one.",
    # Trials.
    "shared_start": "The script is slow to start, so one start serves several repeats. The intervals allow for it.",
    "retaking": "The trial was disturbed by {cause}. Measuring it again.",
    "retakes_in_vain": "Measuring again does not help. While the machine stays disturbed, trials are only marked.",
    "self_test": "Self-test: {title}",
    # Profiles and traces.
    "not_profiled": "With `explain` off only the first steps are seen: a warm-up may pass for steady.",
    "long_warm_up": "The job warms up for {steps:,} steps, which its trials will now wait out.",
    "profile_failed": _profile_failed,
    "branch_spared": "The watch made {place} run, and could not go on. Watching again without that: {error}",
    "watching_longer": lambda workers: f"Watching {counted(workers, 'worker')} longer, for work seen at another point.",
    "traced": "Trace: {folder}/{name}",
    "trace_failed": "No trace: {error}",
    "nothing_to_trace": "No trace was taken: that needs a timed point that runs PyTorch.",
    # Remedies.
    "trying_remedies": "Trying the remedies.",
    "no_remedy_to_try": (
        "No remedy was tried: no point has a cost that a setting would mend. `orchestrator tune` tries all."
    ),
    "searching": _searching,
    "confirming": lambda remedies: f"Confirming {', '.join(remedies)} afresh.",
}
