"""Every remedy. `run` advises from this table, and `try_fixes` and `tune` measure from it. For each cause the most
promising come first."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.remedies import conditions
from orchestrator.remedies.remedy import Case, Facts, Keys, Remedy
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import STEPS_PER_EXECUTION, Edit

SYNC, INPUT, COMPUTE = ("communication",), ("input",), ("compute",)
MOST_LOADER_WORKERS = 16
_RETUNE = "The global batch grows, so the learning rate may need retuning, and a sample may teach less."
_HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"
_PREFETCH_LAYERS = """layers = [layer for layer in {model}.modules() if isinstance(layer, FSDPModule)]
for layer, following in zip(layers, layers[1:]):
    layer.set_modules_to_forward_prefetch([following])"""


def _argument(kind: str, keyword: str, position: int | None = None) -> Edit:
    return Edit(kind, "{value!r}", keyword, position)


def _key(name: str, kind: Callable[[Any], Any] = lambda value: value) -> Keys:
    return lambda point, value: {name: kind(value)}


def _ddp(keyword: str, hugging_face: bool = True) -> list[Edit]:
    own = [_argument("hugging_face", f"ddp_{keyword}")] * hugging_face
    return [*own, _argument("lightning_ddp", keyword), _argument("ddp", keyword)]


def _when(test: Callable[[Facts, Case], Any], *values: Any) -> Callable[[Facts, Case], Sequence[Any]]:
    return lambda facts, case: values or [True] if test(facts, case) else []


def _option(case: Case, name: str) -> Any:
    return case.point.options.get(name)


def _several(case: Case) -> bool:
    return case.point.workers > 1


def _scaled(point: Point, key: str, value: int) -> dict[str, Any]:
    """Where the global batch is held along the curve, it is that which must grow."""
    held = point.scaling == "strong" or point.auto_accumulation
    follows = point.auto_accumulation if key == "grad_accumulation" else held and not point.auto_accumulation
    total = {"global_batch": point.global_batch * value // getattr(point, key)} if held else {}
    return ({} if follows else {key: value}) | total


def _micro_batches(facts: Facts, case: Case) -> list[int]:
    batch, steps = case.micro_batches
    sizes = dict.fromkeys([batch * steps, batch * 2, batch // 2]) if batch else {}
    return [size for size in sizes if size and size != batch and batch * steps % size == 0]


def _loader_workers(facts: Facts, case: Case) -> list[int] | str:
    now = facts.get("num_workers", case.param("loader_workers"))
    if not isinstance(now, int):
        return [4]
    if facts.get("iterable"):
        return "each worker would read all of the IterableDataset, or its order would change" if now else [1]
    cores = next((built.facts.get("cores", 1) for built in case.built("setup")), 1)
    counts = (max(2, 2 * now), max(4, 4 * now), cores, now // 2 * (now > cores))
    return [count for count in dict.fromkeys(counts) if count not in (0, now) and 1 < count <= MOST_LOADER_WORKERS]


def _threads(facts: Facts, case: Case) -> list[int]:
    now, cores = facts.get("threads", case.point.threads), facts.get("cores", 1)
    return [count for count in dict.fromkeys([cores, 1, cores // 2]) if count not in (0, now)]


def _buckets(facts: Facts, case: Case) -> list[int]:
    now = facts.get("bucket_cap_mb") or _option(case, "bucket_mb") or 25
    return [size for size in ((100, 25, 5) if now < 100 else (25, 5)) if size != now and _several(case)]


def _broadcasts(facts: Facts, _: Case) -> bool:
    return bool(facts.get("buffers")) and False not in (facts["broadcast_buffers"], facts.get("forward_sync_buffers"))


def _unfused(facts: Facts, case: Case) -> bool:
    """Hugging Face's `optim` names the optimizer too, so it may only replace the same one."""
    same = all(each.facts.get("optim") == "adamw_torch" for each in case.built("hugging_face"))
    return same and not facts.get("fused") and not facts.get("foreach")


