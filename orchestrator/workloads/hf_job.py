"""`workload: hf:...`: a Transformers causal language model, from its config alone."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator import workloads
from orchestrator.backends import torch_layout
from orchestrator.errors import InputError
from orchestrator.job import Context, TorchJob
from orchestrator.workloads.batches import sequences
from orchestrator.workloads.networks import ADAM_LEARNING_RATE

SEQ_LEN = 1024
_REPLICATED_OUTPUT = partial(ColwiseParallel, output_layouts=Replicate())
_REPLICATED_INPUT = partial(RowwiseParallel, input_layouts=Replicate())
_STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": _REPLICATED_OUTPUT,
    "colwise_rep": _REPLICATED_OUTPUT,
    "rowwise_split_input": _REPLICATED_INPUT,
    "rowwise_rep": _REPLICATED_INPUT,
    "embedding_rowwise": _REPLICATED_INPUT,
    # A norm that each worker applies to its own heads: its weights are whole, and their gradients are summed.
    "replicated_with_grad_allreduce": partial(SequenceParallel, sequence_dim=0, use_local_output=True),
}
"""The styles that a Transformers config names in its tensor-parallel plan, and torch's style for each."""


def build(source: str, ctx: Context) -> TorchJob:
    """Build the model with no weights yet, and a job that trains it on synthetic tokens."""
    config = read_config(source, ctx.model_size)
    longest = getattr(config, "max_position_embeddings", None) or SEQ_LEN
    length = ctx.params.get("seq_len") or min(SEQ_LEN, longest)
    with torch_layout.weightless():
        model = AutoModelForCausalLM.from_config(config).float()
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    has_position_table = len(embeddings) > 1  # Rotary positions have no table, and so no limit.
    if length > longest and has_position_table:
        raise InputError(f"params.seq_len is {length}, and {source} has positions for {longest} tokens.")
    masking = getattr(transformers, "masking_utils", None)
    if masking:
        # No sequence here is packed. Looking waits for the device, and on fake tensors it would build a mask.
        masking.find_packed_sequence_indices = lambda positions: None
    return TorchJob(
        model=model,
        data=_Tokens(sequences(length, config.vocab_size, ctx)),
        loss=lambda model, batch: model(**batch, labels=batch["input_ids"], use_cache=False).loss,
        optimizer=partial(torch.optim.AdamW, lr=ADAM_LEARNING_RATE, fused=True),
        shard=_block_classes(model, config.num_hidden_layers),
        tensor_plan=_tensor_plan(model),
    )


def read_config(source: str, layers: int | None) -> Any:
    """Load the config of a causal language model, with `layers` layers if that is given."""
    keys = dict(_keys(source))
    try:
        config = AutoConfig.for_model(**keys)
    except Exception as error:  # Its checks raise several kinds.
        why = str(error).partition(" Should contain")[0]
        raise InputError(
            f"{source}: Transformers {transformers.__version__} does not take this config: {why}"
        ) from None
    config = config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{source}: a {config.model_type} model is not a causal language model.")
    if layers:
        _set_layer_count(config, layers)
    return config


def _set_layer_count(config: Any, layers: int) -> None:
    """Change the model's depth. A setting that lists a value for each layer is cut, or repeated, to match."""
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(config, name, (value * layers)[:layers])
    config.num_hidden_layers = layers


@cache
def _keys(source: str) -> dict[str, Any]:
    """Read a config's keys from its file, or else fetch them from the hub."""
    path = workloads.hf_config(f"hf:{source}", Path.cwd())
    if path:
        return workloads.read_hf_config(path)
    try:
        return dict(transformers.PretrainedConfig.get_config_dict(source)[0])
    except (OSError, ValueError) as error:
        why = str(error).splitlines()[0]
        raise InputError(f"hf:{source} is no file here, and its config could not be fetched: {why}") from None


class _Tokens:
    """Batches in the form that a Transformers model takes. It shifts the labels itself."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Any:
        return ({"input_ids": tokens} for tokens, _ in self._batches)


def _block_classes(model: Any, layers: int) -> list[type]:
    """Return the classes of the transformer blocks, which are in the first module list with one entry a layer."""
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == layers:
            return list({type(block) for block in module})
    return []


def _tensor_plan(model: Any) -> dict[str, Any]:
    """Translate the config's tensor-parallel plan into torch's styles, by module name.

    Modules with tied weights are left whole. A style that torch lacks is kept as its name, for the backend to refuse.
    """
    base_plan = model.config.base_model_tp_plan
    if not base_plan:
        return {}
    styles = {f"{model.base_model_prefix}.{pattern}": style for pattern, style in base_plan.items()}
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if module is model.get_output_embeddings():
            styles[name] = "colwise_rep"

    tied = torch_layout.tied(model)
    plan = {}
    for pattern, style in styles.items():
        for name, module in modules.items():
            if torch_layout.matches(name, pattern) and tied.isdisjoint(module.parameters()):
                plan[name] = _STYLES[style]() if style in _STYLES else style
    return plan
