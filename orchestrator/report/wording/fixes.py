"""Notes on a point's remedies. A remedy's own advice is in its entry of the table of remedies."""

from orchestrator.report.wording import Wording


def _remedy(advice: str, value: str, only_if: str) -> str:
    advice = advice.replace("{value}", value)
    return f"{advice} This is right only if {only_if}." if only_if else advice


REMARKS: dict[str, Wording] = {
    "remedy": _remedy,
    "set_key": "Set {key} to {value}.",
    "nothing_to_compare": "The unchanged job has no timing to compare it with.",
}
