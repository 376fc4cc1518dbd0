"""The remedies for time that goes to exchanging gradients and weights."""

from typing import Any

from orchestrator.remedies import conditions
from orchestrator.remedies.remedy import Case, Facts, Remedy
from orchestrator.remedies.routes import argument, key, option, several, when
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import Edit

SYNC = ("communication",)
_RETUNE = "The global batch grows, so the learning rate may need retuning, and a sample may teach less."
_HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"
_PREFETCH_LAYERS = """layers = [layer for layer in {model}.modules() if isinstance(layer, FSDPModule)]
for layer, following in zip(layers, layers[1:]):
    layer.set_modules_to_forward_prefetch([following])"""


def _ddp(keyword: str, hugging_face: bool = True) -> list[Edit]:
    own = [argument("hugging_face", f"ddp_{keyword}")] * hugging_face
    return [*own, argument("lightning_ddp", keyword), argument("ddp", keyword)]


def _scaled(point: Point, name: str, value: int) -> dict[str, Any]:
    """Where the global batch is held along the curve, it is that which must grow."""
    held = point.scaling == "strong" or point.auto_accumulation
    follows = point.auto_accumulation if name == "grad_accumulation" else held and not point.auto_accumulation
    total = {"global_batch": point.global_batch * value // getattr(point, name)} if held else {}
    return ({} if follows else {name: value}) | total


def _buckets(facts: Facts, case: Case) -> list[int]:
    now = facts.get("bucket_cap_mb") or option(case, "bucket_mb") or 25
    return [size for size in ((100, 25, 5) if now < 100 else (25, 5)) if size != now and several(case)]


def _broadcasts(facts: Facts, _: Case) -> bool:
    return bool(facts.get("buffers")) and False not in (facts["broadcast_buffers"], facts.get("forward_sync_buffers"))


def _nccl(name: str, *values: str, between_nodes: bool = False, beside: dict[str, str] | None = None) -> Remedy:
    def applies(_: Facts, case: Case) -> bool:
        return bool(case.survey) and case.gpu and several(case) and (case.point.nodes > 1 or not between_nodes)

    others = {f"env.{other}": value for other, value in (beside or {}).items()}
    return Remedy(
        f"env.{name}",
        SYNC,
        f"Set {name}={{value}}{''.join(f' and {other}={value}' for other, value in (beside or {}).items())}.",
        values=when(applies, *values),
        routes=[lambda _, value: {f"env.{name}": value} | others],
        long_shot=True,
        condition=conditions.ALWAYS,
    )


GRADIENT_SYNC = (
    Remedy(
        "no_sync",
        SYNC,
        "Sync gradients only on the last micro-batch of a step, as inside model.no_sync().",
        "accumulation",
        when(lambda facts, case: facts["syncs"] > 1 and several(case)),
        [Edit("accumulation", "{syncs}")],
        condition=conditions.SYNCED_READS,
    ),
    Remedy(
        "accumulation",
        SYNC,
        f"Accumulate {{value}} batches for each optimizer step, to sync gradients less often. {_RETUNE}",
        values=lambda _, case: [4 * case.point.grad_accumulation] * (option(case, "loop") in (None, "step")),
        routes=[lambda point, value: _scaled(point, "grad_accumulation", value)],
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
        (*SYNC, "small_batch"),
        f"Raise each worker's batch to {{value}}, if memory allows. {_RETUNE}",
        values=lambda _, case: [2 * case.point.batch_per_worker or "twice its size"],
        routes=[lambda point, value: _scaled(point, "batch_per_worker", value) if point.batch_per_worker else {}],
        changes="global_batch",
    ),
    Remedy(
        "compression",
        SYNC,
        "All-reduce gradients in 16 bits, which halves their bytes and rounds them.",
        values=when(lambda _, case: several(case) and option(case, "compression") in (None, "none"), "fp16"),
        routes=[
            key("options.compression"),
            Edit("ddp", "{model}.register_comm_hook(None, default_hooks.{value}_compress_hook)", imports=_HOOKS),
        ],
        changes="numerics",
        condition=conditions.HALF_RANGE,
    ),
    Remedy(
        "broadcast_buffers",
        SYNC,
        "Stop broadcasting the model's buffers before each forward pass.",
        "ddp",
        when(_broadcasts, False),
        _ddp("broadcast_buffers"),
        condition=conditions.CONSTANT_BUFFERS,
    ),
    Remedy(
        "find_unused_parameters",
        SYNC,
        "Stop DDP's search for unused parameters.",
        "ddp",
        when(lambda facts, _: facts.get("find_unused_parameters"), False),
        _ddp("find_unused_parameters"),
        condition=conditions.ALL_PARAMETERS_USED,
    ),
    Remedy(
        "bucket_cap_mb",
        SYNC,
        "All-reduce in buckets of {value} MiB. Larger ones pay the latency less often; smaller ones start sooner.",
        values=_buckets,
        routes=[key("options.bucket_mb"), *_ddp("bucket_cap_mb")],
        as_fix="bucket_size",
        long_shot=True,
        condition=conditions.NO_GRADIENT_HOOK,
    ),
    Remedy(
        "gradient_as_bucket_view",
        SYNC,
        "Keep the gradients in DDP's buckets, which saves copying them.",
        "ddp",
        when(lambda facts, _: facts.get("gradient_as_bucket_view") is False),
        _ddp("gradient_as_bucket_view", hugging_face=False),
        long_shot=True,
        condition=conditions.GRADIENTS_UNTOUCHED,
    ),
    Remedy(
        "static_graph",
        SYNC,
        "Tell DDP that every step uses the same parameters.",
        "ddp",
        when(lambda facts, _: facts.get("static_graph") is False),
        _ddp("static_graph"),
        long_shot=True,
        condition=conditions.SAME_GRAPH,
    ),
    Remedy(
        "reshard_after_forward",
        SYNC,
        "Keep the gathered weights from the forward pass for the backward pass. It takes more memory.",
        "fsdp2",
        when(lambda facts, case: facts.get("reshard_after_forward") is not False and several(case), False),
        [argument("fsdp2", "reshard_after_forward")],
        condition=conditions.WEIGHTS_FIT,
    ),
    Remedy(
        "shard_grad_op",
        SYNC,
        "Keep the gathered weights from the forward pass for the backward pass. It takes more memory.",
        "fsdp1",
        when(lambda facts, _: facts.get("strategy") == "FULL_SHARD"),
        routes=[
            Edit(
                "fsdp1",
                "ShardingStrategy.SHARD_GRAD_OP",
                "sharding_strategy",
                2,
                "from torch.distributed.fsdp import ShardingStrategy",
            )
        ],
        condition=conditions.WEIGHTS_FIT,
    ),
    Remedy(
        "forward_prefetch",
        SYNC,
        "Gather the next layer's weights while this one computes.",
        values=lambda _, case: (
            [True]
            * (
                any(not each.facts["forward_prefetch"] for each in case.built("fsdp1"))
                or any(each.facts["sharded"] > 2 for each in case.built("model"))
            )
        ),
        routes=[
            argument("fsdp1", "forward_prefetch"),
            Edit("model", _PREFETCH_LAYERS, imports="from torch.distributed.fsdp import FSDPModule"),
        ],
        long_shot=True,
        condition=conditions.WEIGHTS_FIT,
    ),
    # Only all-reduce has a tree, and any other collective fails if it is told to use one.
    _nccl("NCCL_ALGO", "Ring", "allreduce:tree"),
    _nccl("NCCL_MIN_NCHANNELS", "16"),
    # The sockets are threads times sockets for each, and both are zero by default on most networks.
    _nccl("NCCL_SOCKET_NTHREADS", "4", between_nodes=True, beside={"NCCL_NSOCKS_PERTHREAD": "4"}),
    Remedy(
        "collective",
        SYNC,
        "All-reduce with NCCL, in place of TensorFlow's ring over gRPC.",
        values=when(
            lambda _, case: case.gpu and case.point.backend == "tf-multiworker" and not option(case, "collective"),
            "nccl",
        ),
        routes=[key("options.collective")],
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "fewer_nodes",
        SYNC,
        "Put the same workers on fewer nodes, if they fit, so that less crosses the network.",
        values=lambda _, case: [case.point.nodes // 2] * (case.point.nodes > 1),
        routes=[key("nodes")],
        changes="hardware",
    ),
    Remedy(
        "hybrid_sharding",
        SYNC,
        "Shard inside each node, so that weights are not gathered over the network. It takes more memory.",
        "fsdp2",
        when(
            lambda _, case: 1 < case.point.nodes < case.point.workers and option(case, "sharding") != "hybrid",
            "hybrid",
        ),
        [key("options.sharding")],
        condition=conditions.WEIGHTS_FIT,
    ),
    Remedy(
        "variable_placement",
        SYNC,
        "Keep the variables on the {value}. Which is faster depends on the links between the GPUs.",
        values=lambda _, case: (
            ["cpu" if option(case, "variables") == "gpu" else "gpu"]
            * (case.gpu and case.point.backend == "tf-central-storage")
        ),
        routes=[key("options.variables")],
        long_shot=True,
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "more_servers",
        SYNC,
        "Spread the variables over {value} parameter servers.",
        values=lambda _, case: [2 * int(option(case, "servers") or 1)] * (case.point.backend == "tf-parameter-server"),
        routes=[key("options.servers")],
        changes="hardware",
    ),
)
