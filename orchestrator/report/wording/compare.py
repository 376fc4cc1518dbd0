"""Warnings about a comparison of two runs."""

from orchestrator.quantities import counted
from orchestrator.report.wording import Wording


def _more_failures(points: int, failed: int, trials: int) -> str:
    return (
        f"More trials failed in the second run, at {counted(points, 'point')}: {failed} of {trials}. "
        "The ratios are of those that ran."
    )


def _whole_run_differs(workers: int, noun: str, steady: float, whole_run: float) -> str:
    return (
        "These ratios are of steady steps. With validation, checkpoints and pauses, the second run on "
        f"{counted(workers, noun)} is at {whole_run:.2f}x of the first, not {steady:.2f}x."
    )


WARNINGS: dict[str, Wording] = {
    "single_timings": "Single timings: their ratios have no interval, and noise could change a close one.",
    "more_failures": _more_failures,
    "below_within_noise": (
        "{below} of {points} points read below {limit:g}, but noise could explain that. More repeats would settle it."
    ),
    "unseen_by_gate": "The gate did not see {points} of the first run's points: the second lacks them.",
    "whole_run_differs": _whole_run_differs,
}
