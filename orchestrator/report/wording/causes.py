"""The words for each cause in `spec/causes.py`. Tables, charts, sites and evidence all take theirs from here."""

from typing import NamedTuple

from orchestrator.analysis.answers import CurvePoint
from orchestrator.report.wording.traffic import KINDS


class CauseWords(NamedTuple):
    label: str
    """Its name in a table or a chart."""
    line_does: str = ""
    """The clause for a line of source that spends time on this cause. `{}` stands for the time a step."""
    activity: str = ""
    """The subject of "... takes 20% of the run", for a cause that the profile times."""


WORDS = {
    "compute": CauseWords("compute", "computes for {}"),
    "input": CauseWords("data loading", "loads data, which holds up training for {}"),
    "communication": CauseWords("gradient sync", "waits for other ranks for {}"),
    "contention": CauseWords("contention"),
    "straggler": CauseWords("straggler"),
    "small_batch": CauseWords("smaller batches"),
    "fewer_threads": CauseWords("fewer threads"),
    "unexplained": CauseWords("unexplained"),
    "growing_work": CauseWords("growing work"),
    "host_sync": CauseWords("host syncs"),
    "launch": CauseWords("kernel launches"),
    "copy": CauseWords("copies"),
    "validation": CauseWords("validation", "validates, which comes to {}", "Validation"),
    "checkpoint": CauseWords("checkpoints", "saves a checkpoint, which comes to {}", "Saving checkpoints"),
    "loader_start": CauseWords(
        "loader restarts",
        "waits for the data loader to start each epoch, which comes to {}",
        "Restarting the data loader",
    ),
    "pause": CauseWords("pauses", "holds up training now and then, which comes to {}", "Pausing"),
    "repeated_data": CauseWords("repeated data"),
    "gc": CauseWords("garbage collection"),
}


def main_cause(point: CurvePoint) -> str:
    """Return the label of a point's cause, or nothing if it has none. Communication goes by its largest kind."""
    if point.cause == "communication" and point.main_traffic:
        return KINDS[point.main_traffic]
    return WORDS[point.cause].label if point.cause in WORDS else ""
