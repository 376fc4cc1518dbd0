"""A sweep: what to train, and which values to try. The reference in docs/sweep-file.md is made from these fields."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from orchestrator.backends import BACKENDS
from orchestrator.secrets import remember, shown
from orchestrator.sweep import values as v
from orchestrator.sweep.values import SweepError
from orchestrator.units import parse_duration, parse_size
from orchestrator.workloads import hf_source

ORIGIN_COMMENT = "# Paths are relative to "

_BATCH = "Use batch_per_worker (each worker's batch) or global_batch (all together)."
_ADVICE_FOR_WRONG_KEYS = {
    "batch batch_size batch_sizes batchsize bs per_device_train_batch_size": _BATCH,
    "num_gpus n_gpus gpu gpu_count gpu_counts devices": "Use gpus.",
    "num_workers n_workers world_size replicas": "Use workers.",
    "tp tp_size tensor_parallel_size tensor_parallelism": "Use tensor_parallel.",
    "model job function": "Use workload (a built-in, or file.py:function), or script.",
    "framework strategy": f"Use backend: {', '.join(BACKENDS)}.",
    "steps epochs iterations duration": "A trial is timed by the clock: use seconds.",
    "lr learning_rate depth layers": "The job's own settings go under params.",
    "output address": "That is a flag of `orchestrator run`.",
}
"""Keys that people know from other tools, separated by spaces, and what to write here instead."""


def _swept(check: v.Checker) -> BeforeValidator:
    return BeforeValidator(v.swept(check))


def _workers(given: Any) -> Any:
    check_count = v.or_word("auto", partial(v.whole, most=1_000_000))
    counts = v.swept(check_count)(given)
    if counts == ("auto",):
        return "auto"
    if "auto" in counts:
        raise ValueError("auto stands alone. Write auto, or list the counts.")
    return tuple(sorted(counts))


def _script(given: Any) -> str:
    if isinstance(given, list | tuple):
        raise ValueError("a sweep runs one script. Write it on one line, and sweep its arguments through params.")
    return v.text(given)


def _name(given: Any) -> str:
    name = v.text(given)
    if len(name.encode()) > 200 or re.search(r"[/\\\x00-\x1f]", name):
        raise ValueError("it names the results folder, so keep it short and free of slashes.")
    return name


Counts = Annotated[tuple[int, ...], _swept(v.whole)]
Seconds = Annotated[float | None, BeforeValidator(v.optional(parse_duration))]
Switch = Annotated[bool, BeforeValidator(v.switch)]


class Sweep(BaseModel):
    """Takes the keys of a sweep file. Those from `workload` to `env` take one value or a list, and lists are swept."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, protected_namespaces=())

    workload: Annotated[tuple[str, ...], _swept(v.text)] = ()
    """A built-in, `file.py:function`, `package.module:function`, or [`hf:config.json`](jobs.md#large-models)."""
    script: Annotated[str | None, BeforeValidator(v.optional(_script))] = None
    """Instead of `workload`: one command line, such as `train.py --batch-size {batch_per_worker}`."""
    backend: Annotated[tuple[str, ...], _swept(v.choice(*BACKENDS))] = ()
    """How the workers train together. The default is `torch-ddp`, or `tf-multiworker` for a Keras job."""
    workers: Annotated[tuple[int, ...] | Literal["auto"], BeforeValidator(_workers)] = "auto"
    """One device each. `auto` is 1, 2, 4, ... up to every GPU, or up to 8 CPU workers, as the cluster allows.
    `gpus` is short for `workers` with `device: gpu`."""
    nodes: Counts = ()
    """Spread the workers evenly over exactly this many nodes. The default is as few as fit."""
    tensor_parallel: Counts = (1,)
    """Workers over which each layer is split. They share one batch, and one node."""
    batch_per_worker: Annotated[tuple[int | Literal["max"], ...], _swept(v.or_word("max", v.whole))] = ()
    """Each worker's batch, held along a curve: weak scaling. The default is the built-in's own, or 32 for a
    job; a script keeps its own. `max` is the largest that fits."""
    global_batch: Counts = ()
    """The batch of all workers together, held along a curve: strong scaling. With both batch keys, both sets of curves
    are measured."""
    model_size: Annotated[tuple[Any, ...], _swept(v.size)] = ()
    """Its meaning is the workload's. The parameter count is recorded."""
    device: Annotated[tuple[Literal["auto", "cpu", "gpu"], ...], _swept(v.choice("auto", "cpu", "gpu"))] = ("auto",)
    """`cpu`, `gpu`, or `auto`: GPUs where the cluster has them. GPUs that cannot be read, such as AMD's or those with a
    broken driver, are an error unless this is `cpu`."""
    accelerator_type: Annotated[tuple[str, ...], _swept(v.text)] = ()
    """Which GPUs to use on a cluster with several kinds, by Ray's name, such as `A100`."""
    precision: Annotated[tuple[str, ...], _swept(v.choice("fp32", "tf32", "bf16", "fp16"))] = ("fp32",)
    """`fp32`, `tf32`, `bf16` or `fp16`. A script's precision is observed, not set."""
    grad_accumulation: Annotated[tuple[int | Literal["auto"], ...], _swept(v.or_word("auto", v.whole))] = (1,)
    """Batches per optimizer step. `auto` holds both batch keys, and accumulates as many batches as that takes."""
    cpus_per_worker: Annotated[tuple[float | Literal["auto"], ...], _swept(v.or_word("auto", v.positive))] = ("auto",)
    """May be a fraction. `auto` is 1 on CPUs, and on GPUs the node's cores over its GPUs."""
    params: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(v.group(v.param))] = {}
    """Handed to the workload or script: `{depth: [2, 4]}`. `[[64, 64]]` is one value, a list."""
    options: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(v.group(v.option))] = {}
    """Backend settings: `{bucket_mb: [5, 25]}`. Each applies to the backends that have it."""
    env: Annotated[dict[str, tuple[str, ...]], BeforeValidator(v.group(v.variable))] = {}
    """Environment variables of the training processes: `{NCCL_P2P_DISABLE: [0, 1]}`."""

    name: Annotated[str, BeforeValidator(_name)] = "sweep"
    """Names the results folder. The default is the file's name."""
    repeats: Annotated[int | None, BeforeValidator(v.optional(v.whole))] = None
    """Trials of each point. The default is adaptive: more where the verdict is in doubt."""
    seconds: Seconds = None
    """The timed part of a trial. The default is adaptive."""
    timeout: Annotated[float, BeforeValidator(parse_duration)] = 600.0
    """The longest that one trial may take, set-up included."""
    memory_per_worker: Annotated[int | None, BeforeValidator(v.optional(parse_size))] = None
    """A cap, such as `24GB`, on CPUs too. The default is the device's own."""
    seed: Annotated[int, BeforeValidator(partial(v.whole, least=0, most=2**32 - 1))] = 0
    """Seeds the jobs, and the order of the trials."""
    explain: Switch = True
    """Find out where the time goes."""
    watch: Seconds = None
    """How long each point is watched for [work that recurs](method.md#the-whole-run). The default is 5 to 15 s for
    a script and 5 s for a job, and with `explain: false` not at all."""
    trace: Switch = False
    """Also store a profiler's trace of the least efficient point and its baseline, for Perfetto."""
    try_fixes: Switch = False
    """Also measure the remedies."""
    search: Annotated[Literal["grid", "adaptive"], BeforeValidator(v.choice("grid", "adaptive"))] = "grid"
    """`grid` measures every point; `adaptive` only those that locate the break-even, or the best layout."""
    budget: Seconds = None
    """Stop after this long, with what is known."""
    count: Annotated[
        Literal["samples", "tokens", "declared"], BeforeValidator(v.choice("samples", "tokens", "declared"))
    ] = "samples"
    """What to count in a script's batches: `samples`, `tokens`, or `declared` to trust the batch keys."""

    base_dir: Path = Field(default_factory=Path.cwd)
    """What paths are relative to: the file's folder, else the current one. Not a key of the file."""

    def __init__(self, /, **keys: Any) -> None:
        for key in keys:
            if key not in (*KEYS, "base_dir"):
                raise SweepError(f"unknown key {v.quoted(key)}. {_advice_for_unknown(key)}", key)
        keys = {key: value for key, value in keys.items() if not _left_out(value)}
        gave_gpus = "gpus" in keys
        if gave_gpus:
            keys = _gpus_as_workers(keys)
        try:
            super().__init__(**keys)
        except ValidationError as errors:
            raise _first_mistake(errors, gave_gpus) from None
        if not self.workload and not self.script:
            raise SweepError("nothing to train. Add `workload: mlp`, `workload: job.py:build` or `script: train.py`.")
        if self.workload and self.script:
            raise SweepError("both workload and script are given. Keep one.", "script")

    @property
    def large(self) -> bool:
        """Whether the sweep is about a large model: it names a Transformers config, a layout or a memory limit."""
        return bool(
            any(map(hf_source, self.workload))
            or self.tensor_parallel != (1,)
            or self.memory_per_worker
            or "max" in self.batch_per_worker
            or {"shard_size", "activation_checkpointing"} & self.options.keys()
        )

    def keys_given(self) -> dict[str, Any]:
        """Return the keys that hold a value, as plain data that `Sweep` takes again. Secrets are included."""
        keys = json.loads(json.dumps(self.model_dump(exclude={"base_dir"})))
        return {key: value for key, value in keys.items() if value not in (None, [], {})}

    def to_yaml(self) -> str:
        """Write the sweep as the text of a file, with defaults filled in and secrets withheld."""
        keys = self.keys_given()
        for group in ("env", "params"):  # First, so that their secrets are known where the script line repeats one.
            remember(group, keys.get(group))
        return f"{ORIGIN_COMMENT}{json.dumps(str(self.base_dir))}\n{dump_keys(shown('', keys))}"


