"""The work of the operators that multiply matrices: plain products, convolutions and attention."""

import math
from collections.abc import Iterator

from orchestrator.simulated_gpu.gpus import Gpu
from orchestrator.simulation.prices.calls import Call, Tensor, Unit, Work, bytes_of

TILE = 128
"""A multiprocessor computes a block of about so many rows and columns at a time."""
RAMP = 64
"""Starting a block and storing it take as long as so many more steps along the inner dimension."""
LONGEST_SHARE = 2048
"""Where blocks are too few to fill the GPU, the inner dimension is split into shares of at most this."""
VECTOR_BYTES = 16
"""The fast kernels load so many bytes at once, so each row must begin at a multiple of it."""
SOFTMAX_WIDTH = 24
"""The softmax of a score takes as long as so many more dimensions of a head."""
_HOPPER, _BLACKWELL = (9, 0), (10, 0)


def unit_of(tensor: Tensor, tf32: bool, gpu: Gpu) -> Unit:
    """Return which of the GPU's cores multiply tensors of this type. Before Ampere, only fp16 has tensor cores."""
    has_ampere = gpu.capability >= (8, 0)
    if tensor.dtype == "Half" or (tensor.dtype == "BFloat16" and has_ampere):
        return "half"
    if tensor.item_bytes == 1:
        return "fp8"
    if tensor.item_bytes >= 8:
        return "fp64"
    return "tf32" if tf32 and has_ampere else "fp32"


def product_flops(rows: int, columns: int, inner: int, batch: int, gpu: Gpu) -> float:
    """Return the FLOPs whose time a batch of products takes: its own, and those of the cores that it leaves idle.

    Blocks at the edges are padded, and the last wave of blocks is half empty on average.
    """
    padded = 2 * batch * _padded(rows) * _padded(columns) * (_rounded_up(inner, 16) + RAMP)
    block = 2 * min(TILE, _padded(rows)) * min(TILE, _padded(columns)) * min(inner, LONGEST_SHARE)
    return padded + block * gpu.multiprocessors / 2


def _padded(size: int) -> int:
    return _rounded_up(size, 32 if size <= TILE else 64)


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def matmul(call: Call, gpu: Gpu) -> Iterator[Work]:
    """Yield the work of `mm`, `addmm`, `bmm` and their like."""
    operands = call.inputs
    left, right = operands[1:3] if "add" in call.name else operands[:2]
    inner = left.shape[-1]
    rows = left.shape[-2] if len(left.shape) > 1 else 1
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    unit = unit_of(left, call.tf32, gpu)
    size_bytes = bytes_of([left, right, *call.outputs])
    if min(rows, columns) == 1:  # A product with a vector only streams the matrix.
        yield Work("reduction", "lanes", max(left.elements, right.elements), size_bytes)
        return
    flops = product_flops(rows, columns, inner, math.prod(left.shape[:-2]), gpu)
    if unit in ("half", "tf32") and not all(map(_is_aligned, (left, right, *call.outputs))):
        # Hopper's own instructions need aligned rows, so it falls back to Ampere's, at about half their rate.
        yield Work("unaligned_matmul", unit, flops * (2 if gpu.capability >= _HOPPER else 1), size_bytes)
    else:
        yield Work("matmul", unit, flops, size_bytes)


def _is_aligned(matrix: Tensor) -> bool:
    return max(matrix.strides[-2:], default=0) * matrix.item_bytes % VECTOR_BYTES == 0


