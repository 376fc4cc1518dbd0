"""Has fake CPU tensors keep, for the backward pass, what tensors on a GPU would. It needs no CUDA build.

Devices differ in which kernel computes attention, in what dropout and softmax hold, and in which operators autocast
runs in fp32. Each is replaced in torch's dispatcher, which reaches every caller, recomputation included.
The replacements give the right shapes and types, but not the right values.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from orchestrator.frameworks.torch import private

_HALF = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_EFFICIENT_ALIGNMENT_BYTES = 16
_EFFICIENT_TAKES_GROUPED_HEADS = torch.__version__ >= "2.14"
_IN_FP32 = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "logsumexp", "reciprocal", "rsqrt", "softplus"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "sum", "sum.dim_IntList", "cumsum", "linalg_vector_norm"),
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "cosine_similarity"),
)
"""The operators of usual models that only CUDA's autocast runs in fp32, from torch's `ATen/autocast_mode.h`."""


@contextlib.contextmanager
def as_on_gpu(has_flash: bool) -> Iterator[None]:
    """Choose operators as on a GPU. `has_flash` says whether that one can run flash attention."""
    with private.overriding_operators() as operators:
        operators.impl("scaled_dot_product_attention", partial(_attention, has_flash), "AutogradCPU")
        operators.impl("dropout", _dropout, "AutogradCPU")
        operators.impl("_softmax_backward_data", _softmax_backward, "AutogradCPU")
        for name in _IN_FP32:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            operators.impl(name, partial(_in_fp32, operator), "AutocastCPU")
        yield


def _attention(
    has_flash: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Choose as `sdp_utils.cpp` does. The fused kernels keep no matrix of scores, and the plain one does.

    Where a GPU prefers cuDNN's kernel, that keeps the same tensors as these fused ones.
    """
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if has_flash and attn_mask is None and _suits_flash(query, value):
        return private.flash_attention(query, key, value, dropout_p, is_causal)
    if _suits_efficient(query, key, value):
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return private.efficient_attention(query, key, value, attn_mask, dropout_p, is_causal)
    return private.plain_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _suits_flash(query: Any, value: Any) -> bool:
    return bool(query.ndim == 4 and query.dtype in _HALF and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD)


def _suits_efficient(query: Any, key: Any, value: Any) -> bool:
    """Return whether the memory-efficient kernel applies. It takes fp32 and masks, and lately grouped heads."""
    if query.ndim != 4 or query.dtype == torch.float64 or query.shape[0] != key.shape[0]:
        return False
    if query.shape[1] != key.shape[1] and not _EFFICIENT_TAKES_GROUPED_HEADS:
        return False
    return all(part.shape[-1] * part.element_size() % _EFFICIENT_ALIGNMENT_BYTES == 0 for part in (query, value))


def _dropout(tensor: Any, share: float, train: bool) -> Any:
    """Keep a mask of one byte an element. The CPU's own is of the tensor's type."""
    if not train or share == 0:
        return tensor
    return torch.native_dropout(tensor, share, train)[0]


def _softmax_backward(gradient: Any, output: Any, dim: int, input_dtype: Any) -> Any:
    """Hold a product beside the result, as CUDA's kernel does. In plain attention that is one more matrix of scores."""
    product = gradient * output
    return torch.empty_like(product, dtype=input_dtype)


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the operator on its tensors in fp32, unless the caller has named a type for it."""
    names_type = any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values()))
    if not names_type:
        args = tuple(_widened(argument) for argument in args)
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


def _widened(argument: Any) -> Any:
    return argument.float() if torch.is_tensor(argument) and argument.dtype in _HALF else argument
