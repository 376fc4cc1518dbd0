"""Notes on what to change at a site. Each is a clause that follows `fix:`."""

from orchestrator.report.wording import Wording


def _more_loader_workers(workers: int, otherwise: str) -> str:
    if workers:
        return f"raise the loader's num_workers from {workers}; or {otherwise}"
    return f"load ahead in other processes, with the loader's num_workers; or {otherwise}"


def _own_share(name: str | None, repeated: bool) -> str:
    if name is None:
        return "have each rank do only its own share of this work, or do it on fewer steps"
    if repeated:
        return (
            f"have each rank compute only its own rows: do not gather `{name}` if the rank's own will do, and gather "
            "only what those rows must see"
        )
    return f"keep `{name}` to the rank's own samples, or to a fixed number, if training can do without the others'"


REMARKS: dict[str, Wording] = {
    # Data loading.
    "more_loader_workers": _more_loader_workers,
    "cheaper_sampler": (
        "do not read rows in the sampler: choose batches from lengths, hashes or indices that were worked out once. "
        "It runs in the training process, so loader workers cannot help"
    ),
    "faster_storage": "cache the data in memory or on a local disk, or read it in larger pieces",
    "unshare_storage": (
        "take away what the ranks queue for, be it a lock, a disk or a link: give each its own, or a local copy of the "
        "data. More loader workers would only lengthen the queue"
    ),
    "cheaper_collate": "move the work on each sample out of collate_fn, and do it once beforehand",
    "decode_once": "decode and transform the data once beforehand",
    "more_cores": "give the ranks more cores, which they run short of, or decode the data once beforehand",
    "shard_first": "shard the data before it is read and decoded, so that each rank loads only its own samples",
    "load_ahead": "prepare batches while the step before runs, or do their work once beforehand",
    "persistent_workers": "set persistent_workers=True",
    "start_faster": "build the loader once, and do what an epoch begins with once or ahead of time",
    "no_dispatch": "set dispatch_batches=False",
    "distributed_sampler": "give the loader a DistributedSampler, or shard the data by rank",
    "check_sampler": "check that the DistributedSampler gets this rank, and the number of ranks",
    "even_batches": "give all ranks batches of like cost in each step: group by length, in one order for all ranks",
    # Communication.
    "no_sync": "run all but the last micro-batch under the model's no_sync()",
    "sync_less": "sync fewer bytes or less often: accumulate gradients, compress them, or freeze what need not train",
    "join_collectives": "join these calls into one, on one flat tensor, or leave out those that training does not need",
    "rarer_collective": "call it every so many steps, or on less data",
    "no_objects": "reduce a small tensor, and only every so many steps, in place of sending pickled objects",
    "find_late_rank": "leave the call, and look in a --trace for what makes the ranks reach it at different times",
    "not_the_sync": "look at what the model does more of, or what the ranks share: a faster link would gain little",
    "keep_buffers": "set broadcast_buffers=False, if the ranks' buffers need not be made alike in each step",
    # Work.
    "own_share": _own_share,
    "or_this_gather": "if the later gather must stay, do without this one, and work on the rank's own `{name}`",
    "stop_growth": "find what this line does once for each rank, or shares with the others, and take that away",
    "vectorize": "do this for the whole batch at once, with tensor operations in place of the loop",
    "share_update": (
        "have each rank update its own share of the parameters and send it to the others, as ZeroRedundancyOptimizer "
        "does"
    ),
    "tf_function": "wrap the step that calls strategy.run in tf.function",
    "compile_once": "give the compiled function tensors of a few fixed shapes, and no Python values that change",
    "less_often": "do this less often, once before the loop, or in the background",
    "off_one_rank": "share this work among the ranks, or have rank {rank} do it less often or in the background",
    "look_at_rank": "look at the node, the device and the share of the data of rank {rank}",
    "same_steps": "have all ranks do this in the same steps",
    "share_less": "give each rank cores and memory bandwidth of its own, or fewer threads",
    "share_cores": "share the cores among a node's ranks: set_num_threads(cores // ranks)",
    # Between steps.
    "split_validation": "split validation among the ranks with a DistributedSampler, or validate less often",
    "validate_less": "validate less often, or on fewer samples",
    "save_in_background": "save in the background, as torch.distributed.checkpoint.async_save does, or less often",
}
