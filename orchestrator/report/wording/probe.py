"""What the probe changed in a script, or doubts about it. These sentences are stored in the trials' table."""

from orchestrator.report.wording import Wording

_WAYS_OUT = "Set `count: declared` to trust the batch keys, or call orchestrator.step(samples=...) after each step."


def _partly_explained(can_replay: bool) -> str:
    hidden = "gradient sync" if can_replay else "gradient sync and data loading"
    return f"The probe cannot take {hidden} out of this script's step, so the explanation is partial."


WARNINGS: dict[str, Wording] = {
    "no_gradients": "The probe saw no gradients, so it could not check that the workers sync any.",
    "gradients_not_synced": (
        "The script forms a process group but syncs no gradients: is the model wrapped in DistributedDataParallel, "
        "and called through it? The probe averaged them before each optimizer step, which estimates a port to DDP."
    ),
    "maybe_sequences_first": "The model may take sequences first. Give batch_per_worker, so the count can be checked.",
    "some_steps_uncounted": "The samples of some steps were not seen, so throughput reads low. " + _WAYS_OUT,
    "uncounted": "The probe could not count the script's samples, so it trusts the declared batch. " + _WAYS_OUT,
    "not_as_declared": (
        "A process trained on {counted} samples a step, where the sweep declares {declared}; the count is used. "
        "Check the script's batch flag and grad_accumulation. If the count is wrong: " + _WAYS_OUT
    ),
    "not_as_loaded": (
        "The count of {counted} samples a step is uncertain: it is unclear how the model's rows come of the batches "
        "that its loader gives. " + _WAYS_OUT
    ),
    "slow_reports": (
        "ray.train.report held up training: Ray takes one report about every 2 s. That time is counted, and "
        "makes short windows noisy. Report less often."
    ),
}
REMARKS: dict[str, Wording] = {
    "estimates_ddp": (
        "The script ran as a single process, so copies of it ran with their gradients averaged before each optimizer "
        "step. This estimates a port to DDP, which would also shard the data and overlap the all-reduce with the "
        "backward pass."
    ),
    "estimates_mirrored": (
        "The script has no strategy, so copies of it ran with their weights averaged after each step. This estimates a "
        "port to a mirrored strategy, which would all-reduce as many bytes of gradients, and also shard the data."
    ),
    "insists_on_cuda": (
        "The script insists on CUDA when it is given a rank, and this machine has none, so it ran as with no launcher."
    ),
    "spawn_intercepted": "mp.spawn was intercepted: its function ran in the trial's own processes.",
    "devices_replaced": "The strategy's devices were replaced by the trial's.",
    "lightning_set": "Lightning's devices, num_nodes and strategy were set to {devices}, {nodes} and {strategy}.",
    "flag_set": "The script's {flag} was set to {count}.",
    "own_ray_trainer": "The script ran on its own Ray Train trainer, with the trial's workers and without checkpoints.",
    "sequences_first": "The model takes sequences first, so samples were counted along the second dimension.",
    "counted_by_sampler": (
        "Samples are those that the loader's sampler handed out, such as pairs, graphs or packed documents, and not "
        "the rows that the model saw."
    ),
    "generates": (
        "The model generates its own training data. That time is part of the step, and a sample counts each time "
        "that it is trained on."
    ),
    "validation_left_out": "Validation is left out of the steady figure.",
    "no_data_loader": "The script's batches come from no DataLoader, so data loading is part of compute.",
    "partly_explained": _partly_explained,
    "ended_before_explained": "The script ended before it was fully explained. Give it more epochs or steps.",
}