KEYS = (*(key for key in Sweep.model_fields if key != "base_dir"), "gpus")


def dump_keys(keys: dict[str, Any]) -> str:
    """Write a sweep's keys as YAML that `read_sweep` reads back to the same values."""
    return yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def _advice_for_unknown(key: str) -> str:
    spelling = key.lower().replace("-", "_")
    for wrong_keys, advice in _ADVICE_FOR_WRONG_KEYS.items():
        if spelling in wrong_keys.split():
            return advice
    return v.suggestion(key, KEYS)


def _first_mistake(errors: ValidationError, gave_gpus: bool) -> SweepError:
    """Turn the first of pydantic's errors into a SweepError with our checker's message, at the key the user wrote."""
    error = errors.errors()[0]
    cause = error.get("ctx", {}).get("error", error["msg"])
    field = str(error["loc"][0])
    if gave_gpus and field == "workers":
        field = "gpus"
    key: v.Key = (field,)
    if isinstance(cause, SweepError):  # It names the entry under params, options or env.
        key += cause.key
    return SweepError(f"{'.'.join(key)}: {cause}", *key)


def _left_out(value: Any) -> bool:
    """Return whether a value means "not given". An empty tuple does, as in `model_dump`; an empty list is a mistake."""
    return value is None or (isinstance(value, tuple) and not value)


def _gpus_as_workers(keys: dict[str, Any]) -> dict[str, Any]:
    """Replace the shorthand `gpus` by `workers` and `device: gpu`."""
    if "workers" in keys:
        raise SweepError("both gpus and workers are given. Keep one: gpus is workers with device: gpu.", "gpus")
    if keys.get("device", "gpu") not in ("gpu", "auto", ["gpu"], ("gpu",), ["auto"], ("auto",)):
        raise SweepError("gpus means device: gpu. Use workers to choose the device.", "device")
    keys = dict(keys, device="gpu")
    keys["workers"] = keys.pop("gpus")
    return keys


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes text that our reader would take for a number."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d]"), list("-+.0123456789"))
