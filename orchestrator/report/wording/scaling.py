"""Notes on the limits of a curve's verdicts."""

from orchestrator.analysis.answers import Scale
from orchestrator.quantities import counted, figure, placed
from orchestrator.report.wording import Wording


def _other_baseline(wanted: Scale, status: str, used: Scale, noun: str) -> str:
    return (
        f"The baseline of {placed(*wanted, noun)} has no timing ({status}), "
        f"so speed-ups are against {placed(*used, noun)}."
    )


def _drift(workers: int, steps: int, change: float) -> str:
    return (
        f"On {counted(workers, 'worker')} the step time had not settled after {steps:,} steps: it changed "
        f"{figure(change)}x meanwhile. The figures hold only for the start of training."
    )


WARNINGS: dict[str, Wording] = {
    "single_timings": "Single timings: the verdicts have no interval, and noise could change a close one.",
    "no_throughput": "No throughput was recorded.",
    "other_baseline": _other_baseline,
    "drift": _drift,
}
