"""Every remedy. `run` advises from this table, and `try_fixes` and `tune` measure from it. For each cause the most
promising come first."""

from collections.abc import Sequence
from typing import Any

from orchestrator.remedies.compute import COMPUTE
from orchestrator.remedies.data_loading import DATA_LOADING
from orchestrator.remedies.gradient_sync import GRADIENT_SYNC
from orchestrator.remedies.remedy import Case, Remedy

_IN_THE_CODE = {
    "fewer_collectives": (
        "collectives",
        "Join these collectives into one, or make them less often: each pays the link's latency.",
    ),
    "prepare_data": (
        "input",
        "Take away what the workers share or repeat: a lock, one disk, or decoding that could be done once beforehand.",
    ),
    "balance_work": (
        "straggler",
        "If one rank is always slow, look at its node, device and share of the data. If the slowest changes from step "
        "to step, batch samples of like length together.",
    ),
    "split_validation": (
        "validation",
        "Split validation among the ranks with a DistributedSampler, or validate less often.",
    ),
    "background_checkpoint": (
        "checkpoint",
        "Save in the background, as torch.distributed.checkpoint.async_save does, or less often.",
    ),
    "shard_data": ("repeated_data", "Give each rank its own share of the data, with a DistributedSampler."),
}

REMEDIES = {
    remedy.name: remedy
    for remedy in (
        *GRADIENT_SYNC,
        *DATA_LOADING,
        *COMPUTE,
        *(Remedy(name, (cause,), advice) for name, (cause, advice) in _IN_THE_CODE.items()),
    )
}


def remedies_for(case: Case, causes: Sequence[str]) -> list[tuple[Remedy, Any]]:
    """Those that fit, each with its likeliest value, the most promising first."""
    fitting = {remedy.name: remedy for cause in causes for remedy in REMEDIES.values() if cause in remedy.causes}
    offered = ((remedy, remedy.offers(case)) for remedy in fitting.values())
    return [(remedy, values[0]) for remedy, values in offered if values and not isinstance(values, str)]
