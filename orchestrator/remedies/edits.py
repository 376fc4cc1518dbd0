"""Fills in a remedy's edit for one object of one job, and spells an edit as lines that a user could write."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.remedies.case import Case
from orchestrator.spec.tuning import Built, Edit

_BUILT_BY_TRAINERS = {
    "hugging_face": ("loader", "ddp", "optimizer", "model", "accumulation"),
    "lightning": ("ddp", "model"),
}
_SUCCESSORS = {"broadcast_buffers": "forward_sync_buffers"}
"""Arguments that have a successor, which is written where the installed version takes it."""
_CALLS = {
    "loader": "DataLoader(..., {})",
    "ddp": "DistributedDataParallel(..., {})",
    "fsdp1": "FullyShardedDataParallel(..., {})",
    "fsdp2": "fully_shard(..., {})",
    "optimizer": "torch.optim.AdamW(..., {})  # or your own optimizer",
    "threads": "torch.set_num_threads({code})",
    "hugging_face": "TrainingArguments(..., {})",
    "lightning": "Trainer(..., {})",
    "lightning_ddp": "Trainer(..., strategy=DDPStrategy({}))",
    "compile": "model.compile(..., {})",
    "fit": "model.fit({code}, ...)",
    "keras_job": "KerasJob(..., {})",
}
"""By kind of object: the call that builds it, with a place for one argument."""


def is_built_by_a_trainer(case: Case, kind: str) -> bool:
    """Tell whether the job's trainer builds this kind of object itself, so that only its arguments can change it."""
    return any(kind in kinds and case.built(trainer) for trainer, kinds in _BUILT_BY_TRAINERS.items())


def edit_for(template: Edit, built: Built, case: Case, value: Any) -> Edit:
    """Return the template filled in with `value` and aimed at `built`, under the keyword that its version takes."""
    keyword = template.keyword
    if keyword in _SUCCESSORS and _SUCCESSORS[keyword] in built.facts:
        keyword = _SUCCESSORS[keyword]
    return replace(filled(template, built.facts, case, value), keyword=keyword, number=built.number)


def filled(template: Edit, facts: Mapping[str, Any], case: Case, value: Any) -> Edit:
    """Fill in the placeholders of an edit's code: an object's facts, `{value}`, `{device}` and `{steps}`.

    `{steps}` is how many micro-batches of size `value` make a step. `{model}` and `{old}` are left for the patch.
    """
    steps = 0
    if type(value) is int and value:
        steps = case.micro_batches.samples_per_step // value
    device = ACCELERATOR.torch_device_type if case.gpu else "cpu"
    names = {**facts, "value": value, "device": device, "steps": steps, "model": "{model}", "old": "{old}"}
    return replace(template, code=template.code.format_map(names))


def lines_to_add(edit: Edit) -> Iterator[str]:
    """Yield an edit as the lines that one would write in a plain training loop."""
    if edit.imports:
        yield edit.imports
    code = edit.code.replace("{model}", "model").replace("{old}", "dataset")
    if edit.kind == "accumulation":
        yield "model.require_backward_grad_sync = is_last_micro_batch  # before each forward pass"
    elif edit.keyword:
        yield _CALLS[edit.kind].format(f"{edit.keyword}={code}", code=code)
    else:
        yield from code.splitlines()
