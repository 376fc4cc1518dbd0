"""The remedies for time that goes to exchanging gradients and weights."""

from typing import Any

from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import ALWAYS, Condition, proved_by, refuted_by
from orchestrator.remedies.remedy import Facts, Remedy
from orchestrator.remedies.routes import argument, key, when
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import Edit

_COMMUNICATION = ("communication",)
_RETUNE = "The global batch grows, so the learning rate may need retuning, and a sample may teach less."
_KEEP_WEIGHTS = "Keep the gathered weights from the forward pass for the backward pass. It takes more memory."
_WEIGHTS_FIT = Condition("the gathered weights fit in memory beside the run's largest batch")
_NONE_UNUSED = refuted_by("unused", "some parameters got no gradient in a step")
_IMPORT_HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"
_IMPORT_STRATEGY = "from torch.distributed.fsdp import ShardingStrategy"
_PREFETCH_LAYERS = """layers = [layer for layer in {model}.modules() if isinstance(layer, FSDPModule)]
for layer, following in zip(layers, layers[1:]):
    layer.set_modules_to_forward_prefetch([following])"""


def _ddp_routes(keyword: str) -> list[Edit]:
    """Return the routes to an argument of DDP: through Hugging Face, through Lightning, or directly."""
    return [argument("hugging_face", f"ddp_{keyword}"), argument("lightning_ddp", keyword), argument("ddp", keyword)]


def _accumulation_keys(point: Point, accumulation: int) -> dict[str, Any]:
    """Return the sweep keys that set the gradient accumulation, with `global_batch` where the sweep fixes that."""
    global_batch = point.global_batch * accumulation // point.grad_accumulation
    if point.auto_accumulation:
        return {"global_batch": global_batch}
    if point.scaling == "strong":
        return {"grad_accumulation": accumulation, "global_batch": global_batch}
    return {"grad_accumulation": accumulation}


def _larger_batch_keys(point: Point, batch: int) -> dict[str, Any]:
    """Return the sweep keys that set each worker's batch, through `global_batch` where the sweep fixes that."""
    if not point.batch_per_worker:  # The script keeps its own batch.
        return {}
    global_batch = point.global_batch * batch // point.batch_per_worker
    if point.auto_accumulation:
        return {"batch_per_worker": batch, "global_batch": global_batch}
    if point.scaling == "strong":
        return {"global_batch": global_batch}
    return {"batch_per_worker": batch}


def _more_accumulation(_: Facts, case: Case) -> list[int]:
    if case.option("loop") not in (None, "step"):  # Keras's own loop does not accumulate.
        return []
    return [4 * case.point.grad_accumulation]


def _bucket_sizes(facts: Facts, case: Case) -> list[int]:
    """Return DDP's bucket sizes to try, in MiB, without the present one. There are none for one worker."""
    if not case.is_distributed:
        return []
    now = facts.get("bucket_cap_mb") or case.option("bucket_mb") or 25
    sizes = (100, 25, 5) if now < 100 else (25, 5)
    return [size for size in sizes if size != now]


def _broadcasts_buffers(facts: Facts, _: Case) -> bool:
    return bool(facts.get("buffers")) and False not in (facts["broadcast_buffers"], facts.get("forward_sync_buffers"))


def _gathers_layers_late(_: Facts, case: Case) -> bool:
    """Return whether FSDP could prefetch: FSDP1 has `forward_prefetch` off, or FSDP2 shards 3+ modules."""
    if any(not wrapper.facts["forward_prefetch"] for wrapper in case.built("fsdp1")):
        return True
    return any(model.facts["sharded"] > 2 for model in case.built("model"))


def _shards_across_nodes(_: Facts, case: Case) -> bool:
    return 1 < case.point.nodes < case.point.workers and case.option("sharding") != "hybrid"


def _uses_grpc_on_gpus(_: Facts, case: Case) -> bool:
    return case.gpu and case.point.backend == "tf-multiworker" and not case.option("collective")