def convolution(call: Call, gpu: Gpu) -> Iterator[Work]:
    """Yield the work of a convolution or of its gradients, which cuDNN computes as implicit products."""
    given = call.arguments
    image, weight = given["input"], given["weight"]
    if call.name == "convolution":
        output = call.outputs[0]
        passes = ["forward"]
        if given["bias"]:
            yield Work("strided", "lanes", output.elements, 2 * output.bytes)
    else:
        output = given["grad_output"]
        of_input, of_weight, of_bias = given["output_mask"]
        passes = ["input"] * of_input + ["weight"] * of_weight
        if of_bias:
            yield Work("reduction", "lanes", output.elements, output.bytes)
    if given["transposed"]:  # It is the ordinary one, run backwards.
        image, output = output, image

    groups = given["groups"]
    positions = output.elements // max(1, output.shape[1])
    filters, channels, window = weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:])
    size_bytes = bytes_of([image, weight, output])
    channels_last = image.has_channels_last or weight.has_channels_last
    unit = unit_of(image, call.tf32, gpu)
    for name in passes:
        suffix = "_weights" if name == "weight" else ""
        if groups > 1 and channels == 1:
            kind = "depthwise" if channels_last else "depthwise_channels_first"
            yield Work(kind + suffix, "lanes", output.elements * window, size_bytes)
            continue
        sizes = {
            "forward": (positions, filters, _rounded_up(channels, 8) * window),
            "input": (positions, channels, filters * window),
            "weight": (filters, _rounded_up(channels, 8) * window, positions),
        }[name]
        kind = "grouped_convolution" if groups > 1 else "convolution"
        yield Work(kind + suffix, unit, product_flops(*sizes, groups, gpu), size_bytes)
        if unit not in ("half", "tf32"):
            continue
        # Tensor cores take channels last, in whole vectors. cuDNN copies any other tensor into that form.
        if not channels_last:
            # A window of one is a plain product in either layout, so it can often do without the copies.
            yield Work("transpose" if window > 1 else "transpose_pointwise", "lanes", 0, 2 * size_bytes)
        elif ragged := [side for side in (image, output) if side.shape[1] * side.item_bytes % VECTOR_BYTES]:
            yield Work("strided", "lanes", sum(side.elements for side in ragged), 2 * bytes_of(ragged))


def attention(call: Call, gpu: Gpu) -> Iterator[Work]:
    """Yield the work of fused attention. Its backward pass has five products where the forward one has two."""
    given = call.arguments
    query, key, value = given["query"], given["key"], given["value"]
    if len(query.shape) == 3:  # Sequences are packed end to end. Take them for alike.
        starts = given.get("cum_seq_q") or given["cu_seqlens_q"]
        sequences = max(1, starts.elements - 1)
        queries, keys = query.shape[0] // sequences, key.shape[0] // sequences
    else:
        along = 2 if call.name.startswith("_scaled_dot_product") else 1
        queries, keys = query.shape[along], key.shape[along]
    heads = query.elements // max(1, queries * query.shape[-1])
    causal = bool(given.get("is_causal") or given.get("custom_mask_type"))
    flops = attention_flops(heads, queries, keys, max(query.shape[-1], value.shape[-1]), causal)
    size_bytes = bytes_of([*call.inputs, *call.outputs])

    kind = "efficient_attention" if "efficient" in call.name else "attention"
    if call.name.endswith("backward"):
        kind += "_backward"
        flops *= 2.5
        size_bytes += 6 * query.bytes  # The query's gradient is summed in fp32, and then converted.
    if query.item_bytes > 2:  # In fp32, each product is three in TF32.
        unit = unit_of(query, True, gpu)
        yield Work(kind, unit, flops * (3 if unit == "tf32" else 1), size_bytes)
    else:
        yield Work(kind, "attention", flops * _older_kernel_slowdown(call, gpu), size_bytes)


def attention_flops(heads: int, queries: int, keys: int, width: int, causal: bool) -> float:
    """Return the FLOPs whose time the forward pass takes. A causal mask spares only whole blocks of scores."""
    queries, keys = _rounded_up(queries, 64), _rounded_up(keys, 64)
    scores: float = queries * keys
    if causal:
        scores -= max(0, min(queries, keys) - TILE) * min(queries, keys) / 2
    return 4 * heads * (scores + queries * TILE) * (_rounded_up(width, 32) + SOFTMAX_WIDTH)


def _older_kernel_slowdown(call: Call, gpu: Gpu) -> float:
    """Return how much slower than the GPU's best the kernel is. Only cuDNN's use Hopper's and later instructions."""
    if "cudnn" in call.name or gpu.capability < _HOPPER:
        return 1
    return 1.8 if gpu.capability < _BLACKWELL else 3.5