def _nccl(name: str, *values: str, between_nodes: bool = False, beside: dict[str, str] | None = None) -> Remedy:
    def applies(_: Facts, case: Case) -> bool:
        return bool(case.survey) and case.gpu and _several(case) and (case.point.nodes > 1 or not between_nodes)

    others = {f"env.{other}": value for other, value in (beside or {}).items()}
    return Remedy(
        f"env.{name}",
        SYNC,
        f"Set {name}={{value}}{''.join(f' and {other}={value}' for other, value in (beside or {}).items())}.",
        values=_when(applies, *values),
        routes=[lambda _, value: {f"env.{name}": value} | others],
        long_shot=True,
        condition=conditions.ALWAYS,
    )


_GRADIENT_SYNC = (
    Remedy(
        "no_sync",
        SYNC,
        "Sync gradients only on the last micro-batch of a step, as inside model.no_sync().",
        "accumulation",
        _when(lambda facts, case: facts["syncs"] > 1 and _several(case)),
        [Edit("accumulation", "{syncs}")],
        condition=conditions.SYNCED_READS,
    ),
    Remedy(
        "accumulation",
        SYNC,
        f"Accumulate {{value}} batches for each optimizer step, to sync gradients less often. {_RETUNE}",
        values=lambda _, case: [4 * case.point.grad_accumulation] * (_option(case, "loop") in (None, "step")),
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
        values=_when(lambda _, case: _several(case) and _option(case, "compression") in (None, "none"), "fp16"),
        routes=[
            _key("options.compression"),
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
        _when(_broadcasts, False),
        _ddp("broadcast_buffers"),
        condition=conditions.CONSTANT_BUFFERS,
    ),
    Remedy(
        "find_unused_parameters",
        SYNC,
        "Stop DDP's search for unused parameters.",
        "ddp",
        _when(lambda facts, _: facts.get("find_unused_parameters"), False),
        _ddp("find_unused_parameters"),
        condition=conditions.ALL_PARAMETERS_USED,
    ),
    Remedy(
        "bucket_cap_mb",
        SYNC,
        "All-reduce in buckets of {value} MiB. Larger ones pay the latency less often; smaller ones start sooner.",
        values=_buckets,
        routes=[_key("options.bucket_mb"), *_ddp("bucket_cap_mb")],
        as_fix="bucket_size",
        long_shot=True,
        condition=conditions.NO_GRADIENT_HOOK,
    ),
    Remedy(
        "gradient_as_bucket_view",
        SYNC,
        "Keep the gradients in DDP's buckets, which saves copying them.",
        "ddp",
        _when(lambda facts, _: facts.get("gradient_as_bucket_view") is False),
        _ddp("gradient_as_bucket_view", hugging_face=False),
        long_shot=True,
        condition=conditions.GRADIENTS_UNTOUCHED,
    ),
    Remedy(
        "static_graph",
        SYNC,
        "Tell DDP that every step uses the same parameters.",
        "ddp",
        _when(lambda facts, _: facts.get("static_graph") is False),
        _ddp("static_graph"),
        long_shot=True,
        condition=conditions.SAME_GRAPH,
    ),
    Remedy(
        "reshard_after_forward",
        SYNC,
        "Keep the gathered weights from the forward pass for the backward pass. It takes more memory.",
        "fsdp2",
        _when(lambda facts, case: facts.get("reshard_after_forward") is not False and _several(case), False),
        [_argument("fsdp2", "reshard_after_forward")],
        condition=conditions.WEIGHTS_FIT,
    ),
    Remedy(
        "shard_grad_op",
        SYNC,
        "Keep the gathered weights from the forward pass for the backward pass. It takes more memory.",
        "fsdp1",
        _when(lambda facts, _: facts.get("strategy") == "FULL_SHARD"),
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
            _argument("fsdp1", "forward_prefetch"),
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
        values=_when(
            lambda _, case: case.gpu and case.point.backend == "tf-multiworker" and not _option(case, "collective"),
            "nccl",
        ),
        routes=[_key("options.collective")],
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "fewer_nodes",
        SYNC,
        "Put the same workers on fewer nodes, if they fit, so that less crosses the network.",
        values=lambda _, case: [case.point.nodes // 2] * (case.point.nodes > 1),
        routes=[_key("nodes")],
        changes="hardware",
    ),
    Remedy(
        "hybrid_sharding",
        SYNC,
        "Shard inside each node, so that weights are not gathered over the network. It takes more memory.",
        "fsdp2",
        _when(
            lambda _, case: 1 < case.point.nodes < case.point.workers and _option(case, "sharding") != "hybrid",
            "hybrid",
        ),
        [_key("options.sharding")],
        condition=conditions.WEIGHTS_FIT,
    ),
    Remedy(
        "variable_placement",
        SYNC,
        "Keep the variables on the {value}. Which is faster depends on the links between the GPUs.",
        values=lambda _, case: (
            ["cpu" if _option(case, "variables") == "gpu" else "gpu"]
            * (case.gpu and case.point.backend == "tf-central-storage")
        ),
        routes=[_key("options.variables")],
        long_shot=True,
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "more_servers",
        SYNC,
        "Spread the variables over {value} parameter servers.",
        values=lambda _, case: [2 * int(_option(case, "servers") or 1)] * (case.point.backend == "tf-parameter-server"),
        routes=[_key("options.servers")],
        changes="hardware",
    ),
)

_DATA_LOADING = (
    Remedy(
        "num_workers",
        INPUT,
        "Load batches ahead, {value} at a time for each worker.",
        "loader",
        _loader_workers,
        [
            _key("params.loader_workers"),
            _argument("hugging_face", "dataloader_num_workers"),
            _argument("loader", "num_workers", 5),
        ],
        as_fix="loader_workers",
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "persistent_workers",
        ("loader_start", *INPUT),
        "Keep the loader's workers between epochs.",
        "loader",
        _when(lambda facts, _: not facts.get("persistent_workers")),
        [_argument("hugging_face", "dataloader_persistent_workers"), _argument("loader", "persistent_workers")],
        needs="num_workers",
        condition=conditions.SAME_DATA_ONE_PASS,
    ),
    Remedy(
        "prefetch_factor",
        INPUT,
        "Have each loader worker keep {value} batches ready, to ride out slow ones.",
        "loader",
        _when(lambda facts, _: facts and (facts["prefetch_factor"] or 2) < 8, 8),
        [_argument("hugging_face", "dataloader_prefetch_factor"), _argument("loader", "prefetch_factor")],
        needs="num_workers",
        long_shot=True,
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "pin_memory",
        INPUT,
        "Load batches into pinned memory, from which the GPU copies faster.",
        "loader",
        _when(lambda facts, case: case.gpu and not facts.get("pin_memory")),
        [_argument("hugging_face", "dataloader_pin_memory"), _argument("loader", "pin_memory", 7)],
        long_shot=True,
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "prefetch",
        INPUT,
        "Have tf.data prepare the next batches during the step.",
        values=_when(
            lambda _, case: any(
                each.facts.get("unprefetched", True) for each in case.built("fit") + case.built("keras_job")
            )
        ),
        routes=[
            Edit(kind, "{old}.prefetch(tf.data.AUTOTUNE)", keyword, position, "import tensorflow as tf")
            for kind, keyword, position in (("fit", "x", 0), ("keras_job", "data", 1))
        ],
        condition=conditions.SAME_PIPELINE,
    ),
)

_COMPUTE = (
    Remedy(
        "num_threads",
        ("contention",),
        "Give each worker's compute {value} of the threads, so that their pools do not fight for the cores.",
        "setup",
        _threads,
        [
            _argument("threads", "num", 0),
            lambda point, value: {"env.OMP_NUM_THREADS": str(value)} if Case(point).is_job else {},
            Edit("setup", "torch.set_num_threads({value})", imports="import torch"),
        ],
        as_fix="thread_limits",
        condition=conditions.THREADS_UNREAD,
    ),
    Remedy(
        "more_cpus",
        (*INPUT, "contention"),
        "Reserve {value} CPUs for each worker, if the nodes have them.",
        values=lambda _, case: [int(cpus) if (cpus := 2 * case.point.cpus_per_worker) % 1 == 0 else cpus],
        routes=[_key("cpus_per_worker")],
        changes="hardware",
    ),
    *(
        Remedy(
            name,
            ("gc",),
            advice,
            "setup",
            _when(lambda facts, _: facts.get("gc_share", 0) > 0.01),
            [Edit("setup", code, imports="import gc")],
            condition=condition,
        )
        for name, advice, code, condition in (
            (
                "gc_freeze",
                "Keep what set-up made out of Python's garbage collections.",
                "gc.freeze()",
                conditions.SET_UP_ONCE,
            ),
            (
                "gc_threshold",
                "Have Python collect garbage less often.",
                "gc.set_threshold(100_000)",
                conditions.GARBAGE_FITS,
            ),
        )
    ),
    Remedy(
        "fused",
        COMPUTE,
        "Update all the weights in one fused kernel.",
        "optimizer",
        _when(_unfused),
        [Edit("hugging_face", "'adamw_torch_fused'", "optim"), _argument("optimizer", "fused")],
        condition=conditions.FUSABLE,
    ),
    Remedy(
        "steps_per_execution",
        COMPUTE,
        "Run {value} steps in each call from Python. Callbacks then hear only of the last.",
        "compile",
        _when(
            lambda facts, case: (facts.get("steps_per_execution") or 1) == 1 and case.step_time_s < 0.02,
            STEPS_PER_EXECUTION,
        ),
        [_argument("compile", "steps_per_execution")],
        condition=conditions.STEPS_UNWATCHED,
    ),
    Remedy(
        "compiled_step",
        ("small_batch", "unexplained"),
        "Train with one compiled step, in place of Keras's own loop.",
        values=_when(lambda _, case: _option(case, "loop") not in (None, "step"), "step"),
        routes=[_key("options.loop")],
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "tf32",
        COMPUTE,
        "Multiply matrices in TF32.",
        values=_when(lambda _, case: case.gpu and case.precision == "fp32"),
        routes=[
            _key("precision", lambda _: "tf32"),
            _argument("hugging_face", "tf32"),
            Edit("setup", "torch.set_float32_matmul_precision('high')", imports="import torch"),
        ],
        changes="numerics",
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "bf16",
        COMPUTE,
        "Compute the forward pass in bfloat16, as under torch.autocast.",
        values=_when(lambda _, case: case.precision in ("fp32", "tf32")),
        routes=[
            _key("precision", lambda _: "bf16"),
            _argument("hugging_face", "bf16"),
            Edit("lightning", "'bf16-mixed'", "precision"),
            Edit(  # On the class, since a copy of the model would share a function that is bound to the original.
                "model",
                "type({model}).forward = torch.autocast({device!r}, torch.bfloat16)(type({model}).forward)",
                imports="import torch",
            ),
        ],
        changes="numerics",
        condition=conditions.TAKES_BFLOAT16,
    ),
    Remedy(
        "compile",
        COMPUTE,
        "Compile the model, with torch.compile or XLA. Start-up takes longer.",
        values=_when(lambda _, case: not _option(case, "compile")),
        routes=[
            _key("options.compile"),
            _argument("hugging_face", "torch_compile"),
            _argument("compile", "jit_compile"),
            Edit("model", "{model}.compile()"),
        ],
        changes="numerics",
        condition=conditions.COMPILABLE,
    ),
    Remedy(
        "channels_last",
        COMPUTE,
        "Keep the convolutions' weights in channels-last order.",
        "model",
        _when(lambda facts, _: facts["convolutions"]),
        [Edit("model", "{model}.to(memory_format=torch.channels_last)", imports="import torch")],
        changes="numerics",
        condition=conditions.ANY_STRIDES,
    ),
    Remedy(
        "micro_batch",
        COMPUTE,
        "Train on {value} samples at a time, at the same global batch.",
        values=_micro_batches,
        routes=[
            lambda point, value: (
                {
                    "batch_per_worker": value,
                    "grad_accumulation": point.batch_per_worker * point.grad_accumulation // value,
                }
                if point.batch_per_worker
                else {}
            ),
            _argument("hugging_face", "per_device_train_batch_size"),
            Edit("hugging_face", "{steps}", "gradient_accumulation_steps"),
        ],
        changes="batch",
        condition=conditions.SAMPLES_APART,
    ),
)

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
        *_GRADIENT_SYNC,
        *_DATA_LOADING,
        *_COMPUTE,
        *(Remedy(name, (cause,), advice) for name, (cause, advice) in _IN_THE_CODE.items()),
    )
}


def remedies_for(case: Case, causes: Sequence[str]) -> list[tuple[Remedy, Any]]:
    """Those that fit, each with its likeliest value, the most promising first."""
    fitting = {remedy.name: remedy for cause in causes for remedy in REMEDIES.values() if cause in remedy.causes}
    offered = ((remedy, remedy.offers(case)) for remedy in fitting.values())
    return [(remedy, values[0]) for remedy, values in offered if values and not isinstance(values, str)]
