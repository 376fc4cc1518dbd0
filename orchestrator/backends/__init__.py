"""The backends, as the driver knows them. Each one's code is imported only in a training process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.frameworks import FRAMEWORKS, Framework


@dataclass(frozen=True)
class Option:
    doc: str
    values: tuple[Any, ...] | type
    """The choices, or the type of a positive number."""


OPTIONS = {
    "collective": Option(
        "`gloo` or `nccl` in PyTorch; `ring` or `nccl` in TensorFlow, and under `tf-mirrored` also `hierarchical` or "
        "`reduce_to_one`. The default is the framework's own.",
        ("gloo", "nccl", "ring", "hierarchical", "reduce_to_one"),
    ),
    "bucket_mb": Option("Gradients are all-reduced in buckets of this many MiB.", float),
    "compression": Option("The type in which gradients are all-reduced.", ("none", "fp16", "bf16")),
    "compile": Option(
        "`torch.compile`, or XLA for the forward and backward pass. By default Keras 3 uses XLA on one GPU.",
        (False, True),
    ),
    "tf32": Option(
        "Whether GPUs may compute `fp32` in TF32. By default TensorFlow does, and PyTorch in cuDNN only.", (False, True)
    ),
    "cudnn_benchmark": Option("cuDNN picks its kernels by trial, as it does in TensorFlow.", (False, True)),
    "sharding": Option("`full` shards over all workers; `hybrid` inside each node.", ("full", "hybrid")),
    "shard_size": Option("Hybrid sharding: weights are sharded over this many replicas, and copied beyond.", int),
    "activation_checkpointing": Option(
        "The modules in the job's `shard` compute their activations again in the backward pass.", (False, True)
    ),
    "variables": Option("Where the variables live: on the CPU or on GPU 0.", ("cpu", "gpu")),
    "loop": Option("A compiled step, or one of Keras's own loops.", ("step", "train_on_batch", "fit")),
    "servers": Option("Parameter servers. The default is 1.", int),
}


@dataclass(frozen=True)
class Backend:
    framework: str
    """The name of its `Framework`."""
    session: str
    """`module:class` in this package."""
    options: tuple[str, ...]
    collectives: tuple[str, ...] = ()
    one_process: bool = False
    """One process on one node drives all the workers."""
    asynchronous: bool = False
    """A coordinator hands steps to workers, which update variables on servers."""
    since: tuple[int, ...] = ()
    """The first version of the framework that has it."""

    def servers(self, workers: int, options: Mapping[str, Any]) -> int:
        """Return the number of parameter servers, which is 0 for a synchronous backend or a single worker."""
        return int(options.get("servers", 1)) if self.asynchronous and workers > 1 else 0


_TORCH = ("compile", "tf32", "cudnn_benchmark", "activation_checkpointing")
_TENSORFLOW = ("compile", "tf32", "loop")

BACKENDS = {
    "torch-ddp": Backend(
        "torch", "torch_ddp:DDP", ("collective", "bucket_mb", "compression", *_TORCH), ("gloo", "nccl")
    ),
    "torch-fsdp": Backend(
        "torch",
        "torch_fsdp:FSDP",
        ("collective", "compression", "sharding", "shard_size", *_TORCH),
        ("gloo", "nccl"),
        since=(2, 6),
    ),
    "tf-multiworker": Backend(
        "tensorflow",
        "tf_multiworker:MultiWorker",
        ("collective", "bucket_mb", "compression", *_TENSORFLOW),
        ("ring", "nccl"),
    ),
    "tf-mirrored": Backend(
        "tensorflow",
        "tf_mirrored:Mirrored",
        ("collective", *_TENSORFLOW),
        ("nccl", "hierarchical", "reduce_to_one"),
        one_process=True,
    ),
    "tf-central-storage": Backend(
        "tensorflow", "tf_central_storage:CentralStorage", ("variables", *_TENSORFLOW), one_process=True
    ),
    "tf-parameter-server": Backend(
        "tensorflow", "tf_parameter_server:ParameterServer", ("servers", *_TENSORFLOW), asynchronous=True
    ),
}


TENSOR_PARALLEL_SINCE = (2, 7)


def framework_of(backend: str) -> Framework:
    return FRAMEWORKS[BACKENDS[backend].framework]


def session_name(name: str, tensor_parallel: int) -> str:
    """Return the session's `module:class`. DDP takes no DTensor, so with tensor parallelism FSDP stands in for it."""
    return f"orchestrator.backends.{BACKENDS['torch-fsdp' if tensor_parallel > 1 else name].session}"


def lacking(name: str, versions: Mapping[str, str | None], tensor_parallel: int = 1) -> str | None:
    """Return the package or version that the backend needs and `versions` lacks, or None if nothing is missing."""
    backend = BACKENDS[name]
    since = TENSOR_PARALLEL_SINCE if tensor_parallel > 1 else backend.since
    version = versions[backend.framework]
    if not version:
        return backend.framework
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    if numbers and numbers < since:
        return f"{backend.framework} {'.'.join(map(str, since))} or later"
    return None


def obstacle(
    name: str, *, gpu: bool, workers: int, nodes: int, options: Mapping[str, Any], tensor_parallel: int = 1
) -> str | None:
    """Return why the backend cannot run with these settings, or None if no reason is known without running it."""
    backend, collective = BACKENDS[name], options.get("collective")
    replicas, rest = divmod(workers, tensor_parallel)
    if tensor_parallel > 1 and not framework_of(name).has_tensor_parallel:
        return f"{name} has no tensor parallelism. Use torch-ddp or torch-fsdp."
    if rest:
        return f"tensor_parallel {tensor_parallel} needs a multiple of {tensor_parallel} workers, not {workers}."
    if replicas % min(replicas, options.get("shard_size", 1)):
        return f"shard_size {options['shard_size']} does not divide {replicas} replicas."
    if backend.one_process and nodes > 1:
        return f"{name} runs in one process, so it cannot span {nodes} nodes. Use tf-multiworker."
    if collective and collective not in backend.collectives:
        return f"{name} has no collective {collective!r}: it has {', '.join(backend.collectives)}."
    if not gpu and collective in ("nccl", "hierarchical"):
        return f"collective {collective!r} needs GPUs."
    if not gpu and options.get("variables") == "gpu":
        return "variables: gpu needs GPUs."
    if backend.asynchronous and workers > 1 and options.get("loop", "step") != "step":
        return f"Keras's {options['loop']} does not work under a parameter server. Use loop: step."
    return None
