"""Notes on what is worth knowing about a curve beyond its speed-ups."""

from orchestrator.analysis.answers import Scale
from orchestrator.quantities import counted, duration, figure, placed
from orchestrator.report.wording import Wording


def _waits_for_data(input_s: float, step_s: float, scale: Scale, noun: str) -> str:
    gain = ""
    if step_s - input_s > step_s / 100:  # A larger gain would be mostly noise.
        gain = f" With data at hand it could run up to {figure(step_s / (step_s - input_s))}x as fast."
    return (
        f"The job mostly waits for data: loading takes {duration(input_s)} of each {duration(step_s)} step on "
        f"{placed(*scale, noun)}.{gain} Mend that before adding {noun}s."
    )


def _slow_input(share: float, scale: Scale, noun: str) -> str:
    return (
        f"Data loading takes {share:.0%} of a step on {placed(*scale, noun)}. With data at hand "
        f"it could run up to {figure(1 / (1 - share))}x as fast."
    )


def _start_up(
    scale: Scale, extra_s: float, payback_s: float, baseline_workers: int, samples: float, unit: str, noun: str
) -> str:
    return (
        f"{placed(*scale, noun)} take {duration(extra_s)} longer to start. A job that trains for under "
        f"{duration(payback_s)} on {counted(baseline_workers, noun)} ({figure(samples)} {unit}) finishes sooner there."
    )


def _separate_experiments(
    copies: int, baseline_workers: int, workers: int, gain: float, measured: bool, unit: str, noun: str
) -> str:
    jobs = f"{copies:,} jobs of {counted(baseline_workers, noun)}"
    amount = f"{figure(gain)}x as many {unit} a second as one job on {counted(workers, noun)}"
    claim = f"trained {amount}" if measured else f"could train up to {amount} (not measured)"
    return f"If you have several experiments, run them side by side: {jobs} {claim}."


def _overhead(share: float, scale: Scale) -> str:
    return f"On {placed(*scale)}, {share:.0%} of a step is neither data loading, a pass, gradient sync nor the update."


def _heavy_line(place: str, share: float, scale: Scale) -> str:
    return f"On {placed(*scale)}, {place} holds {share:.0%} of a step, outside any module's forward pass."


def _repeated_sync(place: tuple[str, int], what: str, share: float) -> str:
    file, line = place
    return (
        f"{file}:{line} {what}, and holds {share:.0%} of a step. "
        "Run all but the last micro-batch under the model's no_sync()."
    )


def _library_time(share: float, functions: tuple[tuple[str, str, float], ...], scale: Scale) -> str:
    named = ", ".join(f"{function} of {file} ({part:.0%})" for function, file, part in functions)
    return f"On {placed(*scale)}, libraries hold {share:.0%} of a step, most of all {named}."


REMARKS: dict[str, Wording] = {
    "waits_for_data": _waits_for_data,
    "slow_input": _slow_input,
    "start_up": _start_up,
    "overhead": _overhead,
    "heavy_line": _heavy_line,
    "repeated_sync": _repeated_sync,
    "library_time": _library_time,
    "separate_experiments": _separate_experiments,
}