def _half_the_nodes(_: Facts, case: Case) -> list[int]:
    return [case.point.nodes // 2] if case.point.nodes > 1 else []


def _other_placement(_: Facts, case: Case) -> list[str]:
    if not case.gpu or case.point.backend != "tf-central-storage":
        return []
    return ["cpu" if case.option("variables") == "gpu" else "gpu"]


def _twice_the_servers(_: Facts, case: Case) -> list[int]:
    if case.point.backend != "tf-parameter-server":
        return []
    return [2 * int(case.option("servers") or 1)]


def _nccl(name: str, *values: str, between_nodes: bool = False, beside: dict[str, str] | None = None) -> Remedy:
    """Return a remedy that sets NCCL's variable `name` to one of `values`, along with the variables in `beside`.

    With `between_nodes`, it applies only to a point on several nodes.
    """

    def applies(_: Facts, case: Case) -> bool:
        if between_nodes and case.point.nodes == 1:
            return False
        return bool(case.survey) and case.gpu and case.is_distributed

    def keys(_: Point, value: str) -> dict[str, Any]:
        return {f"env.{variable}": setting for variable, setting in variables(value).items()}

    def variables(value: str) -> dict[str, str]:
        return {name: value, **(beside or {})}

    assignments = " and ".join(f"{variable}={setting}" for variable, setting in variables("{value}").items())
    return Remedy(
        f"env.{name}",
        causes=_COMMUNICATION,
        advice=f"Set {assignments}.",
        values=when(applies, *values),
        routes=[keys],
        long_shot=True,
        condition=ALWAYS,
    )


GRADIENT_SYNC = (
    Remedy(
        "no_sync",
        causes=_COMMUNICATION,
        advice="Sync gradients only on the last micro-batch of a step, as inside model.no_sync().",
        about="accumulation",
        values=when(lambda facts, case: facts["syncs"] > 1 and case.is_distributed),
        routes=[Edit("accumulation", "{syncs}")],
        condition=Condition(
            "every use of the gradients follows a synced backward pass, also after an epoch's leftover micro-batches",
            proved_by("synced_reads"),
        ),
    ),
    Remedy(
        "accumulation",
        causes=_COMMUNICATION,
        advice=f"Accumulate {{value}} batches for each optimizer step, to sync gradients less often. {_RETUNE}",
        values=_more_accumulation,
        routes=[_accumulation_keys],
        by_hand={
            "torch": (
                "last = (index + 1) % {value} == 0  # step the optimizer only then",
                "with contextlib.nullcontext() if last else model.no_sync():",
                "    (compute_loss(model, batch) / {value}).backward()",
            ),
            "tensorflow": ("# In the step, average the gradients of {value} batches, then call apply_gradients once.",),
        },
        changes="global_batch",
    ),
    Remedy(
        "larger_batch",
        causes=("communication", "small_batch"),
        advice=f"Raise each worker's batch to {{value}}, if memory allows. {_RETUNE}",
        values=lambda _, case: [2 * case.point.batch_per_worker or "twice its size"],
        routes=[_larger_batch_keys],
        changes="global_batch",
    ),
    Remedy(
        "compression",
        causes=_COMMUNICATION,
        advice="All-reduce gradients in 16 bits, which halves their bytes and rounds them.",
        values=when(lambda _, case: case.is_distributed and case.option("compression") in (None, "none"), "fp16"),
        routes=[
            key("options.compression"),
            Edit("ddp", "{model}.register_comm_hook(None, default_hooks.{value}_compress_hook)", imports=_IMPORT_HOOKS),
        ],
        changes="numerics",
        condition=Condition("the gradients stay within the range of float16 for the whole run"),
    ),
    Remedy(
        "broadcast_buffers",
        causes=_COMMUNICATION,
        advice="Stop broadcasting the model's buffers before each forward pass.",
        about="ddp",
        values=when(_broadcasts_buffers, False),
        routes=_ddp_routes("broadcast_buffers"),
        condition=Condition(
            "the model's buffers are the same on every rank, after any checkpoint is loaded too, and never change",
            refuted_by("buffers_change", "the buffers change in training"),
        ),
    ),
    Remedy(
        "find_unused_parameters",
        causes=_COMMUNICATION,
        advice="Stop DDP's search for unused parameters.",
        about="ddp",
        values=when(lambda facts, _: facts.get("find_unused_parameters"), False),
        routes=_ddp_routes("find_unused_parameters"),
        condition=Condition("every parameter gets a gradient in every step of the run", _NONE_UNUSED),
    ),
    Remedy(
        "bucket_cap_mb",
        causes=_COMMUNICATION,
        advice="All-reduce in buckets of {value} MiB. Larger ones pay the latency less often; smaller ones start "
        "sooner.",
        values=_bucket_sizes,
        routes=[key("options.bucket_mb"), *_ddp_routes("bucket_cap_mb")],
        long_shot=True,
        condition=Condition("no communication hook depends on the buckets", proved_by("no_gradient_hook")),
    ),
    Remedy(
        "gradient_as_bucket_view",
        causes=_COMMUNICATION,
        advice="Keep the gradients in DDP's buckets, which saves copying them.",
        about="ddp",
        values=when(lambda facts, _: facts.get("gradient_as_bucket_view") is False),
        # Hugging Face has no argument for it.
        routes=[argument("lightning_ddp", "gradient_as_bucket_view"), argument("ddp", "gradient_as_bucket_view")],
        long_shot=True,
        condition=Condition("the script neither keeps nor detaches a gradient", proved_by("gradients_untouched")),
    ),
    Remedy(
        "static_graph",
        causes=_COMMUNICATION,
        advice="Tell DDP that every step uses the same parameters.",
        about="ddp",
        values=when(lambda facts, _: facts.get("static_graph") is False),
        routes=_ddp_routes("static_graph"),
        long_shot=True,
        condition=Condition("every step of the run uses the same parameters, in the same order", _NONE_UNUSED),
    ),
    Remedy(
        "reshard_after_forward",
        causes=_COMMUNICATION,
        advice=_KEEP_WEIGHTS,
        about="fsdp2",
        values=when(lambda facts, case: facts.get("reshard_after_forward") is not False and case.is_distributed, False),
        routes=[argument("fsdp2", "reshard_after_forward")],
        condition=_WEIGHTS_FIT,
    ),
    Remedy(
        "shard_grad_op",
        causes=_COMMUNICATION,
        advice=_KEEP_WEIGHTS,
        about="fsdp1",
        values=when(lambda facts, _: facts.get("strategy") == "FULL_SHARD"),
        routes=[Edit("fsdp1", "ShardingStrategy.SHARD_GRAD_OP", "sharding_strategy", 2, _IMPORT_STRATEGY)],
        condition=_WEIGHTS_FIT,
    ),
    Remedy(
        "forward_prefetch",
        causes=_COMMUNICATION,
        advice="Gather the next layer's weights while this one computes.",
        values=when(_gathers_layers_late),
        routes=[
            argument("fsdp1", "forward_prefetch"),
            Edit("model", _PREFETCH_LAYERS, imports="from torch.distributed.fsdp import FSDPModule"),
        ],
        long_shot=True,
        condition=_WEIGHTS_FIT,
    ),
    # Only all-reduce has a tree, and any other collective fails if it is told to use one.
    _nccl("NCCL_ALGO", "Ring", "allreduce:tree"),
    _nccl("NCCL_MIN_NCHANNELS", "16"),
    # The sockets are threads times sockets for each, and both are zero by default on most networks.
    _nccl("NCCL_SOCKET_NTHREADS", "4", between_nodes=True, beside={"NCCL_NSOCKS_PERTHREAD": "4"}),
    Remedy(
        "collective",
        causes=_COMMUNICATION,
        advice="All-reduce with NCCL, in place of TensorFlow's ring over gRPC.",
        values=when(_uses_grpc_on_gpus, "nccl"),
        routes=[key("options.collective")],
        condition=ALWAYS,
    ),
    Remedy(
        "fewer_nodes",
        causes=_COMMUNICATION,
        advice="Put the same workers on fewer nodes, if they fit, so that less crosses the network.",
        values=_half_the_nodes,
        routes=[key("nodes")],
        changes="hardware",
    ),
    Remedy(
        "hybrid_sharding",
        causes=_COMMUNICATION,
        advice="Shard inside each node, so that weights are not gathered over the network. It takes more memory.",
        about="fsdp2",
        values=when(_shards_across_nodes, "hybrid"),
        routes=[key("options.sharding")],
        condition=_WEIGHTS_FIT,
    ),
    Remedy(
        "variable_placement",
        causes=_COMMUNICATION,
        advice="Keep the variables on the {value}. Which is faster depends on the links between the GPUs.",
        values=_other_placement,
        routes=[key("options.variables")],
        long_shot=True,
        condition=ALWAYS,
    ),
    Remedy(
        "more_servers",
        causes=_COMMUNICATION,
        advice="Spread the variables over {value} parameter servers.",
        values=_twice_the_servers,
        routes=[key("options.servers")],
        changes="hardware",
    ),
)
