"""Notes on work that a whole run may hold, and that could not be priced. Those of a point are clauses."""

from orchestrator.quantities import counted, duration
from orchestrator.report.wording import Wording

_KINDS = {"validation": "a validation", "checkpoint": "a checkpoint", "loader_start": "a loader's start"}


def _never_ran(file: str, line: int, form: str, test: str, spared: bool, steps: int) -> str:
    if form == "loop":
        return f"{file}:{line} runs after `{test}`, which did not end in {steps:,} steps"
    if spared:
        return f"{file}:{line} runs when `{test}`, and failed, left the loop or took too long when made to run"
    return f"{file}:{line} runs when `{test}`, which did not happen in {steps:,} steps"


def _work(kind: str, seconds: float, file: str | None, line: int | None) -> str:
    what = f"{_KINDS.get(kind, 'a pause')} of {duration(seconds)}"
    return f"{what} at {file}:{line}" if file else what


def _not_watched(workers: int, share: float) -> str:
    return (
        f"{counted(workers, 'worker')} could not be watched, and other points spend up to {share:.0%} of the run "
        "between steps"
    )


def _could_change(first: str, others: int, share: float | None) -> str:
    more = f" (and {others:,} more, under `unseen` in --json)" if others else ""
    if share is None:
        return f"The verdict depends on work that could not be priced: {first}{more}."
    return f"Work that was not seen could change the advice, if it takes over {share:.0%} of the run: {first}{more}."


WARNINGS: dict[str, Wording] = {"could_change": _could_change}

REMARKS: dict[str, Wording] = {
    "never_ran": _never_ran,
    "work": _work,
    "not_watched": _not_watched,
    "once": "{work} happened once in {steps:,} steps, and may not recur",
    "at_one_point": lambda work, workers: f"{work} was seen on {counted(workers, 'worker')}, and not at every point",
}
