"""`workload: hf:...`: a Transformers causal language model, from its config alone."""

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
_STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), partial(ColwiseParallel, output_layouts=Replicate())),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), partial(RowwiseParallel, input_layouts=Replicate())
    ),
    # A norm that each worker applies to its own heads: its weights are whole, and their gradients are summed.
    "replicated_with_grad_allreduce": partial(SequenceParallel, sequence_dim=0, use_local_output=True),
}


def build(source: str, ctx: Context) -> TorchJob:
    config = read_config(source, ctx.model_size)
    longest = getattr(config, "max_position_embeddings", None) or SEQ_LEN
    length = ctx.params.get("seq_len") or min(SEQ_LEN, longest)
    with torch_layout.weightless():
        model = AutoModelForCausalLM.from_config(config).float()
    if length > longest and sum(isinstance(module, torch.nn.Embedding) for module in model.modules()) > 1:
        raise InputError(f"params.seq_len is {length}, and {source} has positions for {longest} tokens.")
    if masking := getattr(transformers, "masking_utils", None):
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
        for name, value in list(vars(config).items()):  # What is listed for each layer goes on in its pattern.
            if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
                setattr(config, name, (value * layers)[:layers])
        config.num_hidden_layers = layers
    return config


@cache
def _keys(source: str) -> dict[str, Any]:
    if path := workloads.hf_config(f"hf:{source}", Path.cwd()):
        return workloads.read_hf_config(path)
    try:
        return dict(transformers.PretrainedConfig.get_config_dict(source)[0])
    except (OSError, ValueError) as error:
        why = str(error).splitlines()[0]
        raise InputError(f"hf:{source} is no file here, and its config could not be fetched: {why}") from None


class _Tokens:
    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Any:
        return ({"input_ids": tokens} for tokens, _ in self._batches)


def _block_classes(model: Any, layers: int) -> list[type]:
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == layers)
    return list({type(block) for block in next(lists, ())})


def _tensor_plan(model: Any) -> dict[str, Any]:
    """The config's own, less what this model lacks or ties. A style that torch lacks stays a name."""
    named = {
        f"{model.base_model_prefix}.{name}": style for name, style in (model.config.base_model_tp_plan or {}).items()
    }
    modules, tied = dict(model.named_modules()), torch_layout.tied(model)
    if named:
        named |= {name: "colwise_rep" for name, module in modules.items() if module is model.get_output_embeddings()}
    return {
        name: _STYLES[style]() if style in _STYLES else style
        for pattern, style in named.items()
        for name, module in modules.items()
        if torch_layout.matches(name, pattern) and tied.isdisjoint(module.parameters())
    }
