"""What is done to a model from outside, a module at a time: weights, tensor plan, checkpointing, compile."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.errors import Unsupported
from orchestrator.job import TorchJob

WEIGHT_STD = 0.02


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Put the parameters of modules built in this block on the meta device. Their buffers stay real."""

    def to_meta(module: Any, name: str, weight: Any) -> Any:
        if type(weight) is nn.Parameter and not weight.is_meta:
            return nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        return None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


class Weights:
    """Gives random values to parameters on the meta device: the same on every rank, in every layout."""

    def __init__(self, model: Any, device: Any, seed: int) -> None:
        self._names = {weight: name for name, weight in model.named_parameters() if weight.is_meta}
        self._device = device
        self._seed = seed
        # Holding any other would keep it whole after it is sharded.
        self._tied = {weight: self._make(weight) for weight in tied(model) if weight.is_meta}

    def fill(self, module: Any) -> None:
        """Replace the module's meta parameters by initialised ones on the device. Its children are left alone."""
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_meta:
                setattr(module, name, self._tied[weight] if weight in self._tied else self._make(weight))

    def _make(self, weight: Any) -> Any:
        name = self._names[weight]
        made = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
        if weight.ndim > 1:
            random = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode(), self._seed))
            made.normal_(0, WEIGHT_STD, generator=random)
        else:
            made.fill_(0 if name.endswith("bias") else 1)
        return nn.Parameter(made, weight.requires_grad)


def tied(model: Any) -> set[Any]:
    """Return the parameters that several modules hold."""
    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    return {weight for weight, count in holders.items() if count > 1}


def blocks(job: TorchJob) -> list[Any]:
    """Return the outermost modules of the classes in `shard`."""

    def within(module: Any) -> Iterator[Any]:
        if isinstance(module, tuple(job.shard)):
            yield module
        else:
            for child in module.children():
                yield from within(child)

    return list(dict.fromkeys(within(job.model)))


def recompute(block: Any) -> None:
    """Have a block compute its activations again in the backward pass, and not keep them."""
    inner = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, **kwargs)

    block.forward = forward


def styles(model: Any, plan: Mapping[str, Any], ways: int) -> dict[Any, Any]:
    """Map each module that matches a pattern of the tensor plan to its parallel style.

    Raise if the plan is empty, matches no module, or cannot split a layer evenly over `ways` workers.
    """
    if not plan:
        raise Unsupported("the job has no tensor plan, so its layers cannot be split. Give its TorchJob a tensor_plan.")
    modules = dict(model.named_modules())
    by_module = {}
    for pattern, style in plan.items():
        names = [name for name in modules if matches(name, pattern)]
        if not names:
            raise ValueError(f"tensor_plan: the model has no module {pattern!r}.")
        for name in names:
            if isinstance(style, str):
                raise Unsupported(f"{name} is split in the style {style!r}, which is not one of torch's.")
            _check_even(name, modules[name], modules[name.rpartition(".")[0]], style, ways)
            by_module[modules[name]] = style
    return by_module


def matches(name: str, pattern: str) -> bool:
    """Return whether a module's dotted name fits a pattern, in which `*` stands for one part."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _check_even(name: str, module: Any, parent: Any, style: Any, ways: int) -> None:
    """Raise `Unsupported` if a linear layer's split heads, or else features, do not divide by `ways`."""
    if not isinstance(module, nn.Linear):
        return
    head = getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)
    for width, side in ((module.out_features, "output_layouts"), (module.in_features, "input_layouts")):
        if any(layout.is_shard(-1) for layout in getattr(style, side, ())):
            count, what = (width // head, "head") if head and width % head == 0 else (width, "feature")
            if count % ways:
                plural = "s" if count > 1 else ""
                raise Unsupported(f"{name} has {count} {what}{plural}, which cannot be split {ways} ways.")
