"""What ranks and the runner have to say of any trial. These sentences are stored in the trials' table."""

from collections.abc import Sequence

from orchestrator.report.wording import Wording


def _tcp_despite_adapters(adapters: Sequence[str]) -> str:
    return (
        f"NCCL fell back to TCP, though the node has RDMA adapters ({', '.join(adapters)}). Check that libibverbs, "
        "or the cloud's NCCL plugin, is installed, that /dev/infiniband is there, and NCCL_IB_DISABLE."
    )


WARNINGS: dict[str, Wording] = {
    "loss_not_finite": "The loss is not finite, and arithmetic on such values can run at another speed.",
    "same_samples": "Ranks read the same samples, so more workers add no new data. Shard the data by rank.",
    "other_precision": (
        "The sweep says {asked}, but the script computed in {observed}, and is labelled so. "
        "Pass the precision to the script's own flag, with {{precision}}."
    ),
    "pauses_left_out": (
        "Training pauses now and then, which the figures leave out. `explain` would add that to the whole run."
    ),
    "pauses_in_whole_run": "Training pauses now and then. The whole run counts that, and samples_per_s leaves it out.",
    "drifting": "The step time was still changing while it was timed. `explain` would watch for longer, and wait.",
    "no_whole_cycle": (
        "The script generated its training data before its first step, and not again while it was timed. If it does "
        "so later, throughput reads high."
    ),
    "window_cut_short": (
        "The script ended before the usual window did, so only its last steps were timed. Let it train longer."
    ),
    "crowded": (
        "{workers} workers with {threads} compute threads shared {cores} cores, so they took turns: "
        "more cores would scale better."
    ),
    "simulated": (
        "Simulated {gpu_type}, not measured: its kernels take almost no time, and large tensors are not computed."
    ),
    "held_back": "{finding}",  # The guard words it, since it also becomes a part of errors.
    "nccl_tcp_inside_node": (
        "NCCL fell back to TCP inside one node. Check NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and /dev/shm."
    ),
    "nccl_tcp_despite_adapters": _tcp_despite_adapters,
    "nccl_host_memory": (
        "NCCL fell back to host memory between GPUs that it could not connect peer to peer. "
        "Check `nvidia-smi topo -m` and NCCL_P2P_DISABLE."
    ),
}
REMARKS: dict[str, Wording] = {
    "explaining_stopped": "Explaining stopped early: {error}",
    "bf16_emulated": "This GPU is older than Ampere, so bf16 is emulated. Its fast precision is fp16.",
    "unused_parameters": "Some parameters get no gradient, so DDP ran with find_unused_parameters=True.",
    "grpc_ring": "TensorFlow's default collective is a ring over gRPC. Try the option collective: nccl.",
    "tf32": "The GPU computed fp32 in TF32. For plain fp32, set the option tf32: false.",
    "xla_failed": "Keras would use XLA on one GPU, but XLA cannot compile this job, so it ran without.",
    "xla_on_one_gpu": "One GPU ran with XLA, as Keras does by default. Under a strategy Keras does without.",
    # What a rehearsal assumes.
    "assumes_cpu": "Compute time is this CPU's. A GPU computes sooner, so it needs a faster link to scale as well.",
    "assumes_link_between_nodes": "Nodes are joined by {link}, which carries nothing else.",
    "assumes_link_inside_nodes": "The workers of a node are joined by {link}.",
    "assumes_alike_ranks": (
        "Every rank is like this one: its steps vary as much, none is always slower, and they share no disk or CPU."
    ),
    "assumes_copied_values": (
        "The other ranks' values are copies of this one's, so the loss, and all that depends on it, is not real."
    ),
}
