"""The work of any operator. Those that multiply no matrices are bound by memory, or by their threads' instructions."""

import re
from collections.abc import Callable, Iterator

from orchestrator.simulated_gpu.gpus import Gpu
from orchestrator.simulation.prices import products
from orchestrator.simulation.prices.calls import Call, Work, bytes_of

UNPRICED = "unpriced"
"""The kind of an operator that no rule knows. It is taken to pass over its tensors, slowly."""

Rule = Callable[[Call, Gpu], Iterator[Work]]
_OVERWRITING = re.compile(r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential)_")


def work_of(call: Call, gpu: Gpu) -> list[Work]:
    """Return the work of each kernel that a real GPU would run for the call."""
    rule = next((rule for names, rule in _RULES if re.fullmatch(names, call.name)), None)
    if rule is None:
        rule = _pointwise if call.pointwise else _streaming(UNPRICED)
    return list(rule(call, gpu))


def _moved_bytes(call: Call) -> int:
    """Return the bytes of reading each input and writing each output once."""
    read = call.tensors("read") if _OVERWRITING.fullmatch(call.name) else call.inputs
    return bytes_of([*read, *call.outputs])


def _largest(call: Call) -> int:
    return max((tensor.elements for tensor in (*call.inputs, *call.outputs)), default=0)


def _streaming(kind: str, readings: int = 1) -> Rule:
    """Make the rule of operators that read their inputs so many times, and write their outputs once."""

    def rule(call: Call, gpu: Gpu) -> Iterator[Work]:
        yield Work(kind, "lanes", _largest(call), _moved_bytes(call) + (readings - 1) * bytes_of(call.inputs))

    return rule


def _pointwise(call: Call, gpu: Gpu) -> Iterator[Work]:
    """Tensors of one dense layout and type are read in vectors. Otherwise each element's address is worked out."""
    tensors = [tensor for tensor in (*call.inputs, *call.outputs) if tensor.elements > 1]
    same_layout = len({tensor.layout for tensor in tensors}) <= 1 and all(tensor.is_dense for tensor in tensors)
    types = {tensor.dtype for tensor in tensors} - {"Bool"}
    narrows = call.name == "copy_" and [tensor.item_bytes for tensor in tensors] == [2, 4]  # It has its own kernel.
    vectorized = same_layout and (len(types) <= 1 or narrows)
    yield Work("pointwise" if vectorized else "strided", "lanes", _largest(call), _moved_bytes(call))


def _many_tensors(call: Call, gpu: Gpu) -> Iterator[Work]:
    size_bytes = _moved_bytes(call)
    if call.name.startswith("_fused_"):  # An optimizer declares its gradients as changed, but only reads them.
        size_bytes -= bytes_of(call.arguments.get("grads") or [])
    yield Work("many_tensors", "lanes", 0, size_bytes)


def _batch_norm(call: Call, gpu: Gpu) -> Iterator[Work]:
    """In training, one pass finds the statistics and a second applies them."""
    image = call.arguments["input"]
    kind = "batch_norm" if call.name.startswith("cudnn") else "native_batch_norm"
    if len(image.shape) > 2 and not image.has_channels_last:
        kind += "_channels_first"
    if call.arguments.get("training", True):
        yield from _streaming(kind, readings=2)(call, gpu)
    else:
        yield from _streaming("strided")(call, gpu)


def _gather(call: Call, gpu: Gpu) -> Iterator[Work]:
    """It reads only what it picks."""
    indices = [tensor for tensor in call.inputs[1:] if tensor.dtype in ("Long", "Int")]
    elements = sum(tensor.elements for tensor in call.outputs)
    yield Work("indexing", "lanes", elements, 2 * bytes_of(call.outputs) + bytes_of(indices))


def _scatter(call: Call, gpu: Gpu) -> Iterator[Work]:
    """It touches only what it puts, and reads each place before it writes there."""
    sources = [tensor for tensor in call.tensors("read") if tensor is not call.arguments.get("self")]
    elements = max((tensor.elements for tensor in sources), default=0)
    yield Work("indexing", "lanes", elements, 3 * bytes_of(sources))


def _loss_of_targets(call: Call, gpu: Gpu) -> Iterator[Work]:
    """It touches one score for each target. Clearing the gradient is an operator of its own."""
    target = call.arguments["target"]
    yield Work("indexing", "lanes", target.elements, 8 * target.bytes)


def _embedding_gradient(call: Call, gpu: Gpu) -> Iterator[Work]:
    gradient = call.arguments["grad_output"]
    yield Work("indexing", "lanes", gradient.elements, 3 * gradient.bytes)


_RULES: tuple[tuple[str, Rule], ...] = (
    (r"(add|badd)?b?m[mv]_?|v?dot|_addmm_activation|_scaled_mm|_int_mm", products.matmul),
    (r"convolution(_backward)?", products.convolution),
    (r"_(scaled_dot_product_)?(flash|efficient|cudnn)_attention(_forward|_backward)?", products.attention),
    (r"(cudnn|native|_native)_batch_norm(_legit|_backward)?", _batch_norm),
    (r"batch_norm_(stats|elemt|gather_stats.*|backward_reduce|backward_elemt)", _streaming("native_batch_norm")),
    (r"native_layer_norm|_fused_rms_norm|_weight_norm_interface", _streaming("layer_norm")),
    (r"(native_layer|_fused_rms)_norm_backward|_weight_norm_interface_backward", _streaming("layer_norm", readings=2)),
    (r"native_group_norm(_backward)?", _streaming("layer_norm", readings=2)),
    (r"_(log_)?softmax(_backward_data)?", _streaming("softmax")),
    (r"_?(adaptive_)?(max|avg)_pool\dd(_with_indices)?|_?upsample_\w+\dd(_aa)?", _streaming("pooling")),
    (r"_?(adaptive_)?(max|avg)_pool\dd\w*_backward|_?upsample_\w+_backward", _streaming("pooling_backward")),
    (r"(nan)?sum|mean|prod|a?m(ax|in)|argm(ax|in)|aminmax|all|any|(var|std)(_mean)?", _streaming("reduction")),
    (r"(linalg_vector_)?norm|count_nonzero|cumsum_?|cumprod_?", _streaming("reduction")),
    (r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)_|_amp_\w+|_chunk_cat|split_with_sizes_copy", _many_tensors),
    (r"index|index_select|gather|take|_embedding_bag(_forward_only)?", _gather),
    (r"_?index_(put|put_impl|add|copy|fill|reduce)_?|scatter(_add|_reduce)?_?|masked_scatter_", _scatter),
    (r"nll_loss(2d)?_(forward|backward)", _loss_of_targets),
    (r"embedding_dense_backward", _embedding_gradient),
    (
        r"cat|roll|flip|tri[lu]_?|(reflection|replication)_pad\dd\w*|im2col|col2im|unfold_backward",
        _streaming("strided"),
    ),
    (rf"{_OVERWRITING.pattern}|native_dropout\w*|arange|linspace|where|masked_fill_|lerp_?|clamp\w*", _pointwise),
    (r"(gelu|silu|mish|elu|glu|softplus|leaky_relu|threshold|log_sigmoid|_prelu_kernel|hard\w+?)(_\w*)?", _pointwise),
    (r"(mse|smooth_l1|huber)_loss(_backward)?|binary_cross_entropy(_backward)?|(floor_divide|eq|ne)_?", _pointwise),
)
"""By a pattern of the operator's whole name. Any other that torch tags as pointwise is priced as such."""
