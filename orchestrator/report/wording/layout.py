"""Why one layout is slower than the best."""

from orchestrator.analysis.labels import times
from orchestrator.report.wording import Wording


def _slower_by_communication(
    label: str, speed: float, share: float, kinds: str, best_share: float, best_kinds: str
) -> str:
    of_best = f"{best_share:.0%}"
    if best_kinds:
        of_best += f": {best_kinds}"
    return (
        f"With {label or 'another placement'} it is {times(speed)} as fast, since {share:.0%} of its step is "
        f"communication: {kinds}. Of the best it is {of_best}."
    )


REMARKS: dict[str, Wording] = {"slower_by_communication": _slower_by_communication}
