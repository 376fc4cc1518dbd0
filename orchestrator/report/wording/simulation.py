"""What a rehearsal on simulated GPUs assumes, and what it could not price."""

from collections.abc import Sequence

from orchestrator.report.wording import Wording, word
from orchestrator.spec.note import Note

_MOST_OPERATORS = 6


def _unpriced(operators: Sequence[str]) -> str:
    names = ", ".join(operators[:_MOST_OPERATORS])
    if len(operators) > _MOST_OPERATORS:
        names += f" and {len(operators) - _MOST_OPERATORS} more"
    return f"No price is known for {names}. That time is a guess, and widens the interval."


def _assumed(assumptions: Sequence[Note]) -> str:
    return f"The simulation assumes: {' '.join(map(word, assumptions))}"


WARNINGS: dict[str, Wording] = {
    "unpriced": _unpriced,
    "not_measured": "Simulated, not measured: the job ran on no GPU.",
}
REMARKS: dict[str, Wording] = {
    "assumed": _assumed,
    "assumes_prices": "Each operator takes the time that a model gives, which was fitted to published timings.",
    "assumes_host": "The host and its loaders are as fast as this machine, and no value is NaN or infinite.",
}
