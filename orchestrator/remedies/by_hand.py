"""The remedies that the user must code by hand. They cannot be applied for a trial, so are never measured."""

from orchestrator.remedies.remedy import Remedy

BY_HAND = (
    Remedy(
        "fewer_collectives",
        causes=(),  # It is advised only where the costliest line is a collective of the script's own.
        advice="Join these collectives into one, or make them less often: each pays the link's latency.",
    ),
    Remedy(
        "prepare_data",
        causes=("input",),
        advice="Take away what the workers share or repeat: a lock, one disk, or decoding that could be done once "
        "beforehand.",
    ),
    Remedy(
        "balance_work",
        causes=("straggler",),
        advice="If one rank is always slow, look at its node, device and share of the data. If the slowest changes "
        "from step to step, batch samples of like length together.",
    ),
    Remedy(
        "split_validation",
        causes=("validation",),
        advice="Split validation among the ranks with a DistributedSampler, or validate less often.",
    ),
    Remedy(
        "background_checkpoint",
        causes=("checkpoint",),
        advice="Save in the background, as torch.distributed.checkpoint.async_save does, or less often.",
    ),
    Remedy(
        "shard_data",
        causes=("repeated_data",),
        advice="Give each rank its own share of the data, with a DistributedSampler.",
    ),
)
