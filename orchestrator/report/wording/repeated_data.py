"""All that is said about ranks which train on the same samples."""

from orchestrator.analysis.answers import Scale
from orchestrator.quantities import figure, placed
from orchestrator.report.wording import Wording


def _in_an_epoch(scale: Scale, passes: float) -> str:
    return (
        f"An epoch on {placed(*scale)} has {figure(passes)} times the samples, so it takes no less time. "
        "If all ranks read the same data, use a DistributedSampler."
    )


REMARKS: dict[str, Wording] = {
    "cause": "The ranks train on the same samples, so the added workers only repeat the work.",
    "loader": "builds a loader that gives every rank all the data; a DistributedSampler would split it",
    "in_a_step": (
        "Ranks read the same samples, so the added workers repeat work and the speed-up overstates the progress. "
        "Shard the data by rank, as a DistributedSampler does."
    ),
    "in_an_epoch": _in_an_epoch,
}
